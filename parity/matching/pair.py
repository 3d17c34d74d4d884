"""Pair one Keras pass with one traced PyTorch call."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from parity.layers.kernel import Kernel
from parity.layers.stepped import SteppedPass
from parity.matching import channel_orders, constants, fused, loose_ends, scores, unpaired
from parity.matching.align import Aligner
from parity.matching.binding import Binding, Pairing
from parity.matching.board import Board
from parity.matching.choose import Chooser, Preference
from parity.matching.differences import MergedBias
from parity.matching.folding import fold_biases
from parity.matching.leftovers import Leftovers
from parity.matching.links import KerasWeights
from parity.matching.outputs import input_anchors, pair_outputs
from parity.matching.search import Search
from parity.matching.sites import Sites
from parity.program.edits import edited
from parity.program.graph import Graph
from parity.recording.data import Array, Outline
from parity.torch_side.feeding import Feed
from parity.torch_side.model import TorchModel


@dataclass(frozen=True)
class _Freedom:
    """What a pairing may assume beyond layers that correspond one to one. Each makes for more ways to go wrong."""

    constants: frozenset[str] = frozenset()  # untrained tensors that are constants of the code, not weights
    in_pieces: bool = False  # see `binders/pieces/`
    orders: Mapping[int, list[Array]] | None = None  # see `channel_orders.py`
    loose_ends: tuple[int, ...] = ()  # see `loose_ends.py`


def pair(
    graph: Graph, feed: Feed, model: TorchModel, run: SteppedPass, outline: Outline, keras: KerasWeights, *,
    pins: Mapping[str, str], preferred: Preference | None = None,
) -> Pairing:  # fmt: skip
    """`keras` gives the pass's weights, `pins` is the user's `mapping`, and `preferred` settles what is left open.

    Layers are paired one to one. While that leaves trouble, each freedom is tried, and kept if it leaves less.
    """
    attempt = partial(_attempt, graph, feed, model, run, outline, keras, pins, preferred)
    best = attempt(freedom := _Freedom())
    if best.trouble and Leftovers.of(best, run, model).keras and (ends := loose_ends.of(graph)):
        other = attempt(wider := replace(freedom, loose_ends=ends))
        if other.trouble < best.trouble:
            best, freedom = other, wider
    if best.trouble and (spare := constants.possible(best.sites, model.tensors, outline)):
        other = attempt(wider := replace(freedom, constants=spare))
        if (other.trouble, len(Leftovers.of(other, run, model))) < (best.trouble, len(Leftovers.of(best, run, model))):
            best, freedom = other, wider
    if best.trouble and (left := Leftovers.of(best, run, model)).keras and left.torch:
        other = attempt(wider := replace(freedom, in_pieces=True))
        # Any small weight fits into a larger tensor. That means something only if all of them are then filled.
        if other.trouble < best.trouble and not _has_gaps(other):
            best, freedom = other, wider
    if best.trouble and (orders := channel_orders.by_width(best, run)):
        best = min(best, attempt(replace(freedom, orders=orders)), key=lambda pairing: pairing.trouble)
    return fold_biases(best, run)


def _has_gaps(pairing: Pairing) -> bool:
    """Whether some tensor is paired only in part."""
    return not all(pairing.map.covers(link.slot.tensor) for link in pairing.map.links())


def _attempt(
    graph: Graph, feed: Feed, model: TorchModel, run: SteppedPass, outline: Outline, keras: KerasWeights,
    pins: Mapping[str, str], preferred: Preference | None, freedom: _Freedom,
) -> Pairing:  # fmt: skip
    keeping = [loose_ends.KeepLooseEnds(freedom.loose_ends)] if freedom.loose_ends else []
    graph = edited(graph, keeping)
    sites, tensors = Sites(graph.copy(), model.tensors), model.tensors
    if fixed := freedom.constants | constants.likely(sites, tensors, outline):
        tensors = {name: info for name, info in tensors.items() if name not in fixed}
        sites = Sites(sites.graph, tensors)
    kernels = {step.weights["kernel"] for step in run.steps if isinstance(step, Kernel) and "kernel" in step.weights}
    if splits := fused.splits(sites, (math.prod(outline.weights[kernel].shape) for kernel in kernels)):
        sites = Sites(edited(graph, splits), tensors)
    same = scores.SAME_IN_HALF_PRECISION if outline.precision.endswith("16") else scores.SAME
    board = Board(sites, run, outline.weights, keras, model, Aligner(run, same, freedom.orders))
    chooser = Chooser(board, pins, preferred, in_pieces=freedom.in_pieces)
    chooser.release_unwanted()
    board.start(input_anchors(graph, feed, run))
    choices = Search(chooser, lambda: sum(not fit.is_equal for fit in pair_outputs(board, outline).values())).run()

    by_step, outputs = dict(zip(chooser.indices, choices, strict=False)), pair_outputs(board, outline)
    differences = [
        replace(difference, step=step)
        for step, choice in by_step.items()
        for difference in (*(choice.binding.differences if choice.binding else ()), *choice.differences)
    ]
    bindings = {step: choice.binding for step, choice in by_step.items() if choice.binding}
    differences += _merged_biases(bindings, graph, outline)
    output_anchors = {graph.outputs[fit.position]: fit.anchor for fit in outputs.values() if fit.anchor}
    premature = board.premature()
    pairing = Pairing(
        graph=board.graph,
        sites=sites,
        edits=[*keeping, *splits, *board.edits.values()],
        map=board.map,
        anchors={value: anchor for value, anchor in board.anchors.items() if value not in premature} | output_anchors,
        bindings=bindings,
        differences=[*differences, *unpaired.unclaimed(board, model, differences)],
        borrowed=dict(board.borrowed),
        outputs={position: fit.position for position, fit in outputs.items()},
        has_every_output=len(output_anchors) == len(run.outputs),
        trouble=sum(choice.trouble for choice in choices),
        differing=[
            *(_where_trouble_shows(choice.binding) for choice in choices if choice.trouble and choice.binding),
            *(graph.outputs[fit.position] for fit in outputs.values() if not fit.is_equal),
        ],
        unconfirmed=[step for step, binding in bindings.items() if _is_unconfirmed(board, step, binding)],
    )
    board.close()
    return pairing


def _merged_biases(bindings: Mapping[int, Binding], graph: Graph, outline: Outline) -> Iterator[MergedBias]:
    for step, binding in bindings.items():
        for link in (link for link in binding.links if link.only == "to torch"):
            is_trained = graph.is_training and outline.weights[link.weight].trainable
            yield MergedBias(step=step, site=binding.sites[0], link=link, is_trained=is_trained)


def _where_trouble_shows(binding: Binding) -> int:
    return binding.sites[0].output if binding.data is None else binding.data


def _is_unconfirmed(board: Board, index: int, binding: Binding) -> bool:
    """Whether a step's weights were placed by a guess, and PyTorch has not computed any result that follows from it."""
    run = board.run
    if not (binding.is_guess or (run.steps[index].may_be_constant and binding.sites[0].is_bare)):
        return False
    reached = list(run.steps[index].outputs)
    for tensor in reached:
        if tensor in board.computed:
            return False
        if tensor not in board.found:  # one that is found and was not computed has been forced
            later = (output for user in run.flow.users[tensor] for output in run.steps[user].outputs)
            reached += [output for output in later if output not in reached]
    return True
