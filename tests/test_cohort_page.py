import os
import shutil

import pytest

from sgunet_plugin.cohort.receipts import Case
from sgunet_plugin.cohort.run import segment_cohort
from sgunet_plugin.cohort.unusual import review
from sgunet_plugin.datasets.phantoms import make_phantom
from sgunet_plugin.findings import Code, Finding
from sgunet_plugin.imaging.io import write_volume
from sgunet_plugin.reports.measurements import OrganMeasurement

MARKUP = '<img src=x onerror="document.title=1">&amp;'


def case(name, liver_ml, cut_off=False, modality="CT", findings=()):
    organs = [OrganMeasurement(1, "liver", liver_ml, None, cut_off), OrganMeasurement(2, "spleen", 200)]
    organs.append(OrganMeasurement(3, "tumour"))
    return Case(name=name, source="", modality=modality, mask="", mask_digest="", organs=organs, findings=[*findings])


def test_missing_and_odd_organs_come_first_but_a_cut_off_one_may_be_small():
    cases = [case(f"usual{index}", 1400 + 40 * index) for index in range(8)]
    cases += [case("cut", 300, True), case("cut but huge", 4000, True), case("small", 700), case("absent", 0)]
    cases += [
        case("gap", 1500, findings=[Finding(Code.SLICE_GAP, "slices may be missing")]),
        case("other modality", 500, modality="MR"),
    ]
    reviews = review(cases)
    unusual = [(one.case.name, one.judgements[0].remark) for one in reviews if one.is_unusual]
    assert unusual == [
        ("absent", "not found"),
        ("cut but huge", "2.6× the median"),
        ("small", "0.46× the median"),
        ("gap", ""),
    ]
    assert [one.is_unusual for one in reviews] == [True] * 4 + [False] * 10


@pytest.fixture(scope="module")
def page(tmp_path_factory, phantom_model):
    scans = tmp_path_factory.mktemp("scans")
    for seed, name in enumerate(["a", "b", MARKUP, os.fsdecode(b"latin\xe9")]):
        write_volume(make_phantom(seed)[0], scans / f"{name}.nii.gz")
    scan, truth = make_phantom(5)
    scan.voxels[truth.voxels == 3] = 30
    write_volume(scan, scans / "z one kidney.nii.gz")
    (scans / f"bad {MARKUP}.nii").touch()
    page = segment_cohort(scans, tmp_path_factory.mktemp("out"), phantom_model).page
    return shutil.copy(page, tmp_path_factory.mktemp("alone") / "page.html")


def test_the_page_holds_its_pictures_and_keeps_names_as_text(page):
    text = page.read_text(encoding="utf-8")
    assert text.count('src="data:image/jpeg;base64,') == text.count("<img") == 5
    assert text.index("<h2>z one kidney") < text.index("<h2>a<") and "latin\\udce9" in text


@pytest.mark.full
def test_the_page_in_chromium(page, tmp_path):
    from selenium import webdriver

    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    flags = "headless disable-gpu disable-quic disable-background-networking disable-component-update disable-sync"
    for flag in flags.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:

        def shown(selector):
            return [e.text for e in chromium.find_elements("css selector", selector) if e.is_displayed()]

        chromium.set_window_size(1500, 1400)
        chromium.get(page.as_uri())
        chromium.save_screenshot(tmp_path / "page.png")
        assert chromium.title == "SGU-Net: 5 segmented, 1 unusual, 1 failed"
        assert shown("article h2")[0] == "z one kidney" and MARKUP in shown("article h2")
        assert shown("tr.flag") == ["left kidney 0 not found"] and f"bad {MARKUP}.nii" in shown("#failures li")[0]
        decode = "return Promise.all([...document.images].map(i => i.decode().then(() => i.naturalWidth)))"
        assert chromium.execute_script(decode) == [1212] * 5
        assert chromium.get_log("browser") == []
        chromium.find_element("id", "only-unusual").click()
        assert shown("article h2") == ["z one kidney"]
        chromium.set_window_size(500, 800)
        assert chromium.execute_script("return document.documentElement.scrollWidth <= innerWidth")
