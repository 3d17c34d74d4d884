"""Differences that the pairing itself shows: layers, biases and draws that one side lacks."""

import math
from collections.abc import Iterator

from parity.errors import CannotCheck
from parity.pairing.binding import Pairing, Problem
from parity.pairing.layouts.recurrent import KINDS
from parity.pairing.sites import Site
from parity.recording.data import Outline, Pass, Step
from parity.rules.fault import Cause
from parity.torch_side.graph import Op, Place
from parity.torch_side.model import TorchModel
from parity.torch_side.stock import NORMS

_PRECISIONS = ("bfloat16", "float16", "float32", "float64")
# These leave a step that cannot be compared, so its disagreement is not reported a second time.
UNCOMPARABLE = (
    "missing-layer",
    "extra-layer",
    "layer-shape",
    "layer-type",
    "layer-order",
    "tied-weights",
    "recurrent-direction",
    "missing-draw",
    "extra-draw",
)


def causes(
    pairing: Pairing, run: Pass, outline: Outline, model: TorchModel, *, training: bool
) -> Iterator[tuple[Problem, Cause]]:
    for problem in pairing.problems:
        step = None if problem.step is None else run.steps[problem.step]
        place = pairing.graph.ops[problem.site.op].place if problem.site else None
        rule, message, fix, ours, theirs = _describe(problem, step, pairing, outline, model, training=training)
        position = problem.step if problem.step is not None else step_before(pairing, run, problem.site.output)  # type: ignore[union-attr]
        position = position if problem.facts.get("before") is None else problem.facts["before"]
        yield (
            problem,
            Cause(rule, position, place or _place_after(pairing, run, position), message, fix, False, ours, theirs),
        )


def step_before(pairing: Pairing, run: Pass, value: int) -> int | None:
    """The last Keras step whose output a PyTorch value is computed from, or else the first step."""
    tensors = {
        pairing.anchors[v].tensor for v in pairing.graph.between([value], pairing.anchors)[1] if v in pairing.anchors
    }
    return max(
        (index for index, step in enumerate(run.steps) if tensors.intersection(step.outputs)),
        default=0 if run.steps else None,
    )


def _place_after(pairing: Pairing, run: Pass, step: int | None) -> Place | None:
    values = (
        v for v, anchor in pairing.anchors.items() if step is not None and anchor.tensor in run.steps[step].inputs
    )
    return next((op.place for value in values if (op := pairing.graph.producer(value))), None)


def _describe(
    problem: Problem, step: Step | None, pairing: Pairing, outline: Outline, model: TorchModel, *, training: bool
) -> tuple[str, str, str, object, object]:
    rule, site, facts = problem.rule, problem.site, problem.facts
    op = pairing.graph.ops[site.op] if site else None
    if rule == "extra-draw":
        return _extra_draw(site, training=training)  # type: ignore[arg-type]
    if rule == "extra-layer":
        names = ", ".join(facts["tensors"])
        return (
            rule,
            f"PyTorch has an extra layer here, whose weights ({names}) have no counterpart in Keras",
            "remove the layer, or add it in Keras",
            "nothing",
            names,
        )
    assert step is not None
    match rule:
        case "missing-layer":
            if step.kind == "Custom" and any(p.rule == "extra-layer" for p in pairing.problems):
                paths = ", ".join(outline.weights[weight].path for weight in step.weights.values())
                raise CannotCheck(
                    f"the weight {paths} of the custom layer {step.layer!r} ({step.settings['class']}) fits no PyTorch "
                    "tensor: give its layout with parity.register_layout, or pin its module with mapping="
                )
            if step.kind.endswith("Normalization") and (bare := _bare_norm(pairing)):
                fix = "pass affine=True, or elementwise_affine=True"
                return (
                    "missing-scale",
                    f"Keras's norm has a scale and a bias, and PyTorch's {bare} has no affine weights",
                    fix,
                    "affine",
                    "none",
                )
            if pairing.graph.escapes:
                message = "a value leaves PyTorch through NumPy or a list, so no gradient reaches this layer"
                return "gradient-stopped", message, "keep the value a tensor", "flows", "stopped"
            kind = step.settings.get("class", step.kind)
            return (
                rule,
                f"Keras has a {kind} layer here that is missing in PyTorch, or never called",
                f"add the {kind} layer",
                kind,
                "nothing",
            )
        case "missing-bias" | "missing-scale":
            what, name = rule.removeprefix("missing-"), outline.weights[facts["weight"]].name
            fix = (
                "pass bias=True"
                if site and site.kind != "norm"
                else "pass affine=True, or elementwise_affine=True and bias=True"
            )
            return (
                rule,
                f"Keras has a {what} ({name}), and PyTorch has none",
                fix if site and site.slots else f"add the {what}",
                what,
                "none",
            )
        case "extra-bias" | "extra-scale":
            what = rule.removeprefix("extra-")
            fix = (
                "pass bias=False"
                if what == "bias" and op and op.name != "batch_norm"
                else f"freeze it at {int(what == 'scale')} with requires_grad_(False)"
            )
            return rule, f"PyTorch has a {what} ({facts['tensor']}), and Keras has none", fix, "none", what
        case "folded-bias":
            return (
                rule,
                "only one side has a bias here; it is folded into the mean of the batch norm that follows, which is exact",
                "",
                None,
                None,
            )
        case "constant-weight":
            names = ", ".join(outline.weights[weight].name for weight in step.weights.values())
            return (
                rule,
                f"no PyTorch tensor holds {names}, which Keras does not train, so it is compared as a constant",
                "",
                None,
                None,
            )
        case "layer-order":
            return (
                rule,
                f"the layers are in another order: PyTorch applies the {step.kind} {step.layer!r} before this one, and Keras after it",
                "call the layers in Keras's order",
                None,
                None,
            )
        case "tied-weights":
            other = "PyTorch" if facts["tied in"] == "Keras" else "Keras"
            message = f"{facts['tied in']} uses one shared set of weights here and earlier (tied weights), and {other} has a second set"
            fix = (
                "call the same module again, or tie the weights"
                if other == "PyTorch"
                else "give this call a module of its own"
            )
            return rule, message, fix, *(("shared", "separate") if other == "PyTorch" else ("separate", "shared"))
        case "recurrent-direction":
            return rule, "Keras's layer is bidirectional, and PyTorch's runs one way", "pass bidirectional=True", 2, 1
        case "missing-draw":
            if step.kind == "Noise":
                return (
                    "randomness",
                    "Keras draws random noise here, and PyTorch draws none of that kind and size",
                    "draw the same noise",
                    "noise",
                    "nothing",
                )
            rate = step.settings["rate"]
            return (
                "dropout-rate",
                f"Keras has a dropout of {rate:g} here, and PyTorch has none that is active",
                f"add nn.Dropout({rate:g})",
                rate,
                0,
            )
        case "dropout-rate":
            rate = step.settings["rate"]
            return (
                rule,
                f"Keras has a dropout rate of {rate:g}, and PyTorch has p={facts['rate']:g}",
                f"use p={rate:g}",
                rate,
                facts["rate"],
            )
        case "dropout-shape":
            whole = facts["name"] == "dropout"
            message = (
                f"Keras draws its dropout mask in the shape {step.settings['shape']}, and PyTorch's {facts['name']} drops "
                + ("single values" if whole else "whole channels")
            )
            return (
                rule,
                message,
                "use nn.Dropout1d or nn.Dropout2d" if whole else "use nn.Dropout",
                step.kind,
                facts["name"],
            )
    assert site is not None and op is not None
    if rule == "layer-type" or (step.kind in KINDS and site.kind not in (*KINDS[step.kind], "linear")):
        theirs = op.kwargs.get("kind", op.name)
        if theirs == "batch_norm" and step.kind == "BatchNormalization":
            return (
                "norm-mode",
                "PyTorch's batch norm keeps no running statistics",
                "pass track_running_stats=True",
                "moving statistics",
                "batch statistics",
            )
        return (
            "layer-type",
            f"Keras has a {step.kind} layer, and PyTorch has {theirs}",
            f"use the counterpart of {step.kind}",
            step.kind,
            theirs,
        )
    return _shape(step, site, op, outline, model)


def _bare_norm(pairing: Pairing) -> str | None:
    """A stock norm without weights, whose result Keras does not have."""
    norms = (op for op in pairing.graph.ops if op.name in NORMS and len(op.inputs) == 1)
    return next((op.name for op in norms if op.outputs[0] not in pairing.anchors), None)


def _extra_draw(site: Site, *, training: bool) -> tuple[str, str, str, object, object]:
    if site.kind == "noise":
        return (
            "randomness",
            "PyTorch draws random numbers here, and Keras does not",
            "remove the draw, or make it only in training",
            "nothing",
            "noise",
        )
    if training:
        return "dropout-rate", "PyTorch has a dropout here, and Keras has none", "remove the dropout", 0, "dropout"
    message = (
        "dropout stays on in evaluation mode in PyTorch, so its output is random; F.dropout does not follow eval()"
    )
    return "dropout-in-evaluation", message, "pass training=self.training, or use nn.Dropout", "off", "on"


def _shape(step: Step, site: Site, op: Op, outline: Outline, model: TorchModel) -> tuple[str, str, str, object, object]:
    ours = tuple(outline.weights[next(iter(step.weights.values()))].shape)
    theirs = next(iter(site.slots.values())).shape if site.slots else model.tensors[site.tensors[0]].shape
    shapes = f"Keras's weight has the shape {ours}, and PyTorch's has {theirs}"
    if "heads" in step.settings:
        heads, depth = step.settings["heads"], step.settings["key_dim"]
        message = f"Keras's key_dim={depth} is the width of each head, so its {heads} heads project to {heads * depth}; PyTorch divides embed_dim among the heads. {shapes}"
        fix = f"project to {heads * depth} with nn.Linear layers and call F.scaled_dot_product_attention; nn.MultiheadAttention needs num_heads * key_dim == embed_dim"
        return "attention-head-width", message, fix, heads * depth, theirs[0]
    window = tuple(step.settings.get("kernel_size", ()))
    if window and site.kind.startswith("conv") and window != theirs[2:]:
        return (
            "kernel-size",
            f"Keras has a kernel size of {window}, and PyTorch has {theirs[2:]}",
            f"use kernel_size={window}",
            window,
            theirs[2:],
        )
    if step.kind == "PReLU":
        fix = f"use nn.PReLU(num_parameters={math.prod(ours)}), or shared_axes in Keras"
        return (
            "layer-width",
            f"Keras's PReLU has {math.prod(ours)} slopes, and PyTorch's has {math.prod(theirs)}",
            fix,
            ours,
            theirs,
        )
    groups = ours[-2] if "depthwise" in step.weights else step.settings.get("groups", 1)
    if window and op.kwargs.get("groups", groups) != groups:
        message = f"Keras convolves in {groups} groups, and PyTorch in {op.kwargs['groups']}"
        return "convolution-groups", message, f"pass groups={groups}", groups, op.kwargs["groups"]
    return (
        "layer-width",
        f"the layers have another width or size: {shapes}",
        f"give the PyTorch layer Keras's sizes, {ours}",
        ours,
        theirs,
    )


def precision(pairing: Pairing, run: Pass, outline: Outline, model: TorchModel) -> Iterator[Cause]:
    """The first value that PyTorch computes more coarsely than Keras does."""
    graph, least = pairing.graph, min(_PRECISIONS.index(outline.precision), _PRECISIONS.index("float32"))
    for op in (graph.ops[index] for index in graph.between(graph.outputs)[0]):
        dtype = graph.values[op.outputs[0]].dtype
        if dtype in _PRECISIONS[:least] and not outline.precision.endswith("16"):
            message = f"PyTorch computes in {dtype} from here, and Keras in {outline.precision}"
            step = step_before(pairing, run, op.outputs[0])
            yield Cause(
                "precision",
                step,
                op.place,
                message,
                "remove the cast or autocast; check the float32 model",
                False,
                outline.precision,
                dtype,
            )
            return


def randomness(pairing: Pairing, run: Pass) -> Iterator[Cause]:
    """Random operations that cannot be given Keras's draws."""
    graph = pairing.graph
    ours = [index for index, step in enumerate(run.steps) if step.settings.get("random") and graph.loss is not None]
    theirs = [op for index in graph.between(graph.outputs)[0] if (op := graph.ops[index]).name == "random"]
    if ours and (theirs or any(problem.rule == "extra-draw" for problem in pairing.problems)):
        raise CannotCheck(
            f"the Keras layer {run.steps[ours[0]].layer!r} draws random numbers that PyTorch cannot be given"
        )
    for index in ours:
        step = run.steps[index]
        what = (
            "dropout on its inputs or state, which nn.LSTM and nn.GRU do not have"
            if "dropout" in step.settings
            else "random numbers"
        )
        yield Cause(
            "randomness",
            index,
            None,
            f"Keras's {step.kind} draws {what}; PyTorch draws none",
            "remove it in Keras, or write it in PyTorch",
        )
    for op in theirs:
        step_index = step_before(pairing, run, op.outputs[0])
        yield Cause(
            "randomness",
            step_index,
            op.place,
            "PyTorch draws random numbers here, and Keras does not",
            "remove the draw",
        )


def follows_from_input(problem: Problem, pairing: Pairing, run: Pass) -> bool:
    """Whether a layer's other size only follows from the other size of its input."""
    assert problem.step is not None and problem.site is not None
    step, site, values = run.steps[problem.step], problem.site, pairing.graph.values
    source = site.port if site.port is not None else site.output
    if not step.inputs or "table" in step.weights or values[source].size == run.tensors[step.inputs[0]].size:
        return False
    keeps_width = "kernel" not in step.weights or "heads" in step.settings
    return keeps_width or run.tensors[step.outputs[0]].shape[-1] == site.slots["kernel"].shape[0]


def is_inert(problem: Problem, model: TorchModel) -> bool:
    """An extra bias or scale that is frozen stays at the value where it has no effect."""
    return problem.rule in ("extra-bias", "extra-scale") and not model.tensors[problem.facts["tensor"]].trainable
