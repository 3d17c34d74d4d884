"""The one error that means "no verdict"."""

from collections.abc import Iterator
from contextlib import contextmanager


class CannotCheck(Exception):
    """There can be no verdict. The message names the cause and what to do about it."""


def summary(error: BaseException) -> str:
    """Someone else's exception as one short line."""
    text = " ".join(str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__


@contextmanager
def blaming(who: str, kind: type[Exception] = CannotCheck) -> Iterator[None]:
    """Turn an exception from someone else's code into one of ours that says who raised it."""
    try:
        yield
    except (CannotCheck, kind, MemoryError):
        raise
    except Exception as error:
        raise kind(f"{who} raised {summary(error)}") from error
