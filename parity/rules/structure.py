"""Describe the differences that the pairing itself shows: layers, biases and draws that one side lacks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import singledispatch

from parity.layers import family_of_operation
from parity.layers.code import RawCode
from parity.layers.dropout import Dropout
from parity.layers.norms import BatchNorm, LayerNorm, Norm
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.matching import differences as kinds
from parity.matching.binding import Pairing
from parity.matching.differences import StructureDifference
from parity.matching.edits import SkipDropout
from parity.program.edits import Expression, Fix, Rewire, SetArguments
from parity.program.graph import Graph, Op
from parity.recording.data import Outline
from parity.rules import lacking_weights, sizes
from parity.rules.counterparts import with_code
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.operations import is_of
from parity.rules.places import op_before, step_before
from parity.torch_side.model import TorchModel


@dataclass(frozen=True)
class Sides:
    """The two models, as far as a description needs them."""

    pairing: Pairing
    run: SteppedPass
    outline: Outline
    model: TorchModel

    def step(self, difference: StructureDifference) -> Step:
        assert difference.step is not None
        return self.run.steps[difference.step]

    def op(self, difference: StructureDifference) -> Op:
        assert difference.site is not None
        return self.pairing.graph.ops[difference.site.op]


def describe(difference: StructureDifference, sides: Sides) -> Draft:
    draft, site, step = _wording(difference, sides), difference.site, difference.step
    if site is None:
        step = step if draft.step is None else draft.step
        return replace(draft, step=step, op=draft.op or op_before(sides.pairing, sides.run, step or 0))
    step = step_before(sides.pairing, sides.run, site.output) if step is None else step
    return replace(draft, step=step if draft.step is None else draft.step, op=sides.op(difference))


def is_harmless(difference: StructureDifference, model: TorchModel) -> bool:
    """Whether it changes no result. An extra bias or scale counts if it is frozen, as it then stays neutral."""
    if isinstance(difference, kinds.ExtraOperand):
        return not model.tensors[difference.slots[0].tensor].trainable
    if isinstance(difference, kinds.MergedBias):
        return not difference.is_trained
    return isinstance(difference, kinds.Harmless)


def absent(difference: StepDifference) -> Iterator[Draft]:
    """A stock layer without trained weights, where PyTorch computes nothing at all."""
    is_idle = all(op.kind in ("tap", "view", "flatten", "reshape") for op in difference.ops.values())
    if is_idle and difference.step in difference.region:
        step = difference.plan.steps[difference.step]
        if not isinstance(step, RawCode):
            message = f"Keras has a {step.kind} layer here, and PyTorch has nothing"
            advice = with_code(f"add the {step.kind} layer", step, difference.plan.run, difference.plan.outline)
            yield difference.draft("missing-layer", message, advice, step.kind, "nothing")


@singledispatch
def _wording(difference: StructureDifference, sides: Sides) -> Draft:
    """The rule, the message, the fix and the two values. There is one of these for each kind of difference."""
    raise NotImplementedError


@_wording.register
def _missing_layer(difference: kinds.MissingLayer, sides: Sides) -> Draft:
    step, pairing = sides.step(difference), sides.pairing
    if isinstance(step, Norm) and (bare := _norm_without_weights(pairing)):
        message = f"Keras's norm has a scale and a bias, and PyTorch's {bare.kind} has no affine weights"
        advice = "pass affine=True, or elementwise_affine=True"
        return Draft("missing-scale", message, advice, "affine", "none", op=bare)
    if _has_unregistered_weights(pairing.graph):
        message = "the weights of this layer are not registered in PyTorch, so they are never saved, loaded or trained"
        advice = "make modules in __init__, and keep them in nn.ModuleList, not in a plain list"
        return Draft("missing-layer", message, advice, step.kind, "not registered")
    if pairing.graph.escapes:
        message = "a value leaves PyTorch through NumPy or a list, so no gradient reaches this layer"
        return Draft("gradient-stopped", message, "keep the value a tensor", "flows", "stopped")
    if draft := lacking_weights.in_custom_layer(difference.step or 0, pairing, sides.run, sides.outline, sides.model):
        return draft
    message = f"Keras has a {step.title} layer here that is missing in PyTorch, or never called"
    advice = with_code(f"add the {step.title} layer", step, sides.run, sides.outline)
    return Draft("missing-layer", message, advice, step.title, "nothing")


def _norm_without_weights(pairing: Pairing) -> Op | None:
    """A stock norm without weights, whose result Keras does not have."""
    norms = (op for op in pairing.graph.ops if is_of(op, Norm) and len(op.inputs) == 1)
    return next((op for op in norms if op.outputs[0] not in pairing.anchors), None)


def _has_unregistered_weights(graph: Graph) -> bool:
    weights = (op.operand("weight") for op in graph.ops if family_of_operation(op.kind).operands)
    fixed = (weight for weight in weights if weight is not None and not graph.values[weight].varies)
    return any(not any(graph.values[start].tensor for start in graph.between([weight])[1]) for weight in fixed)


@_wording.register
def _extra_layer(difference: kinds.ExtraLayer, sides: Sides) -> Draft:
    names = ", ".join(difference.tensors)
    message = f"PyTorch has an extra layer here, whose weights ({names}) have no counterpart in Keras"
    return Draft("extra-layer", message, "remove the layer, or add it in Keras", "nothing", names)


@_wording.register
def _other_size(difference: kinds.OtherSize, sides: Sides) -> Draft:
    assert difference.site is not None
    step, op = sides.step(difference), sides.op(difference)
    return sizes.describe(step, difference.site, op, sides.run, sides.outline, sides.model)


@_wording.register
def _other_type(difference: kinds.OtherType, sides: Sides) -> Draft:
    step, op = sides.step(difference), sides.op(difference)
    if isinstance(step, BatchNorm) and op.kind in BatchNorm.operations:
        message, advice = "PyTorch's batch norm keeps no running statistics", "pass track_running_stats=True"
        if step.is_told_to_train and not sides.pairing.graph.is_training:
            message += ", so it cannot hold those of Keras's, which is called with training=True"
            advice = "let it keep them, and override train() so that the module stays in training mode"
            return Draft("norm-mode", message, advice, "kept", "not kept")
        return Draft("norm-mode", message, advice, "moving statistics", "batch statistics")
    return sizes.other_type(step, op, sides.run, sides.outline)


@_wording.register
def _other_order(difference: kinds.OtherOrder, sides: Sides) -> Draft:
    step = sides.step(difference)
    message = (
        f"the layers are in another order: PyTorch applies the {step.kind} {step.layer!r} before this one,"
        " and Keras after it"
    )
    return Draft("layer-order", message, "call the layers in Keras's order", step=difference.overtaken)


@_wording.register
def _tied(difference: kinds.TiedWeights, sides: Sides) -> Draft:
    message = "{} uses one shared set of weights here and earlier (tied weights), and {} has a second set"
    if difference.in_keras:
        advice = "call the same module again, or tie the weights"
        return Draft("tied-weights", message.format("Keras", "PyTorch"), advice, "shared", "separate")
    advice = "give this call a module of its own"
    return Draft("tied-weights", message.format("PyTorch", "Keras"), advice, "separate", "shared")


@_wording.register
def _one_direction(difference: kinds.OneDirection, sides: Sides) -> Draft:
    message = "Keras's layer is bidirectional, and PyTorch's runs one way"
    return Draft("recurrent-direction", message, "pass bidirectional=True", 2, 1)


@_wording.register
def _missing_operand(difference: kinds.MissingOperand, sides: Sides) -> Draft:
    lacking = difference.step or 0, difference.weight, difference.what
    _, weight, what = lacking_weights.really_lacking(*lacking, sides.pairing, sides.run)
    name = sides.outline.weights[weight].name
    advice = "pass bias=True" if sides.op(difference).in_module else f"add the {what}"
    message = f"Keras has a {what} ({name}), and PyTorch has none"
    return Draft(f"missing-{what}", message, difference.supply or advice, what, "none")


@dataclass(frozen=True)
class _LeaveOut(Fix):
    """Take away the effect of a bias or a scale."""

    difference: kinds.ExtraOperand
    op: Op

    def apply(self, graph: Graph) -> None:
        for value in (graph.tensors[slot.tensor] for slot in self.difference.slots):
            users = tuple(index for index, op in enumerate(graph.ops) if value in op.inputs)
            neutral = Expression(f"torch.full_like(x, {self.difference.neutral})", {"x": value})
            Rewire(value, users, neutral).apply(graph)

    def __str__(self) -> str:
        family = family_of_operation(self.op.kind)
        if not self.op.in_module:
            return f"leave {self.difference.slots[0].tensor} out"
        if self.difference.what == "bias" and (family is LayerNorm or not issubclass(family, Norm)):
            return "pass bias=False"
        return f"freeze it at {self.difference.neutral:g} with requires_grad_(False)"


@_wording.register
def _extra_operand(difference: kinds.ExtraOperand, sides: Sides) -> Draft:
    what, name = difference.what, difference.slots[0].tensor
    message = f"PyTorch has a {what} ({name}), and Keras has none"
    return Draft(f"extra-{what}", message, _LeaveOut(difference, sides.op(difference)), "none", what)


@_wording.register
def _folded_bias(difference: kinds.FoldedBias, sides: Sides) -> Draft:
    message = "only one side has a bias here; it is folded into the mean of the batch norm that follows, which is exact"
    return Draft("folded-bias", message)


@_wording.register
def _merged_bias(difference: kinds.MergedBias, sides: Sides) -> Draft:
    path, name = sides.outline.weights[difference.link.weight].path, difference.link.slot.tensor
    if not difference.is_trained:
        return Draft("folded-bias", f"{path} has no tensor of its own; it is added into {name}, which is exact")
    message = f"Keras trains {path} and the weight that it is added to, so their sum moves further than {name} does"
    return Draft("double-bias", message, "give PyTorch a bias for it, or pass use_bias=False in Keras", "two", "one")


@_wording.register
def _constant_weight(difference: kinds.ConstantWeight, sides: Sides) -> Draft:
    names = ", ".join(sides.outline.weights[weight].name for weight in sides.step(difference).weights.values())
    message = f"no PyTorch tensor holds {names}, which Keras does not train, so it is compared as a constant"
    return Draft("constant-weight", message)


@_wording.register
def _missing_draw(difference: kinds.MissingDraw, sides: Sides) -> Draft:
    if rate := sides.step(difference).drop_rate:
        message = f"Keras has a dropout of {rate:g} here, and PyTorch has none that is active"
        return Draft("dropout-rate", message, f"add nn.Dropout({rate:g})", rate, 0)
    message = "Keras draws random noise here, and PyTorch draws none of that kind and size"
    return Draft("randomness", message, "draw the same noise", "noise", "nothing")


@_wording.register
def _extra_draw(difference: kinds.ExtraDraw, sides: Sides) -> Draft:
    assert difference.site is not None
    if not difference.is_dropout:
        message = "PyTorch draws random numbers here, and Keras does not"
        return Draft("randomness", message, "remove the draw, or make it only in training", "nothing", "noise")
    fix = SkipDropout(difference.site.op, sides.pairing.graph.is_training)
    if fix.in_training:
        return Draft("dropout-rate", "PyTorch has a dropout here, and Keras has none", fix, 0, "dropout")
    message = (
        "dropout stays on in evaluation mode in PyTorch, so its output is random; F.dropout does not follow eval()"
    )
    return Draft("dropout-in-evaluation", message, fix, "off", "on")


@_wording.register
def _other_dropout_rate(difference: kinds.OtherDropoutRate, sides: Sides) -> Draft:
    assert difference.site is not None
    rate = sides.step(difference).drop_rate
    message = f"Keras has a dropout rate of {rate:g}, and PyTorch has p={difference.rate:g}"
    return Draft("dropout-rate", message, SetArguments(difference.site.op, {"p": rate}), rate, difference.rate)


@_wording.register
def _other_dropout_shape(difference: kinds.OtherDropoutShape, sides: Sides) -> Draft:
    step = sides.step(difference)
    assert isinstance(step, Dropout)
    drops = "whole channels" if difference.drops_channels else "single values"
    message = (
        f"Keras draws its dropout mask in the shape {step.mask_shape}, and PyTorch's {difference.operation} drops"
        f" {drops}"
    )
    advice = "use nn.Dropout" if difference.drops_channels else "use nn.Dropout1d or nn.Dropout2d"
    return Draft("dropout-shape", message, advice, step.kind, difference.operation)
