"""Pair the inputs and the outputs of the two models."""

from typing import NamedTuple

import numpy as np

from parity.matching.align import distance
from parity.matching.arrangement import Anchor, Arrangement, channel_positions, channels_at
from parity.matching.board import Board
from parity.matching.layouts import is_convolutional
from parity.program.graph import Graph
from parity.recording.data import Outline, Pass
from parity.torch_side.feeding import Feed


class Fit(NamedTuple):
    """How a PyTorch output stands for one of Keras's."""

    position: int  # among PyTorch's outputs
    anchor: Anchor | None  # None if no layout fits its shape
    is_equal: bool


def input_anchors(graph: Graph, feed: Feed, run: Pass) -> dict[int, Anchor]:
    anchors = {}
    for index, (value, tensor) in enumerate(zip(graph.inputs, run.inputs, strict=True)):
        shape = run.tensors[tensor].shape
        axes = channels_at(feed.moved[index], len(shape)) if index in feed.moved else tuple(range(len(shape)))
        anchors[value] = Anchor(tensor, Arrangement(shape, axes, graph.values[value].shape))
    return anchors


def pair_outputs(board: Board, outline: Outline) -> dict[int, Fit]:
    """The best fit for each Keras output, by its position.

    Outputs go by name where the names agree, and by position between sequences. Only where neither
    applies do the values decide.
    """
    names = board.graph.output_names
    if names and set(outline.output_names) <= set(names):
        return {keras: _fit(board, keras, names.index(name)) for keras, name in enumerate(outline.output_names)}
    result: dict[int, Fit] = {}
    free = list(range(len(board.graph.outputs)))
    for keras in range(min(len(board.run.outputs), len(free))):
        options = [_fit(board, keras, torch) for torch in (free if names or outline.outputs_by_name else free[:1])]
        result[keras] = max(options, key=lambda option: (option.is_equal, option.anchor is not None))
        free.remove(result[keras].position)
    return result


def _fit(board: Board, keras: int, torch: int) -> Fit:
    tensor, value = board.run.outputs[keras], board.graph.outputs[torch]
    expected, result = board.run.tensors[tensor], board.values.get(value)
    layouts = output_layouts(expected.shape, board.graph.values[value].shape, may_move=is_convolutional(board.graph))
    if not layouts:
        return Fit(torch, None, False)
    if result is None or result.shape != layouts[0].torch_shape:  # as after `nonzero`, whose shape follows the values
        return Fit(torch, Anchor(tensor, layouts[0]), False)
    gaps = [distance(layout.to_torch(expected), result) for layout in layouts]
    return Fit(torch, Anchor(tensor, layouts[int(np.argmin(gaps))]), min(gaps) < board.aligner.same)


def output_layouts(keras: tuple[int, ...], torch: tuple[int, ...], *, may_move: bool) -> list[Arrangement]:
    """An output may gain or lose axes of length one, and in a convolutional model have its channels first."""
    rank, squeezed = len(keras), [n for n in torch if n != 1]
    moved = [channels_at(position, rank) for position in channel_positions(rank) if may_move]
    options = dict.fromkeys([tuple(range(rank)), *moved])
    return [
        Arrangement(keras, axes, torch) for axes in options if [keras[a] for a in axes if keras[a] != 1] == squeezed
    ]
