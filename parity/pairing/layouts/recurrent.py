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
_GATE_ORDERS = {"LSTM": [(0, 1, 2, 3), (0, 1, 3, 2), (0, 2, 1, 3)], "GRU": [(1, 0, 2), (0, 1, 2)], "SimpleRNN": [(0,)]}
_ROLES = ("kernel", "recurrent_kernel", "bias")


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    directions = [
        {role: step.weights[prefix + role] for role in _ROLES if prefix + role in step.weights}
        for prefix in ("", "backward_")
        if prefix + "kernel" in step.weights
    ]
    stock = site.kind in KINDS[step.kind]
    if stock:
        others = [s for s in scene.sites.at[site.op] if s is not site] or [
            s for s in scene.sites.all if s.rank > site.rank
        ]
        free = [s for s in others if s.kind == site.kind and s.tensors != site.tensors or s.op == site.op]
        sites = [site, *(s for s in free if not scene.map.has_tensor(s.slots["kernel"].tensor))][: len(directions)]
        candidates = [[s.slots for s in sites]]
    elif site.kind in ("linear", "other"):
        sites, candidates = [site], list(_hand_written(directions, site, scene))
    else:
        return
    order = input_order(step, site, scene)
    for cells, gates in itertools.product(candidates, _GATE_ORDERS[step.kind][: 1 if stock else None]):
        if all(_fits(weights, cell, scene) for weights, cell in zip(directions, cells, strict=False)):
            is_layer = scene.sites.graph.ops[site.op].name == "recurrent"
            binding = Binding(sites, [], site.port if is_layer else None)
            for weights, cell in zip(directions, cells, strict=False):
                _link_cell(binding, weights, cell, gates, order, scene)
            if len(cells) < len(directions):
                binding.problems.append(Problem("recurrent-direction", site=site))
            yield binding


def _fits(weights: dict[str, int], cell: dict[str, Slot], scene: Scene) -> bool:
    return all(
        role in cell and list(cell[role].shape) == scene.weights[weights[role]].shape[::-1] for role in _ROLES[:2]
    )


def _link_cell(
    binding: Binding,
    weights: dict[str, int],
    cell: dict[str, Slot],
    gates: tuple[int, ...],
    order: Array | None,
    scene: Scene,
) -> None:
    width = scene.weights[weights["kernel"]].shape[1]
    rows = np.arange(width).reshape(len(gates), -1)[list(gates)].ravel()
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


def _hand_written(directions: list[dict[str, int]], site: Site, scene: Scene) -> Iterator[list[dict[str, Slot]]]:
    """A cell made of bare tensors or linear layers: the next free tensors that have its sizes, in each role."""
    features, width = scene.weights[directions[0]["kernel"]].shape
    units = scene.weights[directions[0]["recurrent_kernel"]].shape[0]
    names = dict.fromkeys(
        n for s in scene.sites.all if s.rank >= site.rank and s.kind in ("linear", "other") for n in s.tensors
    )
    free = [scene.sites.tensor_slot(name) for name in names if not scene.map.has_tensor(name)]
    cells: list[list[dict[str, Slot]]] = []
    for _ in directions:
        owner = free[0].tensor.rpartition(".")[0].rpartition(".")[0] if free else ""
        near = [slot for slot in free if slot.tensor.startswith(owner)][:4]
        matrices = [slot for slot in near if len(slot.shape) == 2 and width in slot.shape][:2]
        joined = [slot for slot in matrices[:1] if slot.size == (features + units) * width]
        biases = [slot for slot in near if slot.shape == (width,)][: 1 if joined else 2]
        options = []
        for turn in (np.asarray, np.transpose):
            for both in (slot.then(turn) for slot in joined):
                options.append((both.then(lambda w: w[:, :features]), both.then(lambda w: w[:, features:])))
                options.append((both.then(lambda w: w[:, units:]), both.then(lambda w: w[:, :units])))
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
