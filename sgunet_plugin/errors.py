"""The one exception that users are meant to see, and how it reaches them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

TOO_LITTLE_MEMORY = "there is too little memory; close other programs, allow this one more, or crop the scan"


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
    except MemoryError:
        raise InputError(f"{source}: {TOO_LITTLE_MEMORY}") from None


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into advice on what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f'this needs the {extra} extra ({error}); in the source folder, pip install ".[{extra}]"'
        ) from None


def one_line(error: BaseException) -> str | None:
    """What to tell the user if the fault is in the input or the machine. Our own faults keep their traceback."""
    cause: BaseException | None = error
    # MONAI wraps whatever a config or a transform raises.
    while cause is not None and not isinstance(cause, InputError | OSError | MemoryError):
        cause = cause.__cause__
    if cause is None:
        return None
    return "error: " + (TOO_LITTLE_MEMORY if isinstance(cause, MemoryError) else " ".join(str(cause).split()))


def failure_line(error: Exception) -> str:
    """Why one of several scans failed. Not even a fault of ours may stop the others."""
    return (one_line(error) or f"unexpected {type(error).__name__}; segment it alone to see why").removeprefix(
        "error: "
    )


@contextmanager
def exit_with_one_line() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(1) from None
    except ExceptionGroup as group:  # one for each case at fault
        if all(lines := [one_line(error) or "" for error in group.exceptions]):
            raise SystemExit("\n".join(lines)) from None
        raise
    except Exception as error:
        if message := one_line(error):
            raise SystemExit(message) from None
        raise
