"""Find the Keras step that goes with a PyTorch value, and the other way round."""

from parity.layers.stepped import SteppedPass
from parity.matching.binding import Pairing
from parity.program.graph import Op


def step_before(pairing: Pairing, run: SteppedPass, value: int) -> int | None:
    """The last Keras step whose output a PyTorch value is computed from, or else the first step."""
    starts = pairing.graph.between([value], pairing.anchors)[1]
    tensors = {pairing.anchors[start].tensor for start in starts if start in pairing.anchors}
    steps = (index for index, step in enumerate(run.steps) if tensors.intersection(step.outputs))
    return max(steps, default=0 if run.steps else None)


def op_before(pairing: Pairing, run: SteppedPass, step: int) -> Op | None:
    """A PyTorch operation that computes an input of a Keras step."""
    values = (value for value, anchor in pairing.anchors.items() if anchor.tensor in run.steps[step].inputs)
    return next(filter(None, map(pairing.graph.producer, values)), None)
