"""An organ includes the tumours and vessels in it, unless they are outputs."""

import json

import numpy as np
import pytest
from voxel_orders import ORDERS, reordered

from sgunet_plugin.datasets.phantoms import phantom_grid
from sgunet_plugin.datasets.selection import select
from sgunet_plugin.datasets.survey import read_case
from sgunet_plugin.imaging.geometry import on_grid
from sgunet_plugin.imaging.io import write_volume
from sgunet_plugin.imaging.volume import Volume

GRID = phantom_grid((8, 20, 30), (5.0, 2.0, 3.0))
FIRST, SECOND = np.s_[1:7, 2:12, 2:12], np.s_[1:7, 2:12, 18:28]
IN_FIRST, ON_SECOND, APART = np.s_[3:5, 4:6, 4:6], np.s_[2:5, 10:14, 20:24], np.s_[3:5, 16:18, 2:4]
THROUGH_FIRST = np.s_[:, 8:10, 8:10]


def read(folder, names, parts, outputs, order=ORDERS[0]):
    """The outputs of a case in which `parts` are label 3, and FIRST and SECOND labels 1 and 2 if those are named."""
    labels = np.zeros(GRID.shape, np.uint8)
    labels[FIRST], labels[SECOND] = 1, 2 * bool(names[1])
    for part in parts:
        labels[part] = 3
    for name in ("imagesTr/a_0000.nii", "labelsTr/a.nii"):
        write_volume(reordered(Volume(labels, GRID), order), folder / name)
    description = {"channel_names": {"0": "CT"}, "labels": {name: n for n, name in enumerate(names, 1) if name}}
    (folder / "dataset.json").write_text(json.dumps(description))
    (case,) = select([folder], "all", {name: [name] for name in outputs}).train
    return on_grid(read_case(case)[1], GRID).voxels


@pytest.mark.parametrize("name", ["tumour", "Cancer", "livertumor01", "hepatic cysts", "Liver_Metastases"])
def test_the_only_organ_gets_all_its_lesions_unless_they_are_outputs(name, tmp_path):
    names, parts = ["liver", "", name], [IN_FIRST, APART]
    whole, both = read(tmp_path, names, parts, ["liver"]), read(tmp_path, names, parts, ["liver", name])
    assert whole[FIRST].all() and whole[APART].all() and (both[IN_FIRST] == 2).all()
    assert np.array_equal(whole > 0, both > 0)


def test_a_lesion_that_names_no_side_or_organ_joins_the_one_that_it_lies_in(tmp_path):
    for names in (["right_kidney", "left_kidney", "renal tumour"], ["liver", "spleen", "tumour"]):
        found = read(tmp_path, names, [IN_FIRST, ON_SECOND, APART], names[:2])
        assert (found[FIRST] == 1).all() and (found[ON_SECOND] == 2).all() and not found[APART].any()
        assert not read(tmp_path, names, [ON_SECOND], names[:1])[ON_SECOND].any()


@pytest.mark.parametrize("order", ORDERS[::13])
def test_a_vessel_joins_an_organ_only_where_it_runs_through_it(order, tmp_path):
    found = read(tmp_path, ["liver", "spleen", "portal_vein"], [THROUGH_FIRST, ON_SECOND], ["liver", "spleen"], order)
    assert (found[FIRST] == 1).all() and not found[[0, -1]].any() and not found[ON_SECOND].any()


@pytest.mark.parametrize(
    "names", [("myocardium", "", "cavity"), ("kidney without tumour", "", "tumour"), ("jaw", "", "masseter")]
)
def test_other_holes_are_meant(names, tmp_path):
    assert not read(tmp_path, names, [IN_FIRST], names[:1])[IN_FIRST].any()
