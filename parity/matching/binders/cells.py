"""Bind recurrent layers: to a stock PyTorch module, or to a cell that is written by hand.

A *cell* here is the slots of one direction, by role. Its kernels are (gates * units, in, *window).
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity.layers.convolution import Convolution
from parity.layers.dense import Dense
from parity.layers.kernel import out_first
from parity.layers.recurrent import KERNELS, TORCH_ROLES, Recurrent, runs_whole_sequence
from parity.matching.binders.operands import REORDERED, input_order
from parity.matching.binding import Binding, Scene
from parity.matching.differences import ExtraOperand, MissingOperand, OneDirection
from parity.matching.links import Link, Slot, shape_after
from parity.matching.sites import Site
from parity.recording.data import Array

Cell = dict[str, Slot]


@dataclass(frozen=True)
class _Sizes:
    window: tuple[int, ...]
    features: int
    units: int
    width: int  # gates * units

    @classmethod
    def of(cls, step: Recurrent, scene: Scene) -> "_Sizes":
        *window, features, width = scene.shape(step.weights["kernel"])
        return cls(tuple(window), features, scene.shape(step.weights["recurrent_kernel"])[-2], width)

    def is_part(self, site: Site) -> bool:
        """Whether a site is the kind of layer that a hand-written cell of these sizes is made of."""
        return site.family is (Convolution if self.window else Dense)


def bindings(step: Recurrent, site: Site, scene: Scene) -> Iterator[Binding]:
    directions, sizes = step.directions, _Sizes.of(step, scene)
    if site.family is type(step):
        sites = [site, *_other_directions(site, scene)][: len(directions)]
        options = [([each.slots for each in sites], step.gate_orders[0])]
    elif (site.is_bare or sizes.is_part(site)) and _is_first_use(site, scene):
        sites = [site]
        options = list(itertools.product(_hand_written(len(directions), sizes, site, scene), step.gate_orders))
        yield from _gate_by_gate(directions[0], sizes, site, scene) if len(directions) == 1 else ()
    else:
        return
    order = input_order(step, site, scene)
    takes_input = runs_whole_sequence(scene.op(site)) and not (step.goes_backwards or step.is_one_step)
    for cells, gates in options:
        if all(_fits(weights, cell, scene) for weights, cell in zip(directions, cells, strict=False)):
            binding = Binding(sites, [], site.data if takes_input else None)
            for weights, cell in zip(directions, cells, strict=False):
                _link_cell(binding, weights, cell, gates, order, scene)
            if len(cells) < len(directions):
                binding.differences.append(OneDirection(site=site))
            yield binding


def _is_first_use(site: Site, scene: Scene) -> bool:
    """A cell in a loop has a site for each time step, and all of them would propose the same links."""
    return not any(other.op < site.op and other.tensors == site.tensors for other in scene.sites.all)


def _other_directions(site: Site, scene: Scene) -> list[Site]:
    """The other direction of a bidirectional module, or else the later free modules of the same kind."""
    later = (s for s in scene.sites.all if s.family is site.family and s.rank > site.rank and s.tensors != site.tensors)
    same_module = [other for other in scene.sites.at[site.op] if other is not site]
    return same_module or [other for other in later if not scene.map.has_tensor(other.tensors[0])]


def _fits(weights: dict[str, int], cell: Cell, scene: Scene) -> bool:
    return all(
        role in cell and cell[role].shape == shape_after(out_first, scene.shape(weights[role])) for role in KERNELS
    )


def _link_cell(
    binding: Binding, weights: dict[str, int], cell: Cell, gates: tuple[int, ...], order: Array | None, scene: Scene
) -> None:
    """Add the links that put these of Keras's gates into a cell. `order` is that of the input features."""
    *window, units, width = scene.shape(weights["recurrent_kernel"])
    rows, columns = np.arange(width).reshape(-1, units)[list(gates)].ravel(), slice(None) if order is None else order
    swapped = "" if list(gates) == sorted(gates) else f", gates in the order {gates}"
    how = ("output channels first" if window else "transposed") + swapped
    reordered = how if order is None else f"{how}, {REORDERED}"
    binding.links += [
        Link(weights["kernel"], lambda kernel: out_first(kernel)[rows][:, columns], cell["kernel"], reordered),
        Link(weights["recurrent_kernel"], lambda kernel: out_first(kernel)[rows], cell["recurrent_kernel"], how),
    ]
    slots, site = tuple(cell[role] for role in ("bias", "second_bias") if role in cell), binding.sites[0]
    if (bias := weights.get("bias")) is None:
        binding.fills |= {slot.tensor: 0.0 for slot in slots}
        binding.differences += [ExtraOperand(site=site, what="bias", slots=slots)] if slots else []
    elif len(slots) < math.prod(scene.shape(bias)) // width:
        binding.differences.append(MissingOperand(site=site, what="bias", weight=bias))
    elif len(scene.shape(bias)) == 2:  # Keras has both biases
        binding.links += [
            Link(bias, lambda both: both[0, rows], slots[0], f"first row{swapped}"),
            Link(bias, lambda both: both[1, rows], slots[1], f"second row{swapped}"),
        ]
    else:
        first = Link(bias, lambda values: values[rows], slots[0], f"as is{swapped}")
        seconds = (replace(first, slot=slot, how="zero; added on the way back", only="to keras") for slot in slots[1:])
        binding.links += [first, *seconds]


def _halves(joined: Slot, features: int) -> list[tuple[Slot, Slot]]:
    """Both ways to split a joined kernel into (kernel, recurrent kernel): input columns first, or state first."""
    return [
        (joined.then(lambda w: w[:, :features]), joined.then(lambda w: w[:, features:])),
        (joined.then(lambda w: w[:, -features:]), joined.then(lambda w: w[:, :-features])),
    ]


def _hand_written(directions: int, sizes: _Sizes, site: Site, scene: Scene) -> Iterator[list[Cell]]:
    """Cells whose tensors hold all gates together: the next free ones of the right sizes, in each role."""
    later = (s for s in scene.sites.all if s.rank >= site.rank and (s.is_bare or sizes.is_part(s)))
    names = dict.fromkeys(name for each in later for name in each.tensors if not scene.map.has_tensor(name))
    free = list(map(scene.sites.tensor_slot, names))
    orientations: list[Callable[[Array], Array]] = [np.asarray] if sizes.window else [np.asarray, np.transpose]
    joined_size = (sizes.features + sizes.units) * sizes.width * math.prod(sizes.window)
    cells: list[list[Cell]] = []
    for _ in range(directions):
        module = free[0].tensor.rpartition(".")[0].rpartition(".")[0] if free else ""
        near = [slot for slot in free if slot.tensor.startswith(module)][: len(TORCH_ROLES)]
        kernels = [slot for slot in near if len(slot.shape) == 2 + len(sizes.window) and sizes.width in slot.shape][:2]
        joined = [slot for slot in kernels[:1] if slot.size == joined_size]
        biases = [slot for slot in near if slot.shape == (sizes.width,)][: 1 if joined else 2]
        options = []
        for orient in orientations:
            options += [halves for slot in joined for halves in _halves(slot.then(orient), sizes.features)]
            options += [(a.then(orient), b.then(orient)) for a, b in itertools.permutations(kernels, 2) if not joined]
        orderings = itertools.product(options, itertools.permutations(biases))
        cells.append([dict(zip(TORCH_ROLES, (*pair, *rest), strict=False)) for pair, rest in orderings])
        free = [slot for slot in free if slot not in (*(joined or kernels), *biases)]
    for choice in zip(*cells, strict=False):
        if any(choice[0][role].tensor in site.tensors for role in KERNELS):
            yield list(choice)


def _gate_by_gate(weights: dict[str, int], sizes: _Sizes, site: Site, scene: Scene) -> Iterator[Binding]:
    """A cell with layers of its own for each gate: one on the input and one on the state, or one on both."""
    count = sizes.width // sizes.units
    later = (s for s in reversed(scene.sites.all) if s.rank >= site.rank and sizes.is_part(s))
    free = (s for s in later if s.slots["kernel"].shape[0] == sizes.units and not scene.map.has_tensor(s.tensors[0]))
    layers = sorted(
        {s.slots["kernel"].tensor: s for s in free}.values(), key=lambda s: s.rank
    )  # each at its first call
    if count == 1 or site not in layers:
        return

    def cell(kernel: Slot, recurrent_kernel: Slot, *sites: Site) -> Cell:
        biases = (each.slots["bias"] for each in sites if "bias" in each.slots)
        return dict(zip(TORCH_ROLES, (kernel, recurrent_kernel, *biases), strict=False))

    if site.slots["kernel"].shape[1] == sizes.features + sizes.units:
        ways = [[cell(*_halves(s.slots["kernel"], sizes.features)[way], s) for s in layers[:count]] for way in (0, 1)]
    else:
        ops = scene.sites.graph.ops
        added: dict[int, list[Site]] = {}  # a gate adds its two layers, so one operation uses both
        for layer in layers[: 2 * count]:
            users = (user for user in scene.sites.users[layer.output] if not ops[user].kind.endswith("_like"))
            added.setdefault(next(users, layer.op), []).append(layer)
        pairs = [pair for pair in added.values() if len(pair) == 2]
        ways = [
            [cell(a.slots["kernel"], b.slots["kernel"], a, b) for a, b in (p[::way] for p in pairs)] for way in (1, -1)
        ]
    wanted = [[(size, *sizes.window) for size in (sizes.features, sizes.units)]] * count
    for cells, gates in itertools.product(ways, itertools.permutations(range(count))):
        if [[each[role].shape[1:] for role in KERNELS] for each in cells] == wanted:
            binding = Binding([site])
            for each, gate in zip(cells, gates, strict=True):
                _link_cell(binding, weights, each, (gate,), None, scene)
            yield binding
