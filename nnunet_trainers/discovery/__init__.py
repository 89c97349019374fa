"""How `nnUNetv2_train -tr SGUNetTrainer` finds our trainers, with no file of ours among nnU-Net's.

nnU-Net asks each module in its own trainer folder for the name, so we let the first of them answer for us too.
Installed as `sgunet_discovery`, this runs whenever Python starts, so it imports nothing until nnU-Net is imported.
"""

import sys

STOCK_TRAINER = "nnunetv2.training.nnUNetTrainer.nnUNetTrainer"


class _Finder:
    @staticmethod
    def find_spec(name: str, path: "list[str] | None" = None, target: object = None) -> object:
        if name != STOCK_TRAINER:
            return None
        from importlib.machinery import PathFinder

        if spec := PathFinder.find_spec(name, path):
            spec.loader.create_module = _module  # type: ignore[union-attr,method-assign]
        return spec


def _module(spec: object) -> object:
    module = type(sys)(STOCK_TRAINER)
    vars(module)["__getattr__"] = _our_trainer
    return module


def _our_trainer(name: str) -> type:
    if name.startswith("SGUNetTrainer"):
        import nnunet_trainers

        return getattr(nnunet_trainers, name)
    raise AttributeError(f"module {STOCK_TRAINER!r} has no attribute {name!r}")


def install() -> None:
    if _Finder not in sys.meta_path:  # Python may read a .pth file twice
        sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
