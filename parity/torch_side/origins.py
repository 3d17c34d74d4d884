"""Find the user's code that runs an operation, and that which made a module, where its settings are."""

import inspect
import re
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from itertools import count
from pathlib import Path
from types import FrameType
from weakref import WeakKeyDictionary

import torch
from torch import nn

from parity.program.graph import OpenCall
from parity.program.nodes import Span
from parity.program.origins import Made, open_calls, span_of
from parity.torch_side import patches, signatures

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_made_at: WeakKeyDictionary[nn.Module, tuple[tuple[Span, ...], int]] = WeakKeyDictionary()
_numbers = count()


def running(
    frame: FrameType | None, root: FrameType | None, names: Mapping[int, str]
) -> tuple[str, bool, tuple[OpenCall, ...]]:
    """The innermost module below `root`, whether the frame is in PyTorch's own code for it, and the user's calls."""
    scope, in_module, called = None, False, None
    calls: list[OpenCall] = []
    unowned: list[tuple[Span, str | None]] = []
    while frame is not None and frame is not root:
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            unowned.append((span_of(frame), called))
            called = None
        elif frame.f_code.co_name == "_call_impl":
            called = names.get(id(frame.f_locals["self"]))
            if scope is None:
                scope, in_module = called, not (calls or unowned)
            if called is not None and unowned:
                calls += (OpenCall(*call, called) for call in unowned)
                unowned = []
        frame = frame.f_back
    return scope or "", in_module, (*calls, *(OpenCall(*call, "") for call in unowned))


def noting_origins() -> AbstractContextManager[None]:
    """Remember where each module that is built in here comes from."""
    return patches.after_each_module(_note)


def _note(module: nn.Module) -> None:
    calls = open_calls(sys._getframe(), lambda frame: frame.f_code.co_filename.startswith(_NOT_THE_USERS))
    if calls and type(module).__hash__ is nn.Module.__hash__:  # a dataclass may have no hash, or none yet
        _made_at[module] = calls, next(_numbers)


def made(module: nn.Module) -> Made:
    """How a module was built. It has no calls if nobody saw that."""
    stock, is_known = signatures.stock_class(module), type(module).__hash__ is nn.Module.__hash__
    calls, order = _made_at.get(module, ((), 0)) if is_known else ((), 0)
    return Made((stock or type(module)).__name__, signatures.parameters(stock) if stock else (), calls, order)


def is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def origin(model: nn.Module, name: str) -> Span | None:
    """The line that made a stock module. If nobody saw that, it is the line of its owner's class that assigns it."""
    module = model.get_submodule(name)
    if not is_stock(module):
        return None
    if module in _made_at:
        return _made_at[module][0][0]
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
