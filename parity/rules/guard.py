"""A rule that fails costs its explanation, and never the verdict."""

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from parity.errors import CannotCheck
from parity.torch_side.evaluate import CannotRun

T = TypeVar("T")

STRICT = "PARITY_STRICT"  # the project's own tests set this, so that they fail on such a rule


def attempted(rule: Callable[..., Iterable[T]], *arguments: object) -> list[T]:
    """What a rule finds, or nothing if it raises. The caller must have a finding to fall back on."""
    try:
        return list(rule(*arguments))
    except CannotRun:  # the change that it tried does not fit this code
        return []
    except (CannotCheck, MemoryError):
        raise
    except Exception:
        if os.environ.get(STRICT):
            raise
        return []
