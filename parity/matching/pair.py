"""Pair one Keras pass with one traced PyTorch call."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from parity.layers.dropout import Dropout
from parity.layers.kernel import Kernel
from parity.layers.stepped import SteppedPass
from parity.matching import fused, scores
from parity.matching.binding import Pairing
from parity.matching.board import Board
from parity.matching.choose import Chooser, Preference
from parity.matching.differences import ExtraDraw, ExtraLayer, StructureDifference
from parity.matching.folding import fold_biases
from parity.matching.links import KerasWeights
from parity.matching.outputs import input_anchors, pair_outputs
from parity.matching.search import Search
from parity.matching.sites import Sites
from parity.program.edits import edited
from parity.program.graph import Graph
from parity.recording.data import Outline
from parity.torch_side.feeding import Feed
from parity.torch_side.model import TorchModel


def pair(
    graph: Graph, feed: Feed, model: TorchModel, run: SteppedPass, outline: Outline, keras: KerasWeights, *,
    pins: Mapping[str, str], preferred: Preference | None = None,
) -> Pairing:  # fmt: skip
    """`keras` gives the pass's weights, `pins` is the user's `mapping`, and `preferred` settles what is left open."""
    sites = Sites(graph.copy())
    kernels = {step.weights["kernel"] for step in run.steps if isinstance(step, Kernel) and "kernel" in step.weights}
    if splits := fused.splits(sites, (math.prod(outline.weights[kernel].shape) for kernel in kernels)):
        sites = Sites(edited(graph, splits))
    same = scores.SAME_IN_HALF_PRECISION if outline.precision.endswith("16") else scores.SAME
    board = Board(sites, run, outline.weights, keras, model, same)
    chooser = Chooser(board, pins, preferred)
    chooser.release_unwanted()
    board.start(input_anchors(graph, feed, run))
    choices = Search(chooser, lambda: sum(not equal for _, _, equal in pair_outputs(board, outline).values())).run()

    by_step, outputs = dict(zip(chooser.indices, choices, strict=False)), pair_outputs(board, outline)
    differences = [
        replace(difference, step=step)
        for step, choice in by_step.items()
        for difference in (*(choice.binding.differences if choice.binding else ()), *choice.differences)
    ]
    output_anchors = {graph.outputs[torch]: anchor for torch, anchor, _ in outputs.values() if anchor}
    pairing = Pairing(
        graph=board.graph,
        edits=[*splits, *board.edits.values()],
        map=board.map,
        anchors={**board.anchors, **output_anchors},
        bindings={step: choice.binding for step, choice in by_step.items() if choice.binding},
        differences=[*differences, *_unclaimed(board, model)],
        borrowed=dict(board.borrowed),
        outputs={keras: torch for keras, (torch, _, _) in outputs.items()},
        has_every_output=len(output_anchors) == len(run.outputs),
        trouble=sum(choice.trouble for choice in choices),
    )
    board.close()
    return fold_biases(pairing, run)


def _unclaimed(board: Board, model: TorchModel) -> Iterator[StructureDifference]:
    """The layers and draws that only PyTorch has. Each parameter is named once."""
    named = set(board.map.fills)
    for site in (site for site in board.sites.all if site not in board.claimed):
        unpaired = [
            name for name in site.tensors if model.tensors[name].is_parameter and not board.map.has_tensor(name)
        ]
        if not site.tensors:
            yield ExtraDraw(site=site, is_dropout=site.family is Dropout)
        elif not named.issuperset(unpaired):
            named.update(unpaired)
            yield ExtraLayer(site=site, tensors=tuple(unpaired))
