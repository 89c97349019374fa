"""The folder of one training run."""

import shutil
from pathlib import Path

from filelock import FileLock, Timeout
from ignite.distributed import get_rank

from sgunet_plugin.errors import InputError
from sgunet_plugin.files import PARTIAL_PREFIX, check_writable

#: It is deleted at the end, so it needs a name that nothing else has.
CACHE = ".sgunet-cache"
OUTPUTS = ("configs", "models", "docs", "LICENSE", "progress.png", "validation.json")


class RunFolder:
    def __init__(self, output_dir: str) -> None:
        self.path = Path(output_dir).expanduser()
        self.checkpoint, self.model, self.cache = (self.path / n for n in ("checkpoint.pt", "model.onnx", CACHE))
        self.draft = self.cache / "model.onnx"

    def claim(self) -> None:
        """Refuse a folder that holds a finished run, a running one, or somebody else's files of our names."""
        if get_rank():
            return
        check_writable(self.path)
        if self.model.exists():  # written last
            raise InputError(f"{self.path}: it holds a finished run; choose another --output_dir, or delete it")
        if not self.checkpoint.exists():
            for name in (name for name in OUTPUTS if (self.path / name).exists()):
                raise InputError(f"{self.path}: training would replace its {name}; choose another --output_dir")
        self._lock = FileLock((self.cache / "lock").resolve(), is_singleton=True)  # a notebook may try again
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"{self.path}: another run is training into it; choose another --output_dir") from None
        for folder in (self.path, *(self.path / name for name in OUTPUTS)):
            for leftover in list(folder.glob(f"{PARTIAL_PREFIX}*")):
                shutil.rmtree(leftover)

    def release(self) -> None:
        self._lock.release(force=True)
        shutil.rmtree(self.cache)
