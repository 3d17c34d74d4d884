"""Why two losses differ on the same outputs and targets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity.measure.loss import Loss
from parity.measure.loss_probes import ROWS_TWICE, LossProbes, Witness
from parity.program.edits import SetArguments
from parity.recording.data import Training
from parity.rules.draft import Draft, Tried
from parity.rules.guard import attempted
from parity.torch_side.losses import UseLoss, equivalent
from parity.torch_side.model import LossError

_CLIPPED_AT = 1e-7  # where Keras clips probabilities
_NO_CLASS = -100  # PyTorch's default for `ignore_index`
_TAKE_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits", "log_softmax")


@dataclass(frozen=True)
class _UseBesidePenalty:
    """The stock form is only one term of this loss, so no edit may put it in the place of the whole."""

    form: UseLoss

    def __str__(self) -> str:
        return f"{self.form}, and keep the penalty as a term beside it"


def penalised(loss: Loss) -> set[str]:
    """The paired tensors that PyTorch's loss reads by itself, and not through the model's outputs."""
    names = (loss.replay.graph.values[start].tensor for start in loss.segment.starts)
    return {name for name in names if name and loss.replay.plan.pairing.map.has_tensor(name)}


def refused(error: LossError, recorded: Training) -> Draft:
    """PyTorch's loss raised. That is a finding where Keras would have lined the shapes up, and otherwise an error."""
    output, target = recorded.forward.tensors[recorded.forward.outputs[0]], recorded.targets[0]
    if output.shape == target.shape or output.size != target.size:
        raise error
    message = (
        f"Keras lines the output {output.shape} up with the target {target.shape}; PyTorch does not broadcast them"
        f" here: {error}"
    )
    return Draft("loss-broadcast", message, "pass target.view_as(output)", output.shape, target.shape)


class LossDifference:
    """What the rules look at. `warnings` are those of the traced call, and `logits` is the option `torch_logits`."""

    def __init__(self, loss: Loss, warnings: list[str], probes: LossProbes, *, logits: bool) -> None:
        run, self.settings = loss.replay.run, loss.recorded.settings["loss"]
        self.loss, self.warnings, self.probes, self.logits = loss, warnings, probes, logits
        self.output, self.target = run.output_arrays[0], loss.recorded.targets[0]
        self.ops = {index: op for index in loss.segment.ops if (op := loss.replay.graph.ops[index]).kind != "tap"}
        is_stock = (i for i, op in self.ops.items() if op.kind.endswith(("_loss", "entropy", "logits", "kl_div")))
        self.stock = next(is_stock, None)  # the position of PyTorch's stock loss, if it has one
        self.stock_kind = "" if self.stock is None else self.ops[self.stock].kind
        self.arguments = {} if self.stock is None else self.ops[self.stock].kwargs
        last = run.final_activation(run.outputs[0])
        self.final = last and last.activation  # Keras's last softmax or sigmoid
        gives_logits = logits if last else bool(self.settings.get("from_logits"))
        self.form = equivalent(self.settings, logits=gives_logits) if len(run.outputs) == 1 else None
        scores = run.scores(0) if logits else self.output
        # Whether the stock form of Keras's loss gives Keras's number.
        self.is_reproduced = self.form is not None and loss.equals_keras(self.form.value(scores, self.target))

    @property
    def is_cross_entropy(self) -> bool:
        return "entropy" in self.settings["name"].lower()

    @property
    def has_penalty(self) -> bool:
        """Whether PyTorch's loss reads the weights, or Keras's layers add a term that no optimizer can make up for."""
        settings = self.loss.recorded.settings
        return bool(penalised(self.loss) or settings["activity"] or settings.get("added"))

    def draft(self, rule: str, message: str, fix: object = None) -> Draft:
        """A finding about the loss. Unless it has a fix of its own, that is the stock form of Keras's loss."""
        if fix is None:
            is_right = self.form and self.is_reproduced and not self.probes.of_form(self.form, logits=self.logits)
            fix = _UseBesidePenalty(self.form) if self.form and self.has_penalty else self.form
            fix = Tried(fix) if is_right else fix
        values = f"{self.loss.recorded.loss:.7g}", f"{self.loss.value:.7g}"
        op = next((replace(op, scope="") for op in reversed(self.ops.values()) if op.span), None)
        fix = fix or f"compute what Keras's {self.settings['name']} does"
        return Draft(rule, message, fix, *values, op=op, measured="loss: keras {}, torch {}".format(*values))


def diagnose(difference: LossDifference) -> list[Draft]:
    """The first cause found. If its fix sets an argument and the losses still differ, further causes follow."""
    rules = _broadcast, _logits, _activity, _smoothing_or_delta, _reduction, _ignored_or_weighted, _mask, _clipping
    for draft in (draft for rule in rules for draft in attempted(rule, difference)):
        if not isinstance(draft.fix, SetArguments):
            return [draft]
        loss = Loss(difference.loss.replay.after([draft.fix]), difference.loss.recorded)
        if loss.agrees:
            return [replace(draft, fix=Tried(draft.fix))]
        left = LossDifference(loss, difference.warnings, difference.probes, logits=difference.logits)
        return [draft, *diagnose(left)]
    is_several = len(difference.loss.replay.run.outputs) > 1
    witness = difference.probes.of_port() if is_several else None
    return [_of_one_output(difference, witness) if witness else _other_function(difference)]


def on_probe(difference: LossDifference, witness: Witness) -> Draft:
    """The losses agree on the user's batch, and not on a probe."""
    if witness.name == ROWS_TWICE:
        message = "PyTorch's loss is a mean only at the size of your batch, so a last, smaller batch would differ"
        return _shown_by(witness, difference.draft("loss-reduction", message))
    if len(difference.loss.replay.run.outputs) > 1:
        return _of_one_output(difference, witness)
    rules = _smoothing_or_delta, _ignored_or_weighted
    found = next((draft for rule in rules for draft in attempted(rule, difference)), None)
    if found is None and witness.is_saturated:
        message = "the losses part only where a probability is near 0 or 1: one side clips it, or adds to it"
        found = difference.draft("loss-clipping", message)
    found = found or _other_function(difference)
    if isinstance(found.fix, SetArguments):  # only a whole loss can be tried on the probes
        found = replace(found, fix=difference.draft(found.rule, "").fix if difference.form else found.fix)
    return _shown_by(witness, replace(found, message=f"{found.message}; your batch does not show it"))


def _of_one_output(difference: LossDifference, witness: Witness) -> Draft:
    name = difference.loss.replay.plan.outline.output_names[witness.output]
    if witness.factor is None:
        message = f"the loss functions of the output {name!r} differ"
        return _shown_by(witness, difference.draft("loss-function", message, "compute what Keras's loss for it does"))
    message = f"the loss of the output {name!r} counts {abs(witness.factor):.4g} times as much in PyTorch as in Keras"
    advice = f"multiply it by {1 / witness.factor:.4g}" if witness.factor else "add it to the loss"
    return _shown_by(witness, difference.draft("output-weight", message, f"{advice}; see loss_weights in compile()"))


def _shown_by(witness: Witness, draft: Draft) -> Draft:
    keras, torch = f"{witness.keras:.7g}", "an error" if witness.torch is None else f"{witness.torch:.7g}"
    measured = f"loss, probed with {witness.name}: keras {keras}, torch {torch}"
    return replace(draft, keras=keras, torch=torch, measured=measured)


def _other_function(difference: LossDifference) -> Draft:
    torch = difference.stock_kind or "its own formula"
    message = f"the loss functions differ: Keras has {difference.settings['name']}, and PyTorch has {torch}"
    return difference.draft("loss-function", message)


def attribute(drafts: list[Draft], difference: LossDifference) -> list[Draft]:
    """Blame the loss for gradients that differ with no known cause, since they agreed in evaluation mode."""
    if not any(draft.rule == "gradient" for draft in drafts):
        return drafts
    found = diagnose(difference)[0]
    if found.rule == "loss-function":
        message = (
            "the losses are equal, but their gradients are not: a custom train_step, or a clipped or detached term, can"
            " do this"
        )
        found = replace(found, rule="loss-gradient", message=message)
    # A fix was only tried on the loss's value, which was right already.
    return [replace(found, fix=str(found.fix), measured=drafts[0].measured)]


def _broadcast(difference: LossDifference) -> Iterator[Draft]:
    output, target, values = difference.output, difference.target, difference.loss.replay.graph.values
    sizes = (values[value].size for op in difference.ops.values() for value in op.outputs)
    has_grown = len(output) > 1 and output.size * len(output) in sizes
    if output.shape != target.shape and (has_grown or any("broadcasting" in text for text in difference.warnings)):
        message = (
            f"PyTorch broadcasts the output {output.shape} against the target {target.shape}, so every pair of rows"
            " is compared; Keras lines them up"
        )
        yield difference.draft("loss-broadcast", message)


def _logits(difference: LossDifference) -> Iterator[Draft]:
    kinds, final = {op.kind for op in difference.ops.values()}, None if difference.logits else difference.final
    if final and kinds.intersection(_TAKE_LOGITS) and "log" not in kinds:  # a probability's log is a logit
        message = f"PyTorch's loss expects logits, but the model ends in {final}, so {final} is applied twice"
        yield difference.draft("loss-logits", message)
    elif final and "nll_loss" in kinds and not any(kind.startswith("log") for kind in kinds):
        message = "nll_loss expects log-probabilities, and is given probabilities, not their log or the logits"
        yield difference.draft("loss-logits", message)
    elif difference.is_cross_entropy and not difference.final and not difference.settings.get("from_logits"):
        message = "Keras's loss takes the outputs for probabilities (from_logits=False), but they are logits"
        yield difference.draft("loss-logits", message, "pass from_logits=True to the Keras loss")


def _activity(difference: LossDifference) -> Iterator[Draft]:
    for layer in () if difference.is_reproduced else difference.loss.recorded.settings["activity"]:
        message = f"Keras adds the activity regulariser of {layer} to the loss as a penalty, divided by the batch size"
        advice = "keep that layer's output in forward(), and add the same penalty in torch_loss"
        yield difference.draft("penalty", message, advice)
    added, loss = difference.loss.recorded.settings.get("added"), difference.loss
    if added and (
        loss.equals_keras(loss.value + added) or not loss.recorded.loss_probes or not difference.probes.of_port()
    ):
        message = (
            f"Keras's layers put {added:.4g} into the loss with add_loss, and PyTorch lacks that penalty or has another"
        )
        yield difference.draft("penalty", message, "return its values from forward(), and add the term in torch_loss")


def _other_argument(difference: LossDifference, name: str, keras: object, message: str) -> Draft:
    position = difference.stock if name in difference.arguments else None
    return difference.draft(
        "loss-setting", message, None if position is None else SetArguments(position, {name: keras})
    )


def _smoothing_or_delta(difference: LossDifference) -> Iterator[Draft]:
    settings, arguments = difference.settings, difference.arguments
    keras, torch = settings.get("label_smoothing", 0.0), arguments.get("label_smoothing", 0.0)
    if not math.isclose(keras, torch, abs_tol=1e-7):
        message = f"Keras has a label smoothing of {keras:g}, and PyTorch has label_smoothing={torch:g}"
        yield _other_argument(difference, "label_smoothing", keras, message)
    kind = difference.stock_kind
    if kind in ("huber_loss", "smooth_l1_loss") and "huber" in settings["name"].lower():
        keras, torch = settings.get("delta", 1.0), arguments.get("delta", arguments.get("beta"))
        if keras != torch or (kind == "smooth_l1_loss" and keras != 1):
            message = f"Keras's Huber has delta={keras:g}, and PyTorch's {kind} has {torch}"
            yield _other_argument(difference, "delta", keras, f"{message}; smooth_l1_loss also divides by it")


def _reduction(difference: LossDifference) -> Iterator[Draft]:
    output, loss = difference.output, difference.loss
    sizes = {
        "the batch size": len(output),
        "the size of the last axis": output.shape[-1],
        "the number of values": output.size,
        "two": 2,
        "the number of positions in a row": output.size // len(output) // output.shape[-1],
    }
    for what, size in sizes.items():
        for factor, word in ((size, "larger"), (1 / size, "smaller")) if size > 1 else ():
            if loss.equals_keras(loss.value / factor):
                message = (
                    f"PyTorch's loss is {word} by a factor of {size}, {what}: the reduction differs (a sum for a"
                    " mean, or other axes)"
                )
                yield difference.draft("loss-reduction", message)


def _ignored_or_weighted(difference: LossDifference) -> Iterator[Draft]:
    keras, torch = difference.settings.get("ignore_class"), difference.arguments.get("ignore_index")
    if keras != torch and (keras is not None or (torch is not None and torch >= 0)):
        message = f"Keras has ignore_class={keras}, and PyTorch has ignore_index={torch}"
        yield _other_argument(difference, "ignore_index", _NO_CLASS if keras is None else keras, message)
    if any(difference.arguments.get(name) is not None for name in ("weight", "pos_weight")):
        message = (
            "PyTorch's loss has class weights, and its mean divides by their sum; Keras divides by the number of rows"
        )
        advice = 'weigh both sides alike, and use reduction="sum" divided by len(target)'
        yield difference.draft("loss-weights", message, advice)


def _mask(difference: LossDifference) -> Iterator[Draft]:
    if not difference.is_reproduced and any(step.is_masked for step in difference.loss.replay.run.steps[-2:]):
        message = "Keras leaves masked steps out of the loss, and PyTorch counts the padding"
        yield difference.draft("mask", message, "set the padded targets to ignore_index")


def _clipping(difference: LossDifference) -> Iterator[Draft]:
    is_saturated = difference.final and np.minimum(difference.output, 1 - difference.output).min() < _CLIPPED_AT
    if difference.is_cross_entropy and is_saturated and not difference.is_reproduced:
        message = (
            "some probabilities are below 1e-7, where Keras clips them or uses its hidden logits, and PyTorch does"
            " otherwise"
        )
        yield difference.draft("loss-clipping", message, "compute the loss from logits on both sides")
