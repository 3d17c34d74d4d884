"""The parameter counts of a report, and its table of layers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from parity.checks.step_by_step import StepByStep
from parity.layers.attention import heads_of
from parity.layers.code import Custom
from parity.layers.step import Step
from parity.matching.connect import Connection
from parity.matching.differences import ExtraLayer
from parity.matching.links import Link, WeightMap
from parity.matching.sites import Site
from parity.recording.data import Outline, Weight
from parity.report.data import Copy, Count, Layer
from parity.torch_side.model import TensorInfo, TorchModel


def parameters(outline: Outline, model: TorchModel, paired: WeightMap | None = None) -> dict[str, Count]:
    """A PyTorch buffer counts where it holds a Keras weight, as running statistics do."""
    torch = (info for name, info in model.tensors.items() if info.is_parameter or (paired and paired.has_tensor(name)))
    return {"keras": _count(map(_sized, outline.weights)), "torch": _count(map(_sized, torch))}


def layers(connection: Connection, steps: StepByStep, failing: Mapping[str | None, str | None]) -> Iterator[Layer]:
    """A row for each Keras layer, and then for each that only PyTorch has.

    `failing` has the layers with findings, and the module that each finding names.
    """
    pairing, tensors, weights = connection.pairing, connection.model.tensors, connection.outline.weights
    by_layer, owned = defaultdict(list), defaultdict(list)
    for index, step in enumerate(steps.plan.steps):
        by_layer[step.layer].append(index)
    for index, weight in enumerate(weights):
        owned[weight.layer].append(index)
    producers = ((anchor.tensor, pairing.graph.producer(value)) for value, anchor in reversed(pairing.anchors.items()))
    modules = {tensor: op.scope for tensor, op in producers if op and op.kind != "tap"}
    for layer, indices in by_layer.items():
        links = [k for index in owned[layer] for k in pairing.map.by_weight.get(index, ()) if k.slot.tensor in tensors]
        sites = [site for index in indices if index in pairing.bindings for site in pairing.bindings[index].sites]
        names = [pairing.graph.ops[site.op].scope for site in sites]
        names = names or [modules.get(tensor, "") for tensor in steps.plan.steps[indices[0]].outputs]
        unnamed = type(connection.model.module).__name__ if sites else failing.get(layer)
        distances = (steps.worst[index] for index in indices if index in steps.worst)
        worst = max(distances, key=lambda distance: distance.multiple, default=None)
        yield Layer(
            keras_layer=layer,
            kind=_kind([steps.plan.steps[index] for index in indices]),
            torch_module=", ".join(dict.fromkeys(filter(None, names))) or unnamed,
            keras_parameters=_count(_sized(weights[index]) for index in owned[layer]),
            torch_parameters=_in_torch(connection, links, sites),
            mapping=tuple(Copy(weights[link.weight].name, link.slot.tensor, link.how) for link in links),
            error=worst.error if worst else None,
            multiple=worst.multiple if worst else None,
            ok=layer not in failing,
        )
    for extra in pairing.differences:
        if isinstance(extra, ExtraLayer) and extra.site:
            op, count = pairing.graph.ops[extra.site.op], _count(_sized(tensors[name]) for name in extra.tensors)
            yield Layer(None, op.kind, op.scope, Count(), count, ok=False)


def _kind(steps: list[Step]) -> str:
    if heads_of(steps[0]):
        return "Attention"
    return next((step for step in steps if isinstance(step, Custom)), steps[0]).title


def _in_torch(connection: Connection, links: list[Link], sites: list[Site]) -> Count:
    """A layer's PyTorch parameters: the pieces that hold its weights, and whatever else its operations use."""
    tensors = connection.model.tensors
    pieces = {
        (k.slot.tensor, k.slot.start): (k.slot.size, tensors[k.slot.tensor].trainable) for k in links if k.sign > 0
    }
    unpaired = {name for site in sites for name in site.tensors if not connection.pairing.map.has_tensor(name)}
    return _count([*pieces.values(), *(_sized(tensors[name]) for name in unpaired if tensors[name].is_parameter)])


def _sized(tensor: Weight | TensorInfo) -> tuple[int, bool]:
    return math.prod(tensor.shape), tensor.trainable


def _count(sizes: Iterable[tuple[int, bool]]) -> Count:
    """Add up sizes, each of which says whether it is trained."""
    totals = [0, 0]
    for size, is_trained in sizes:
        totals[not is_trained] += size
    return Count(*totals)
