"""The passes compared so far, on which a fix has to work too."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from parity.measure.distances import is_evidence
from parity.measure.plan import Plan
from parity.measure.replay import Replay
from parity.program.edits import Edit, edited
from parity.program.graph import Graph
from parity.torch_side.evaluate import CannotRun

_ROOM = 16_000_000  # values, in the passes that are kept and their weights


@dataclass
class Seen:
    """One pass, with the `anchors` that it can judge, and its own `trace` if it did not use the paired graph."""

    replay: Replay
    anchors: Container[int]
    trace: Graph | None = None
    plan: Plan | None = None  # the one that `replay` was last made for

    def under(self, plan: Plan) -> Replay:
        """Its replay, with the waived fixes that have gone into the graph since."""
        if plan is not self.plan:
            graph = plan.pairing.graph if self.trace is None else edited(self.trace, plan.pairing.edits)
            run = self.replay.run
            fitted = plan.at_other_sizes(graph, run) if run.varies not in (None, "constants") else plan
            self.replay, self.plan = Replay(fitted, graph, run, self.replay.weights), plan
        return self.replay


class Passes:
    """A large model's passes are not kept, since only one of them should be in memory at a time."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.dropped = plan, 0
        self._kept: list[Seen] = []
        self._room = _ROOM

    def add(self, seen: Seen) -> None:
        size = sum(tensor.size for tensor in seen.replay.run.tensors) + self.plan.outline.size
        if size <= self._room:
            self._room -= size
            self.keep(seen)
        else:
            self.dropped += 1

    def keep(self, seen: Seen) -> None:
        """Keep a pass whatever its size, as one that has refuted a fix."""
        if not any(seen is other for other in self._kept):
            self._kept.append(seen)

    def judging(self, value: int) -> Iterator[Replay]:
        return (seen.under(self.plan) for seen in self._kept if value in seen.anchors)


def refutes(replay: Replay, value: int, fixes: Sequence[Edit]) -> bool:
    """Whether an anchor differs on this pass once these fixes are made."""
    fixed = replay.after(fixes)
    starts = {value, *fixed.segment(value).starts} & replay.plan.anchors.keys()
    layouts = (replay.plan.anchors[start].arrangement for start in starts - {value})
    if any(math.prod(each.keras_shape) != math.prod(each.torch_shape) for each in layouts):
        return False  # another fault has changed a size before this step
    try:
        distance = fixed.attempt(value, measured=False).distance
    except CannotRun:
        return True
    return not distance.agrees and is_evidence(fixed, value, distance)
