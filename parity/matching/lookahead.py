"""Tell branches of equal shape apart by the activation that follows each."""

import math

import numpy as np

from parity.layers.activation import Activation
from parity.layers.code import Custom
from parity.layers.moves import MOVES
from parity.layers.step import Step
from parity.matching import scores
from parity.matching.board import Board
from parity.program.graph import Op
from parity.torch_side.evaluate import Segment

_HUGE = 1e6  # above any cap


def doubt(board: Board, step: Step) -> float:
    """How differently the two sides go on after a step that has just been bound. It is 0 if they go on alike."""
    tensor, run = step.outputs[0], board.run
    if tensor not in board.found:
        return 0.0
    later = (run.steps[index] for index in run.flow.users[tensor])
    following = next((s for s in later if s.inputs == [tensor] and not s.weights and not s.only_moves), None)
    if following is None and isinstance(step, Custom):  # raw code goes on without a result that could be compared
        return 0.0
    if following is None:
        return scores.OTHER_ACTIVATION * any(op.kind not in MOVES for op in _functions_of(board, board.found[tensor]))
    if following.outputs[0] not in board.computed:
        return scores.OTHER_ACTIVATION
    value, layout, array = board.computed[following.outputs[0]]
    is_exact = board.aligner.gap(following.outputs[0], layout, array, sampled=True) < scores.EXACT
    return 0.0 if is_exact and _has_same_cap(board, following, board.found[tensor], value) else scores.NEAR_ACTIVATION


def _has_same_cap(board: Board, step: Step, source: int, result: int) -> bool:
    """Whether both ReLUs have the same maximum. The first probe seldom reaches it, so a huge value is tried."""
    if not (isinstance(step, Activation) and step.is_rectifier):
        return True
    segment = Segment.of(board.graph, [result], {source})
    if any(board.graph.values[start].constant is None for start in segment.starts if start != source):
        return False
    largest = segment.forward(lambda _: np.full(board.graph.values[source].shape, _HUGE, np.float32))[0].max()
    return math.isclose(largest, step.cap or _HUGE, rel_tol=scores.SAME)


def _functions_of(board: Board, value: int) -> list[Op]:
    """The operations that follow from this value alone."""
    derived, found = [value], []
    for current in derived:
        for index in board.sites.users.get(current, ()):
            op = board.graph.ops[index]
            is_alone = all(source in derived or source not in board.sites.dynamic for source in op.inputs)
            if is_alone and index not in board.sites.at and op.outputs[0] not in derived:
                derived += op.outputs
                found.append(op)
    return found
