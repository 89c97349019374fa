"""How long a large cohort's page takes to open in Chromium, and a picture of a small cohort's.

python benchmarks/review_page.py SCANS [--model ct] [--cases 2000] [--picture docs/review.png]

SCANS is a folder of a few scans, whose results are repeated. It needs selenium, chromium and chromedriver.
"""

import argparse
import os
import shutil
import tempfile
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import median

from selenium import webdriver

from sgunet_plugin.cohort.page import write_page
from sgunet_plugin.cohort.receipts import Receipts
from sgunet_plugin.cohort.run import segment_cohort

FLAGS = "headless disable-gpu disable-quic disable-background-networking disable-component-update disable-sync"
#: The milliseconds from the start of navigation to the frame after the first slice is drawn.
WAIT_FOR_A_SLICE = """
const wait = () => requestAnimationFrame(canvas.width > 300 ? () => arguments[0](performance.now()) : wait);
wait();
"""
RUNS = 5


def write_large_page(output: Path, count: int) -> Path:
    receipts = Receipts(output)
    found = [case for name in receipts.names() for case in receipts.read(name).cases.values()]
    cases = dict(zip(map(str, range(1, count + 1)), cycle(found), strict=False))
    records = {name: replace(case.record, extra={"case_number": name, "verdict": ""}) for name, case in cases.items()}
    write_page(records, cases, False, page := output / "large.html")
    return page


def open_chromium() -> webdriver.Chrome:
    options = webdriver.ChromeOptions()
    options.binary_location, driver = shutil.which("chromium") or "", shutil.which("chromedriver")
    if not (options.binary_location and driver):
        raise SystemExit("install chromium and chromedriver")
    for flag in FLAGS.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def seconds_to_open(browser: webdriver.Chrome, page: Path) -> float:
    browser.get("about:blank")
    browser.get(page.as_uri())
    return browser.execute_async_script(WAIT_FOR_A_SLICE) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--picture", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small = segment_cohort(options.scans, folder, options.model).page
        large = write_large_page(Path(folder), options.cases)
        with open_chromium() as browser:
            browser.set_window_size(1400, 830)
            times = [seconds_to_open(browser, large) for _ in range(RUNS)]
            size = large.stat().st_size / 1e6
            print(f"{options.cases} cases: {size:.1f} MB, opened in {median(times):.2f} s (at worst {max(times):.2f})")
            if options.picture:
                seconds_to_open(browser, small)
                browser.save_screenshot(options.picture)


if __name__ == "__main__":
    main()
