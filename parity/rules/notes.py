"""Things worth knowing that do not fail a check."""

import math
from collections.abc import Iterator

from parity.layers.activation import Activation
from parity.layers.dense import Dense
from parity.layers.embedding import Embedding
from parity.layers.lookups import Vectorization
from parity.layers.norms import BatchNorm
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.matching.connect import Connection
from parity.measure.plan import Plan
from parity.measure.thresholds import Lead
from parity.recording.data import Outline
from parity.rules import dropouts, statistics
from parity.rules.draft import Draft
from parity.rules.operations import used_tensors
from parity.rules.places import step_before


def not_compared(what: str) -> Draft:
    return Draft("not-compared", f"not compared: {what}")


def old_recording(outline: Outline) -> Iterator[Draft]:
    if outline.format == 1:
        message = (
            "the recording is in format 1, which lacks the constants and operands of custom code and most settings,"
            " so a finding there may have no cause"
        )
        yield Draft("old-recording", message, "record it again, if you still have the Keras model")


def kept_range(side: str) -> Draft:
    message = f"{side} rejects inputs that are unlike yours, so only the weights took the probes to other ranges"
    return Draft("kept-range", message)


def not_crossed(plan: Plan, lead: Lead) -> Draft:
    op = plan.pairing.graph.ops[lead.op]
    message = (
        f"not compared: values beyond {lead.threshold:g}, which PyTorch's {op.kind} tests for; no stored pass has any"
    )
    step = step_before(plan.pairing, plan.run, lead.operand)
    return Draft("not-compared", message, "check against the Keras model once", step=step, op=op)


def interface(connection: Connection, probe: SteppedPass) -> Iterator[Draft]:
    """What was done to the inputs and outputs to compare them."""
    pairing, outline, graph = connection.pairing, connection.outline, connection.pairing.graph
    for index, position in connection.feed.moved.items():
        where = "first" if position == 1 else "after the time axis"
        yield Draft("channels-first", f"PyTorch was given {outline.input_names[index]} with its channel axis {where}")
    for keras, torch in pairing.outputs.items():
        name, anchor = outline.output_names[keras], pairing.anchors.get(graph.outputs[torch])
        if anchor and anchor.arrangement.permutes:
            yield Draft("channels-first", f"PyTorch returns {name} with its channel axis first")
        elif anchor and (layout := anchor.arrangement).keras_shape != layout.torch_shape:
            message = f"{name} has the shape {layout.keras_shape} in Keras, and {layout.torch_shape} in PyTorch"
            yield Draft("output-shape", message)
    if len(graph.outputs) > len(probe.outputs):
        counts = f"PyTorch returns {len(graph.outputs)} tensors and Keras {len(probe.outputs)}"
        yield Draft("output-count", f"{counts}; the others were not compared")
    if (precisions := (outline.precision, connection.model.precision)) != ("float32", "float32"):
        least = next((name for name in precisions if name.endswith("16")), "float32")
        both = "Keras computes in {} and PyTorch in {}".format(*precisions)
        yield Draft("precision", f"{both}; differences below {least} rounding are not seen")


def counts(connection: Connection, probe: SteppedPass) -> Iterator[Draft]:
    """Account for every parameter that only one side has."""
    pairing, graph = connection.pairing, connection.pairing.graph
    for index, binding in pairing.bindings.items():
        if seconds := [link.slot for link in binding.links if link.only == "to keras"]:
            names, size = " and ".join(slot.tensor for slot in seconds), sum(slot.size for slot in seconds)
            message = f"PyTorch has {size:,} more parameters, in {names}: it adds two biases where Keras has one"
            yield Draft("second-bias", message, step=index, op=pairing.op_of(index))
    used = probe.used_weights()
    for weight in (weight for index, weight in enumerate(connection.outline.weights) if index not in used):
        if "float" not in weight.dtype:
            message = f"{weight.path} holds integers, so it is compared as a constant, and is not copied"
            yield Draft("constant-weight", message, layer=weight.layer)
            continue
        yield Draft("unused-weight", _unused(weight.path, weight.shape, "Keras"), layer=weight.layer)
    reached = used_tensors(graph)
    for name, tensor in connection.model.tensors.items():
        if tensor.is_parameter and name not in reached and not pairing.map.has_tensor(name):
            yield Draft("unused-weight", _unused(name, tensor.shape, "PyTorch"))


def _unused(name: str, shape: list[int] | tuple[int, ...], side: str) -> str:
    return f"{name} ({math.prod(shape):,} values) does not affect {side}'s outputs, and is not copied"


def design(plan: Plan, run: SteppedPass) -> Iterator[Draft]:
    """What the user's data shows that both sides agree on, but that is rarely meant."""
    for index, step in enumerate(run.steps):
        if isinstance(step, Activation) and not run.tensors[step.outputs[0]].any():
            message = "this layer's output is zero on every row checked step by step, so nothing passes it"
            yield Draft("dead-layer", message, step=index)
        if isinstance(step, Embedding):
            yield from _padding(plan, run, index, step)
        if isinstance(step, Vectorization) and _has_nothing_to_clean(run, step):
            message = "not compared: how capitals and punctuation are cleaned, as none of your texts has any"
            yield Draft("not-compared", message, "add such a text to the inputs", step=index)
        if isinstance(step, Dense) and isinstance(before := _feeding(plan, step), Dense):
            message = (
                f'"{before.layer}" feeds this layer with no non-linearity between them, so the two equal one linear'
                " layer"
            )
            yield Draft("stacked-linear", message, step=index)


def _has_nothing_to_clean(run: SteppedPass, step: Vectorization) -> bool:
    """Whether the layer would change capitals or punctuation, and no text of the user's has any."""
    return step.cleans("A!") and not any(map(step.cleans, run.tensors[step.inputs[0]].flat))


def _padding(plan: Plan, run: SteppedPass, index: int, step: Embedding) -> Iterator[Draft]:
    ids, op = run.tensors[step.inputs[0]], plan.pairing.op_of(index)
    if step.masks_zero and ids.all() and plan.outline.format == 1:  # later recordings have a probe with padding
        message = "no id in the inputs is 0, so the masking of padded steps was not compared"
        yield Draft("not-compared", message, step=index)
    if op and (row := step.untrained_row(op)) is not None and not (ids == row).any():
        message = "PyTorch never trains the row padding_idx, and Keras does; no id in the inputs is that one"
        yield Draft("padding-index", message, "remove padding_idx", step=index, op=op)


def _feeding(plan: Plan, step: Step) -> Step | None:
    """The step that computes this one's input, if nothing else uses that."""
    while step.inputs and step.inputs[0] in plan.flow.producer and len(plan.flow.users[step.inputs[0]]) == 1:
        step = plan.steps[plan.flow.producer[step.inputs[0]]]
        if not step.only_moves:
            return step
    return None


def training_settings(plan: Plan) -> Iterator[Draft]:
    """Settings that only training would show, for a check without it."""
    graph = plan.pairing.graph
    for index, binding in plan.pairing.bindings.items():
        step, position = plan.steps[index], binding.sites[0].op
        if isinstance(step, BatchNorm) and (draft := statistics.momentum(index, step, position, graph.ops[position])):
            yield draft
    yield from dropouts.other_rates(plan)
