"""Pair one Keras pass with one traced PyTorch call."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from parity.layers.dropout import Dropout
from parity.layers.embedding import Embedding
from parity.layers.kernel import Kernel
from parity.layers.norms import Norm
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.matching import channel_orders, fused, scores
from parity.matching.align import Aligner
from parity.matching.binding import Choice, Pairing
from parity.matching.board import Board
from parity.matching.choose import Chooser, Preference
from parity.matching.differences import ExtraDraw, ExtraLayer, OtherSize, StructureDifference
from parity.matching.folding import fold_biases
from parity.matching.leftovers import Leftovers
from parity.matching.links import KerasWeights
from parity.matching.outputs import input_anchors, pair_outputs
from parity.matching.search import Search
from parity.matching.sites import Site, Sites
from parity.program.edits import edited
from parity.program.graph import Graph
from parity.recording.data import Array, Outline
from parity.torch_side.feeding import Feed
from parity.torch_side.model import TorchModel


@dataclass(frozen=True)
class _Freedom:
    """What a pairing may assume beyond layers that correspond one to one. Each makes for more ways to go wrong."""

    constants: frozenset[str] = frozenset()  # untrained tensors that are constants of the code, not weights
    in_pieces: bool = False  # see `binders/pieces.py`
    orders: Mapping[int, list[Array]] | None = None  # see `channel_orders.py`


def pair(
    graph: Graph, feed: Feed, model: TorchModel, run: SteppedPass, outline: Outline, keras: KerasWeights, *,
    pins: Mapping[str, str], preferred: Preference | None = None,
) -> Pairing:  # fmt: skip
    """`keras` gives the pass's weights, `pins` is the user's `mapping`, and `preferred` settles what is left open.

    Layers are paired one to one. While that leaves trouble, each freedom is tried, and kept if it leaves less.
    """
    attempt = partial(_attempt, graph, feed, model, run, outline, keras, pins, preferred)
    best = attempt(freedom := _Freedom())
    if best.trouble and (constants := _constants(best, outline, model)):
        other = attempt(wider := replace(freedom, constants=constants))
        if (other.trouble, len(Leftovers.of(other, run, model))) < (best.trouble, len(Leftovers.of(best, run, model))):
            best, freedom = other, wider
    if best.trouble and (left := Leftovers.of(best, run, model)).keras and left.torch:
        other = attempt(wider := replace(freedom, in_pieces=True))
        # Any small weight fits into a larger tensor. That means something only if all of them are then filled.
        if other.trouble < best.trouble and not _has_gaps(other):
            best, freedom = other, wider
    if best.trouble and (orders := channel_orders.by_width(graph, run)):
        best = min(best, attempt(replace(freedom, orders=orders)), key=lambda pairing: pairing.trouble)
    return fold_biases(best, run)


def _constants(pairing: Pairing, outline: Outline, model: TorchModel) -> frozenset[str]:
    """The untrained tensors outside norms for which Keras has no untrained weight of their size."""
    sizes = {math.prod(weight.shape) for weight in outline.weights if not weight.trainable}
    names = (name for site in pairing.sites.all if not issubclass(site.family, Norm) for name in site.tensors)
    tensors = ((name, model.tensors[name]) for name in names)
    return frozenset(name for name, info in tensors if not info.trainable and math.prod(info.shape) not in sizes)


def _has_gaps(pairing: Pairing) -> bool:
    """Whether some tensor is paired only in part."""
    return not all(pairing.map.covers(link.slot.tensor) for link in pairing.map.links())


def _attempt(
    graph: Graph, feed: Feed, model: TorchModel, run: SteppedPass, outline: Outline, keras: KerasWeights,
    pins: Mapping[str, str], preferred: Preference | None, freedom: _Freedom,
) -> Pairing:  # fmt: skip
    tensors = {name: info for name, info in model.tensors.items() if name not in freedom.constants}
    sites = Sites(graph.copy(), tensors)
    kernels = {step.weights["kernel"] for step in run.steps if isinstance(step, Kernel) and "kernel" in step.weights}
    if splits := fused.splits(sites, (math.prod(outline.weights[kernel].shape) for kernel in kernels)):
        sites = Sites(edited(graph, splits), tensors)
    same = scores.SAME_IN_HALF_PRECISION if outline.precision.endswith("16") else scores.SAME
    board = Board(sites, run, outline.weights, keras, model, Aligner(run, same, freedom.orders))
    chooser = Chooser(board, pins, preferred, in_pieces=freedom.in_pieces)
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
        sites=sites,
        edits=[*splits, *board.edits.values()],
        map=board.map,
        anchors={**board.anchors, **output_anchors},
        bindings={step: choice.binding for step, choice in by_step.items() if choice.binding},
        differences=[*differences, *_unclaimed(board, model, differences)],
        borrowed=dict(board.borrowed),
        outputs={keras: torch for keras, (torch, _, _) in outputs.items()},
        has_every_output=len(output_anchors) == len(run.outputs),
        trouble=sum(choice.trouble for choice in choices),
        unconfirmed=[
            index
            for position, index in enumerate(chooser.indices)
            if _is_unconfirmed(board, run.steps[index], choices[position:])
        ],
    )
    board.close()
    return pairing


def _is_unconfirmed(board: Board, step: Step, choices: list[Choice]) -> bool:
    """`choices` are the step's own and all later ones."""
    binding = choices[0].binding
    if binding is None or not (binding.is_guess or (step.may_be_constant and binding.sites[0].is_bare)):
        return False
    return bool(choices[0].trouble) or (not board.has_result(step) and any(choice.trouble for choice in choices))


def _unclaimed(board: Board, model: TorchModel, known: list[StructureDifference]) -> Iterator[StructureDifference]:
    """The layers and draws that only PyTorch has. Each parameter is named once."""
    explained = {each.site for each in known}
    misfits = any(isinstance(each, OtherSize) for each in known)
    named = set(board.map.fills)
    for site in board.sites.all:
        if site in board.claimed and (not site.tensors or site in explained or misfits):
            continue
        tensors = ((name, model.tensors[name]) for name in site.tensors if not board.map.has_tensor(name))
        unpaired = [n for n, info in tensors if info.trainable or (info.is_parameter and not _is_constant(board, site))]
        if not site.tensors:
            yield ExtraDraw(site=site, is_dropout=site.family is Dropout)
        elif not named.issuperset(unpaired):
            named.update(unpaired)
            yield ExtraLayer(site=site, tensors=tuple(unpaired))


def _is_constant(board: Board, site: Site) -> bool:
    """Whether a site's frozen parameters may be constants in Keras's code."""
    return site.is_bare or site.family is Embedding or site in board.claimed or site.output in board.anchors
