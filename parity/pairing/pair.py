"""Pair one Keras pass with one traced PyTorch call."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from parity.pairing import edits
from parity.pairing.align import SAME, Anchor, Arrangement, channels_first, distance
from parity.pairing.binding import Binding, Pairing, Problem
from parity.pairing.board import CHANNELS_FIRST, Board
from parity.pairing.choose import Chooser
from parity.pairing.flow import Flow
from parity.pairing.links import Link, whole
from parity.pairing.search import Search
from parity.pairing.sites import Sites
from parity.recording.data import Array, Outline, Pass
from parity.torch_side.feeding import Feed
from parity.torch_side.graph import Graph
from parity.torch_side.model import TorchModel

_SAME_IN_HALF_PRECISION = 0.03


def pair(
    graph: Graph, feed: Feed, model: TorchModel, run: Pass, outline: Outline, keras: Callable[[int], Array], *,
    pins: Mapping[str, str], preferred: Callable[[Binding], bool] | None = None,
) -> Pairing:  # fmt: skip
    """Edits `graph`. `keras` gives the pass's weights, and `preferred` settles what the values leave open."""
    sites = Sites(graph)
    kernels = {
        step.weights["kernel"]
        for step in run.steps
        if "kernel" in step.weights and "recurrent_kernel" not in step.weights
    }
    splits = edits.fused_splits(sites, (math.prod(outline.weights[kernel].shape) for kernel in kernels))
    for split in splits:
        split(graph)
    same = _SAME_IN_HALF_PRECISION if outline.precision.endswith("16") else SAME
    board = Board(Sites(graph) if splits else sites, run, outline.weights, keras, model, same)
    chooser = Chooser(board, pins, preferred)
    chooser.release_unwanted()
    board.start(input_anchors(graph, feed, run))
    choices = Search(chooser, lambda: sum(not equal for _, _, equal in _outputs(board, outline).values())).run()

    bindings: dict[int, Binding] = {}
    problems: list[Problem] = []
    for step, choice in zip(chooser.units, choices, strict=False):
        if choice.binding:
            bindings[step] = choice.binding
        problems += [
            replace(p, step=step) for p in (*(choice.binding.problems if choice.binding else ()), *choice.problems)
        ]
    outputs = _outputs(board, outline)
    anchors = board.anchors | {graph.outputs[index]: anchor for index, anchor, _ in outputs.values() if anchor}
    reported = set(board.map.fills)
    for site in board.sites.all:
        unpaired = [n for n in site.tensors if model.tensors[n].is_parameter and not board.map.has_tensor(n)]
        if site not in board.claimed and (not site.tensors or set(unpaired) - reported):
            reported.update(unpaired)
            problems.append(
                Problem("extra-layer" if site.tensors else "extra-draw", site=site, facts={"tensors": unpaired})
            )
    trouble = sum(choice.trouble for choice in choices)
    chosen = {ours: theirs for ours, (theirs, _, _) in outputs.items()}
    pairing = Pairing(
        graph, board.map, anchors, bindings, problems, [*splits, *board.edits], board.borrowed, chosen, trouble
    )
    board.close()
    _fold_biases(pairing, run)
    return pairing


def input_anchors(graph: Graph, feed: Feed, run: Pass) -> dict[int, Anchor]:
    anchors = {}
    for index, (value, tensor) in enumerate(zip(graph.inputs, run.inputs, strict=True)):
        shape = run.tensors[tensor].shape
        axes = channels_first(len(shape)) if index in feed.moved else tuple(range(len(shape)))
        anchors[value] = Anchor(tensor, Arrangement(shape, axes, graph.values[value].shape))
    return anchors


def output_layouts(keras: tuple[int, ...], torch: tuple[int, ...], *, may_move: bool) -> list[Arrangement]:
    """An output may gain or lose axes of length one, and in a convolutional model have its channels first."""
    options = dict.fromkeys([tuple(range(len(keras))), *([channels_first(len(keras))] if may_move else [])])
    squeezed = [n for n in torch if n != 1]
    return [
        Arrangement(keras, axes, torch) for axes in options if [keras[a] for a in axes if keras[a] != 1] == squeezed
    ]


def _outputs(board: Board, outline: Outline) -> dict[int, tuple[int, Anchor | None, bool]]:
    """For each Keras output: the PyTorch one, their layout, and whether they are equal.

    Outputs go by name where the names agree, and by position between sequences. Only where neither
    applies do the values decide.
    """
    graph, run, names = board.graph, board.run, board.graph.output_names
    may_move = any(op.name.startswith(CHANNELS_FIRST) for op in graph.ops)

    def fit(ours: int, theirs: int) -> tuple[int, Anchor | None, bool]:
        tensor, value = run.outputs[ours], board.values.get(graph.outputs[theirs])
        layouts = output_layouts(
            run.tensors[tensor].shape, graph.values[graph.outputs[theirs]].shape, may_move=may_move
        )
        gaps = [np.inf if value is None else distance(o.to_torch(run.tensors[tensor]), value) for o in layouts]
        if not layouts:
            return theirs, None, False
        return theirs, Anchor(tensor, layouts[int(np.argmin(gaps))]), min(gaps) < board.aligner.same

    if names and set(outline.output_names) <= set(names):
        return {ours: fit(ours, names.index(name)) for ours, name in enumerate(outline.output_names)}
    result: dict[int, tuple[int, Anchor | None, bool]] = {}
    free = list(range(len(graph.outputs)))
    for ours in range(min(len(run.outputs), len(free))):
        options = [fit(ours, theirs) for theirs in (free if names or outline.outputs_by_name else free[:1])]
        result[ours] = max(options, key=lambda option: (option[2], option[1] is not None))
        free.remove(result[ours][0])
    return result


def _fold_biases(pairing: Pairing, run: Pass) -> None:
    """A bias just before a batch norm only shifts its mean: (x + b) - m = x - (m - b). Either side may leave it out."""
    flow = Flow(run)
    for problem in [p for p in pairing.problems if p.rule in ("missing-bias", "extra-bias") and p.step is not None]:
        assert problem.step is not None and problem.site is not None
        step, binding = run.steps[problem.step], pairing.bindings[problem.step]
        users = flow.users[step.outputs[0]]
        if len(users) != 1 or users[0] not in pairing.bindings or step.outputs[0] in run.outputs:
            continue
        norm = run.steps[users[0]]
        means = pairing.map.by_weight.get(norm.weights.get("mean", -1))
        if (
            norm.kind != "BatchNormalization"
            or not means
            or problem.site.output != binding.output
            or step.weights.keys() <= {"scale", "shift", "mean", "variance"}
        ):
            continue
        if problem.rule == "extra-bias":
            pairing.map.add(
                Link(
                    means[0].weight,
                    whole,
                    problem.facts["slot"],
                    "zero; folded into the mean on the way back",
                    "to keras",
                    -1,
                )
            )
            del pairing.map.fills[problem.facts["tensor"]]
        elif binding.edits:
            supplied = pairing.map.by_weight[problem.facts["weight"]][0]
            pairing.map.remove(supplied)
            pairing.map.add(
                Link(supplied.weight, supplied.pick, means[0].slot, "subtracted from the mean", "to torch", -1)
            )
            pairing.edits.remove(binding.edits[0])
            pairing.graph.ops[problem.site.op] = pairing.graph.ops[problem.site.op].with_arguments(bias=None)
        else:
            continue
        pairing.anchors = {v: anchor for v, anchor in pairing.anchors.items() if anchor.tensor != step.outputs[0]}
        problem.rule = "folded-bias"
