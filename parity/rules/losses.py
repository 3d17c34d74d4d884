"""Why two losses differ on the same outputs and targets."""

import math
from dataclasses import replace

import numpy as np

from parity.checks.loss import Loss
from parity.errors import CannotCheck
from parity.pairing.flow import only_moves
from parity.recording.data import Array, Training
from parity.rules.fault import Cause
from parity.rules.guard import attempted
from parity.torch_side.graph import Op
from parity.torch_side.losses import equivalent

_CLIPPED_AT = 1e-7
_TAKE_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits", "log_softmax")


def refused(error: CannotCheck, recorded: Training) -> Cause:
    """PyTorch's loss raised. That is a finding where Keras would have lined the shapes up."""
    output, target = recorded.forward.tensors[recorded.forward.outputs[0]], recorded.targets[0]
    if not str(error).startswith("torch_loss") or output.shape == target.shape or output.size != target.size:
        raise error
    message = (
        f"Keras lines the output {output.shape} up with the target {target.shape}; PyTorch does not broadcast them"
        f" here: {error}"
    )
    return Cause(
        "loss-broadcast", None, None, message, "pass target.view_as(output)", False, output.shape, target.shape
    )


def attribute(causes: list[Cause], loss: Loss, warnings: list[str], *, logits: bool) -> list[Cause]:
    """The model's gradients agreed in evaluation mode, so an unexplained gap now comes from the loss."""
    if not any(cause.rule == "gradient" for cause in causes):
        return causes
    found = diagnose(loss, warnings, logits=logits)
    if found.rule == "loss-function":
        message = (
            "the losses are equal, but their gradients are not: a custom train_step, or a clipped or detached term, can"
            " do this"
        )
        found = replace(found, rule="loss-gradient", message=message, verified=False)
    return [replace(found, measured=causes[0].measured)]


def _head(loss: Loss) -> tuple[str | None, Array]:
    """Keras's final softmax or sigmoid, and what goes into it."""
    run, flow = loss.replay.run, loss.replay.plan.flow
    tensor = run.outputs[0]
    while tensor in flow.producer:
        step = run.steps[flow.producer[tensor]]
        if (name := step.settings.get("activation", step.kind).lower()) in ("softmax", "sigmoid") and not step.weights:
            return name, run.tensors[step.inputs[0]]
        if not only_moves(step):
            break
        tensor = step.inputs[0]
    return None, loss.outputs[0]


def diagnose(loss: Loss, warnings: list[str], *, logits: bool) -> Cause:
    settings, graph = loss.recorded.settings["loss"], loss.replay.graph
    ops = [graph.ops[index] for index in loss.segment.ops if graph.ops[index].name != "port"]
    head, scores = _head(loss)
    gives_logits = (logits and head is not None) or bool(settings.get("from_logits") and head is None)
    form = equivalent(settings, logits=gives_logits) if len(loss.outputs) == 1 else None
    verified = form is not None and loss.equals_keras(
        form.value(scores if gives_logits else loss.outputs[0], loss.recorded.targets[0])
    )
    reasons = attempted(lambda: [_reason(loss, ops, warnings, None if logits else head, reproduced=verified)])
    rule, message, advice = reasons[0] if reasons else ("loss-function", "the loss functions differ", "")
    fix = advice or (f"use {form.code}" if form else f"compute what Keras's {settings['name']} does")
    values = f"{loss.recorded.loss:.7g}", f"{loss.value:.7g}"
    place = next((replace(op.place, module="") for op in reversed(ops) if op.place.file), None)
    return Cause(
        rule, None, place, message, fix, verified and not advice, *values, f"loss: keras {values[0]}, torch {values[1]}"
    )


def _reason(
    loss: Loss, ops: list[Op], warnings: list[str], head: str | None, *, reproduced: bool
) -> tuple[str, str, str]:
    """The rule, the message, and a fix where the stock form of Keras's loss is not it."""
    settings, output, target = loss.recorded.settings["loss"], loss.outputs[0], loss.recorded.targets[0]
    name, values = settings["name"], loss.replay.graph.values
    by_name = {op.name: op for op in ops}
    stock = next((op for op in ops if op.name.endswith(("_loss", "entropy", "logits", "kl_div"))), None)
    arguments = stock.kwargs if stock else {}
    grown = any(values[v].size == output.size * len(output) > output.size for op in ops for v in op.outputs)
    if output.shape != target.shape and (grown or any("broadcasting" in warning for warning in warnings)):
        return (
            "loss-broadcast",
            (
                f"PyTorch broadcasts the output {output.shape} against the target {target.shape}, so every pair of rows"
                " is compared; Keras lines them up"
            ),
            "",
        )
    if head and any(op in by_name for op in _TAKE_LOGITS):
        return (
            "loss-logits",
            f"PyTorch's loss expects logits, but the model ends in {head}, so {head} is applied twice",
            "",
        )
    if "nll_loss" in by_name and not any(op.name.startswith("log") for op in ops) and head:
        return (
            "loss-logits",
            "nll_loss expects log-probabilities, and is given probabilities, not their log or the logits",
            "",
        )
    if "entropy" in name.lower() and not head and not settings.get("from_logits") and _head(loss)[0] is None:
        message = "Keras's loss takes the outputs for probabilities (from_logits=False), but they are logits"
        return "loss-logits", message, "pass from_logits=True to the Keras loss"
    if loss.recorded.settings["activity"] and not reproduced:
        message = (
            f"Keras adds the activity regulariser of {loss.recorded.settings['activity'][0]} to the loss as a penalty,"
            " divided by the batch size"
        )
        return "penalty", message, "keep that layer's output in forward(), and add the same penalty in torch_loss"
    if not math.isclose(
        ours := settings.get("label_smoothing", 0.0), theirs := arguments.get("label_smoothing", 0.0), abs_tol=1e-7
    ):
        return (
            "loss-setting",
            f"Keras has a label smoothing of {ours:g}, and PyTorch has label_smoothing={theirs:g}",
            "",
        )
    if stock and stock.name in ("huber_loss", "smooth_l1_loss") and "huber" in name.lower():
        ours, theirs = settings.get("delta", 1.0), arguments.get("delta", arguments.get("beta"))
        if ours != theirs or (stock.name == "smooth_l1_loss" and ours != 1):
            return (
                "loss-setting",
                (
                    f"Keras's Huber has delta={ours:g}, and PyTorch's {stock.name} has {theirs}; smooth_l1_loss also"
                    " divides by it"
                ),
                "",
            )
    sizes = {
        "the batch size": len(output),
        "the size of the last axis": output.shape[-1],
        "the number of values": output.size,
        "two": 2,
    }
    sizes["the number of positions in a row"] = output.size // len(output) // output.shape[-1]
    for what, size in sizes.items():
        for factor, word in ((size, "larger"), (1 / size, "smaller")) if size > 1 else ():
            if loss.equals_keras(loss.value / factor):
                return (
                    "loss-reduction",
                    (
                        f"PyTorch's loss is {word} by a factor of {size}, {what}: the reduction differs (a sum for a"
                        " mean, or other axes)"
                    ),
                    "",
                )
    if "ignore_class" in settings and settings["ignore_class"] != arguments.get("ignore_index"):
        return (
            "loss-setting",
            (
                f"Keras has ignore_class={settings['ignore_class']}, and PyTorch has"
                f" ignore_index={arguments.get('ignore_index')}"
            ),
            "",
        )
    if arguments.get("weight") is not None or arguments.get("pos_weight") is not None:
        message = (
            "PyTorch's loss has class weights, and its mean divides by their sum; Keras divides by the number of rows"
        )
        return "loss-weights", message, 'weigh both sides alike, and use reduction="sum" divided by len(target)'
    if not reproduced and any(step.settings.get("masked") for step in loss.replay.run.steps[-2:]):
        return (
            "mask",
            "Keras leaves masked steps out of the loss, and PyTorch counts the padding",
            "set the padded targets to ignore_index",
        )
    if (
        "entropy" in name.lower()
        and not reproduced
        and _head(loss)[0]
        and np.minimum(output, 1 - output).min() < _CLIPPED_AT
    ):
        message = (
            "some probabilities are below 1e-7, where Keras clips them or uses its hidden logits, and PyTorch does"
            " otherwise"
        )
        return "loss-clipping", message, "compute the loss from logits on both sides"
    theirs_name = stock.name if stock else "its own formula"
    return "loss-function", f"the loss functions differ: Keras has {name}, and PyTorch has {theirs_name}", ""
