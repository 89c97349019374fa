import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from voxel_orders import ORDERS, reordered

from sgunet_plugin.cli import main
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.errors import InputError
from sgunet_plugin.evaluation.metrics import METRICS
from sgunet_plugin.evaluation.pairing import parse_pairs
from sgunet_plugin.imaging.io import write_volume

SCAN, MASK = make_phantom()
UNNAMED = replace(MASK, names={})
RENUMBERED = replace(
    MASK,
    voxels=np.array([0, 5, 2, 3, 1], np.uint8)[MASK.voxels],
    names={1: "Spleen", 2: "kidney_right", 3: "Kidney (L)", 5: "liver", 6: "stomach"},
)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(files):
        for name, volume in files.items():
            write_volume(volume, Path(name))

    return run


@pytest.fixture
def evaluate(capsys):
    """The Dice of each case and label, and the notes."""

    def run(*arguments):
        main(["evaluate", *arguments, "--json"])
        out, notes = capsys.readouterr()
        cases = json.loads(out)["cases"]
        return {case: {int(k): v["dice"] for k, v in organs.items()} for case, organs in cases.items()}, notes

    return run


def all_right(*labels):
    return dict.fromkeys(labels or (1, 2, 3, 4), 1)


def test_the_command_prints_json_and_refuses_in_one_line(write, sgunet, refused):
    write({"p/a.nii.gz": MASK, "r/a.nii.gz": make_phantom(1)[1]})
    result = sgunet("evaluate", "p", "r", "--json")
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert report == {"cases": {"a": report["mean"]}, "mean": report["mean"]}
    assert list(report["mean"]) == ["1", "2", "3", "4"] and tuple(report["mean"]["1"]) == METRICS
    write({"r/b.nii.gz": MASK})
    assert "no prediction for b" in refused("evaluate", "p", "r")


def test_names_pair_labels_across_numbers_spellings_formats_and_voxel_orders(write, evaluate):
    write({"p.nii.gz": MASK, "r.nrrd": reordered(RENUMBERED, ORDERS[29])})
    dice, notes = evaluate("p.nii.gz", "r.nrrd")
    assert dice == {"r": all_right()}
    assert "stomach" in notes


def test_labels_option_overrides_names(write, evaluate):
    write({"p.nii": MASK, "r.nii": RENUMBERED})
    assert evaluate("p.nii", "r.nii", "--labels", "1:5,2:3,9:9") == ({"r": {1: 1, 2: 0, 9: None}}, "")


def test_by_number_a_label_on_either_side_is_scored(write, evaluate):
    write({"p.nii": MASK, "r.nii": replace(RENUMBERED, names={})})
    dice, notes = evaluate("p.nii", "r.nii")
    assert dice == {"r": {1: 0, 2: 1, 3: 1, 4: 0, 5: 0}}
    assert "by number" in notes


def test_a_datasets_labels_are_named_by_its_description(write, evaluate):
    write({"p/a_0000.nii.gz": MASK, "set/labelsTs/a.nii.gz": replace(RENUMBERED, names={})})
    labels = {"background": 0, "liver": "5", "spleen": 1, "kidneys": [2, 3]}
    Path("set/dataset.json").write_text(json.dumps({"labels": labels}), encoding="utf-8-sig")
    assert evaluate("p", "set/labelsTs")[0] == {"a": all_right(1, 4)}
    Path("set/dataset.json").write_text("[")
    with pytest.raises(SystemExit, match="dataset.json has no readable table"):
        evaluate("p", "set/labelsTs")


def test_folders_pair_by_case_name(write, evaluate):
    write(dict.fromkeys(["p/a.1_0000.nii.gz", "p/é b.NII", "p/c_0000.mha", "p/spare.nii"], UNNAMED))
    write(dict.fromkeys(["r/a.1.nii.gz", "r/é b.nii.gz", "r/c_0000.nii"], UNNAMED))
    Path("r/._a.1.nii.gz").write_bytes(b"not a mask")
    dice, notes = evaluate("p", "r")
    assert dice == dict.fromkeys(["a.1", "c_0000", "é b"], all_right())
    assert "spare" in notes


def test_by_slice_option(write, evaluate):
    voxels = MASK.voxels.copy()
    slices = np.flatnonzero((voxels == 1).any(axis=(1, 2)))
    voxels[slices[-1]] = 0
    write({"p.nii": replace(MASK, voxels=voxels), "r.nii": MASK})
    assert evaluate("p.nii", "r.nii", "--by-slice")[0]["r"][1] == pytest.approx(1 - 1 / len(slices))


def test_the_table_shows_every_case(write, capsys):
    empty = replace(UNNAMED, voxels=np.zeros_like(MASK.voxels))
    write({"p/a.nii": MASK, "r/a.nii": MASK, "p/b.nii": empty, "r/b.nii": empty})
    main(["evaluate", "p", "r"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[:4] == ["a", "1", "liver", "1.0000"]
    assert lines[5].endswith("both masks are empty") and lines[-1].endswith("1 of 2 cases")


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({}, "p r/a.nii", "a file and a folder"),
        ({}, "p nowhere", "nowhere: no such file"),
        ({}, "p .", "no masks there"),
        ({}, "p r --labels 1:2,1:3", "appears twice"),
        ({"p/a.nii.gz": MASK}, "p r", "are the same case"),
        ({"p/b_0000.nii": MASK, "r/b_0000.nii": MASK, "r/b.nii": MASK}, "p r", "no prediction for b;"),
        ({"p/a.nii": SCAN}, "p r", "not whole label numbers"),
        ({"p/a.nii": replace(SCAN, voxels=SCAN.voxels + 1100)}, "p r", "neither is a scan"),
        ({"p/a.nii": make_phantom(grid=phantom_grid(spacing=(5, 4, 4)))[1]}, "p r", "a.nii: the grids differ"),
        ({"p/a.nii": replace(MASK, names={1: "Leber"})}, "p r", "no label name is on both sides"),
        ({"p/a.nii": replace(MASK, names={1: "liver", 2: "Liver"})}, "p r", "both called"),
        ({"p/b.nii": RENUMBERED, "r/b.nii": MASK}, "p r", "in an earlier case"),
    ],
)
def test_refusals(write, capsys, files, arguments, message):
    write({"p/a.nii": MASK, "r/a.nii": MASK} | files)
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", *arguments.split()])
    assert capsys.readouterr() == ("", "")


@given(st.dictionaries(st.integers(1, 65535), st.integers(1, 65535), min_size=1), st.sampled_from([",", " , "]))
def test_pairs_round_trip(pairs, separator):
    assert parse_pairs(separator.join(f"{one}:{other}" for one, other in pairs.items())) == pairs


@pytest.mark.parametrize("text", ["", "1", "1:", "0:1", "-1:2", "1:2:3", "1:2,", "liver:1", "²:1", "1:" + "9" * 9])
def test_malformed_pairs(text):
    with pytest.raises(InputError, match="is not PRED:REF"):
        parse_pairs(text)
