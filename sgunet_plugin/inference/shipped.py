"""Finding a model by the name that users give it."""

from pathlib import Path

from sgunet_plugin.errors import InputError

SHIPPED = {name: Path(__file__).parents[1] / "models" / f"{name}.onnx" for name in ("ct", "mr")}


def model_path(model: str | Path) -> Path:
    """`ct`, `mr`, a model file, or a bundle folder that holds one."""
    path = SHIPPED.get(model, Path(model)) if isinstance(model, str) else model
    if path.is_dir():
        path /= "model.onnx"
    if not path.is_file():
        raise InputError(f"{path}: no such model; give ct, mr or a model.onnx file")
    return path
