"""Where in the user's code something is running, and how a layer came to be built. Both sides use this."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any

from parity.program.nodes import Span

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Made:
    """How a module or a layer was built."""

    kind: str  # its class, or the stock class that this derives from
    parameters: tuple[str, ...]  # those of that class's constructor, in order
    calls: tuple[Span, ...]  # the user's calls that were open, innermost first
    order: int = 0  # what was built later has a higher one


def span_of(frame: FrameType) -> Span:
    """The expression that a frame is evaluating."""
    return _span(frame.f_code, frame.f_code.co_filename, frame.f_lasti, frame.f_lineno)


def open_calls(frame: FrameType | None, is_library: Callable[[FrameType], bool]) -> tuple[Span, ...]:
    """The user's calls around one of parity's frames, as far out as the place where parity called the user's code."""
    calls: list[Span] = []
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    while frame is not None and not frame.f_code.co_filename.startswith(_PACKAGE):
        if not is_library(frame):
            calls.append(span_of(frame))
        frame = frame.f_back
    return tuple(calls)


@lru_cache(maxsize=4096)
def _span(code: CodeType, file: str, instruction: int, line: int) -> Span:
    """`instruction` is an offset in bytes. `co_positions` has an entry for every two."""
    positions: Any = code.co_positions() if sys.version_info >= (3, 11) else ()
    _, *rest = next(islice(positions, instruction // 2, None), (line,))
    return Span(file, line, *rest)
