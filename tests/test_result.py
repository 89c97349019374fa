"""`Model`, `Segmenter` and `Result`, and the way of findings into every output."""

import csv
import gc
import hashlib
import multiprocessing
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import nibabel as nib
import numpy as np
import onnx
import pytest
import SimpleITK as sitk
from dicom_files import write_series
from pydicom import dcmread
from threadpoolctl import threadpool_info, threadpool_limits
from voxel_orders import ORDERS, reordered

from sgunet_plugin import InputError, Model, Result, segment
from sgunet_plugin.datasets.phantoms import NAMES, make_phantom
from sgunet_plugin.evaluation.preview import draw_preview
from sgunet_plugin.evaluation.volumes import measure_organs, write_volumes
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.dicom.rtstruct import write_rtstruct
from sgunet_plugin.imaging.dicom.seg import write_seg
from sgunet_plugin.imaging.io import write_volume
from sgunet_plugin.imaging.itk import to_simpleitk
from sgunet_plugin.imaging.nifti import to_nibabel
from sgunet_plugin.inference.scores import Scores
from sgunet_plugin.inference.segmenter import Segmenter

SCAN, TRUTH = make_phantom(5)
GAP = Finding(Code.SLICE_GAP, "slices may be missing")
UNSURE = Finding(Code.LOW_QUALITY, "the model is unsure – 2× over", ("spleen",))


@pytest.fixture(scope="module")
def model(phantom_model):
    return Model(phantom_model, 1)


@pytest.fixture(scope="module")
def result(model):
    return model.run(SCAN)


@pytest.fixture
def study_with_a_gap(tmp_path):
    write_series(SCAN, tmp_path / "study")
    (tmp_path / "study" / "IM0012.dcm").unlink()
    return tmp_path / "study"


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_every_kind_of_input_gives_the_same_result(model, phantom_model, result, tmp_path):
    write_volume(SCAN, tmp_path / "scan.nii")
    for scan in tmp_path / "scan.nii", to_nibabel(SCAN), to_simpleitk(SCAN), [SCAN]:
        assert np.array_equal(model.run(scan).mask.voxels, result.mask.voxels)
    assert isinstance(result, Result) and not result.findings
    assert np.array_equal(result.to_nibabel().get_fdata().T, sitk.GetArrayFromImage(result.to_simpleitk()))
    assert result.model.digest == hashlib.sha256(phantom_model.read_bytes()).hexdigest()
    for organ, true in zip(result.organs, measure_organs(SCAN, TRUTH), strict=True):
        assert (organ.organ, organ.volume_ml) == (true.organ, pytest.approx(true.volume_ml, rel=0.15))


def test_a_model_and_its_result_cross_a_process_pool(model, result):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        remote = pool.apply(model.run, (SCAN,))
    assert np.array_equal(remote.mask.voxels, result.mask.voxels)
    assert (remote.organs, remote.model) == (result.organs, result.model)


@pytest.mark.parametrize("order", ORDERS[::13])
def test_the_most_probable_label_is_the_masks(model, order):
    result = model.run(reordered(SCAN, order))
    organs = np.stack([result.to_nibabel(probabilities_of=name).get_fdata().T for name in NAMES.values()])
    assert 0 <= organs.min() <= organs.sum(axis=0).max() <= 1 + 1e-5
    best = np.concatenate([1 - organs.sum(axis=0, keepdims=True), organs]).argmax(axis=0)
    assert np.mean(best != result.mask.voxels) < 1e-5
    with pytest.raises(InputError, match="choose from liver"):
        result.probabilities("heart")


def test_overlapping_labels_do_not_compete_and_what_was_cropped_away_is_background():
    weights = [np.eye(4, 2, -1, np.float32)] * 3
    found = Scores(np.full((2, 2, 2, 2), np.log(3), np.float32), weights, overlap=True).probabilities(1)
    np.testing.assert_allclose(found, np.pad(np.full((2, 2, 2), 0.75), 1), atol=1e-6)


def test_one_prediction_can_be_finished_under_several_rules(model, result):
    segmenter = Segmenter(model.spec, model.logits)
    image, prepared = segmenter.prepare([SCAN])
    margins = segmenter.predict(image)
    labels = tuple(msgspec.structs.replace(label, min_ml=1e6) for label in model.spec.labels)
    strict = replace(segmenter, spec=msgspec.structs.replace(model.spec, labels=labels))
    assert [finding.code for finding in strict.finish(margins.copy(), prepared).findings] == ["nothing_found"]
    assert np.array_equal(segmenter.finish(margins, prepared).mask.voxels, result.mask.voxels)


def test_the_table_gives_each_organ_its_own_findings_and_the_scans(model, result, tmp_path):
    noted = model.run(SCAN.noting(GAP)).noting(UNSURE)
    write_volumes({"a": noted}, tmp_path / "x.csv")
    expected = dict.fromkeys(NAMES.values(), "slice_gap") | {"spleen": "slice_gap low_quality"}
    assert {row["organ"]: row["findings"] for row in rows(tmp_path / "x.csv")} == expected
    assert draw_preview(SCAN, noted.mask).height > draw_preview(SCAN, result.mask).height


@pytest.mark.parametrize(
    ("write", "keyword"), [(write_seg, "ImageComments"), (write_rtstruct, "StructureSetDescription")]
)
def test_findings_and_the_model_reach_dicom(model, study_with_a_gap, tmp_path, write, keyword):
    result = model.run(study_with_a_gap)
    write(result, tmp_path / "gap.dcm")
    assert dcmread(tmp_path / "gap.dcm").SeriesDescription.endswith("has warnings, check it")
    write(result.noting(UNSURE), tmp_path / "both.dcm")
    written = dcmread(tmp_path / "both.dcm")
    codes, made_by, *_, sentences = written.get(keyword).splitlines()
    assert codes == "Findings: slice_gap low_quality" + " irregular_seg" * (write is write_seg)
    assert made_by == f"Model: phantom.onnx {result.model.digest[:12]}"
    assert UNSURE.sentence in sentences and written.SeriesDescription.endswith("model unsure, check it")


def test_a_finding_of_the_writer_reaches_the_table_and_every_call_of_a_loop(model, study_with_a_gap, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        for _ in range(2):
            segment(study_with_a_gap, model, tmp_path / "x.nii", volumes=tmp_path / "x.csv")
    assert [warning.filename for warning in caught] == [__file__] * 4
    assert {row["findings"] for row in rows(tmp_path / "x.csv")} == {"slice_gap regridded"}


@pytest.mark.parametrize("name", ["x.nii.gz", "x.nrrd", "x.mha"])
def test_findings_and_the_model_reach_a_label_map(model, study_with_a_gap, tmp_path, name):
    with pytest.warns(UserWarning):
        segment(study_with_a_gap, model, tmp_path / name)
    image = sitk.ReadImage(tmp_path / name)
    if name == "x.nii.gz":
        notes = dict(one.content.decode().split("=") for one in nib.load(tmp_path / name).header.extensions[1:])
    else:
        notes = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys() if key.startswith("sgunet")}
    assert notes == {"sgunet_findings": "slice_gap regridded", "sgunet_model": str(model.identity)}


def test_a_mask_that_has_lost_its_names_still_gets_its_rows():
    named, unnamed = (measure_organs(SCAN, mask) for mask in (TRUTH, replace(TRUTH, names={})))
    assert unnamed == [replace(organ, organ=f"label_{organ.label}", length_mm=None) for organ in named]


def test_a_device_that_the_open_model_lacks_is_refused(model):
    with pytest.raises(InputError, match="opened on cpu"):
        segment(SCAN, model, device="cuda")


def test_calls_leave_blas_and_the_garbage_collector_as_they_were(model, tmp_path):
    write_series(SCAN, tmp_path / "study")
    gc.unfreeze()
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        before = {library["filepath"]: library["num_threads"] for library in threadpool_info()}
        list(pool.map(model.run, [SCAN] * 12))
        assert before == {library["filepath"]: library["num_threads"] for library in threadpool_info()}
    segment(tmp_path / "study", model, tmp_path / "x.dcm")
    assert gc.isenabled() and not gc.get_freeze_count()


def test_a_model_file_is_refused_for_its_real_cause(phantom_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(phantom_model), "split.onnx", save_as_external_data=True, location="weights")
    with pytest.raises(InputError, match="split.onnx: .*external data"):
        Model("split.onnx")
    (tmp_path / "latin.onnx").write_bytes(phantom_model.read_bytes().replace(b'"liver"', b'"l\xefver"'))
    with pytest.raises(InputError, match="latin.onnx: .*not UTF-8"):
        Model("latin.onnx")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads its size from /proc")
def test_too_little_memory_for_the_network_is_named(phantom_model):
    script = """
import resource, sys, numpy, sgunet_plugin
from sgunet_plugin.errors import exit_with_one_line
model, tile = sgunet_plugin.Model(sys.argv[1], 1), numpy.zeros((1, 1, 256, 512, 512), "f")
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**24,) * 2)
with exit_with_one_line():
    model.logits(tile)
"""
    done = subprocess.run([sys.executable, "-c", script, phantom_model], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: there is too little memory")
