import json
import os
import re
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
from dicom_files import write_series
from PIL import Image
from test_cohort import SCANS, fill, table

from sgunet_plugin.cohort.pictures import draw_pictures
from sgunet_plugin.cohort.run import segment_cohort
from sgunet_plugin.cohort.unusual import review
from sgunet_plugin.cohort.verdicts import read_verdicts
from sgunet_plugin.datasets.phantoms import make_phantom
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.io import read_mask, write_volume
from sgunet_plugin.imaging.nifti import from_nibabel, to_nibabel
from sgunet_plugin.inference.result import Result
from sgunet_plugin.reports.measurements import OrganMeasurement, Status
from sgunet_plugin.reports.record import Record

MARKUP = '<!--<script><img src=x onerror="document.title=1">&amp;'


def record(liver_ml, modality="CT", findings=(), **liver):
    organs = [OrganMeasurement(1, "liver", liver_ml, **liver), OrganMeasurement(2, "spleen", 200)]
    return Record(modality=modality, organs=[*organs, OrganMeasurement(3, "tumour")], findings=[*findings])


def test_without_quality_missing_and_odd_organs_come_first_but_a_cut_off_one_may_be_small():
    records = {f"usual{index}": record(1400 + 40 * index) for index in range(8)}
    records |= {"cut": record(300, cut_off=True), "cut but huge": record(4000, cut_off=True), "small": record(700)}
    records |= {"absent": record(0), "outside": record(None, status=Status.OUTSIDE), "MR": record(500, "MR")}
    records["gap"] = record(1500, findings=[Finding(Code.SLICE_GAP, "slices may be missing")])
    reviews = review(records)
    assert [(one.name, one.judgements[0].remark) for one in reviews if one.is_unusual] == [
        ("absent", "not found"),
        ("cut but huge", "2.6× the median"),
        ("small", "0.46× the median"),
        ("gap", ""),
    ]
    assert [one.is_unusual for one in reviews] == [True] * 4 + [False] * 11


def test_the_lowest_quality_comes_first():
    records = {"plain": record(1500), "good": record(600, quality=0.9), "poor": record(1500, quality=0.4)}
    assert [one.name for one in review(records | {"empty": record(0)})] == ["empty", "poor", "good", "plain"]


@pytest.mark.parametrize("order", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]], [[1, -1], [2, -1], [0, 1]]])
def test_slices_are_shown_as_radiologists_view_them_in_any_voxel_order(tmp_path, order):
    scan, mask = (from_nibabel(to_nibabel(volume).as_reoriented(order)) for volume in make_phantom(3))
    slices = draw_pictures(Result(mask, scan), tmp_path)
    outlines = np.array(Image.open(tmp_path / f"{slices['stem']}-outlines.png"))
    outlines = outlines.reshape(slices["count"], -1, outlines.shape[1])
    shown = np.array([np.argwhere(outlines == label).mean(axis=0) for label in range(1, 5)])
    ras = [mask.grid.affine[:3] @ [*np.argwhere(mask.voxels == label).mean(axis=0), 1] for label in range(1, 5)]
    assert slices["sides"] == "RLAP"
    assert all(np.corrcoef(shown[:, axis], np.array(ras)[:, 2 - axis])[0, 1] < -0.95 for axis in range(3))


def data_of(page):
    return json.loads(re.search('application/json">(.*?)</script>', page.read_text("utf-8"))[1])["cases"]


def test_no_name_reaches_the_page_or_its_pictures_without_identifiers(tmp_path, phantom_model):
    scans, out = tmp_path / "Doe scans", tmp_path / "Doe masks"
    write_volume(SCANS[0], scans / os.fsdecode(b"Doe \xe9.nii.gz"))
    write_series(SCANS[1], scans / "Doe B")
    (scans / "Doe C.nii").touch()
    (out / ".sgunet").mkdir(parents=True)
    (out / "Doe B.nii.gz").write_text("in the way")
    page = segment_cohort(scans, out, phantom_model, identifiers=True).page
    assert "Doe \udce9" in [case["name"] for case in data_of(page)] and "PHANTOM-ID" in page.read_text("utf-8")
    segment_cohort(scans, out, phantom_model)
    assert sorted(case["number"] for case in data_of(page)) == [1, 2, 3]
    for path in [page, *(out / "review").iterdir()]:
        assert not re.search(b"Doe[ _%]|PHANTOM-ID", path.name.encode() + path.read_bytes())


def test_a_verdict_reaches_the_tables_until_its_mask_changes(tmp_path, phantom_model):
    fill(tmp_path / "scans", 2)
    out = tmp_path / "out"
    arguments = tmp_path / "scans", out, phantom_model
    lines = [f"{case['number']},rejected,{case['mask']}" for case in data_of(segment_cohort(*arguments).page)]
    (out / "verdicts.csv").write_text("\n".join(["case_number,verdict,mask_id", *lines]))
    segment_cohort(*arguments, format="nrrd")
    assert {row["verdict"] for row in table(out) + table(out, "volumes_wide.csv")} == {"rejected"}
    mask = read_mask(out / "case.1.nrrd")
    write_volume(replace(mask, voxels=mask.voxels.clip(0, 3)), out / "case.1.nrrd")
    assert "case 2 are left out" in segment_cohort(*arguments, format="nrrd").warnings[0]
    assert [row["verdict"] for row in table(out, "volumes_wide.csv")] == ["rejected", ""]


@pytest.mark.parametrize(
    "text, outcome",
    [
        (
            "\ufeffcase_number;verdict;mask_id\r\n1;Accepted ;m1\r\n;;\r\n2,0;REJECT;\r\n3;;m3",
            {1: "accepted", 2: "rejected"},
        ),
        ('My review\n\n"Note","Verdict","Case number"\n"a, b",rejected,03', {3: "rejected"}),
        ("case_number,verdict\n1,accepted\n2,maybe", "line 3: the verdict 'maybe'"),
        ("case_number,verdict\n1,accepted\n1,rejected", "line 3: case 1 is both"),
        ("case_number,verdict\n1.5,accepted", "line 2: '1.5' is not a case number"),
        ("1,accepted", "no row names the columns"),
    ],
)
def test_verdicts_as_spreadsheets_save_them(tmp_path, text, outcome):
    (tmp_path / "verdicts.csv").write_bytes(text.encode())
    verdicts = read_verdicts(tmp_path, {1: "m1", 2: "m2", 3: "m3"}, [], failures := [])
    assert (verdicts, failures) == (outcome, []) if isinstance(outcome, dict) else outcome in failures[0]


def test_the_newest_file_of_verdicts_has_the_last_word(tmp_path):
    (tmp_path / "verdicts.csv").write_text("case_number,verdict\n1,accepted\n2,accepted")
    os.utime(tmp_path / "verdicts.csv", (0, 0))
    (tmp_path / "verdicts (1).csv").write_text("case_number,verdict\n1,\n2,rejected")
    assert read_verdicts(tmp_path, {1: "", 2: ""}, warnings := [], []) == {1: "accepted", 2: "rejected"}
    assert "case 2 overrule" in warnings[0]


@pytest.fixture
def chromium(tmp_path):
    from selenium import webdriver

    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    flags = "headless disable-gpu disable-quic disable-background-networking disable-component-update disable-sync"
    for flag in flags.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path / "out")})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        opened.set_window_size(1500, 1000)
        yield opened


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.full
def test_a_review_in_chromium_from_the_keyboard_to_the_table(chromium, tmp_path, phantom_model):
    from selenium.webdriver import ActionChains, Keys

    scans, out = tmp_path / "scans", tmp_path / "out"
    for scan, name in zip(SCANS, ["a", "b", "c", MARKUP], strict=True):
        write_volume(scan, scans / f"{name}.nii.gz")
    scan, truth = make_phantom(5)
    scan.voxels[truth.voxels == 3] = 30
    write_volume(scan, scans / "z one kidney.nii.gz")
    (scans / "zz bad.nii").touch()

    def shown(selector):
        return [e.text for e in chromium.find_elements("css selector", selector) if e.is_displayed()]

    def press(*keys):
        ActionChains(chromium).send_keys(*keys).perform()
        return chromium.find_element("tag name", "main").screenshot_as_png

    chromium.get(segment_cohort(scans, out, phantom_model).page.as_uri())
    wait_for(lambda: chromium.execute_script("return canvas.width > 300 && planes.naturalWidth"))
    assert chromium.title == "SGU-Net: 5 segmented, 1 flagged, 1 failed"
    assert shown("h2") == ["Case 5"] and shown("tr.flag th") == ["left kidney"] and shown("#cases .failed")
    first = press("x")
    assert press(Keys.DOWN) != first == press(Keys.UP) != press("o")
    press("o", "r", "a", "r", Keys.LEFT, "c")
    assert shown("#progress") == ["2 of 5 reviewed, 2 not saved"]
    chromium.refresh()
    assert shown("#cases .rejected") == ["Case 5 · ✗"] and len(shown("#cases .accepted")) == 1
    press("s")
    wait_for((out / "verdicts.csv").exists)
    segment_cohort(scans, out, phantom_model, identifiers=True)
    verdicts = {row["case"]: row["verdict"] for row in table(out) if row["verdict"]}
    assert verdicts.pop("z one kidney") == "rejected" and list(verdicts.values()) == ["accepted"]
    chromium.refresh()
    assert shown("#progress") == ["2 of 5 reviewed"] and any(MARKUP in text for text in shown("#cases option"))
    press(*[Keys.RIGHT] * 6)
    assert "empty" in shown("#findings")[0] and chromium.get_log("browser") == []
    chromium.set_window_size(500, 800)
    chromium.get(shutil.copy(out / "index.html", tmp_path / "alone.html").as_uri())
    wait_for(lambda: shown("#missing"))
    assert chromium.execute_script("return document.documentElement.scrollWidth <= innerWidth")
