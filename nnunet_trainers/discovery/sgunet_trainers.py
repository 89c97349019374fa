"""Installed among nnU-Net's trainers by sgunet-plugin. Every search for a trainer imports this, so it loads nothing."""


def __getattr__(name: str) -> type:
    if name.startswith("SGUNetTrainer"):
        import nnunet_trainers

        return getattr(nnunet_trainers, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
