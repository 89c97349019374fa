import csv
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from voxel_orders import ORDERS, reordered

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.imaging.itk import to_simpleitk
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.reports.measurements import OrganMeasurement, measure_organs
from sgunet_plugin.reports.table import write_volumes

SCAN, MASK = make_phantom()


@given(st.sampled_from(ORDERS), st.sampled_from(ORDERS))
def test_agrees_with_itk_in_any_voxel_order(scan_order, mask_order):
    scan = replace(SCAN, slope=0.5, intercept=-20)
    expected = sitk.LabelIntensityStatisticsImageFilter()
    expected.Execute(to_simpleitk(MASK), to_simpleitk(scan))
    organs = measure_organs(reordered(scan, scan_order), reordered(MASK, mask_order))
    assert {organ.label: organ.organ for organ in organs} == MASK.names
    for organ in organs:
        assert organ.volume_ml == pytest.approx(expected.GetPhysicalSize(organ.label) / 1000)
        assert organ.mean_intensity == pytest.approx(expected.GetMean(organ.label))
        assert not organ.cut_off


@pytest.mark.parametrize("voxel", [(0, 5, 5), (-1, 5, 5), (5, 0, 5), (5, -1, 5), (5, 5, 0), (5, 5, -1)])
def test_each_face_of_the_scan_cuts_off(voxel):
    voxels = MASK.voxels.copy()
    voxels[voxel] = 2
    assert [organ.label for organ in measure_organs(SCAN, replace(MASK, voxels=voxels)) if organ.cut_off] == [2]


def test_uneven_gaps_nan_voxels_and_absent_organs():
    # Slices at 0, 10, 20, 50 and 80 mm: the second is 10 mm thick and the third 20 mm.
    grid = replace(phantom_grid((5, 4, 4), (20, 10, 10)), slice_positions=np.array([0, 0.5, 1, 2.5, 4]))
    values, labels = np.full(grid.shape, np.nan, np.float32), np.zeros(grid.shape, np.uint8)
    labels[1:3, 1, 1:3], labels[3, 2, 2] = 1, 2
    values[1:3, 1, 1] = 30, 60
    mask = Volume(labels, grid, names={0: "background", 1: "liver", 2: "spleen", 3: "pancreas"})
    liver, spleen, pancreas = measure_organs(Volume(values, grid), mask)
    assert (liver.volume_ml, liver.mean_intensity) == pytest.approx((6, 50))
    assert (spleen.volume_ml, spleen.mean_intensity) == (pytest.approx(3), None)
    assert not pancreas.volume_ml


def test_no_copy_of_the_scan_is_made():
    scan, mask = make_phantom(grid=phantom_grid((60, 256, 256), (3, 1.25, 1.25)))
    tracemalloc.start()
    measure_organs(scan, mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scan.voxels.nbytes / 2


def test_the_table_keeps_text_as_text_and_numbers_as_numbers(tmp_path):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "＝1"]
    cases = {name: [OrganMeasurement(1, name, 12.34567, -80.5, True)] for name in formulas}
    cases['é, "b"\nc'] = [OrganMeasurement(5, "pancreas")]
    write_volumes(cases, tmp_path / "volumes.csv")
    with (tmp_path / "volumes.csv").open(encoding="utf-8", newline="") as file:
        header, *rows, last = csv.reader(file)
    assert header[:7] == ["case", "label", "organ", "volume_ml", "mean_intensity", "cut_off", "warnings"]
    assert [row[:6] for row in rows] == [[f"'{name}", "1", f"'{name}", "12.346", "-80.5", "True"] for name in formulas]
    assert last[:6] == ['é, "b"\nc', "5", "pancreas", "0.0", "", "False"]
