"""An output that PyTorch lacks, or has in another shape."""

from parity.measure.replay import Replay
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft


def missing(replay: Replay, tensor: int) -> Draft:
    counts = len(replay.run.outputs), len(replay.graph.outputs)
    message = f"Keras returns {counts[0]} outputs, and PyTorch returns {counts[1]}"
    return Draft("output-count", message, "return every output", *counts, step=replay.plan.flow.producer.get(tensor))


def other_shape(difference: StepDifference) -> Draft:
    keras, torch = difference.expected.shape, difference.graph.values[difference.value].shape
    message = f"the output has the shape {keras} in Keras, and {torch} in PyTorch"
    return difference.draft("output-shape", message, "return the same shape", keras, torch)
