"""Measure the distance at every anchor of one pass, and leave out differences that later steps undo.

A port may scale before a layer in place of after it, or differ at padded positions until a mask removes
them. Neither is a fault. So where an anchor differs, PyTorch goes on with its own values, and the
difference is excused if every path agrees again.
"""

import heapq
import math
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from parity.layers.moves import MOVES
from parity.measure.floor import Distance, is_finite, spares_some_positions
from parity.measure.replay import Attempt, Replay
from parity.recording import seeded

_MOST_PASSED_OVER = 8  # a difference must be undone within this many anchors


@dataclass
class Measured:
    """The result for one pass. That of the first pass guides the later ones."""

    distances: dict[int, Distance] = field(default_factory=dict)  # by anchor
    passed_over: set[int] = field(default_factory=set)  # the anchors whose difference later steps undo
    copies: set[int] = field(default_factory=set)  # those that are only an earlier anchor, rearranged


def measure(
    replay: Replay, first: Measured | None, *, measured: bool, known: Container[int], only: Container[int] | None = None
) -> Measured:
    """Compare every anchor of one pass.

    `first` is the result for the pass that was paired, or None if this is that pass. `measured` is passed on to
    `Replay.attempt`. The `known` anchors are faulty, so nothing excuses them.
    """
    plan, result = replay.plan, Measured()
    for value in plan.segments:
        if value in result.distances or (first and value in first.copies) or (only is not None and value not in only):
            continue
        attempt = replay.attempt(value, measured=measured)
        if attempt.distance.agrees:
            result.distances[value] = attempt.distance
            if first is None and _is_copy(replay, value, attempt):
                result.copies.add(value)
        elif is_evidence(replay, value, attempt.distance):
            result.distances[value] = attempt.distance
            if value not in known and (undone := _undone(replay, value, attempt, first)):
                result.distances |= undone.distances
                result.passed_over |= undone.passed_over
    return result


def is_evidence(replay: Replay, value: int, distance: Distance) -> bool:
    """Whether a gap counts. A step that magnifies rounding, or is given NaN, has to be judged on another pass."""
    if distance.magnified or (replay.run.kind == "far" and distance.may_be_drift(replay.plan.roundings[value])):
        return False
    return all(is_finite(replay.given(start)) for start in replay.segment(value).starts if start in replay.plan.anchors)


def _is_copy(replay: Replay, value: int, attempt: Attempt) -> bool:
    """Whether both sides only move values to get this anchor, and exactly so.

    A rearrangement that is right for one array of distinct values is right for all, so later passes skip it.
    """
    plan, segment = replay.plan, replay.segment(value)
    return (
        not attempt.distance.error
        and all(replay.graph.ops[index].kind in MOVES for index in segment.ops)
        and all(start in plan.anchors for start in segment.starts)
        and all(plan.steps[index].only_moves for index in plan.regions[value])
        and bool(np.ptp(attempt.rounded * 1.0))
    )


def _undone(replay: Replay, value: int, attempt: Attempt, first: Measured | None) -> Measured | None:
    """The distances from this anchor on, if later steps truly undo its difference."""
    plan = replay.plan
    budget = math.inf if _differs_only_at_some_positions(replay, value, attempt) else _MOST_PASSED_OVER
    if (carried := _carry(replay, value, attempt, budget)) is None:
        return None
    # The anchor only looked like Keras's tensor, which PyTorch arrives at later, as `q` does in `x + (q - x)`.
    arrives = carried.distances.keys() - carried.passed_over  # empty at a loose end, where nothing follows
    if arrives and all(plan.anchors[later].tensor == plan.anchors[value].tensor for later in carried.distances):
        return carried
    # On large values, a later step may saturate and so hide a real difference. One that the first pass did not see
    # undone is therefore excused only across steps that have no weights and cannot saturate.
    passed = (plan.steps[index] for later in carried.distances.keys() - {value} for index in plan.regions[later])
    if first and value not in first.passed_over and any(step.weights or step.saturates for step in passed):
        return None
    # Later steps may also just shrink a real difference. As a control, the same errors are shuffled and carried
    # on: if those vanish too, nothing was undone.
    keras = replay.given(value)
    errors = np.nan_to_num(attempt.exact - keras).ravel()
    order = np.argsort(seeded.uniform(errors.shape, 0, "shuffle"), kind="stable")
    shuffled = keras + errors[order].reshape(keras.shape)
    control = _carry(replay, value, Attempt(attempt.distance, shuffled, shuffled), len(carried.passed_over))
    return None if control else carried


def _carry(replay: Replay, value: int, attempt: Attempt, budget: float) -> Measured | None:
    """Let PyTorch go on with its own values until every path agrees again. None if an output comes first."""
    carried: dict[int, Attempt] = {}
    distances: dict[int, Distance] = {}
    queue = [(replay.plan.rank[value], value)]
    while queue:
        current = heapq.heappop(queue)[1]
        if current in distances:
            continue
        attempt = attempt if current == value else replay.attempt(current, carried)
        if attempt.distance.agrees and attempt.distance.conclusive:
            distances[current] = attempt.distance
            continue
        if current in replay.graph.outputs or len(carried) >= budget:
            return None
        carried[current], distances[current] = attempt, Distance(0.0, 0.0)
        for later in replay.plan.later.get(current, ()):
            heapq.heappush(queue, (replay.plan.rank[later], later))
    return Measured(distances, set(carried))


def _differs_only_at_some_positions(replay: Replay, value: int, attempt: Attempt) -> bool:
    """Padded positions may differ grossly through a whole stack of layers, until a mask removes them."""
    anchor = replay.plan.anchors[value]
    keras = replay.run.tensors[anchor.tensor]
    if keras.ndim < 3 or keras.dtype.kind != "f":
        return False
    gaps = np.abs(anchor.arrangement.to_keras(attempt.exact) - keras).reshape(*keras.shape[:2], -1).max(axis=-1)
    return spares_some_positions(gaps, seeded.rms(keras), replay.plan.epsilon)
