"""Find the constants of either program that the usual probes may not cross, and watch whether a pass does."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from parity.layers.moves import MOVES
from parity.measure.replay import Replay
from parity.program import thresholds
from parity.program.graph import Graph
from parity.recording.data import Array, Leads
from parity.recording.seeded import sample
from parity.torch_side.evaluate import CannotRun, Segment

_FAR_SIZE = 64  # of a layer's largest channels on a far probe


@dataclass(frozen=True)
class Lead:
    """A PyTorch operation that holds one of its operands against a threshold."""

    op: int
    operand: int
    threshold: float
    peak: float = field(default=0.0, compare=False)  # the largest that the operand has been on a far probe


class Thresholds:
    def __init__(self, replay: Replay) -> None:
        assert replay.run.program is not None
        plan, graph, in_keras = replay.plan, replay.graph, thresholds.KerasThresholds(replay.run.program)
        self._with_log = thresholds.has_log([*graph.ops, *replay.run.program.all_nodes()])
        self._open: list[Lead] = []  # those that no pass has crossed
        self._shared: list[Lead] = []  # those whose constant the same step has in Keras
        self._marks: list[float] = []  # the constants that the port compares an input with
        self._length = thresholds.longest_bound(graph.live_ops().values(), graph.values)
        # A probe that is aimed at a threshold is compared only here. Elsewhere its values are none that a user meets.
        self.anchors: set[int] = set()
        for value, segment in plan.segments.items():
            leads = [lead for index in segment.ops for lead in self._leads(replay, index)]
            nodes = (node for index in plan.regions[value] for node in plan.steps[index].all_nodes())
            numbers = in_keras(nodes)
            if leads or any(thresholds.is_out_of_reach(number, self._with_log) for number in numbers):
                self.anchors.add(value)
            self._open += leads
            self._shared += _among(leads, numbers)
        # A condition leads to no output, so it is in no segment. A probe that crosses it is compared end to end.
        conditions = set(range(len(graph.ops))) - graph.live_ops().keys() if graph.follows_data else set()
        leads = [lead for index in sorted(conditions) for lead in self._leads(replay, index)]
        self._open += leads
        self._shared += _among(leads, in_keras(replay.run.program.all_nodes())) if leads else []

    @property
    def out_of_reach(self) -> list[Lead]:
        """The leads that no pass has crossed. A probe was aimed at those that Keras has too."""
        leads = (lead for lead in self._open if thresholds.is_out_of_reach(lead.threshold, self._with_log))
        return [lead for lead in leads if lead not in self._shared]

    @property
    def leads(self) -> Leads:
        """What would cross the port's constants. An operand that was scaled down needs a probe so much larger."""
        scaled = (
            _FAR_SIZE * lead.threshold / lead.peak for lead in self._open if 0 < 2 * lead.peak < abs(lead.threshold)
        )
        sizes = thresholds.probe_sizes([*(lead.threshold for lead in self._open), *scaled], self._with_log)
        return Leads(tuple(sizes), tuple(dict.fromkeys(self._marks)), self._length)

    def note(self, replay: Replay) -> None:
        """Close the leads that this pass crosses."""
        still_open = []
        for lead in self._open:
            values = _computed(replay, lead.operand)
            if values is not None and not thresholds.is_crossed(lead.threshold, values):
                peak = float(np.abs(values).max()) if replay.run.kind == "far" and values.size else 0.0
                still_open.append(replace(lead, peak=max(lead.peak, peak)))
        self._open = still_open

    def _leads(self, replay: Replay, index: int) -> list[Lead]:
        graph, op = replay.graph, replay.graph.ops[index]
        numbers = [n for n in dict.fromkeys(thresholds.thresholds(op, partial(_constant, replay))) if math.isfinite(n)]
        operands = [value for value in op.inputs if graph.values[value].varies] if numbers else []
        if op.kind in ("eq", "ne") and any(_is_input(graph, value) for value in operands):
            self._marks += [n for n in numbers if n not in (0, 1) and not any(_holds(replay, v, n) for v in operands)]
            return []
        met = [n for n in numbers if abs(n) >= 1 or thresholds.is_out_of_reach(n, self._with_log)]
        # Whole numbers are ids or counts, such as the sum of a mask, which no larger or smaller probe would move.
        moving = [v for v in operands if met and (found := _computed(replay, v)) is not None and _has_fractions(found)]
        return [Lead(index, value, number) for number in met for value in moving]


def _among(leads: list[Lead], numbers: list[float]) -> list[Lead]:
    return [lead for lead in leads if np.isclose(numbers, lead.threshold, 1e-6, 0).any()]


def _has_fractions(array: Array) -> bool:
    return bool(np.any(sample(array) % 1) or np.any(array % 1))  # the samples nearly always settle it


def _is_input(graph: Graph, value: int) -> bool:
    ops = graph.between([value])[0]
    return all(graph.ops[index].kind in MOVES | {"long", "int"} for index in ops)


def _holds(replay: Replay, value: int, number: float) -> bool:
    found = _computed(replay, value)
    return found is None or bool((found == number).any())


def _constant(replay: Replay, value: int) -> Array | None:
    """The numbers in a value that depends neither on the inputs nor on Keras's weights."""
    graph = replay.graph
    if graph.values[value].varies or graph.values[value].size > thresholds.MOST_VALUES:
        return None
    names = (graph.values[start].tensor or "" for start in graph.between([value])[1])
    return None if any(map(replay.plan.pairing.map.has_tensor, names)) else _computed(replay, value)


def _computed(replay: Replay, value: int) -> Array | None:
    try:
        if value in replay.plan.anchors:
            return replay.given(value)
        return Segment.of(replay.graph, [value], replay.plan.anchors).forward(replay.given)[0]
    except CannotRun:
        return None
