"""Turn an exception from someone else's code into a short message that says who raised it, and on which line."""

from __future__ import annotations

import os
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from parity.errors import CannotCheck, shown, summary
from parity.frameworks import import_failure

_NOT_USERS = {Path(__file__).parent, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))}


@contextmanager
def blaming(who: str, kind: type[Exception] = CannotCheck) -> Iterator[None]:
    """`sys.exit` counts as an exception. Another `kind` is for failures that the caller means to catch."""
    try:
        yield
    except (CannotCheck, kind, KeyboardInterrupt):
        raise
    except BaseException as error:
        what = f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else f"raised {summary(error)}"
        if kind is not CannotCheck and not isinstance(error, MemoryError):  # a lack of memory is never a finding
            raise kind(f"{who} {what}") from error
        raise CannotCheck(import_failure(error) or f"{who} {what}{_users_line(error)}") from error


@contextmanager
def ending(who: str) -> Iterator[None]:
    """`blaming` for a failure that nothing further up recovers from. Only its traceback is worth printing."""
    try:
        with blaming(who):
            yield
    except CannotCheck as error:
        if error.__cause__ and os.environ.get("PARITY_TRACEBACK"):
            traceback.print_exception(type(error.__cause__), error.__cause__, error.__cause__.__traceback__)
        raise


def is_users(file: str) -> bool:
    """Whether a source file is the user's, and neither parity's nor a library's."""
    return Path(file).is_file() and _NOT_USERS.isdisjoint(Path(file).parents)


def _users_line(error: BaseException) -> str:
    frames = (frame for frame in reversed(traceback.extract_tb(error.__traceback__)) if is_users(frame.filename))
    return next((f" ({shown(frame.filename)}, line {frame.lineno})" for frame in frames), "")
