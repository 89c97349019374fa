"""The real three-phase study, routed to the node and back by an Orthanc that is set up as the manual says."""

import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from node_setups import running_node, wait_for
from test_dicom_write import program

PAGE = (Path(__file__).parents[1] / "docs" / "pacs.md").read_text()
ARCHIVE = "ORTHANC@127.0.0.1:4242"


def block(language):
    return re.search(rf"(?ms)^```{language}\n(.*?)^```", PAGE)[1]


def call(route, data=None):
    request = Request(f"http://127.0.0.1:8042/{route}", data, {"Content-Type": "application/octet-stream"})
    with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)


@contextmanager
def running_orthanc(folder):
    (folder / "sgunet.lua").write_text(block("lua"))
    settings = json.loads(block("json")) | {"LuaScripts": ["sgunet.lua"], "StableAge": 5, "SyncStorageArea": False}
    (folder / "orthanc.json").write_text(json.dumps(settings))
    log = folder / "orthanc.log"
    log.write_text("")
    with subprocess.Popen([program("Orthanc"), f"--logfile={log}", folder / "orthanc.json"]) as server:
        try:
            wait_for(lambda: "Orthanc has started" in log.read_text(), explain=log.read_text)
            yield
        finally:
            server.terminate()


@pytest.mark.full
def test_a_real_study_comes_back_despite_kills_and_an_outage(request, real_data, tmp_path):
    program("Orthanc")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        # Orthanc listens on every interface, so this test runs itself again where there is only loopback.
        alone = [program("unshare"), "--map-root-user", "--net", "sh", "-c", f'{program("ip")} link set lo up && "$@"']
        again = [sys.executable, "-m", "pytest", "-q", "-m", "full", f"--basetemp={tmp_path}", request.node.nodeid]
        result = subprocess.run([*alone, "-", *again], cwd=request.config.rootpath, capture_output=True, text=True)
        assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
        return
    files = sorted((real_data / "studies" / "three_phase_liver").glob("*/*"))
    with running_orthanc(tmp_path):
        with running_node(tmp_path, ARCHIVE, port=11112) as node:
            for file in files:
                call("instances", file.read_bytes())
            node.wait_for(lambda: len(node.images) > 20)
        with running_node(tmp_path, ARCHIVE, port=11112) as node:
            (job,) = wait_for(lambda: [job["ID"] for job in call("jobs?expand") if job["State"] == "Failure"])
            call(f"jobs/{job}/resubmit", b"{}")
            node.wait_for(lambda: call(f"jobs/{job}")["State"] == "Success")
    assert len(node.images) == len(files)
    with running_node(tmp_path, ARCHIVE, port=11112) as node:
        node.wait_for_log("(?s)chose .103.* does not answer.* again in 2 s")
    with running_node(tmp_path, ARCHIVE, port=11112) as node:
        node.wait_for_log("does not answer")
        with running_orthanc(tmp_path):
            node.wait_until_done()
            # A restarted Orthanc has forgotten what it routed, and sends the study again. That adds nothing.
            node.wait_for_log("(?s)delivered.*delivered")
            node.wait_until_done()
            (study,) = call("studies")
            wait_for(lambda: call(f"studies/{study}")["IsStable"])
            series = [
                one["MainDicomTags"] | {"count": len(one["Instances"])} for one in call(f"studies/{study}/series")
            ]
    results = [one for one in series if one["Modality"] != "CT"]
    assert sorted((one["Modality"], one["count"]) for one in results) == [("OT", 1), ("SEG", 1), ("SR", 1)]
    assert all("#103" in one["SeriesDescription"] for one in results)
    assert len({one["SeriesNumber"] for one in series}) == 6 and not node.images
