"""What the node tells the process that segments."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """The options of `sgunet serve` that shape a result. `results` are formats."""

    model: str | None
    series: str | None
    results: tuple[str, ...]
    threads: int | None
    device: str


@dataclass(frozen=True)
class Task:
    """`seen` are the paths, below `images`, of those that came before. With a `failure`, only that is reported."""

    images: Path
    results: Path
    seen: set[str]
    failure: str | None = None
