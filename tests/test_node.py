"""`sgunet serve`, between a sender and an archive made with pynetdicom."""

import os
import re
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from dicom_files import make_slices, save
from dicom_readers import read_seg
from node_setups import Archive, calling, running_node, send, wait_for
from pydicom import uid
from test_dicom_write import program
from test_series_choice import LESS_CONTRAST, SCAN

from sgunet_plugin import Model
from sgunet_plugin.cli import main
from sgunet_plugin.pacs.peers import tls_context

pytestmark = pytest.mark.filterwarnings("ignore:::pydicom")
ECHO = [("1.2.840.10008.1.1", uid.ImplicitVRLittleEndian)]
IDENTIFIERS = re.compile(r"Phant|PHANTOM|1970|1\.2\.826|SECRET|Traceback")


@pytest.fixture(scope="module")
def options(phantom_model):
    """Even on a busy machine, no sender pauses for this quiet time."""
    return "--model", phantom_model, "--threads", 1, "--quiet-time", 1.5


@pytest.fixture(scope="module")
def archive():
    with Archive() as archive:
        yield archive


@pytest.fixture(scope="module")
def node(tmp_path_factory, archive, options):
    folder = tmp_path_factory.mktemp("node")
    with running_node(folder, archive.address, *options, "--allow", "SCANNER@127.0.0.1") as node:
        yield node
        assert not IDENTIFIERS.search(node.log), node.log


def round_trip(node, archive, images, **options):
    """The results that these images add to their study."""
    before = len(archive.of(images[0]))
    assert set(send(node, images, **options)) == {0}
    node.wait_until_done()
    return archive.of(images[0])[before:]


def uids(results):
    return {(result.SeriesInstanceUID, result.SOPInstanceUID) for result in results}


def of_kind(results, modality):
    return [result for result in results if result.Modality == modality]


def test_a_study_gets_three_results_and_a_repeat_gets_the_same(node, archive, phantom_model, tmp_path):
    best = list(make_slices(SCAN, SeriesNumber=3, SeriesDescription="SECRET", PatientAge="SECRET"))
    other = list(make_slices(LESS_CONTRAST, StudyInstanceUID=best[0].StudyInstanceUID))
    results = round_trip(node, archive, other + best)
    assert sorted(result.Modality for result in results) == ["OT", "SEG", "SR"]
    (seg,) = save(of_kind(results, "SEG"), tmp_path)
    np.testing.assert_array_equal(read_seg(seg, SCAN.grid), Model(phantom_model, 1).run(SCAN).mask.voxels)
    assert "chose [3] CT axial 72×60×30 at 5.5 mm, over [2] (less contrast)" in node.log
    assert not list(node.spool.rglob("*.dcm"))
    assert uids(round_trip(node, archive, best[::-1] + results)) == uids(results)
    assert set(send(node, results)) == {0} and not node.images


def test_late_images_give_a_new_result_which_says_what_it_lacks(node, archive):
    images = list(make_slices(SCAN))
    first, late = (round_trip(node, archive, part) for part in (images[:8], images[8:]))
    assert len(uids(first + late)) == 6
    assert ["series_partial" in of_kind(part, "SEG")[0].ImageComments for part in (first, late)] == [False, True]
    scout = next(make_slices(SCAN, StudyInstanceUID=images[0].StudyInstanceUID, ImageType=["LOCALIZER"]))
    assert round_trip(node, archive, [scout]) == []


def test_four_senders_at_once_and_a_bad_study_lose_nothing(node, archive):
    good, tied, bad, odd = (list(make_slices(SCAN)) for _ in range(4))
    tied += make_slices(SCAN, StudyInstanceUID=tied[0].StudyInstanceUID, SeriesNumber=3)
    bad[5].PixelData = bad[5].PixelData[:100]
    for image in odd:
        image.update({"PatientID": "../../SECRET", "SeriesInstanceUID": "../SECRET"})
    with ThreadPoolExecutor(4) as pool:
        assert {status for sent in pool.map(send, [node] * 4, [bad, odd, good, tied]) for status in sent} == {0}
    assert all(re.fullmatch(r"[0-9a-f/]+\.dcm", str(i.relative_to(node.spool / "studies"))) for i in node.images)
    node.wait_until_done()
    assert [len(archive.of(study[0])) for study in (good, tied)] == [3, 6]
    for seg in of_kind(archive.of(good[0]) + archive.of(tied[0]), "SEG"):
        assert len(seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence) == len(good)
    for study, cause in (bad, "truncated"), (odd, "invalid SeriesInstanceUID"):
        (report,) = archive.of(study[0])
        reason = report.ContentSequence[0].TextValue
        assert cause in reason and f"failed: {reason}" in node.log and str(node.spool) not in reason
        assert report.PatientID == study[0].PatientID


def test_who_and_what_is_turned_away(node):
    with calling(node, ECHO) as association:
        assert association.send_c_echo().Status == 0
    with calling(node, ECHO, title="SECRET") as association:
        assert association.is_rejected
    assert send(node, [next(make_slices(SCAN, StudyInstanceUID="SECRET"))]) == [0xC000] and not node.images


@pytest.mark.full
def test_a_full_spool_an_outage_and_a_kill_lose_nothing(tmp_path, options):
    first, second = list(make_slices(SCAN)), list(make_slices(SCAN))
    options = *options, "--spool-limit", 4e-4, "--results", "seg,rtstruct"
    with Archive() as archive:
        archive.open = False
        with running_node(tmp_path, archive.address, *options) as node:
            assert set(send(node, first)) == {0}
            node.wait_for_log(r"(?s)status A700.* again in 1 s.* again in 2 s")
            assert send(node, second[:12])[-1] == 0xA700
        archive.open = True
        (node.spool / "studies" / "killed" / "early").mkdir(parents=True)
        with running_node(tmp_path, archive.address, *options) as node:
            node.wait_until_done()
            assert sorted(result.Modality for result in archive.of(first[0])) == ["RTSTRUCT", "SEG"]
            assert "series_partial" not in of_kind(round_trip(node, archive, second), "SEG")[0].ImageComments


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--send-to", "127.0.0.1:4242"], "must be like ORTHANC@"),
        (["--allow", "SCANNER"], "must be like ORTHANC@"),
        (["--host", "0.0.0.0"], "name each sender with --allow"),
        (["--quiet-time", "nan"], "--quiet-time must be from"),
        (["--results", "seg,pdf"], "some of seg, sr, sc, rtstruct"),
        (["--tls", *[__file__] * 3], "give PEM files"),
        (["--spool", str(Path(__file__).parent)], "it holds other files"),
    ],
)
def test_a_wrong_option_is_refused(tmp_path, archive, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["serve", "--spool", str(tmp_path), "--send-to", archive.address, *arguments])


def test_a_second_node_is_refused_the_spool_and_the_port(node, archive, tmp_path):
    for spool, cause in (node.spool, "another node is using it"), (tmp_path, "cannot listen"):
        with pytest.raises(SystemExit, match=cause):
            main(["serve", "--spool", str(spool), "--send-to", archive.address, "--port", str(node.port)])


@pytest.mark.full
def test_a_wrong_model_and_an_unlisted_address_are_refused(tmp_path, archive, options, refused):
    command = "serve", "--spool", tmp_path / "spool", "--send-to", archive.address, "--port", 0
    assert "no such model" in refused(*command, "--model", tmp_path / "none.onnx", timeout=120)
    with running_node(tmp_path, archive.address, *options, "--allow", "SCANNER@127.0.0.2") as node:
        with calling(node, ECHO) as association:
            assert not association.is_established
        node.process.terminate()
        assert node.process.wait(30) == 0 and "whose address is not in --allow" in node.log


@pytest.mark.full
def test_kept_images_are_joined_by_late_ones_though_the_worker_dies(tmp_path, archive, options):
    images = list(make_slices(SCAN))
    with running_node(tmp_path, archive.address, *options, "--keep", 600, "--results", "seg") as node:
        send(node, images[:20])
        node.wait_for_log("delivered")
        children = Path(f"/proc/{node.process.pid}/task/{node.process.pid}/children").read_text().split()
        (worker,) = (pid for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes())
        os.kill(int(worker), signal.SIGKILL)
        send(node, images[20:])
        (seg,) = node.wait_for(lambda: archive.of(images[0])[1:])
    assert len(seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence) == len(images)
    assert "series_partial" not in seg.ImageComments


@pytest.mark.full
@pytest.mark.parametrize("seconds", [0, 0.5, 0.8, 1.5, 1.55, 1.6, 1.7])
def test_a_restart_finishes_the_work_whenever_the_kill_came(tmp_path, archive, options, seconds):
    images = list(make_slices(SCAN))
    with running_node(tmp_path, archive.address, *options) as node:
        assert set(send(node, images)) == {0}
        with pytest.raises(subprocess.TimeoutExpired):
            node.process.wait(seconds)
    with running_node(tmp_path, archive.address, *options) as node:
        node.wait_until_done()
    assert len(uids(archive.of(images[0]))) == 3 and not list(node.spool.rglob("*.dcm"))


@pytest.mark.full
def test_tls_both_ways_admits_only_the_authoritys_certificates(tmp_path, options):
    def certify(name):
        certificate, key = tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1".split()
        subprocess.run([program("openssl"), *request, "-out", certificate, "-keyout", key], check=True, timeout=60)
        return certificate, key

    ours, strangers = certify("ours"), certify("stranger")
    client, stranger = (tls_context(ssl.Purpose.SERVER_AUTH, *own, ours[0]) for own in (ours, strangers))
    with (
        Archive(tls_context(ssl.Purpose.CLIENT_AUTH, *ours, ours[0])) as archive,
        running_node(tmp_path, archive.address, *options, "--tls", *ours, ours[0]) as node,
        socket.create_connection(("127.0.0.1", node.port)),  # a caller that says nothing holds up no other
    ):
        for tls in None, stranger:
            with calling(node, ECHO, tls=tls) as association:
                assert not association.is_established
        assert len(round_trip(node, archive, list(make_slices(SCAN)), tls=client)) == 3
        wait_for(lambda: node.log.count("check its TLS") == 2)
