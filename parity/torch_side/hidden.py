"""Find the parts of a PyTorch model that a trace does not show: fused paths and gradient hooks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from parity.program.graph import Graph


@dataclass(frozen=True)
class FastPath:
    """A fused path that PyTorch takes only when it is not traced. It prints as the fix that turns it off."""

    module: str  # the name of the first module that may take it

    effect: ClassVar[str]

    def turned_off(self, model: nn.Module) -> AbstractContextManager[None]:
        raise NotImplementedError


class NestedTensors(FastPath):
    effect = "nn.TransformerEncoder takes a fast path on nested tensors, which gives zeros at padded positions"

    @contextmanager
    def turned_off(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for encoder in filter(_nests, model.modules()):
                stack.callback(setattr, encoder, "use_nested_tensor", True)
                vars(encoder)["use_nested_tensor"] = False
            yield

    def __str__(self) -> str:
        return "pass enable_nested_tensor=False"


class FusedAttention(FastPath):
    effect = (
        "attention takes a fused fast path, which reads a float mask as boolean, uses the exact GELU and skips what a"
        " subclass overrides"
    )

    @contextmanager
    def turned_off(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            yield

    def __str__(self) -> str:
        return "call torch.backends.mha.set_fastpath_enabled(False)"


def fast_paths(model: nn.Module) -> list[FastPath]:
    """The fused paths that the model may take in inference, the one with the narrowest remedy first."""
    modules, fused = dict(model.named_modules()), (nn.TransformerEncoderLayer, nn.MultiheadAttention)
    nested: list[FastPath] = [NestedTensors(name) for name, module in modules.items() if _nests(module)]
    return nested[:1] + [FusedAttention(name) for name, module in modules.items() if isinstance(module, fused)][:1]


def _nests(module: nn.Module) -> bool:
    return bool(getattr(module, "use_nested_tensor", False))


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
    return found + [
        f"a value in {op.scope or 'forward'}" + (f", line {op.span.line}" if op.span else "") for op in graph.hooks
    ]
