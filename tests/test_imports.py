"""Imports point one way, and only what trains imports torch."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
#: A part may import those after it.
LAYERS = [
    *("cli", "deploy", "pacs", "nnunet_trainers", "cohort", "api", "monai_bundle", "training"),
    *("datasets", "evaluation", "inference", "reports", "nn", "imaging"),
    *("progress", "startup", "threads", "guard", "files", "findings", "errors"),
]
TRAINING_PARTS = {"nnunet_trainers", "monai_bundle", "training", "nn"}
TRAINING_LIBRARIES = {"torch", "monai", "ignite", "nnunetv2", "onnx"}


def imports(part):
    """The parts of ours, and the libraries, that a part imports anywhere, even inside functions, when it runs."""
    base = ROOT / part if part == "nnunet_trainers" else ROOT / "sgunet_plugin" / part
    names = set()
    for path in base.rglob("*.py") if base.is_dir() else [base.with_suffix(".py")]:
        for node in ast.walk(ast.parse(re.sub(r"if TYPE_CHECKING:\n(    .*\n|\n)+", "", path.read_text()))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names |= {f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names}
    own = {name.removeprefix("sgunet_plugin.") for name in names if not name.startswith("monai.deploy")}
    return {name.partition(".")[0] for name in own}


def test_every_part_has_a_layer():
    parts = {path.stem for path in (ROOT / "sgunet_plugin").iterdir() if not path.name.startswith("_")}
    assert parts - {"models"} == set(LAYERS) - {"nnunet_trainers"}


@pytest.mark.parametrize("part", LAYERS)
def test_a_part_imports_only_those_below_it(part):
    assert imports(part) & set(LAYERS[: LAYERS.index(part)]) == set()


@pytest.mark.parametrize("part", sorted(set(LAYERS) - TRAINING_PARTS))
def test_what_segments_imports_nothing_that_trains(part):
    lazily_allowed = TRAINING_PARTS if part == "cli" else set()
    assert imports(part) & (TRAINING_LIBRARIES | TRAINING_PARTS) <= lazily_allowed


def test_the_networks_need_only_torch_and_for_backbones_monai():
    assert imports("nn") & (TRAINING_LIBRARIES | set(LAYERS)) == {"torch", "monai", "nn", "errors"}
