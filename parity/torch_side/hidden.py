"""Find the parts of a PyTorch model that a trace does not show: fused paths and gradient hooks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from parity.torch_side.graph import Graph


@dataclass(frozen=True)
class FastPath:
    module: str
    effect: str
    fix: str
    turned_off: Callable[[], AbstractContextManager[None]]


def fast_paths(model: nn.Module) -> Iterator[FastPath]:
    """The fused paths that the model may take in inference, the one with the narrowest remedy first."""
    modules = dict(model.named_modules())
    encoders = {name: module for name, module in modules.items() if getattr(module, "use_nested_tensor", False)}
    if encoders:
        effect = "nn.TransformerEncoder takes a fast path on nested tensors, which gives zeros at padded positions"
        yield FastPath(next(iter(encoders)), effect, "pass enable_nested_tensor=False", partial(_unnested, encoders))
    fused = (nn.TransformerEncoderLayer, nn.MultiheadAttention)
    for name in [name for name, module in modules.items() if isinstance(module, fused)][:1]:
        effect = (
            f"nn.{type(modules[name]).__name__} takes a fused fast path, which reads a float mask as boolean, uses the"
            " exact GELU and skips what a subclass overrides"
        )
        yield FastPath(name, effect, "call torch.backends.mha.set_fastpath_enabled(False)", _unfused)


@contextmanager
def _unnested(encoders: dict[str, nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for encoder in encoders.values():
            stack.callback(setattr, encoder, "use_nested_tensor", True)
            vars(encoder)["use_nested_tensor"] = False
        yield


@contextmanager
def _unfused() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


def gradient_hooks(model: nn.Module, parameter: str, graph: Graph) -> list[str]:
    """Where the hooks are that could change this parameter's gradient."""
    tensor, everywhere = model.get_parameter(parameter), nn.modules.module
    found = [parameter] if tensor._backward_hooks or tensor._post_accumulate_grad_hooks else []
    found += [
        f"the module {name or type(module).__name__}"
        for name, module in model.named_modules()
        if module._backward_hooks or module._backward_pre_hooks
    ]
    found += ["every module"] if everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks else []
    return found + [f"a value in {place.module or 'forward'}, line {place.line}" for place in graph.hooks]
