"""Finding a model by the name that users give it."""

from pathlib import Path

from sgunet_plugin.errors import InputError

SHIPPED = {name: Path(__file__).parents[1] / "models" / f"{name}.onnx" for name in ("ct", "mr")}


def named_path(model: str | Path) -> Path:
    """As text, `ct` and `mr` are the shipped models, even beside a folder of that name."""
    return SHIPPED.get(model, Path(model)) if isinstance(model, str) else model


def model_path(model: str | Path) -> Path:
    """`ct`, `mr`, a model file, or a bundle folder that holds one."""
    path = named_path(model)
    if path.is_dir():
        path /= "model.onnx"
    if not path.is_file():
        raise InputError(f"{path}: no such model; give ct, mr or a model.onnx file")
    return path
