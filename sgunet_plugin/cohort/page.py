"""The page from which a person reviews a cohort. It holds its own script and data, and shows the pictures beside it."""

import hashlib
import json
from base64 import b64encode
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from sgunet_plugin.cohort.receipts import Case
from sgunet_plugin.cohort.unusual import Judgement, Review, review
from sgunet_plugin.imaging.organs import colour
from sgunet_plugin.reports.measurements import Status
from sgunet_plugin.reports.record import Record

#: The measures that the page may show: each one's heading and decimals.
MEASURES = {
    "quality": ("Quality", 2),
    "volume_ml": ("Volume, ml", 1),
    "mean_intensity": ("Mean", 0),
    "core_intensity": ("Core", 0),
    "length_mm": ("Length, mm", 0),
    "diameter_mm": ("Diameter, mm", 0),
}


def write_page(records: Mapping[str, Record], cases: Mapping[str, Case], identifiers: bool, path: Path) -> None:
    """Without `identifiers` it holds no name, path or cause of a failure, since any of those may name a patient."""
    reviews = review({name: records[name] for name in cases})
    rows = [_common(one.name, one.record, identifiers) | _measured(one, cases[one.name]) for one in reviews]
    rows += [_common(name, record, identifiers) for name, record in records.items() if name not in cases]
    data = json.dumps({"measures": list(MEASURES.values()), "cases": rows}, separators=(",", ":"))
    page, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    script_hash = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    text = page.format(style=style, script=script, script_hash=script_hash, data=data.replace("<", "\\u003c"))
    path.write_bytes(text.encode())


def _common(name: str, record: Record, identifiers: bool) -> dict[str, Any]:
    row = {"number": int(record.extra["case_number"]), "verdict": record.extra["verdict"]}
    if identifiers:
        row |= {"name": name, "identity": [record.source, *record.identifiers.values()], "cause": record.failure}
    return row


def _measured(one: Review, case: Case) -> dict[str, Any]:
    record = one.record
    return {
        "mask": case.mask_id,
        "slices": case.slices,
        "edited": bool(case.edits),
        "quality": one.quality and round(one.quality, 3),
        "oddness": round(one.scores[0], 2),
        "flagged": one.is_unusual,
        "about": [record.modality, record.phase and f"{record.phase} phase", record.model and f"model {record.model}"],
        "findings": [finding.sentence for finding in record.findings],
        "organs": list(map(_organ, one.judgements)),
    }


def _organ(judgement: Judgement) -> list[Any]:
    organ = judgement.organ
    values = [(getattr(organ, key), decimals) for key, (_, decimals) in MEASURES.items()]
    numbers = [value and round(value, decimals) for value, decimals in values]
    status = f"{organ.status}, cut off" if organ.cut_off and organ.status == Status.EDITED else organ.status
    return [organ.organ, bytes(colour(organ.organ, organ.label)).hex(), status, judgement.remark, numbers]
