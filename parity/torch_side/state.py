"""Put back whatever a call, or a change of mode, does to the user's module."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from parity.blame import is_users

_OWN = vars(nn.Module()).keys()  # the attributes that every module has
_HOLDERS = {dict, list, OrderedDict}
_UNCHANGING = {bool, int, float, str, tuple, type(None)}
_MOST_ENTRIES = 1000  # a larger dict or list is a table, such as a vocabulary, and is not searched


def has_own_train(module: nn.Module) -> bool:
    return not type(module).train.__module__.startswith("torch.")


@contextmanager
def in_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Set the mode for a while. A `train()` of the user's may also freeze weights or merge them, which is undone."""
    modules = list(module.modules())
    modes = [each.training for each in modules]
    acts = any(map(has_own_train, modules))
    with tensors_kept([*module.parameters(), *module.buffers()] if acts else ()):
        try:
            module.train(training)
            yield
        finally:
            for each, mode in zip(modules, modes, strict=True):
                each.training = mode


@contextmanager
def attributes_kept(module: nn.Module) -> Iterator[None]:
    """Undo what is stored on the modules: attributes, the contents of caches, plain tensors and generators."""
    holders, tensors, generators = _reachable(module)
    saved = [(holder, holder.copy()) for holder in holders]
    with ExitStack() as stack:
        stack.enter_context(tensors_kept(tensor for tensor in tensors if tensor.is_leaf))
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        try:
            yield
        finally:
            for holder, contents in saved:
                if holder or contents:
                    holder.clear()
                    holder.extend(contents) if isinstance(holder, list) else holder.update(contents)


def _reachable(module: nn.Module) -> tuple[list[Any], list[Tensor], list[torch.Generator]]:
    """What the modules' attributes lead to, through dicts, lists and the user's own objects.

    The first are those dicts and lists. Parameters and buffers are left out, as too large to copy for every call.
    """
    modules = list(module.modules())
    holders: list[Any] = [vars(each) for each in modules]
    seen = {id(tensor) for each in modules for tensor in (*each._parameters.values(), *each._buffers.values())}
    tensors, generators = [], []
    for holder in holders:
        if not 0 < len(holder) <= _MOST_ENTRIES:
            continue
        for value in holder if type(holder) is list else holder.values():
            cls: type = type(value)
            if cls in _UNCHANGING or id(value) in seen:
                continue
            seen.add(id(value))
            if cls in _HOLDERS:
                holders.append(value)
            elif _is_users(cls):
                holders.append(vars(value))
            elif issubclass(cls, Tensor):
                tensors.append(value)
            elif cls is torch.Generator:
                generators.append(value)
    return holders, tensors, generators


@lru_cache(maxsize=256)
def _is_users(cls: type) -> bool:
    """Whether this is a class of the user's whose objects have attributes, and are neither modules nor tensors."""
    if not cls.__dictoffset__ or issubclass(cls, nn.Module | Tensor | type):
        return False
    code = getattr(vars(cls).get("__init__"), "__code__", None)
    return cls is SimpleNamespace or (code is not None and is_users(code.co_filename))


def stored(module: nn.Module) -> dict[tuple[str, str], object]:
    """A mark for each attribute and buffer, by module and name, which changes when a call stores something there."""

    def mark(value: object) -> object:
        if isinstance(value, Tensor):
            return id(value), repr(value.sum())  # as text, so that NaN equals NaN
        return id(value), len(value) if isinstance(value, dict | list) else None

    attributes = ((path, {**vars(each), **each._buffers}) for path, each in module.named_modules())
    return {(path, name): mark(value) for path, held in attributes for name, value in held.items() if name not in _OWN}


@contextmanager
def tensors_kept(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Put back the values of these tensors, their gradients, and whether they are trained."""
    shaped = (tensor for tensor in tensors if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided)
    saved = [(tensor, tensor.detach().clone(), tensor.grad, tensor.requires_grad) for tensor in shaped]
    try:
        yield
    finally:
        for tensor, values, gradient, is_trained in saved:
            with torch.inference_mode(tensor.is_inference()):
                if not tensor.is_leaf:  # a cache that a result was written into
                    tensor.detach_()
                tensor.requires_grad_(is_trained).grad = gradient
                if not torch.equal(tensor, values):
                    tensor.data.copy_(values)
