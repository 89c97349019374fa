"""Reading a small CSV that a person may have typed, or saved from a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sgunet_plugin.errors import InputError


@contextmanager
def sheet(file: Path, *required: str) -> Iterator[Iterator[dict[str, str]]]:
    """Its rows, by their columns' names in small letters alone. A `csv.Error` raised inside is blamed on its line."""
    text = file.read_text("utf-8-sig", "replace")  # columns that we do not read may be in any encoding
    named = "".join(f"(?=.*{name.replace('_', '[ _]?')})" for name in required)
    if not (header := re.search(f"(?im)^{named}.*[,;\t].*$", text)):
        raise InputError(f"no row names the columns {' and '.join(required)}; add one, and save it as CSV UTF-8")
    rows = csv.reader(io.StringIO(text[header.start() :]), delimiter=max(",;\t", key=header[0].count), strict=True)
    try:
        columns = [re.sub("[^a-z]", "", name.lower()) for name in next(rows)]
        if any(columns.count(name.replace("_", "")) != 1 for name in required):
            raise csv.Error(f"it must name the columns {' and '.join(required)} once each")
        yield (dict(zip(columns, map(str.strip, row), strict=False)) for row in rows)
    except csv.Error as error:
        line = text.count("\n", 0, header.start()) + rows.line_num
        raise InputError(f"line {line}: {error}; correct that line") from None
