"""A scale or a bias that hand-written code lacks, though the port has the rest of that layer."""

import math

from parity.layers.code import Custom
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.matching.binding import Pairing
from parity.recording.data import Outline
from parity.rules.draft import Draft
from parity.rules.operations import plain_name, used_tensors
from parity.torch_side.model import TorchModel

_ROLES = {"multiply": "scale", "mul": "scale", "add": "bias", "shift": "bias", "scale": "scale"}


def in_custom_layer(
    index: int, pairing: Pairing, run: SteppedPass, outline: Outline, model: TorchModel
) -> Draft | None:
    """For a step that nothing pairs with. None if it does more than scale or shift, or the whole layer is lacking."""
    step = run.steps[index]
    if not isinstance(step, Custom) or len(step.weights) > 1:
        return None
    weight, roles = next(iter(step.weights.values())), _roles(step)
    if weight not in roles or sum(size > 1 for size in outline.weights[weight].shape) > 1:
        return None
    index, weight, what = really_lacking(index, weight, roles[weight], pairing, run)
    unused = _unused(pairing, model, math.prod(outline.weights[weight].shape))
    if not (unused or _has_some_of(step.layer, pairing, run)):
        return None
    verb, symbol = ("multiplies by", "*") if what == "scale" else ("adds", "+")
    message = f"Keras's {step.title} {verb} its weight {outline.weights[weight].name} here, and PyTorch does not"
    advice = f"add x {symbol} w, where w is an nn.Parameter of the shape {tuple(outline.weights[weight].shape)}"
    if len(unused) == 1:
        message += f"; it never uses {unused[0]}"
        advice = f"add x {symbol} self.{unused[0].rpartition('.')[2]}"
    return Draft(f"missing-{what}", message, advice, what, "nothing", step=index)


def really_lacking(index: int, weight: int, what: str, pairing: Pairing, run: SteppedPass) -> tuple[int, int, str]:
    """The step, the weight and its role, given those for which the pairing found no tensor.

    If a port has one tensor for a layer's scale and bias, neither choice agrees, and the pairing may take either.
    What the port does with that tensor tells which of the two it has.
    """
    for other, binding in pairing.bindings.items():
        roles = _roles(run.steps[other]) if run.steps[other].layer == run.steps[index].layer else {}
        for link in binding.links:
            if roles.get(link.weight, what) != what and _uses_of(link.slot.tensor, pairing) == {what}:
                return other, link.weight, roles[link.weight]
    return index, weight, what


def _roles(step: Step) -> dict[int, str]:
    """Which of a step's weights are a "scale" or a "bias"."""
    named = ((step.settings["op"] if isinstance(step, Custom) else role, w) for role, w in step.weights.items())
    return {weight: _ROLES[name] for name, weight in named if name in _ROLES}


def _uses_of(tensor: str, pairing: Pairing) -> set[str | None]:
    """The roles that the port's own arithmetic gives to a tensor."""
    sites = (site for site in pairing.sites.all if tensor in site.tensors)
    return {_ROLES.get(plain_name(pairing.graph.ops[site.op])) for site in sites}


def _unused(pairing: Pairing, model: TorchModel, size: int) -> list[str]:
    """The parameters of this size that reach no output."""
    reached = used_tensors(pairing.graph)
    fitting = (name for name, each in model.tensors.items() if each.is_parameter and math.prod(each.shape) == size)
    return [name for name in fitting if name not in reached]


def _has_some_of(layer: str, pairing: Pairing, run: SteppedPass) -> bool:
    """Whether the port has any step of this Keras layer: its weights, or its result if it has none."""
    anchored = {anchor.tensor for anchor in pairing.anchors.values()}
    inside = ((index, step) for index, step in enumerate(run.steps) if f"{step.layer}/".startswith(f"{layer}/"))
    return any(i in pairing.bindings if step.weights else anchored.intersection(step.outputs) for i, step in inside)
