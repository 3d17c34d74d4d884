"""Bind recurrent layers: to a stock PyTorch module, or to a cell that is written by hand.

A *cell* here is the slots of one direction, by role. Its kernels are (gates * units, in, *window).
"""

import itertools
import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from parity.layers.convolution import Convolution
from parity.layers.dense import Dense
from parity.layers.kernel import out_first
from parity.layers.recurrent import KERNELS, TORCH_ROLES, Recurrent, runs_whole_sequence
from parity.matching.binders.operands import REORDERED, how_stored, input_order, reordered
from parity.matching.binding import Binding, Scene
from parity.matching.differences import ExtraOperand, MissingOperand, OneDirection
from parity.matching.links import Link, Slot
from parity.matching.sites import Site
from parity.recording.data import Array

Cell = dict[str, Slot]


class _Way(NamedTuple):
    """One way in which PyTorch may hold a direction."""

    cell: Cell
    gates: tuple[int, ...]  # see `Recurrent.gate_orders`
    module: Site | None = None  # if it is a stock one


@dataclass(frozen=True)
class _Direction:
    """One direction of a Keras layer."""

    family: type[Recurrent]
    weights: dict[str, int]
    window: tuple[int, ...]
    features: int
    units: int
    width: int  # gates * units

    @classmethod
    def of(cls, family: type[Recurrent], weights: dict[str, int], scene: Scene) -> "_Direction":
        *window, features, width = scene.shape(weights["kernel"])
        return cls(family, weights, tuple(window), features, scene.shape(weights["recurrent_kernel"])[-2], width)

    def is_part(self, site: Site) -> bool:
        """Whether a site is the kind of layer that a hand-written cell of these sizes is made of."""
        return site.family is (Convolution if self.window else Dense)

    def in_module(self, site: Site) -> _Way:
        return _Way(site.slots, self.family.gate_orders[0], site)

    def fits(self, cell: Cell, rows: int | None = None) -> bool:
        """Whether a cell's kernels have the right shapes, for all gates or for this number of rows."""
        wanted = [(rows or self.width, size, *self.window) for size in (self.features, self.units)]
        return [cell[role].shape for role in KERNELS if role in cell] == wanted


def bindings(step: Recurrent, site: Site, scene: Scene) -> Iterator[Binding]:
    families = zip((type(step), step.backward_family), step.directions, strict=False)
    directions = [_Direction.of(family, weights, scene) for family, weights in families]
    forward = directions[0]
    if site.family is forward.family:
        ways = [forward.in_module(site)]
    elif (site.is_bare or forward.is_part(site)) and _is_first_use(site, scene):
        ways = _hand_written(forward, site, scene)
        if len(directions) == 1:
            yield from _gate_by_gate(forward, site, scene)
    else:
        return
    order = input_order(step, site, scene)
    takes_input = runs_whole_sequence(scene.op(site)) and not (step.goes_backwards or step.is_one_step)
    for option in [(way,) for way in ways] if len(directions) == 1 else _with_backward(ways, directions, site, scene):
        placed = list(zip(directions, option, strict=False))
        if all(each.fits(way.cell) for each, way in placed) and _reads_kernel(site, option[0].cell):
            sites = [site, *(way.module for way in option[1:] if way.module)]
            binding = Binding(sites, [], site.data if takes_input else None)
            for direction, way in placed:
                _link_cell(binding, direction, way, order, scene)
            if len(option) < len(directions):
                binding.differences.append(OneDirection(site=site))
            yield binding


def _is_first_use(site: Site, scene: Scene) -> bool:
    """A cell in a loop has a site for each time step, and all of them would propose the same links."""
    return not any(other.op < site.op and other.tensors == site.tensors for other in scene.sites.all)


def _reads_kernel(site: Site, cell: Cell) -> bool:
    return any(cell[role].tensor in site.tensors for role in KERNELS)


def _with_backward(ways: list[_Way], directions: list[_Direction], site: Site, scene: Scene) -> list[tuple[_Way, ...]]:
    """Each of the forward direction's ways with one for the backward direction, or alone if PyTorch has none."""
    forward, backward = directions
    if others := [other for other in scene.sites.at[site.op] if other is not site]:  # a bidirectional module
        return [(way, backward.in_module(others[0])) for way in ways if others[0].family is backward.family]
    alike = (s for s in scene.sites.all if s.family is backward.family and s.tensors != site.tensors)
    modules = [other for other in alike if not scene.map.has_tensor(other.tensors[0])]
    fitting = [other for other in modules if backward.fits(other.slots)]
    nearest = [s for s in fitting if s.rank > site.rank][:1] + [s for s in fitting if s.rank < site.rank][-1:]
    found: list[tuple[_Way, ...]] = [(way, backward.in_module(other)) for other in nearest for way in ways]

    by_hand = _hand_written(backward, site, scene, {slot.tensor for way in ways for slot in way.cell.values()})
    is_stock = site.family is forward.family
    if forward.family is backward.family and not is_stock:  # one piece of code runs both, so they are laid out alike
        return found + list(zip(ways, by_hand, strict=False))
    found += [(first, second) for first in ways for second in by_hand if backward.fits(second.cell)]
    return [(ways[0],)] if is_stock and not found and not modules else found


def _link_cell(binding: Binding, direction: _Direction, way: _Way, order: Array | None, scene: Scene) -> None:
    """Add the links that put some of Keras's gates into a cell. `order` is that of the input features."""
    weights, cell, gates = direction.weights, way.cell, way.gates
    rows = np.arange(direction.width).reshape(-1, direction.units)[list(gates)].ravel()
    which = "" if list(gates) == sorted(gates) else f", gates in the order {gates}"
    which = which if len(rows) == direction.width else f", gate {gates[0]}"
    for role, columns in zip(KERNELS, (order, None), strict=True):
        how = how_stored(cell[role], has_window=bool(direction.window)) + which
        how += "" if columns is None else f", {REORDERED}"
        binding.links.append(Link(weights[role], reordered(out_first, rows, columns), cell[role], how))
    slots, site = tuple(cell[role] for role in ("bias", "second_bias") if role in cell), binding.sites[0]
    if (bias := weights.get("bias")) is None:
        binding.fills |= {slot.tensor: 0.0 for slot in slots}
        binding.differences += [ExtraOperand(site=site, what="bias", slots=slots)] if slots else []
    elif len(slots) < scene.size(bias) // direction.width:
        binding.differences.append(MissingOperand(site=site, what="bias", weight=bias))
    elif len(scene.shape(bias)) == 2:  # Keras has both biases
        binding.links += [
            Link(bias, lambda both: both[0, rows], slots[0], f"first row{which}"),
            Link(bias, lambda both: both[1, rows], slots[1], f"second row{which}"),
        ]
    else:
        first = Link(bias, lambda values: values[rows], slots[0], f"as is{which}")
        binding.links += [first, *map(first.as_second_bias, slots[1:])]


def _halves(joined: Slot, features: int) -> list[tuple[Slot, Slot]]:
    """Both ways to split a joined kernel into (kernel, recurrent kernel): input columns first, or state first."""
    return [
        (joined.then(lambda w: w[:, :features]), joined.then(lambda w: w[:, features:])),
        (joined.then(lambda w: w[:, -features:]), joined.then(lambda w: w[:, :-features])),
    ]


def _hand_written(direction: _Direction, site: Site, scene: Scene, taken: Container[str] = ()) -> list[_Way]:
    """Cells whose tensors hold all gates together: the next free ones of the right sizes, in each role."""
    later = (s for s in scene.sites.all if s.rank >= site.rank and (s.is_bare or direction.is_part(s)))
    free = list(dict.fromkeys(n for s in later for n in s.tensors if n not in taken and not scene.map.has_tensor(n)))
    module = free[0].rpartition(".")[0].rpartition(".")[0] if free else ""  # "cell" for "cell.on_input.weight"
    near = [scene.sites.tensor_slot(name) for name in free if name.startswith(module)][: len(TORCH_ROLES)]
    window, width = direction.window, direction.width
    kernels = [slot for slot in near if len(slot.shape) == 2 + len(window) and width in slot.shape][:2]
    is_joined = bool(kernels) and kernels[0].size == (direction.features + direction.units) * width * math.prod(window)
    biases = [slot for slot in near if slot.shape == (width,)][: 1 if is_joined else 2]
    pairs = []
    for oriented in [kernels] if window else [kernels, [slot.transposed() for slot in kernels]]:
        pairs += _halves(oriented[0], direction.features) if is_joined else list(itertools.permutations(oriented, 2))
    ways = itertools.product(pairs, itertools.permutations(biases), direction.family.gate_orders)
    return [_Way(_cell(*pair, *rest), gates) for pair, rest, gates in ways]


def _gate_by_gate(direction: _Direction, site: Site, scene: Scene) -> Iterator[Binding]:
    """A cell with layers of its own for each gate: one on the input and one on the state, or one on both."""
    count, first_calls = direction.width // direction.units, dict[str, Site]()
    for other in (s for s in scene.sites.all if s.rank >= site.rank and direction.is_part(s)):
        if other.slots["kernel"].shape[0] == direction.units and not scene.map.has_tensor(other.tensors[0]):
            first_calls.setdefault(other.slots["kernel"].tensor, other)
    layers = list(first_calls.values())
    if count == 1 or site not in layers:
        return

    def cell(kernels: Iterable[Slot], *sites: Site) -> Cell:
        return _cell(*kernels, *(each.slots["bias"] for each in sites if "bias" in each.slots))

    if site.slots["kernel"].shape[1] == direction.features + direction.units:
        halves = [[cell(pair, s) for pair in _halves(s.slots["kernel"], direction.features)] for s in layers[:count]]
    else:
        pairs = _added_in_pairs(layers[: 2 * count], scene)
        halves = [[cell((s.slots["kernel"] for s in way), *way) for way in (pair, pair[::-1])] for pair in pairs]
    for cells in zip(*halves, strict=True):  # the input comes first in every gate, or the state does
        if len(cells) == count and all(direction.fits(each, direction.units) for each in cells):
            for gates in itertools.permutations(range(count)):
                binding = Binding([site])
                for each, gate in zip(cells, gates, strict=True):
                    _link_cell(binding, direction, _Way(each, (gate,)), None, scene)
                yield binding


def _added_in_pairs(layers: list[Site], scene: Scene) -> list[list[Site]]:
    """The two layers of each gate. A gate adds their results, so one operation uses both."""
    ops, by_user = scene.sites.graph.ops, dict[int, list[Site]]()
    for layer in layers:
        users = (user for user in scene.sites.users[layer.output] if not ops[user].kind.endswith("_like"))
        by_user.setdefault(next(users, layer.op), []).append(layer)
    return [pair for pair in by_user.values() if len(pair) == 2]


def _cell(*slots: Slot) -> Cell:
    return dict(zip(TORCH_ROLES, slots, strict=False))
