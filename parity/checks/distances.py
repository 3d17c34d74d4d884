"""The distance at every anchor of one pass, leaving out differences that later steps undo."""

import heapq
import math
from collections.abc import Container

import numpy as np

from parity.checks.floor import Distance
from parity.checks.replay import Attempt, Replay
from parity.pairing.flow import only_moves
from parity.recording import seeded
from parity.recording.data import Array, Step
from parity.torch_side.graph import MOVES

_HEALING_STEPS = 8


def measure(replay: Replay, *, measured: bool, known: Container[int]) -> dict[int, Distance]:
    """`known` anchors are faults already, so nothing excuses them."""
    plan, distances = replay.plan, dict[int, Distance]()
    for value in plan.segments:
        if value in plan.copies or value in distances:
            continue
        attempt, segment = replay.attempt(value, measured=measured), replay.segment(value)
        if attempt.distance.agrees:
            distances[value] = attempt.distance
            plan.copies |= {value} if _is_copy(replay, value, attempt) else set()
        elif attempt.distance.magnified:  # no evidence either way; another pass has to judge it
            continue
        elif all(np.isfinite(replay.given(start)).all() for start in segment.starts if start in plan.anchors):
            distances[value] = attempt.distance
            distances |= {} if value in known else _healed(replay, value, attempt)
    return distances


def _is_copy(replay: Replay, value: int, attempt: Attempt) -> bool:
    """Both sides only move values here. What moves the pairing probe's rightly moves any rightly."""
    plan, segment = replay.plan, replay.segment(value)
    return (
        replay.run.steps is plan.steps
        and not attempt.distance.error
        and all(replay.graph.ops[index].name in MOVES for index in segment.ops)
        and all(start in plan.anchors for start in segment.starts)
        and all(only_moves(plan.steps[index]) for index in plan.regions[value])
        and bool(np.ptp(attempt.rounded * 1.0))
    )


def _healed(replay: Replay, value: int, attempt: Attempt) -> dict[int, Distance]:
    """A difference that later steps undo is no fault: a scale that is applied earlier, or values at padding.

    Later steps can also merely shrink a real difference below rounding. So the same errors are sent
    on again in shuffled places, and must then be seen. And they can saturate on a far probe, so what
    the pairing pass did not show to be undone may only be undone at once, as a cap written in two steps is.
    """
    budget = math.inf if _spares_rows(replay, value, attempt) else _HEALING_STEPS
    dropped, distances = _carry(replay, value, attempt, budget)
    plan, is_first = replay.plan, replay.run.steps is replay.plan.steps
    passed = (plan.steps[index] for later in distances.keys() - {value} for index in plan.regions[later])
    if not dropped or not (is_first or value in plan.undone or all(map(_is_plain, passed))):
        return {}
    keras = replay.given(value)
    errors = np.nan_to_num(attempt.exact - keras).ravel()
    shuffled = keras + errors[np.argsort(seeded.uniform(errors.shape, 0, "shuffle"), kind="stable")].reshape(
        keras.shape
    )
    if _carry(replay, value, Attempt(attempt.distance, shuffled, shuffled), len(dropped))[0]:
        return {}
    replay.dropped |= dropped
    plan.undone |= dropped if is_first else set()
    return distances


def _is_plain(step: Step) -> bool:
    """It has no weights, and cannot saturate."""
    names = " ".join([step.kind, step.settings.get("activation", ""), *step.settings.get("ops", ())]).lower()
    return not step.weights and not any(name in names for name in ("softmax", "sigmoid", "tanh"))


def _carry(replay: Replay, value: int, attempt: Attempt, budget: float) -> tuple[set[int], dict[int, Distance]]:
    """Let PyTorch go on with its own values until every path agrees again.

    Returns the anchors that were passed over and the new distances, or nothing if an output comes first.
    """
    carried: dict[int, tuple[Array, Array]] = {}
    distances: dict[int, Distance] = {}
    queue = [(replay.plan.rank[value], value)]
    while queue:
        current = heapq.heappop(queue)[1]
        if current in distances:
            continue
        attempt = attempt if current == value else replay.attempt(current, instead=carried)
        if attempt.distance.agrees and attempt.distance.conclusive:
            distances[current] = attempt.distance
            continue
        if current in replay.graph.outputs or len(carried) >= budget:
            return set(), {}
        carried[current], distances[current] = (attempt.rounded, attempt.exact), Distance(0.0, 0.0)
        for later in replay.plan.later[current]:
            heapq.heappush(queue, (replay.plan.rank[later], later))
    return set(carried), distances


def _spares_rows(replay: Replay, value: int, attempt: Attempt) -> bool:
    """Padded positions may differ grossly through a whole stack of layers, until a mask removes them."""
    anchor = replay.plan.anchors[value]
    keras = replay.run.tensors[anchor.tensor]
    if keras.ndim < 3 or keras.dtype.kind != "f":
        return False
    gaps = np.abs(anchor.arrangement.to_keras(attempt.exact) - keras).reshape(*keras.shape[:2], -1).max(axis=-1)
    size = seeded.rms(keras)
    return bool(gaps.min() < 100 * replay.plan.epsilon * size and gaps.max() > 1e4 * gaps.min())
