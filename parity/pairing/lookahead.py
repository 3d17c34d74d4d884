"""Tell branches of equal shape apart by the activation that follows each."""

from parity.pairing.board import Board
from parity.pairing.flow import Flow, only_moves
from parity.recording.data import Step
from parity.torch_side.graph import MOVES, Op

_EXACT = 1e-5
_CAPS = ("relu6", "hardtanh", "clamp", "clip", "minimum")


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
    value, array = board.computed[ours.outputs[0]]
    is_exact = board.aligner.gap(ours.outputs[0], board.anchors[value].arrangement, array, sampled=True) < _EXACT
    # The pairing probe seldom reaches a cap, so the code has to show it.
    has_cap = ours.settings.get("activation") == "relu6" or "max_value" in ours.settings
    return 0.0 if is_exact and has_cap == any(op.name.startswith(_CAPS) for op in theirs) else 0.1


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
