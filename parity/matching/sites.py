"""Find the sites of a PyTorch graph: the operations that bring weights and data together, or draw random numbers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from parity.layers import family_of_operation
from parity.layers.dense import Dense, einsum_matrix
from parity.layers.dropout import Drawing
from parity.layers.kernel import Kernel
from parity.layers.moves import MOVES
from parity.layers.recurrent import KERNELS, Recurrent
from parity.layers.step import Step
from parity.matching.links import Slot, whole
from parity.program.graph import Graph, Op
from parity.program.nodes import Ref
from parity.torch_side.evaluate import move
from parity.torch_side.model import TensorInfo


@dataclass(eq=False)
class Site:
    """One operation, or one direction of a recurrent one. A kernel's slot is always (out, in, *window)."""

    op: int
    family: type[Step]  # a plain `Step` for a bare site
    slots: dict[str, Slot]  # by role
    data: int | None  # the value that the weights are applied to
    output: int
    rank: int = 0  # its place depth first from the outputs, which follows operand order and not call order
    tensors: list[str] = field(default_factory=list)  # the parameters and buffers that it reads

    @property
    def is_bare(self) -> bool:
        """Whether it uses tensors in no known role, as `x * self.scale` does."""
        return self.family is Step

    def holds_kernel(self, tensor: str) -> bool:
        """Whether a tensor is one of its kernels, and is stored as (out, in, *window)."""
        kernels = (self.slots[role] for role in KERNELS if role in self.slots)
        return any(kernel.tensor == tensor and not kernel.flipped for kernel in kernels)


class Sites:
    """The sites of one graph, and which of its values come from data and which from weights alone.

    Only `tensors` count as weights. Any other parameter or buffer is a constant of the code.
    """

    def __init__(self, graph: Graph, tensors: Mapping[str, TensorInfo]) -> None:
        self.graph, self._tensors = graph, tensors
        self.order = list(graph.live_ops())
        self.users = graph.consumers()
        self.dynamic = set(graph.inputs)  # the values that depend on data, or on a site
        self.operands: dict[int, list[int]] = {}  # for each operation with a site, its values that are made of weights
        self.sources: dict[int, tuple[str, ...]] = {  # for each value that is made of weights alone, their names
            value: (name,) for name, value in graph.tensors.items() if name in tensors
        }
        self.at: dict[int, list[Site]] = {}  # by operation
        for rank, index in enumerate(self.order):
            self._visit(rank, index, graph.ops[index])
        self.all = [site for sites in self.at.values() for site in sites]

    def _visit(self, rank: int, index: int, op: Op) -> None:
        family = family_of_operation(op.kind)
        operands = [value for value in _read_by(op) if value in self.sources]
        names = list(dict.fromkeys(name for value in operands for name in self.sources[value]))
        has_data = any(value in self.dynamic for value in op.inputs) or self._is_first_state(op)
        # A layer is a site even without data, as an embedding of the positions 0, 1, 2 is.
        is_layer = not family.channels_first and any(op.operand(name) in operands for name in family.operands.values())
        if issubclass(family, Drawing) or (operands and (has_data or is_layer or op.outputs[0] in self.graph.outputs)):
            data = [value for value in op.inputs if value in self.dynamic]
            main = op.operand("input") if op.operand("input") in data else data[0] if len(data) == 1 else None
            layers = list(self._layers(op, family, operands)) or [(Step, {})]
            self.at[index] = [Site(index, *layer, main, op.outputs[0], rank, names) for layer in layers]
            self.operands[index] = operands
        elif operands:
            self.sources.update((value, tuple(names)) for value in op.outputs)
        if has_data or index in self.at:
            self.dynamic.update(op.outputs)

    def _is_first_state(self, op: Op) -> bool:
        """Whether it makes the zeros that a hand-written cell starts from. They count as data, as they do in Keras."""
        if op.kind != "zeros" or len(shape := self.graph.values[op.outputs[0]].shape) < 2 or op.in_module:
            return False
        users = (family_of_operation(self.graph.ops[index].kind) for index in self.users[op.outputs[0]])
        is_batch = any(self.graph.values[value].shape[:1] == shape[:1] for value in self.graph.inputs)
        return is_batch and not any(issubclass(family, Recurrent) for family in users)

    def _layers(self, op: Op, family: type[Step], operands: list[int]) -> Iterator[tuple[type[Step], dict[str, Slot]]]:
        """The layers that an operation computes, each with its slots."""
        if product := self._matrix_product(op, operands):
            yield Dense, product
        for roles in family.operands_in(op):
            slots = {role: slot for role, value in roles.items() if (slot := self.slot(value))}
            has_weights = "kernel" in slots if issubclass(family, Kernel) else bool(slots)
            if has_weights or issubclass(family, Drawing):
                yield family, slots

    def _matrix_product(self, op: Op, operands: list[int]) -> dict[str, Slot]:
        """The slots of a dense layer that is written as `x @ w`, `addmm` or `einsum`."""
        slots = [self.slot(arg.value) if isinstance(arg, Ref) else None for arg in op.args]
        if op.kind == "addmm" and len(slots) == 3 and slots[2]:
            return {"kernel": slots[2].transposed(), **({"bias": slots[0]} if slots[0] else {})}
        if op.kind in ("matmul", "mm") and len(slots) == 2 and len(operands) == 1:
            left, right = slots
            if (kernel := left or right) and len(kernel.shape) <= 2:
                return {"kernel": kernel.transposed() if right else kernel.then(np.atleast_2d)}
        if op.kind == "einsum" and len(operands) == 1 and (kernel := self._einsum_kernel(op, operands[0])):
            return {"kernel": kernel}
        return {}

    def _einsum_kernel(self, op: Op, operand: int) -> Slot | None:
        slot, equation = self.slot(operand), str(op.args[0]).replace(" ", "")
        if slot is None or len(op.inputs) != 2 or "->" not in equation or equation.count(",") != 1:
            return None
        terms, result = equation.split("->")
        kernel, data = terms.split(",")[:: 1 if op.inputs[0] == operand else -1]
        rearrange = einsum_matrix(data, kernel, result, slot.shape)
        return slot.then(rearrange) if rearrange else None

    def slot(self, value: int | None) -> Slot | None:
        """The piece of a tensor that a value is, if it is made of weights."""
        if value is None or value not in self.sources:
            return None
        graph, shape, current = self.graph, self.graph.values[value].shape, value
        chain: list[tuple[Op, int]] = []
        while (op := graph.producer(current)) is not None:
            if op.kind in ("cat", "concat") and chain and (slot := self._within_joined(op, chain)):
                return replace(slot, operand=value)
            if op.kind not in MOVES or (len(op.inputs) > 1 and op.kind not in ("to", "type_as")):
                # It is computed from a weight, as `1 + scale` is. Pair it anyway, and let the values decide.
                alike = [name for name in self.sources[value] if graph.values[graph.tensors[name]].shape == shape]
                return Slot(alike[0], shape, shape, whole, value) if alike and not self._combines(value) else None
            chain.insert(0, (op, current))
            current = op.inputs[0]
        root = graph.values[current]
        flipped = sum(op.kind in ("t", "T", "mT", "transpose") for op, _ in chain) % 2 == 1
        return Slot(str(root.tensor), root.shape, shape, partial(move, chain) if chain else whole, value, flipped)

    def _within_joined(self, op: Op, chain: list[tuple[Op, int]]) -> Slot | None:
        """The slot of a piece that lies within one of several joined tensors, as in `cat([q_bias, zeros, v_bias])`."""
        parts = [ref.value for ref in (op.args[0] if op.args else op.kwargs["tensors"])]
        axis = op.args[1] if len(op.args) > 1 else op.kwargs.get("dim", 0)
        numbers = [np.full(self.graph.values[part].shape, n, np.int32) for n, part in enumerate(parts)]
        first, *others = np.unique(move(chain, np.concatenate(numbers, axis)))
        if others or (slot := self.slot(parts[first])) is None:
            return None

        def pick(array: np.ndarray) -> np.ndarray:
            pieces = [array if n == first else each.astype(array.dtype) for n, each in enumerate(numbers)]
            return move(chain, np.concatenate(pieces, axis))

        return slot.then(pick)

    def combines_tensors(self, site: Site) -> bool:
        """Whether the site has an operand that is computed from several parameters."""
        return any(map(self._combines, self.operands[site.op]))

    def _combines(self, value: int) -> bool:
        return sum(self._tensors[name].is_parameter for name in self.sources[value]) > 1

    def source_of(self, site: Site) -> int | None:
        """The value that a site's data is a tap of. It is the same for layers that read the same data."""
        tap = None if site.data is None else self.graph.producer(site.data)
        return tap.inputs[0] if tap and tap.kind == "tap" else site.data

    def tensor_slot(self, name: str) -> Slot:
        """A whole tensor as a slot."""
        shape = self.graph.values[self.graph.tensors[name]].shape
        return Slot(name, shape, shape)

    def after(self, site: Site) -> list[Site]:
        """The next sites downstream."""
        found: list[Site] = []
        seen, pending = set(), list(self.graph.ops[site.op].outputs)
        while pending:
            for index in self.users.get(pending.pop(), ()):
                if index not in seen:
                    seen.add(index)
                    found += self.at.get(index, ())
                    pending += () if index in self.at else self.graph.ops[index].outputs
        return sorted(found, key=lambda later: later.rank)


def _read_by(op: Op) -> list[int]:
    """The inputs whose values an operation reads. The others only lend it their shape or their type."""
    if op.kind.startswith("new_") or op.kind.endswith("_like"):
        return []
    return op.inputs[:1] if op.kind in MOVES or op.kind == "expand_as" else op.inputs
