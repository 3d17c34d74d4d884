"""Run the code that one Keras step was translated into."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parity.recording.data import Array


class Translated:
    """`text` defines `step` and the members that `state` has the tensors of, by member and by key."""

    def __init__(
        self, text: str, data: Mapping[str, Any], state: Mapping[str, Mapping[str, Array]], precision: str
    ) -> None:
        self._dtype, names = getattr(torch, precision), {"__name__": "step", **data}
        with _plainly():
            exec(compile(text, "<step>", "exec", dont_inherit=True), names)
            for name, arrays in state.items():
                if isinstance(member := names[name], nn.Module):
                    tensors = member.to(self._dtype).eval().requires_grad_(False).state_dict()
                    for key, array in arrays.items():
                        tensors[key].copy_(self._tensor(array).reshape(tensors[key].shape))
                elif arrays:
                    names[name] = self._tensor(arrays[""]).reshape(member.shape)
        self._step = names["step"]

    def __call__(self, operands: Sequence[Array]) -> list[Array]:
        with _plainly():
            return [result.numpy() for result in self._step(*map(self._tensor, operands))]

    def gradients(self, operands: Sequence[Array], seeds: Sequence[Array]) -> list[Array | None]:
        """By operand, what flows back into it from these gradients of the results."""
        with _plainly(), torch.enable_grad():
            tensors = [self._tensor(array).requires_grad_(array.dtype.kind == "f") for array in operands]
            for result, seed in zip(self._step(*tensors), seeds, strict=True):
                if result.requires_grad:
                    result.backward(self._tensor(seed), retain_graph=True)
        return [None if tensor.grad is None else tensor.grad.numpy() for tensor in tensors]

    def _tensor(self, array: Array) -> Tensor:
        """Every float has the step's precision, and every index is a long, as the translation expects."""
        tensor = torch.from_numpy(np.asarray(array))
        return (
            tensor.to(self._dtype) if array.dtype.kind == "f" else tensor.long() if array.dtype.kind == "i" else tensor
        )


@contextmanager
def _plainly() -> Iterator[None]:
    """Whatever mode the caller is in. A new module draws its first weights, so the generator is put back."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
