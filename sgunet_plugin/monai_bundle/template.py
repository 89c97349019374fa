"""The bundle's files, as this package installs them."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

TEMPLATE = Path(str(files("sgunet_bundle")))


def default_config(name: str) -> dict[str, Any]:
    return json.loads((TEMPLATE / "configs" / f"{name}.json").read_bytes())
