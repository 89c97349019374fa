"""The one exception that users are meant to see, and how it reaches them."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something that the user gave us cannot be used. The message is one line: the cause and the remedy."""


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Put the name of the file or case at fault before any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(f"{source}: "):
            raise
        raise InputError(f"{source}: {error}") from None


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into advice on what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f'{error.name} is not installed; in the source folder, pip install ".[{extra}]"') from None


@contextmanager
def exit_with_one_line() -> Iterator[None]:
    """End the process with a message instead of a traceback when the fault is in the input or the machine."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        # MONAI wraps whatever a config or a transform raises.
        while cause is not None and not isinstance(cause, InputError | OSError | MemoryError):
            cause = cause.__cause__
        if cause is None:
            raise
        raise SystemExit("error: " + (" ".join(str(cause).split()) or "out of memory")) from None
