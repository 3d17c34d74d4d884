"""Things worth knowing that do not fail a check."""

import math
from collections.abc import Iterator

from parity.checks.connect import Connection
from parity.checks.replay import Plan
from parity.pairing.flow import Flow, only_moves
from parity.recording.data import Pass, Step
from parity.rules.fault import Cause
from parity.torch_side.graph import Op


def not_compared(what: str) -> Cause:
    return Cause("not-compared", None, None, f"not compared: {what}")


def interface(connection: Connection, probe: Pass) -> Iterator[Cause]:
    """What was done to the inputs and outputs to compare them."""
    pairing, outline, graph = connection.pairing, connection.outline, connection.pairing.graph
    for index in connection.feed.moved:
        yield Cause(
            "channels-first", None, None, f"PyTorch was given {outline.input_names[index]} with its channel axis first"
        )
    for ours, theirs in pairing.outputs.items():
        layout = anchor.arrangement if (anchor := pairing.anchors.get(graph.outputs[theirs])) else None
        if layout and list(layout.axes) != sorted(layout.axes):
            yield Cause(
                "channels-first",
                None,
                None,
                f"PyTorch returns {outline.output_names[ours]} with its channel axis first",
            )
        elif layout and layout.keras_shape != layout.torch_shape:
            message = (
                f"{outline.output_names[ours]} has the shape {layout.keras_shape} in Keras, and {layout.torch_shape} in"
                " PyTorch"
            )
            yield Cause("output-shape", None, None, message)
    if len(graph.outputs) > len(probe.outputs):
        message = (
            f"PyTorch returns {len(graph.outputs)} tensors and Keras {len(probe.outputs)}; the others were not compared"
        )
        yield Cause("output-count", None, None, message)
    precisions = outline.precision, connection.model.precision
    if precisions != ("float32", "float32"):
        least = next((name for name in precisions if name.endswith("16")), "float32")
        message = (
            f"Keras computes in {precisions[0]} and PyTorch in {precisions[1]}; differences below {least} rounding are"
            " not seen"
        )
        yield Cause("precision", None, None, message)


def counts(connection: Connection, probe: Pass) -> Iterator[Cause]:
    """Account for every parameter that only one side has."""
    pairing, model = connection.pairing, connection.model
    for index, binding in pairing.bindings.items():
        if seconds := [link.slot for link in binding.links if link.only == "to keras"]:
            names, size = " and ".join(slot.tensor for slot in seconds), sum(slot.size for slot in seconds)
            message = f"PyTorch has {size:,} more parameters, in {names}: it adds two biases where Keras has one"
            yield Cause("second-bias", index, pairing.graph.ops[binding.sites[0].op].place, message)
    used = {weight for index in Flow(probe).upstream(probe.outputs) for weight in probe.steps[index].weights.values()}
    for index, weight in enumerate(connection.outline.weights):
        if index not in used:
            message = (
                f"{weight.path} ({math.prod(weight.shape):,} values) does not affect Keras's outputs, and is not copied"
            )
            yield Cause("unused-weight", None, None, message, layer=weight.layer)
    graph = pairing.graph
    reached = {graph.values[value].tensor for value in graph.between(graph.outputs)[1]}
    for name, info in model.tensors.items():
        if info.is_parameter and name not in reached and not pairing.map.has_tensor(name):
            message = f"{name} ({math.prod(info.shape):,} values) does not affect PyTorch's outputs, and is not copied"
            yield Cause("unused-weight", None, None, message)


def design(plan: Plan, run: Pass) -> Iterator[Cause]:
    """Both sides agree on these, but they are rarely meant."""
    for index, step in enumerate(run.steps):
        if step.kind in ("Activation", "ReLU") and not run.tensors[step.outputs[0]].any():
            yield Cause(
                "dead-layer",
                index,
                None,
                "this layer's output is zero on every row checked step by step, so nothing passes it",
            )
        if step.settings.get("mask_zero") and run.tensors[step.inputs[0]].all():
            yield Cause(
                "not-compared", index, None, "no id in the inputs is 0, so the masking of padded steps was not compared"
            )
        op = (
            plan.pairing.graph.ops[plan.pairing.bindings[index].sites[0].op] if index in plan.pairing.bindings else None
        )
        if (
            op
            and op.kwargs.get("padding_idx") is not None
            and not (run.tensors[step.inputs[0]] == op.kwargs["padding_idx"]).any()
        ):
            message = "PyTorch never trains the row padding_idx, and Keras does; no id in the inputs is that one"
            yield Cause("padding-index", index, op.place, message, "remove padding_idx")
        if step.kind == "Dense" and (before := _feeding(plan, step)) is not None and before.kind == "Dense":
            message = (
                f'"{before.layer}" feeds this layer with no non-linearity between them, so the two equal one linear'
                " layer"
            )
            yield Cause("stacked-linear", index, None, message)


def _feeding(plan: Plan, step: Step) -> Step | None:
    while (index := plan.flow.producer.get(step.inputs[0])) is not None and len(plan.flow.users[step.inputs[0]]) == 1:
        step = plan.steps[index]
        if not only_moves(step):
            return step
    return None


def training_settings(plan: Plan) -> Iterator[Cause]:
    """Settings that only training would show, for a check without it."""
    pairing, graph = plan.pairing, plan.pairing.graph
    for index, binding in pairing.bindings.items():
        op, ours = graph.ops[binding.sites[0].op], plan.steps[index].settings.get("momentum")
        if op.name == "batch_norm" and ours is not None and (cause := momentum(index, op, ours)):
            yield cause
    theirs = [op for op in graph.idle_dropouts if op.kwargs["p"]]
    steps = [
        (i, s.settings["rate"]) for i, s in enumerate(plan.steps) if "Dropout" in s.kind and "heads" not in s.settings
    ]
    unmatched = []
    for index, rate in steps:
        same = next((op for op in theirs if math.isclose(op.kwargs["p"], rate, rel_tol=1e-6)), None)
        if same is not None:
            theirs.remove(same)
        elif rate:
            unmatched.append((index, rate))
    for index, rate in unmatched:
        other = theirs.pop(0) if theirs else None
        message = (
            f"Keras has a dropout rate of {rate:g}, and PyTorch has {other.kwargs['p'] if other else 0:g}; this matters"
            " only in training"
        )
        yield Cause(
            "dropout-rate",
            index,
            other.place if other else None,
            message,
            f"use p={rate:g}",
            False,
            rate,
            other.kwargs["p"] if other else 0,
        )
    for op in theirs:
        message = f"PyTorch has a dropout of {op.kwargs['p']:g} that Keras does not; this matters only in training"
        yield Cause("dropout-rate", None, op.place, message, "remove it", False, 0, op.kwargs["p"])


def momentum(step: int, op: Op, ours: float) -> Cause | None:
    theirs = op.kwargs["momentum"]
    if math.isclose(1 - ours, theirs, rel_tol=1e-4):
        return None
    message = (
        f"Keras's momentum={ours:g} weighs the old statistics, so PyTorch needs {1 - ours:.6g}, the weight of the new"
        f" ones; it has {theirs:g}"
    )
    return Cause("norm-momentum", step, op.place, message, f"use momentum={1 - ours:.6g}", False, ours, theirs)
