"""Guess the layout of a PyTorch value from the operations around it, for when its values cannot tell."""

from parity.layers import family_of_operation
from parity.layers.moves import PATCHES, TRANSPOSES
from parity.program.graph import Graph, Op


def takes_channels_first(op: Op | None) -> bool:
    return op is not None and family_of_operation(op.kind).channels_first


def is_convolutional(graph: Graph) -> bool:
    """Whether the model has any reason to keep its channels first."""
    return any(takes_channels_first(op) or op.kind in PATCHES for op in graph.ops)


def was_flattened_channels_first(graph: Graph, value: int) -> bool:
    """Whether a value comes from a channels-first image with no transposition since."""
    while (op := graph.producer(value)) and op.inputs and op.kind not in TRANSPOSES:
        if takes_channels_first(op) and len(graph.values[value].shape) > 2:
            return True
        value = op.inputs[0]
    return False
