"""Differences that the pairing itself shows: layers, biases and draws that one side lacks."""

from collections.abc import Iterator

from parity.errors import CannotCheck
from parity.pairing.binding import Pairing, Problem
from parity.pairing.layouts.recurrent import KINDS
from parity.pairing.sites import Site
from parity.recording.data import Outline, Pass, Step
from parity.rules import shapes
from parity.rules.fault import Cause
from parity.torch_side.graph import Place
from parity.torch_side.model import TorchModel
from parity.torch_side.stock import NORMS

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
            if _has_loose_weights(pairing):
                message = (
                    "the weights of this layer are not registered in PyTorch, so they are never saved, loaded or"
                    " trained"
                )
                return (
                    rule,
                    message,
                    "make modules in __init__, and keep them in nn.ModuleList, not in a plain list",
                    step.kind,
                    "not registered",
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
                (
                    "only one side has a bias here; it is folded into the mean of the batch norm that follows, which is"
                    " exact"
                ),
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
                (
                    f"the layers are in another order: PyTorch applies the {step.kind} {step.layer!r} before this one,"
                    " and Keras after it"
                ),
                "call the layers in Keras's order",
                None,
                None,
            )
        case "tied-weights":
            other = "PyTorch" if facts["tied in"] == "Keras" else "Keras"
            message = (
                f"{facts['tied in']} uses one shared set of weights here and earlier (tied weights), and {other} has a"
                " second set"
            )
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
                f"Keras draws its dropout mask in the shape {step.settings['shape']}, and PyTorch's {facts['name']}"
                " drops " + ("single values" if whole else "whole channels")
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
    return shapes.describe(step, site, op, outline, model)


def _has_loose_weights(pairing: Pairing) -> bool:
    graph = pairing.graph
    weights = (op.operand("weight") for op in graph.ops if op.name.startswith(("linear", "conv", "embedding", *NORMS)))
    sources = (
        graph.between([weight])[1] for weight in weights if weight is not None and not graph.values[weight].varies
    )
    return any(not any(graph.values[start].tensor for start in starts) for starts in sources)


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


def is_note(problem: Problem, model: TorchModel) -> bool:
    """It changes no result. An extra bias or scale that is frozen stays at the value where it has no effect."""
    if problem.rule in ("extra-bias", "extra-scale"):
        return not model.tensors[problem.facts["tensor"]].trainable
    return problem.rule in ("folded-bias", "constant-weight")
