"""Find the line of the user's code that made a module, which is where its settings are."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

_TORCH = str(Path(torch.__file__).parent)
_made_at: WeakKeyDictionary[nn.Module, tuple[str, int]] = WeakKeyDictionary()


@contextmanager
def noting_origins() -> Iterator[None]:
    """Remember where each module that is built in here comes from."""
    original = nn.Module.__init__

    def init(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(_TORCH):
            frame = frame.f_back
        if frame is not None and is_stock(module):
            _made_at[module] = frame.f_code.co_filename, frame.f_lineno

    nn.Module.__init__ = init  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        nn.Module.__init__ = original  # type: ignore[method-assign]


def is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def origin(model: nn.Module, name: str) -> tuple[str, int] | None:
    """For a module that was built out of sight, the line of its owner's class that assigns it."""
    module = model.get_submodule(name)
    if not is_stock(module):
        return None
    if module in _made_at:
        return _made_at[module]
    while name:
        name, _, attribute = name.rpartition(".")
        for cls in type(model.get_submodule(name)).__mro__:
            if not cls.__module__.startswith(("torch.", "builtins")):
                with suppress(OSError, TypeError):  # its source may not exist
                    lines, first = inspect.getsourcelines(cls.__dict__.get("__init__"))  # type: ignore[arg-type]
                    for offset, text in enumerate(lines):
                        if re.search(rf"\bself\.{re.escape(attribute)}\s*=[^=]", text):
                            return inspect.getfile(cls.__dict__["__init__"]), first + offset
    return None
