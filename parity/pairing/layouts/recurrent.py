"""Recurrent layers, stock or written by hand.

    kernel             (in, gates * units)      <->  (gates * units, in)
    recurrent_kernel   (units, gates * units)   <->  (gates * units, units)

An LSTM's gates are in the same order. A GRU's are z, r, h in Keras and r, z, n in PyTorch.
PyTorch adds two biases where Keras has one, so Keras's is the first, and the sum on the way back.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.pairing.binding import Binding, Problem, Scene
from parity.pairing.layouts.operands import REORDERED, input_order
from parity.pairing.links import Link, Slot
from parity.pairing.sites import Site
from parity.recording.data import Array, Step

KINDS = {"LSTM": ("lstm",), "GRU": ("gru",), "SimpleRNN": ("rnn_tanh", "rnn_relu")}
_GATE_ORDERS: dict[str, list[tuple[int, ...]]] = {
    "LSTM": [(0, 1, 2, 3), (0, 1, 3, 2), (0, 2, 1, 3)],
    "GRU": [(1, 0, 2), (0, 1, 2)],
    "SimpleRNN": [(0,)],
}
_ROLES = ("kernel", "recurrent_kernel", "bias")


Cell = dict[str, Slot]


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    directions = [
        {role: step.weights[prefix + role] for role in _ROLES if prefix + role in step.weights}
        for prefix in ("", "backward_")
        if prefix + "kernel" in step.weights
    ]
    orders, order = _GATE_ORDERS[step.kind], input_order(step, site, scene)
    if site.kind in KINDS[step.kind]:
        twins = [other for other in scene.sites.at[site.op] if other is not site]
        later = (s for s in scene.sites.all if s.kind == site.kind and s.rank > site.rank and s.tensors != site.tensors)
        sites = [site, *(twins or (s for s in later if not scene.map.has_tensor(s.tensors[0])))][: len(directions)]
        options = [([s.slots for s in sites], orders[0])]
    elif site.kind in ("linear", "other"):
        sites, options = [site], list(itertools.product(_hand_written(directions, site, scene), orders))
        yield from _gate_by_gate(directions[0], len(orders[0]), site, scene) if len(directions) == 1 else ()
    else:
        return
    takes_input = scene.sites.graph.ops[site.op].name == "recurrent" and not step.settings["go_backwards"]
    for cells, gates in options:
        if all(_fits(weights, cell, scene) for weights, cell in zip(directions, cells, strict=False)):
            binding = Binding(sites, [], site.port if takes_input else None)
            for weights, cell in zip(directions, cells, strict=False):
                _link_cell(binding, weights, cell, gates, order, scene)
            if len(cells) < len(directions):
                binding.problems.append(Problem("recurrent-direction", site=site))
            yield binding


def _fits(weights: dict[str, int], cell: Cell, scene: Scene) -> bool:
    shapes = {role: tuple(scene.weights[weights[role]].shape[::-1]) for role in _ROLES[:2]}
    return all(role in cell and cell[role].shape == shape for role, shape in shapes.items())


def _gate_by_gate(weights: dict[str, int], count: int, site: Site, scene: Scene) -> Iterator[Binding]:
    """Linear layers of its own for each gate: one on the input and one on the state, or one on both."""
    features, (units, _) = scene.weights[weights["kernel"]].shape[0], scene.weights[weights["recurrent_kernel"]].shape
    linear = (
        s for s in scene.sites.all if s.rank >= site.rank and s.kind == "linear" and s.slots["kernel"].shape[0] == units
    )
    layers = {s.slots["kernel"].tensor: s for s in reversed(list(linear)) if not scene.map.has_tensor(s.tensors[0])}
    first = sorted(layers.values(), key=lambda s: s.rank)
    if count == 1 or site not in first:
        return

    def biases(*sites: Site) -> Cell:
        return dict(zip(("bias", "second_bias"), (s.slots["bias"] for s in sites if "bias" in s.slots), strict=False))

    if site.slots["kernel"].shape[1] == features + units:
        ways = [
            [
                {"kernel": a, "recurrent_kernel": b, **biases(s)}
                for s in first[:count]
                for a, b in [_halves(s.slots["kernel"], features)[way]]
            ]
            for way in (0, 1)
        ]
    else:
        # A gate adds its two layers, so one operation uses both.
        groups: dict[int, list[Site]] = {}
        for layer in first[: 2 * count]:
            groups.setdefault(scene.sites.users[layer.output][0], []).append(layer)
        pairs = [group for group in groups.values() if len(group) == 2]
        ways = [
            [
                {"kernel": a.slots["kernel"], "recurrent_kernel": b.slots["kernel"], **biases(a, b)}
                for a, b in (p[::way] for p in pairs)
            ]
            for way in (1, -1)
        ]
    for cells, gates in itertools.product(ways, itertools.permutations(range(count))):
        if [(c["kernel"].shape[1], c["recurrent_kernel"].shape[1]) for c in cells] == [(features, units)] * count:
            binding = Binding([site])
            for cell, gate in zip(cells, gates, strict=True):
                _link_cell(binding, weights, cell, (gate,), None, scene)
            yield binding


def _halves(both: Slot, features: int) -> list[tuple[Slot, Slot]]:
    """The kernel and the recurrent kernel in one matrix, for the input first and for the state first."""
    return [
        (both.then(lambda w: w[:, :features]), both.then(lambda w: w[:, features:])),
        (both.then(lambda w: w[:, -features:]), both.then(lambda w: w[:, :-features])),
    ]


def _link_cell(
    binding: Binding,
    weights: dict[str, int],
    cell: Cell,
    gates: tuple[int, ...],
    order: Array | None,
    scene: Scene,
) -> None:
    width = scene.weights[weights["kernel"]].shape[1]
    rows = np.arange(width).reshape(-1, scene.weights[weights["recurrent_kernel"]].shape[0])[list(gates)].ravel()
    swapped = "" if list(gates) == sorted(gates) else f", gates in the order {gates}"
    columns = slice(None) if order is None else order
    how = f"transposed{swapped}"
    binding.links += [
        Link(
            weights["kernel"],
            lambda w: w.T[rows][:, columns],
            cell["kernel"],
            how + ("" if order is None else f", {REORDERED}"),
        ),
        Link(weights["recurrent_kernel"], lambda w: w.T[rows], cell["recurrent_kernel"], how),
    ]
    slots, site = [cell[role] for role in ("bias", "second_bias") if role in cell], binding.sites[0]
    if "bias" not in weights:
        binding.fills |= {slot.tensor: 0.0 for slot in slots}
        binding.problems += [Problem("extra-bias", site=site, facts={"tensor": slot.tensor}) for slot in slots[:1]]
    elif len(slots) < math.prod(scene.weights[weights["bias"]].shape) // width:
        binding.problems.append(Problem("missing-bias", site=site, facts={"weight": weights["bias"]}))
    elif len(scene.weights[weights["bias"]].shape) == 2:
        binding.links += [
            Link(weights["bias"], lambda b: b[0, rows], slots[0], f"first row{swapped}"),
            Link(weights["bias"], lambda b: b[1, rows], slots[1], f"second row{swapped}"),
        ]
    else:
        first = Link(weights["bias"], lambda b: b[rows], slots[0], f"as is{swapped}")
        binding.links += [
            first,
            *(replace(first, slot=slot, how="zero; added on the way back", only="to keras") for slot in slots[1:]),
        ]


def _hand_written(directions: list[dict[str, int]], site: Site, scene: Scene) -> Iterator[list[Cell]]:
    """A cell made of bare tensors or linear layers: the next free tensors that have its sizes, in each role."""
    features, width = scene.weights[directions[0]["kernel"]].shape
    units = scene.weights[directions[0]["recurrent_kernel"]].shape[0]
    names = dict.fromkeys(
        n for s in scene.sites.all if s.rank >= site.rank and s.kind in ("linear", "other") for n in s.tensors
    )
    free = [scene.sites.tensor_slot(name) for name in names if not scene.map.has_tensor(name)]
    cells: list[list[Cell]] = []
    for _ in directions:
        owner = free[0].tensor.rpartition(".")[0].rpartition(".")[0] if free else ""
        near = [slot for slot in free if slot.tensor.startswith(owner)][:4]
        matrices = [slot for slot in near if len(slot.shape) == 2 and width in slot.shape][:2]
        joined = [slot for slot in matrices[:1] if slot.size == (features + units) * width]
        biases = [slot for slot in near if slot.shape == (width,)][: 1 if joined else 2]
        options = []
        for turn in (np.asarray, np.transpose):
            options += [halves for slot in joined for halves in _halves(slot.then(turn), features)]
            options += [(a.then(turn), b.then(turn)) for a, b in itertools.permutations(matrices, 2) if not joined]
        cells.append(
            [
                dict(zip((*_ROLES, "second_bias"), (*kernels, *ordering), strict=False))
                for kernels in options
                for ordering in itertools.permutations(biases)
            ]
        )
        free = [slot for slot in free if slot not in (*(joined or matrices), *biases)]
    for choice in zip(*cells, strict=False):
        if choice[0]["kernel"].tensor in site.tensors or choice[0]["recurrent_kernel"].tensor in site.tensors:
            yield list(choice)
