"""Find where a PyTorch graph brings weights and data together, and in what role."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from parity.pairing.links import Slot, whole
from parity.torch_side.evaluate import move
from parity.torch_side.graph import MOVES, Graph, Op, Ref
from parity.torch_side.stock import DROPOUTS, NORMS

NOISE = {"randn": "normal", "randn_like": "normal", "rand": "uniform", "rand_like": "uniform"}
_NORM_ROLES = {"scale": "weight", "shift": "bias", "mean": "running_mean", "variance": "running_var"}
_CELL_ROLES = ("kernel", "recurrent_kernel", "bias", "second_bias")
_CELLS = {"lstm_cell": "lstm", "gru_cell": "gru", "rnn_tanh_cell": "rnn_tanh", "rnn_relu_cell": "rnn_relu"}


@dataclass(eq=False)
class Site:
    """Kernel slots are always (out, in, *window), whichever way the tensor is stored."""

    op: int
    kind: str
    slots: dict[str, Slot]
    port: int | None  # its data
    output: int
    rank: int = 0  # depth first from the outputs, which follows operand order and not call order
    tensors: list[str] = field(default_factory=list)


class Sites:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.order = graph.between(graph.outputs)[0]
        self.users = graph.consumers()
        self.dynamic = set(graph.inputs)  # values that depend on data, or on a site
        self.operands: dict[int, list[int]] = {}  # for each op with a site, the values that are made of weights
        self.sources: dict[int, tuple[str, ...]] = {
            value: (name,) for name, value in graph.tensors.items() if graph.values[value].floating
        }
        self.at: dict[int, list[Site]] = {}
        for rank, index in enumerate(self.order):
            self._visit(rank, index, graph.ops[index])
        self.all = [site for sites in self.at.values() for site in sites]

    def _visit(self, rank: int, index: int, op: Op) -> None:
        only_type = op.name.startswith("new_") or op.name.endswith("_like")
        used = [] if only_type else op.inputs[:1] if op.name in MOVES or op.name == "expand_as" else op.inputs
        operands = [value for value in used if value in self.sources]
        has_data = any(value in self.dynamic for value in op.inputs)
        is_output = op.outputs[0] in self.graph.outputs
        is_layer = op.name in ("embedding", "linear", "layer_norm") and op.operand("weight") in operands
        if op.name in DROPOUTS or op.name in NOISE or (operands and (has_data or is_output or is_layer)):
            self.operands[index], self.at[index] = operands, list(self._sites(index, op, operands))
            for site in self.at[index]:
                site.rank = rank
                site.tensors = list(dict.fromkeys(name for value in operands for name in self.sources[value]))
        elif operands:
            names = tuple(dict.fromkeys(name for value in operands for name in self.sources[value]))
            self.sources.update((value, names) for value in op.outputs)
        if has_data or index in self.at:
            self.dynamic.update(op.outputs)

    def _sites(self, index: int, op: Op, operands: list[int]) -> Iterator[Site]:
        data = [value for value in op.inputs if value in self.dynamic]
        port = op.operand("input") if op.operand("input") in data else data[0] if len(data) == 1 else None
        found = False
        for kind, roles in self._roles(op, operands):
            slots = {role: slot for role, slot in roles.items() if slot is not None}
            if slots or kind in ("dropout", "noise"):
                found = True
                yield Site(index, kind, slots, port, op.outputs[0])
        if not found:
            yield Site(index, "other", {}, port, op.outputs[0])

    def _roles(self, op: Op, operands: list[int]) -> Iterator[tuple[str, dict[str, Slot | None]]]:
        def named(**arguments: str) -> dict[str, Slot | None]:
            return {role: self.slot(op.operand(argument)) for role, argument in arguments.items()}

        positional = [self.slot(arg.value) if isinstance(arg, Ref) else None for arg in op.args]
        if op.name in DROPOUTS or op.name in NOISE:
            yield "dropout" if op.name in DROPOUTS else "noise", {}
        elif op.name == "linear" or op.name.startswith("conv"):
            if self.slot(op.operand("weight")):
                yield op.name.rstrip("123d"), named(kernel="weight", bias="bias")
        elif op.name in NORMS:
            yield "norm", named(**_NORM_ROLES)
        elif op.name == "embedding":
            yield "embedding", named(table="weight")
        elif op.name == "recurrent":
            slots, each = [self.slot(ref.value) for ref in op.kwargs["weights"]], 2 + 2 * op.kwargs["has_biases"]
            for start in range(0, len(slots) // each * each, each):
                yield op.kwargs["kind"], dict(zip(_CELL_ROLES, slots[start : start + each], strict=False))
        elif op.name in _CELLS:
            yield _CELLS[op.name], dict(zip(_CELL_ROLES, positional[2:], strict=False))
        elif op.name == "addmm" and len(positional) == 3 and positional[2]:
            yield "linear", {"kernel": _flip(positional[2]), "bias": positional[0]}
        elif op.name in ("matmul", "mm") and len(positional) == 2 and len(operands) == 1:
            left, right = positional
            if (kernel := left or right) and len(kernel.shape) <= 2:
                yield "linear", {"kernel": _flip(kernel) if right else kernel.then(np.atleast_2d)}
        elif op.name == "einsum" and len(operands) == 1 and (kernel := self._einsum_kernel(op, operands[0])):
            yield "linear", {"kernel": kernel}

    def _einsum_kernel(self, op: Op, operand: int) -> Slot | None:
        slot, equation = self.slot(operand), str(op.args[0]).replace(" ", "")
        if slot is None or len(op.inputs) != 2 or "->" not in equation or equation.count(",") != 1:
            return None
        terms, result = equation.split("->")
        kernel, data = terms.split(",")[:: 1 if op.inputs[0] == operand else -1]
        pick = einsum_matrix(data, kernel, result, slot.shape)
        return slot.then(pick) if pick else None

    def slot(self, value: int | None) -> Slot | None:
        """The piece of a tensor that a value is, if it was made by moving values alone."""
        if value not in self.sources:
            return None
        assert value is not None
        graph, shape, current = self.graph, self.graph.values[value].shape, value
        chain: list[tuple[Op, int]] = []
        while (op := graph.producer(current)) is not None:
            if op.name not in MOVES or (len(op.inputs) > 1 and op.name not in ("to", "type_as")):
                # Computed from a weight, as in `1 + scale`. Pair it anyway, and let the values speak.
                alike = [n for n in self.sources[value] if graph.values[graph.tensors[n]].shape == shape]
                return Slot(alike[0], shape, shape, whole, value) if alike else None
            chain.insert(0, (op, current))
            current = op.inputs[0]
        root = graph.values[current]
        flipped = sum(op.name in ("t", "T", "mT", "transpose") for op, _ in chain) % 2 == 1
        return Slot(str(root.tensor), root.shape, shape, partial(move, chain) if chain else whole, value, flipped)

    def tensor_slot(self, name: str) -> Slot:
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

    def added_bias(self, site: Site, size: int) -> tuple[Site, Slot] | None:
        """A bias that is added by an operation of its own, as in `x @ w + b`."""
        value = site.output
        while len(users := self.users.get(value, [])) == 1:
            op = self.graph.ops[users[0]]
            if op.name in ("add", "add_", "iadd", "radd") and len(self.operands.get(users[0], ())) == 1:
                slot = self.slot(self.operands[users[0]][0])
                return (self.at[users[0]][0], slot) if slot and slot.size == size else None
            if op.name not in MOVES:
                break
            value = op.outputs[0]
        return None


def _flip(slot: Slot) -> Slot:
    turned = slot.then(lambda array: np.atleast_2d(array.T))
    return Slot(turned.tensor, turned.tensor_shape, turned.shape, turned.pick, turned.operand, not slot.flipped)


def einsum_matrix(data: str, kernel: str, result: str, shape: tuple[int, ...]) -> "partial[np.ndarray] | None":
    """Rearranges an einsum's kernel to (out, in). None if the einsum is not one matrix product."""
    outs = [kernel.index(letter) for letter in result if letter in kernel and letter not in data]
    ins = [kernel.index(letter) for letter in data if letter in kernel and letter not in result]
    if len(outs) + len(ins) != len(shape) or "." in kernel:
        return None
    return partial(_as_matrix, (*outs, *ins), math.prod(shape[axis] for axis in outs))


def _as_matrix(axes: tuple[int, ...], rows: int, array: np.ndarray) -> np.ndarray:
    return array.transpose(axes).reshape(rows, -1)
