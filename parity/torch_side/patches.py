"""Every change that the PyTorch side makes to PyTorch itself. Each lasts only for a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def custom_functions_through(handle: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of `autograd.Function.apply` to `handle(cls, apply, args, kwargs)`."""
    original, thread = vars(torch.autograd.Function)["apply"], threading.get_ident()

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        bound = original.__get__(None, cls)
        return handle(cls, bound, args, kwargs) if threading.get_ident() == thread else bound(*args, **kwargs)

    with _replaced(torch.autograd.Function, "apply", classmethod(apply)):
        yield


@contextmanager
def after_each_module(note: Callable[[nn.Module], None]) -> Iterator[None]:
    """Call `note` for each module as it is made."""
    original = nn.Module.__init__

    def init(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        note(module)

    with _replaced(nn.Module, "__init__", init):
        yield


@contextmanager
def _replaced(cls: type, name: str, value: Any) -> Iterator[None]:
    original = vars(cls)[name]
    setattr(cls, name, value)
    try:
        yield
    finally:
        setattr(cls, name, original)
