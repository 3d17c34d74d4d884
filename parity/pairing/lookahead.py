"""Tell branches of equal shape apart by the activation that follows each."""

import math

import numpy as np

from parity.pairing.board import Board
from parity.pairing.flow import Flow, only_moves
from parity.recording.data import Step
from parity.torch_side.evaluate import Segment
from parity.torch_side.graph import MOVES, Op

_EXACT = 1e-5
_HUGE = 1e6


def doubt(board: Board, flow: Flow, step: Step) -> float:
    """From 0, when both sides go on alike after a step that has just been bound, to 0.25."""
    tensor = step.outputs[0]
    if tensor not in board.found:
        return 0.0
    later = (flow.steps[index] for index in flow.users[tensor])
    ours = next((s for s in later if s.inputs == [tensor] and not s.weights and not only_moves(s)), None)
    theirs = _functions_of(board, board.found[tensor])
    if ours is None:
        return 0.25 * any(op.name not in MOVES for op in theirs)
    if ours.outputs[0] not in board.computed:
        return 0.25
    value, layout, array = board.computed[ours.outputs[0]]
    is_exact = board.aligner.gap(ours.outputs[0], layout, array, sampled=True) < _EXACT
    return 0.0 if is_exact and _has_same_cap(board, ours, board.found[tensor], value) else 0.1


def _has_same_cap(board: Board, ours: Step, source: int, result: int) -> bool:
    """The pairing probe seldom reaches a ReLU's cap, so PyTorch's function is tried on a huge value."""
    activation = ours.settings.get("activation")
    if ours.kind != "ReLU" and activation not in ("relu", "relu6"):
        return True
    segment = Segment.of(board.graph, [result], {source})
    if any(board.graph.values[start].constant is None for start in segment.starts if start != source):
        return False
    theirs = segment.forward(lambda _: np.full(board.graph.values[source].shape, _HUGE, np.float32))[0].max()
    return math.isclose(theirs, ours.settings.get("max_value", 6 if activation == "relu6" else _HUGE), rel_tol=1e-3)


def _functions_of(board: Board, value: int) -> list[Op]:
    """The operations that follow from this value alone."""
    own, found = [value], []
    for current in own:
        for index in board.sites.users.get(current, ()):
            op = board.graph.ops[index]
            alone = all(source in own or source not in board.sites.dynamic for source in op.inputs)
            if alone and index not in board.sites.at and op.outputs[0] not in own:
                own += op.outputs
                found.append(op)
    return found
