"""The one exception that users are meant to see."""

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
