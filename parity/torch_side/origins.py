"""Find the line of the user's code that made a module, which is where its settings are."""

import inspect
import re
import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from types import FrameType
from weakref import WeakKeyDictionary

import torch
from torch import nn

from parity.program.nodes import Span
from parity.torch_side import patches

_TORCH = str(Path(torch.__file__).parent)
_made_at: WeakKeyDictionary[nn.Module, Span] = WeakKeyDictionary()


def noting_origins() -> AbstractContextManager[None]:
    """Remember where each stock module that is built in here comes from."""
    return patches.after_each_module(_note)


def _note(module: nn.Module) -> None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    if frame is not None and is_stock(module):
        _made_at[module] = Span(frame.f_code.co_filename, frame.f_lineno)


def is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def origin(model: nn.Module, name: str) -> Span | None:
    """The line that made a stock module. If nobody saw that, it is the line of its owner's class that assigns it."""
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
                            return Span(inspect.getfile(cls.__dict__["__init__"]), first + offset)
    return None
