"""The ways in which a PyTorch model may take Keras's inputs and return its outputs."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from parity.errors import CannotCheck
from parity.layers.stepped import SteppedPass
from parity.matching import scores
from parity.matching.arrangement import channel_positions
from parity.program.graph import Graph
from parity.recording.data import Outline
from parity.torch_side.feeding import Feed, are_crossed
from parity.torch_side.model import TorchModel


def feeds(probe: SteppedPass, outline: Outline, model: TorchModel) -> Iterator[Feed]:
    """The inputs as they are, and then with the channel axis of images, sequences and videos moved."""
    if model.prepare:
        yield Feed(outline.input_names if outline.inputs_by_name else None, prepare=model.prepare)
        return
    arrays = probe.input_arrays
    movable = [index for index, array in enumerate(arrays) if array.ndim > 2 and array.dtype.kind in "fu"]
    subsets = (moved for count in range(len(movable), 0, -1) for moved in itertools.combinations(movable, count))
    moves = (
        dict(zip(subset, positions, strict=True))
        for subset in subsets
        for positions in itertools.product(*(channel_positions(arrays[index].ndim) for index in subset))
    )
    names = outline.given_names if are_crossed(outline.given_names, model.module) else None
    names = outline.input_names if outline.inputs_by_name else names
    for moved in itertools.islice(itertools.chain([{}], moves), scores.FEEDS):
        yield Feed(names, moved)


def with_final_activations(feed: Feed, probe: SteppedPass, outline: Outline, graph: Graph) -> Feed:
    """For `torch_logits`: finish PyTorch's outputs with Keras's softmax or sigmoid, so that the rest is as usual."""
    heads, axes, names = {}, {}, graph.output_names
    for position, (name, tensor) in enumerate(zip(outline.output_names, probe.outputs, strict=True)):
        step, index = probe.final_activation(tensor), names.index(name) if name in names else position
        if step is not None and index < len(graph.outputs):
            shape = graph.values[graph.outputs[index]].shape
            is_moved = shape != probe.tensors[tensor].shape or (feed.moved and len(set(shape[1:])) == 1)
            first = max(feed.moved.values(), default=1) if len(shape) > 4 else 1
            heads[index], axes[index] = str(step.activation), first if len(shape) > 2 and is_moved else -1
    if not heads:
        raise CannotCheck("torch_logits is set, but the Keras model does not end in a softmax or a sigmoid")
    return replace(feed, heads=heads, head_axes=axes)
