"""Put back whatever a call, or a change of mode, does to the user's module."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

_OWN = vars(nn.Module()).keys()  # the attributes that every module has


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
    holders: list[dict | list] = [vars(each) for each in module.modules()]
    values = [value for holder in holders for value in holder.values()]  # type: ignore[union-attr]
    holders += [value for value in values if type(value) in (dict, list, OrderedDict)]
    saved = [(holder, holder.copy()) for holder in holders]
    with ExitStack() as stack:
        stack.enter_context(tensors_kept(value for value in values if isinstance(value, Tensor) and value.is_leaf))
        for generator in (value for value in values if isinstance(value, torch.Generator)):
            stack.callback(generator.set_state, generator.get_state())
        try:
            yield
        finally:
            for holder, contents in saved:
                if holder or contents:
                    holder.clear()
                    holder.extend(contents) if isinstance(holder, list) else holder.update(contents)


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
                tensor.requires_grad_(is_trained).grad = gradient
                if not torch.equal(tensor, values):
                    tensor.data.copy_(values)
