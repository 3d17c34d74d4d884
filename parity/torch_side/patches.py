"""Every change that the PyTorch side makes to PyTorch itself. Each lasts only for a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn


@contextmanager
def custom_functions_through(handle: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of `autograd.Function.apply` to `handle(cls, apply, args, kwargs)`.

    An alias such as `tanh = Tanh.apply` was bound long ago, so the patch is on the base class that it calls in turn.
    """
    base: Any = torch.autograd.Function.__base__
    thread = threading.get_ident()

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        bound = super(base, cls).apply
        return handle(cls, bound, args, kwargs) if threading.get_ident() == thread else bound(*args, **kwargs)

    with _replaced(base, "apply", classmethod(apply)):
        yield


@contextmanager
def scripted_functions_through(handle: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of TorchScript functions to `handle(name, call, args, kwargs)`."""
    original: Any = torch.jit.ScriptFunction.__call__
    thread = threading.get_ident()

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = partial(original, function)
        return handle(function.name, bound, args, kwargs) if threading.get_ident() == thread else bound(*args, **kwargs)

    with _replaced(torch.jit.ScriptFunction, "__call__", call):
        yield


@contextmanager
def normals_by_randn() -> Iterator[None]:
    """Have `Normal.rsample` draw the same numbers through `randn`, which can be given Keras's."""

    def standard_normal(shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    with _replaced(torch.distributions.normal, "_standard_normal", standard_normal):
        yield


@contextmanager
def safe_group_norm() -> Iterator[None]:
    """Use the kernel that the trace uses. The channels-last one rounds far more, and its backward pass can crash."""
    original = torch.group_norm

    def group_norm(given: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if given.is_contiguous():
            return original(given, *args, **kwargs)
        with torch.no_grad():
            laid_out = torch.empty_like(original(given, *args, **kwargs))  # a later view() may need these strides
        return laid_out.copy_(original(given.contiguous(), *args, **kwargs))

    with _replaced(torch, "group_norm", group_norm):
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
def _replaced(cls: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(cls).get(name)
    setattr(cls, name, value)
    try:
        yield
    finally:
        delattr(cls, name) if original is None else setattr(cls, name, original)
