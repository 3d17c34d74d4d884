"""Compare the gradients of a real `backward()` with Keras's, and where they differ, with the trace's.

A whole backward pass can differ from Keras's through rounding alone, since a ReLU near zero may flip. The
traced one rounds as the real one does, so what sets those two apart is something that the trace lacks.
"""

from collections.abc import Mapping

from parity.checks import gradients
from parity.checks.floor import EPSILON
from parity.checks.referee import Referee
from parity.checks.replay import Replay
from parity.recording.data import Array
from parity.rules import notes, real_run
from parity.rules.fault import Cause
from parity.torch_side.untraced import BackwardError

_IN_HALF_PRECISION = 0.01  # the trace runs in float32, so many ReLUs flip and only a gross difference shows


def compare(referee: Referee, replay: Replay, seeds: Mapping[int, Array]) -> tuple[list[Cause], list[Cause]]:
    """Returns the causes and the notes."""
    plan, run, outline, model = replay.plan, replay.run, referee.connection.outline, referee.connection.model
    try:
        outputs, found = referee.backward(seeds)
    except BackwardError as error:
        return [real_run.backward_error(error, run)], []
    real, keras = gradients.sketched(plan, outline, found), _keras(referee, replay, seeds)
    del found
    links = plan.pairing.map.by_weight
    differing = {
        gap.weight
        for gap in keras.gaps(real)
        if gap.weight is not None
        and any(k.slot.tensor in model.tensors and model.tensors[k.slot.tensor].trainable for k in links[gap.weight])
    }
    if not differing:
        return [], []
    graph = referee.traced.graph
    if not (distance := referee.gap_to_trace(outputs, plan.epsilon)).agrees:
        if graph.hides_draws:
            return [], [
                notes.not_compared("a real backward() in training mode, as a fused layer draws its own dropout")
            ]
        return [real_run.outputs(referee, run, distance, plan.epsilon)], []
    traced = gradients.sketched(plan, outline, referee.traced_backward(seeds))
    is_half = any(value.dtype.endswith("float16") for value in graph.values)
    reference = {key: traced.get(key, 0 * keras.sketches[key]) for key in differing}
    picture = gradients.Reference(
        replay, outline, traced | reference, seeds.values(), _IN_HALF_PRECISION if is_half else EPSILON
    )
    gaps = [gap for gap in picture.gaps(real) if gap.weight in differing]
    return list(real_run.gradients(referee, plan.pairing, run, gaps)), []


def equal_keras(referee: Referee, replay: Replay, seeds: Mapping[int, Array]) -> bool:
    """Whether every real gradient is Keras's, as when a hook does what a custom gradient does in Keras."""
    try:
        found = referee.backward(seeds, of_inputs=True)[1]
    except BackwardError:
        return False
    return not _keras(referee, replay, seeds).gaps(gradients.sketched(replay.plan, referee.connection.outline, found))


def _keras(referee: Referee, replay: Replay, seeds: Mapping[int, Array]) -> gradients.Reference:
    outline = referee.connection.outline
    return gradients.Reference(replay, outline, gradients.in_keras(replay), seeds.values(), replay.plan.epsilon)
