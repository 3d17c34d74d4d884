"""How Keras's inputs reach a PyTorch model, and how what it returns becomes a list of outputs."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parity.recording.data import Array, is_text
from parity.torch_side.arrays import text_of, to_tensor
from parity.torch_side.judging import device_of
from parity.torch_side.preparing import Prepare, arguments


@dataclass(frozen=True)
class Feed:
    """One way to call the model."""

    names: Sequence[str] | None = None  # when the inputs are a dict
    moved: Mapping[int, int] = field(default_factory=dict)  # for some inputs, where their channel axis goes
    heads: Mapping[int, str] = field(default_factory=dict)  # outputs that still need Keras's softmax or sigmoid
    head_axes: Mapping[int, int] = field(default_factory=dict)
    prepare: Prepare | None = None  # the user's `torch_inputs`

    def tensors(self, arrays: Sequence[Array], precision: str, device: torch.device) -> list[Tensor]:
        def convert(index: int, array: Array) -> Tensor:
            if is_text(array):
                return to_tensor(array)
            dtype = {"f": getattr(torch, precision), "b": torch.bool}.get(array.dtype.kind, torch.int64)
            array = np.moveaxis(array, -1, self.moved[index]) if index in self.moved else array
            array = np.array(array, np.int64 if dtype == torch.int64 else None, order="C")
            return torch.from_numpy(array).to(device, dtype)

        return [convert(index, array) for index, array in enumerate(arrays)]

    def call(self, module: nn.Module, tensors: list[Tensor]) -> Any:
        if self.prepare is None:
            return self._call(module, [t if (text := text_of(t)) is None else text.tolist() for t in tensors])
        dtype = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)
        args, kwargs = arguments(self.prepare, tensors, self.names, dtype, device_of(module))
        return module(*args, **kwargs)

    def _call(self, module: nn.Module, tensors: list[Any]) -> Any:
        parameters, names = _parameters(module), self.names
        if names and set(names) <= set(parameters):
            return module(**dict(zip(names, tensors, strict=True)))
        if names and len(parameters) > len(tensors) > 1 and (keywords := _by_meaning(names, list(parameters))):
            return module(**dict(zip(keywords, tensors, strict=True)))
        required = [p for p in parameters.values() if p.kind != p.VAR_KEYWORD]
        if len(tensors) > 1 and len(required) == 1 and required[0].kind != required[0].VAR_POSITIONAL:
            return module(dict(zip(names, tensors, strict=True)) if names else tensors)
        if names and len(tensors) == 1:
            try:
                return module(*tensors)
            except (TypeError, IndexError):  # it looks its one input up by name
                return module({names[0]: tensors[0]})
        return module(*tensors)

    def outputs(self, result: Any) -> list[Tensor]:
        """The tensors in a result, with Keras's final softmax or sigmoid applied where the model leaves it out."""
        outputs = tensors_in(result)
        for index, head in self.heads.items():
            score = outputs[index]
            outputs[index] = score.sigmoid() if head == "sigmoid" else score.softmax(self.head_axes.get(index, -1))
        return outputs


def are_crossed(names: Sequence[str], module: Any) -> bool:
    """Whether `forward` begins with exactly these names, but in another order."""
    own = parameter_names(module)[: len(names)]
    return sorted(own) == sorted(names) and own != list(names)


def parameter_names(module: Any) -> list[str]:
    return list(_parameters(module))


def _parameters(module: Any) -> Mapping[str, inspect.Parameter]:
    """Those of `forward`. A traced module has no signature, and is called by position."""
    is_traced = isinstance(module.forward, torch.ScriptMethod) and not hasattr(module.forward, "__wrapped__")
    return {} if is_traced else inspect.signature(module.forward).parameters


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Mapping):
        result = list(result.values())
    elif hasattr(result, "__dataclass_fields__"):
        result = list(vars(result).values())
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if isinstance(result, Tensor) else []


def names_in(result: Any) -> list[str]:
    """The key of each tensor in a result that is a dict. Any other result has no names."""
    return [str(key) for key in result for _ in tensors_in(result[key])] if isinstance(result, Mapping) else []


def _by_meaning(names: Sequence[str], parameters: list[str]) -> list[str] | None:
    """Libraries name a text model's inputs differently: its ids come first, and the rest say what they are."""
    chosen = []
    for name in names:
        words = next(
            (words for words in (("mask",), ("segment", "type"), ("position",)) if any(w in name for w in words)), ()
        )
        chosen.append(
            name if name in parameters else next((p for p in parameters if any(w in p for w in words)), parameters[0])
        )
    return chosen if len(set(chosen)) == len(chosen) else None
