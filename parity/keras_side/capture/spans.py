"""Tell the user's code from the frameworks', and say where in it a node was written."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from parity.keras_side.libraries import modules
from parity.program.nodes import Span

_LIBRARIES = tuple(
    f"{name}." for name in "keras tf_keras tensorflow numpy optree tree contextlib functools parity.keras_side".split()
)
# Keras has written these as a user would, on top of its own public functions.
_LIKE_USERS = tuple(
    f"{name}."
    for name in (*modules("applications"), *modules("legacy.backend"), *modules("backend", keras_2_only=True))
)


def is_raw_code(frame: FrameType) -> bool:
    """Whether this frame runs a model's own code, and not the machinery of a framework."""
    module = f"{frame.f_globals.get('__name__')}."
    return not module.startswith(_LIBRARIES) or module.startswith(_LIKE_USERS)


def is_users(function: Any) -> bool:
    return type(function) is FunctionType and not f"{function.__module__}.".startswith(_LIBRARIES)


def users_modules(function: Any, seen: set[Any]) -> Iterator[dict[str, Any]]:
    """The globals of a user's function and of the functions that it names, other than those in `seen`."""
    if is_users(function) and function not in seen:
        seen.add(function)
        yield function.__globals__
        named = [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                named.append(cell.cell_contents)
        for other in named:
            yield from users_modules(other, seen)


def caller(boundary: FrameType | None) -> Span | None:
    """The innermost place in the user's code that is running, since `boundary` called the open layer."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not boundary:
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(_LIBRARIES) and "__autograph_generated" not in frame.f_code.co_filename:
            return _span(frame.f_code, frame.f_code.co_filename, frame.f_lasti, frame.f_lineno)
        if module.startswith("parity.") and not module.startswith(f"{__package__}."):
            break  # the code beyond asked for the check, and is no part of the model
        frame = frame.f_back
    return None


def definition(function: Any) -> Span:
    return Span(_short_path(function.__code__.co_filename), function.__code__.co_firstlineno)


@lru_cache(maxsize=4096)
def _span(code: CodeType, file: str, instruction: int, line: int) -> Span:
    positions: Any = code.co_positions() if sys.version_info >= (3, 11) else ()
    first, *rest = next(islice(positions, instruction // 2, None), (line,))
    return Span(_short_path(file), first or line, *rest)


@lru_cache(maxsize=256)
def _short_path(file: str) -> str:
    """The path from the top of the file's package, which is the same in every checkout."""
    path = Path(file)
    top = next((folder for folder in path.parents if not (folder / "__init__.py").exists()), path.parent)
    return path.relative_to(top).as_posix()
