"""How PyTorch's functions and modules are written in source code: their names, and those of their parameters."""

import inspect
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from parity.torch_side.stock import BUILT_IN

_RECURRENT = "bias batch_first dropout bidirectional"
# These have no signature to read. A function is listed without its "1d", "2d" or "3d".
_PARAMETERS = {
    "max_pool": "input kernel_size stride padding dilation ceil_mode",
    "softplus": "input beta threshold",
    "softmax": "input dim",
    "log_softmax": "input dim",
    "clamp": "input min max",
    "scaled_dot_product_attention": "query key value attn_mask dropout_p is_causal",
    "LSTM": f"input_size hidden_size num_layers {_RECURRENT}",
    "GRU": f"input_size hidden_size num_layers {_RECURRENT}",
    "RNN": f"input_size hidden_size num_layers nonlinearity {_RECURRENT}",
}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@cache
def parameters(callee: Any) -> tuple[str, ...]:
    """The names of the parameters of a function or a class, in order. They are empty where they cannot be known."""
    if callee in BUILT_IN:
        return tuple(BUILT_IN[callee])
    name: str = getattr(callee, "__name__", "")
    if known := _PARAMETERS.get(name[:-2] if name.endswith(("1d", "2d", "3d")) else name):
        return tuple(known.split())
    with suppress(TypeError, ValueError):
        every = inspect.signature(callee).parameters.values()
        return tuple(each.name for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return ()


def function(name: str) -> Any:
    """The function of `torch.nn.functional` that has this name, or None."""
    return getattr(F, name, None)


def home(name: str) -> str | None:
    """Where a function of this name is: in "F" or in "torch"."""
    return "torch" if hasattr(torch, name) else "F" if hasattr(F, name) else None


def is_method(name: str) -> bool:
    return hasattr(torch.Tensor, name)


def optimizer(name: str) -> type | None:
    return getattr(torch.optim, name, None)


def prefix(call: Any) -> str | None:
    """What stands before a function's name: "F", "torch", or "" for a method. None if it is not PyTorch's."""
    homes = {"F": F, "torch": torch, "": torch.Tensor}
    name = getattr(call, "__name__", "")
    return next((text for text, home in homes.items() if getattr(home, name, None) is call), None)


def module_for(name: str) -> type | None:
    """The stock module that calls a function, as `nn.LeakyReLU` calls "leaky_relu"."""
    wanted = name.replace("_", "")
    return next((getattr(nn, each) for each in nn.modules.__all__ if each.lower() == wanted), None)


def stock_class(module: Any) -> type | None:
    """The stock layer that a module is, or is derived from. None for a container and for a module of the user's own."""
    stock = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("torch.nn.modules."))
    return None if stock is nn.Module or stock in _CONTAINERS else stock


def is_sequence(module: Any) -> bool:
    """Whether a module holds others in an order, in which they are usually run."""
    return isinstance(module, nn.Sequential | nn.ModuleList)
