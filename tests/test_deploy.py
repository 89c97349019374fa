import configparser
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from dicom_files import write_series
from dicom_readers import read_seg
from node_setups import Archive, running_node, send
from pydicom import dcmread
from test_series_choice import LESS_CONTRAST, write_study

from sgunet_plugin import InputError, __version__, segment
from sgunet_plugin.datasets.phantoms import make_phantom
from sgunet_plugin.deploy.runtime import PACKAGED_MODELS, find_model

ROOT = Path(__file__).parents[1]
APP = ROOT / "sgunet_plugin" / "deploy"
SCAN = make_phantom(5)[0]


def test_the_packaging_files_agree_with_the_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    wanted = setup["options"]["install_requires"].split() + setup["options.extras_require"]["deploy"].split()
    assert [line for line in (APP / "requirements.txt").read_text().splitlines() if line[0] != "#"] == wanted
    assert f"  version: {__version__}\n" in (APP / "app.yaml").read_text()


def test_models_are_found_where_the_sdk_keeps_them_and_never_guessed(tmp_path):
    assert [find_model(given) for given in ("", str(PACKAGED_MODELS), "mr", "typo")] == [None, None, "mr", "typo"]
    with pytest.raises(InputError, match="0 .onnx files"):
        find_model(str(tmp_path))
    (tmp_path / "liver").mkdir()
    (tmp_path / "liver" / "liver.onnx").touch()
    assert find_model(str(tmp_path)) == tmp_path / "liver" / "liver.onnx"
    (tmp_path / "other.onnx").touch()
    with pytest.raises(InputError, match="2 .onnx files"):
        find_model(str(tmp_path))


def test_without_the_sdk_the_extra_is_named():
    script = (
        "import sys, runpy; sys.modules['nvidia'] = None; runpy.run_module('sgunet_plugin.deploy', run_name='__main__')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and '".[deploy]"' in result.stderr


@pytest.fixture
def app(deploy_python, tmp_path):
    def run(*arguments, program=("-m", "sgunet_plugin.deploy"), **variables):
        environment = os.environ | {"LD_LIBRARY_PATH": ""} | {name: str(value) for name, value in variables.items()}
        command = [deploy_python, *program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path, timeout=300)

    return run


@pytest.mark.full
def test_the_app_writes_the_commands_seg_for_a_scan_with_every_trap_of_the_sdk(app, phantom_model, tmp_path):
    """Its pixels are not square, its SeriesNumber is empty, a slice is missing, and the first has its own type."""
    paths = write_series(SCAN, tmp_path / "in", SeriesNumber="")
    paths[12].unlink()
    first = dcmread(paths[0])
    first.set_pixel_data((first.pixel_array + 2048).astype(np.uint16), "MONOCHROME2", 16)
    first.RescaleIntercept = -2048
    first.save_as(paths[0])
    result = app("-i", "in", "-o", "out", "-m", phantom_model)
    assert (
        result.returncode == 0
        and result.stderr.startswith("warning: in: ")
        and "slices may be missing" in result.stderr
    )
    with pytest.warns(UserWarning):
        segment(tmp_path / "in", phantom_model, tmp_path / "command.dcm")
    seg, preview, report = sorted((tmp_path / "out").iterdir())
    assert [dcmread(file).Modality for file in (preview, report)] == ["OT", "SR"]
    ours, commands = dcmread(seg), dcmread(tmp_path / "command.dcm")
    for keyword in (
        "PixelData",
        "SegmentSequence",
        "ReferencedSeriesSequence",
        "StudyInstanceUID",
        "FrameOfReferenceUID",
    ):
        assert ours[keyword] == commands[keyword]
    truth = make_phantom(5)[1].voxels
    assert (read_seg(seg, SCAN.grid) == truth)[truth > 0].mean() > 0.8


@pytest.mark.full
def test_the_sdks_variables_and_the_choice_of_series(app, phantom_model, tmp_path):
    for number in 1, 2:
        write_series(SCAN, tmp_path / "study" / str(number), StudyInstanceUID="1.2", SeriesNumber=number)
    (tmp_path / "mine" / "phantom").mkdir(parents=True)
    shutil.copy(phantom_model, tmp_path / "mine" / "phantom")
    variables = {"HOLOSCAN_INPUT_PATH": "study", "HOLOSCAN_OUTPUT_PATH": "segs", "HOLOSCAN_MODEL_PATH": "mine"}
    result = app(**variables, SGUNET_SERIES="7")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "no series '7'" in result.stderr
    assert not (tmp_path / "segs").exists()
    assert app(**variables, SGUNET_RESULTS="seg").returncode == 0, "both of a tie are done"
    assert len({dcmread(p).ReferencedSeriesSequence[0].SeriesInstanceUID for p in (tmp_path / "segs").iterdir()}) == 2
    result = app("--series", "1", "-m", "typo.onnx", **variables)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "no such model" in result.stderr


@pytest.mark.full
def test_a_series_that_fails_does_not_stop_the_others(app, phantom_model, tmp_path):
    for number in 1, 2, 3:
        paths = write_series(SCAN, tmp_path / "input" / str(number), StudyInstanceUID="1.2", SeriesNumber=number)
        if number != 2:
            paths[5].write_bytes(b"")
    result = app("--series", "all", "-m", phantom_model, "--results", "seg")
    assert result.returncode == 1 and result.stdout.split() == ["output/segmentation_series2.dcm"]
    assert [line.split(": ")[1] for line in result.stderr.splitlines()] == [f"segmentation_series{n}" for n in (1, 3)]
    assert read_seg(tmp_path / "output" / "segmentation_series2.dcm", SCAN.grid).max() == 4


@pytest.mark.full
def test_the_best_ct_beside_a_pet_gets_the_nodes_results(app, phantom_model, tmp_path):
    study = write_study(tmp_path / "input", (SCAN, {"Modality": "PT"}), LESS_CONTRAST, SCAN)
    options = "--model", phantom_model, "--results", "seg,sr,sc,rtstruct"
    result = app(*options)
    assert result.returncode == 0 and "over [1] (not CT or MR), [2] (less contrast)" in result.stderr
    with Archive() as archive, running_node(tmp_path, archive.address, *options, "--quiet-time", 2) as node:
        send(node, list(map(dcmread, study.glob("*/*"))))
        node.wait_until_done()
    ours = {one.SOPInstanceUID: one for one in map(dcmread, (tmp_path / "output").iterdir())}
    assert len(ours) == len(archive.received) == 4
    for theirs in archive.received:
        for keyword in "PixelData", "ContentSequence", "ROIContourSequence", "SeriesDescription":
            assert ours[theirs.SOPInstanceUID].get(keyword) == theirs.get(keyword)


@pytest.mark.full
def test_with_no_model_the_app_goes_by_modality(app, tmp_path):
    write_series(replace(SCAN, voxels=(SCAN.voxels + 200).clip(0)), tmp_path / "input", Modality="MR")
    assert app().returncode == 0
    assert len(dcmread(tmp_path / "output" / "segmentation.dcm").SegmentSequence) == 4


@pytest.mark.full
def test_the_folder_to_package_runs_by_itself_and_the_packager_reads_it(app, deploy_python, phantom_model, tmp_path):
    folder, source = tmp_path / "app", tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "demo", "runs"))  # pip builds in place
    subprocess.run(
        [deploy_python, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, source], check=True
    )
    for name in "__main__.py", "app.yaml", "requirements.txt":
        shutil.copy(folder / "sgunet_plugin" / "deploy" / name, folder)
    write_series(SCAN, tmp_path / "input")
    assert app("-m", phantom_model, program=[folder]).returncode == 0
    assert read_seg(tmp_path / "output" / "segmentation.dcm", SCAN.grid).max() == 4
    script = """
import json, pathlib
from holoscan_cli.packager.config_reader import ApplicationConfiguration
from holoscan_cli.packager.parameters import PackageBuildParameters
build, config = PackageBuildParameters(), ApplicationConfiguration()
build.application, build.version = pathlib.Path("app"), None
config.read(pathlib.Path("app/app.yaml"))
manifest = config.populate_app_manifest(build).data
print(json.dumps([manifest, config.populate_package_manifest(build).data, str(build.requirements_file_path)]))
"""
    manifest, package, requirements = json.loads(app(program=["-c", script]).stdout)
    assert manifest["environment"]["HOLOSCAN_MODEL_PATH"] == str(PACKAGED_MODELS)
    assert package["resources"]["gpu"] == 0 and requirements == "app/requirements.txt"
    packager = [deploy_python.with_name("monai-deploy"), "package", "--help"]
    assert subprocess.run(packager, capture_output=True).returncode == 0
