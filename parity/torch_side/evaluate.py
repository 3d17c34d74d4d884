"""Run part of a graph on NumPy arrays, in float32 or float64, forward or backward."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity.blame import blaming
from parity.layers.moves import COPIES
from parity.program.graph import Graph, Op
from parity.program.nodes import Ref, substitute
from parity.recording import seeded
from parity.recording.data import Array
from parity.torch_side.arrays import to_array, to_tensor
from parity.torch_side.judging import safe_kernels
from parity.torch_side.trace import results_of

Given = Callable[[int], Array]  # gives the array for each value that a segment starts from

_CASTS = ("float", "double", "half", "bfloat16")
_EPSILON = float(np.finfo(np.float32).eps)


class CannotRun(Exception):
    """An operation refused the values, or the precision, that it was given."""


@dataclass(frozen=True)
class Jitter:
    """Moves every value by about one rounding error, to see how much that matters."""

    seed: int
    absolute: Container[int] = ()  # values whose rounding does not shrink with their size
    table_units: float = 1.0  # how many rounding errors a table that was computed ahead may be off by

    def move(self, tensor: Tensor, value: int, units: float = 1.0) -> Tensor:
        """Values move towards zero, so that a probability never rises above one."""
        noise = torch.from_numpy(seeded.uniform(tensor.shape, self.seed, str(value), _EPSILON * units)).to(tensor)
        moved = tensor * (1 - _EPSILON * units + noise)
        return moved + noise if value in self.absolute else moved


@dataclass
class Segment:
    """Part of a graph: the operations that compute some targets, and the values that they start from."""

    graph: Graph
    targets: Sequence[int]
    ops: list[int]
    starts: list[int]

    @classmethod
    def of(cls, graph: Graph, targets: Sequence[int], cuts: Container[int] = ()) -> "Segment":
        return cls(graph, targets, *graph.between(targets, cuts))

    def forward(self, given: Given, *, precise: bool = False, jitter: Jitter | None = None) -> list[Array]:
        dtype = torch.float64 if precise else torch.float32
        with torch.no_grad():
            return [to_array(t) for t in self._run(lambda value: self._start(value, given, dtype), dtype, jitter)]

    def backward(
        self, given: Given, cotangents: Sequence[Array], wanted: Container[int], *, precise: bool = False
    ) -> dict[int, Array]:
        """The gradient at each wanted start that the targets depend on."""
        dtype = torch.float64 if precise else torch.float32
        starts = {value: self._start(value, given, dtype) for value in self.starts}
        # Keras's images are channels last. PyTorch has other backward kernels for that, and some of them crash.
        starts = {value: tensor.contiguous() if tensor.ndim > 3 else tensor for value, tensor in starts.items()}
        sources = {v: t.requires_grad_() for v, t in starts.items() if v in wanted and t.is_floating_point()}
        results = self._run(starts.__getitem__, dtype, None)
        pairs = [(r, to_tensor(c).to(r)) for r, c in zip(results, cotangents, strict=True) if r.requires_grad]
        if not pairs:
            return {}
        with blaming("the backward pass", CannotRun), safe_kernels(self.graph):
            found = torch.autograd.grad(
                [(result * seed).sum() for result, seed in pairs], list(sources.values()), allow_unused=True
            )
        return {v: to_array(g.to_dense()) for v, g in zip(sources, found, strict=True) if g is not None}

    def _start(self, value: int, given: Given, dtype: torch.dtype) -> Tensor:
        described = self.graph.values[value]
        if described.constant is not None:
            return described.constant.to(dtype).detach() if described.floating else described.constant
        dtype = dtype if described.floating else getattr(torch, described.dtype)
        return to_tensor(given(value)).to(self.graph.device, dtype)

    def _run(self, start: Callable[[int], Tensor], dtype: torch.dtype, jitter: Jitter | None) -> list[Tensor]:
        ops = [self.graph.ops[index] for index in self.ops]
        starts, targets = set(self.starts), set(self.targets)
        last_use = {value: turn for turn, op in enumerate(ops) for value in op.inputs}
        held: dict[int, Tensor] = {}
        results: dict[int, Tensor] = {}

        def moved(tensor: Tensor, value: int) -> Tensor:
            if jitter is None or not tensor.is_floating_point():
                return tensor
            described = self.graph.values[value]
            is_table = not described.varies and described.size > 1 and described.tensor is None
            return jitter.move(tensor, value, jitter.table_units if is_table else 1)

        def begun(value: int) -> Tensor:
            if value not in starts:  # as when a changed `split` gives fewer parts
                raise CannotRun("an operation gave fewer results than before")
            return start(value)

        with _default_dtype(dtype):
            for turn, op in enumerate(ops):
                for value in op.inputs:
                    if value not in held:
                        held[value] = moved(begun(value), value)
                for value, tensor in zip(op.outputs, _apply(op, held, dtype), strict=False):
                    if value in targets:
                        results[value] = tensor
                    if value in last_use and value not in starts:
                        held[value] = moved(tensor, value)
                for value in op.inputs:
                    if last_use[value] == turn:  # so that a whole model runs in the memory of one layer
                        del held[value]
        return [results[value] if value in results else begun(value) for value in self.targets]


@dataclass
class Whole:
    """A whole traced call. It runs in the order of the call, so the same seed gives it the same random numbers."""

    graph: Graph
    inputs: Sequence[Tensor]
    weights: Callable[[str], Array]
    precision: str

    def forward(self, jitter: Jitter) -> list[Array]:
        return self._segment(self.graph.outputs).forward(self._given, precise=self._precise, jitter=jitter)

    def backward(self, seeds: Mapping[int, Array], names: Container[str]) -> dict[str, Array]:
        """The gradients of these tensors, from the loss or else from `seeds`, the gradients of the outputs."""
        graph = self.graph
        ends = (
            {graph.outputs[i]: seed for i, seed in seeds.items()} if graph.loss is None else {graph.loss: np.ones(())}
        )
        wanted = {value: name for name, value in graph.tensors.items() if name in names}
        found = self._segment(list(ends)).backward(self._given, list(ends.values()), wanted, precise=self._precise)
        return {wanted[value]: gradient for value, gradient in found.items()}

    @property
    def _precise(self) -> bool:
        return self.precision == "float64"

    def _segment(self, targets: Sequence[int]) -> Segment:
        starts = [index for index, value in enumerate(self.graph.values) if value.op is None]
        return Segment(self.graph, targets, list(range(len(self.graph.ops))), starts)

    def _given(self, value: int) -> Array:
        name = self.graph.values[value].tensor
        return to_array(self.inputs[self.graph.inputs.index(value)]) if name is None else self.weights(name)


def _apply(op: Op, held: Mapping[int, Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Every float is lifted to the run's type, so that both precisions compute the same function."""
    if op.kind in _CASTS:
        return [held[op.inputs[0]].to(dtype)]
    written = {*op.mutates, op.operand("running_mean"), op.operand("running_var")}
    operands = {value: held[value].clone() if value in written else held[value] for value in op.inputs}
    # A recorded array can have other strides than the one it replaces. A view refuses that; group norm can crash.
    if op.kind in ("view", "view_as", "group_norm"):
        operands = {value: tensor.contiguous() for value, tensor in operands.items()}

    def resolve(item: Any) -> Any:
        return operands[item.value] if isinstance(item, Ref) else dtype if item.is_floating_point else item

    args, kwargs = substitute((op.args, op.kwargs), (Ref, torch.dtype), resolve)
    with blaming(op.kind, CannotRun), torch.set_grad_enabled(op.tracks_gradient and torch.is_grad_enabled()):
        made = results_of(_callable(op)(*args, **kwargs), args, bool(op.mutates))
    return [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in made]


def _callable(op: Op) -> Callable[..., Any]:
    return op.call or (_tap if op.kind == "tap" else _expression)


def _tap(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _expression(code: str, shape: tuple[int, ...], **operands: Tensor) -> Tensor:
    result = run_code(code, **operands)
    return result.reshape(shape) if result.numel() == math.prod(shape) else result


def run_code(code: str, **operands: Tensor) -> Tensor:
    """The value of an expression that a fix prints. It is our own text, and never a model's or a file's."""
    builtins = {"max": max, "__import__": __import__}  # PyTorch's C++ code imports through its caller's builtins
    return eval(_compiled(code), {"__builtins__": builtins, "torch": torch, "F": torch.nn.functional}, operands)


@lru_cache(maxsize=1024)
def _compiled(code: str) -> CodeType:
    return compile(code, "<fix>", "eval")


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def move(ops: Sequence[tuple[Op, int]], array: Array) -> Array:
    """Pass an array through a chain of operations that only move values, each with the output to follow."""
    tensor = to_tensor(array)
    for op, output in ops:
        if op.kind not in COPIES:
            source = tensor.contiguous() if op.kind == "view" else tensor
            args, kwargs = substitute((op.args, op.kwargs), Ref, lambda _, source=source: source)  # type: ignore[misc]
            tensor = results_of(_callable(op)(*args, **kwargs), args, False)[op.outputs.index(output)]
    return tensor.numpy()
