"""One HTML file, with no script and nothing to fetch, from which a person checks a whole cohort."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import jinja2
from PIL import Image

from sgunet_plugin.cohort.receipts import Case, Receipts
from sgunet_plugin.cohort.unusual import review
from sgunet_plugin.files import atomic_output
from sgunet_plugin.imaging.organs import colour


def write_page(cases: Sequence[Case], failures: Sequence[str], receipts: Receipts, path: Path) -> None:
    """The page is streamed, so only one preview is in memory at a time."""

    def preview(case: Case) -> tuple[str, int, int]:
        with Image.open(receipts.preview(case.name)) as picture:
            return b64encode(receipts.preview(case.name).read_bytes()).decode(), *picture.size

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sgunet_plugin.cohort", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").stream(
        reviews=review(cases), failures=failures, preview=preview, colour=colour
    )
    with atomic_output(path) as partial:
        page.dump(str(partial), "utf-8", "backslashreplace")
