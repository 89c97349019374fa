"""Reading the verdicts that the page saves, which a person may since have edited in a spreadsheet."""

import csv
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from sgunet_plugin.cohort.sheets import sheet
from sgunet_plugin.errors import InputError, blaming

VERDICTS = {"accept": "accepted", "accepted": "accepted", "reject": "rejected", "rejected": "rejected"}
#: A browser calls a second download `verdicts (1).csv`.
FILE_NAME = re.compile(r"(?is)verdicts.*\.csv")


def read_verdicts(
    output: Path, mask_ids: Mapping[int, str], warnings: list[str], failures: list[str]
) -> dict[int, str]:
    """By case number, for the masks as they now are. The newest file has the last word."""
    files = [path for path in output.iterdir() if FILE_NAME.fullmatch(path.name) and path.is_file()]
    verdicts: dict[int, str] = {}
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns):
        try:
            with blaming(file):
                rows = list(_read(file))
        except (InputError, OSError) as error:
            failures.append(str(error))
            continue
        own = {n: verdict for n, mask_id, verdict in rows if n in mask_ids and mask_id in ("", mask_ids[n])}
        notes = {
            "are left out, since those masks have changed or are not here": {n for n, _, _ in rows} - own.keys(),
            "overrule an older file's": {n for n in own if verdicts.get(n, own[n]) != own[n]},
        }
        for note, numbers in notes.items():
            if numbers:
                warnings.append(f"{file}: its verdicts on case {', '.join(map(str, sorted(numbers)))} {note}")
        verdicts |= own
    return verdicts


def _read(file: Path) -> Iterator[tuple[int, str, str]]:
    seen = dict[tuple[str, str], str]()
    with sheet(file, "case_number", "verdict") as rows:
        for cells in rows:
            number, word, mask_id = (cells.get(name, "").lower() for name in ("casenumber", "verdict", "maskid"))
            if word in ("", "verdict"):
                continue
            if word not in VERDICTS:
                raise csv.Error(f"the verdict {word!r} is neither accepted nor rejected")
            if not (match := re.fullmatch(r"0*([0-9]{1,9})([.,]0{1,2})?", number)):
                raise csv.Error(f"{number!r} is not a case number")
            if seen.setdefault((match[1], mask_id), VERDICTS[word]) != VERDICTS[word]:
                raise csv.Error(f"case {match[1]} is both accepted and rejected")
            yield int(match[1]), mask_id, VERDICTS[word]
