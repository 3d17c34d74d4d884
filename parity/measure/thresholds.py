"""Find the constants of either program that the usual probes may not cross, and watch whether a pass does."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from parity.measure.replay import Replay
from parity.program.thresholds import KerasThresholds, is_crossed, is_out_of_reach, probe_sizes, thresholds
from parity.recording.data import Array
from parity.torch_side.evaluate import CannotRun, Segment


@dataclass(frozen=True)
class Lead:
    """A PyTorch operation that holds one of its operands against a threshold."""

    op: int
    operand: int
    threshold: float


class Thresholds:
    def __init__(self, replay: Replay) -> None:
        assert replay.run.program is not None
        plan, in_keras = replay.plan, KerasThresholds(replay.run.program)
        self.open: list[Lead] = []  # those that no pass has crossed
        # A probe that is aimed at a threshold is compared only here. Elsewhere its values are none that a user meets.
        self.anchors: set[int] = set()
        for value, segment in plan.segments.items():
            leads = [lead for index in segment.ops for lead in _leads(replay, index)]
            nodes = (node for index in plan.regions[value] for node in plan.steps[index].all_nodes())
            if leads or any(map(is_out_of_reach, in_keras(nodes))):
                self.anchors.add(value)
            self.open += leads

    @property
    def sizes(self) -> list[float]:
        """Those of the probes that would cross the open leads."""
        return probe_sizes(lead.threshold for lead in self.open)

    def note(self, replay: Replay) -> None:
        """Close the leads that this pass crosses."""
        pairs = ((lead, _computed(replay, lead.operand)) for lead in self.open)
        self.open = [lead for lead, values in pairs if values is None or not is_crossed(lead.threshold, values)]


def _leads(replay: Replay, index: int) -> list[Lead]:
    op, values = replay.graph.ops[index], replay.graph.values
    found = filter(is_out_of_reach, thresholds(op, partial(_constant, replay)))
    leads = [
        Lead(index, v, n) for n in dict.fromkeys(found) for v in op.inputs if values[v].varies and values[v].floating
    ]
    # Whole numbers are counts, such as the sum of a mask, which no probe can move.
    return [
        lead for lead in leads if (found_values := _computed(replay, lead.operand)) is None or np.any(found_values % 1)
    ]


def _constant(replay: Replay, value: int) -> Array | None:
    """The numbers in a value that depends neither on the inputs nor on Keras's weights."""
    graph = replay.graph
    if graph.values[value].varies:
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
