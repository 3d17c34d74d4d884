"""The training check, stage by stage: forward pass, statistics, loss, gradients and optimizer.

Each stage starts from Keras's recorded values, so a fault in one does not spoil the next.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np

from parity.checks import backward, draws
from parity.checks.inference import Inference
from parity.checks.options import Options
from parity.checks.referee import Referee
from parity.checks.step_by_step import StepByStep
from parity.checks.waivers import Waivers
from parity.errors import CannotCheck
from parity.layers.norms import BatchNorm
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.matching.links import KerasWeights
from parity.matching.pair import pair
from parity.measure import statistics
from parity.measure.floor import epsilon_of
from parity.measure.loss import Loss
from parity.measure.loss_probes import LossProbes
from parity.measure.plan import Plan
from parity.measure.replay import Replay
from parity.measure.updates import Updates
from parity.recording.data import Array, Training
from parity.report.data import Curves
from parity.rules import initial, losses, notes, optimizers
from parity.rules import statistics as statistics_rules
from parity.rules.difference import fixes_of
from parity.rules.draft import Draft, tried
from parity.rules.guard import attempted
from parity.torch_side.losses import with_flat_labels
from parity.torch_side.model import Loss as LossFunction
from parity.torch_side.model import LossError
from parity.torch_side.optimizing import Factory

_ABOUT_GRADIENTS = ("gradient", "gradient-stopped", "gradient-hook", "padding-index")
_ABOUT_REAL_CALLS = ("gradient-hook", "real-backward", "real-call")


@dataclass
class Trained:
    """The result of the training check."""

    steps: list[Step]  # those that the drafts refer to
    drafts: list[Draft] = field(default_factory=list)
    notes: list[Draft] = field(default_factory=list)
    curves: Curves | None = None
    hidden: list[str] = field(default_factory=list)  # layers that were only compared together with a faulty one
    weakness: str | None = None  # why agreement would not be a match
    plan: Plan | None = None  # that of the training call


def compare(inference: Inference, recorded: Training | None, keras: KerasWeights, options: Options) -> Trained:
    if recorded is None or options.torch_loss is None or options.torch_optimizer is None:
        raise CannotCheck("the training check needs all of targets, torch_loss and torch_optimizer")
    if not np.isfinite(recorded.loss):
        raise CannotCheck("Keras's loss on these targets is NaN or infinite, which proves nothing")
    run, keras = SteppedPass.of(recorded.forward), lru_cache(maxsize=8)(keras)
    recorded = replace(recorded, targets=recorded.targets or run.input_arrays)
    loss_function = _taking_names(options.torch_loss, recorded.target_names)
    try:
        referee = _referee(inference, run, recorded.targets, keras, loss_function)
        plain, augmenting = draws.without_augmentation(run)
        if augmenting and not draws.may_augment(referee.traced.graph):
            run, referee = plain, _referee(inference, plain, recorded.targets, keras, loss_function)
    except LossError as error:
        return Trained(run.steps, [losses.refused(error, recorded)], weakness=str(error))
    steps, replay, unshared = _forward(inference, recorded, run, keras, referee, options)
    result = Trained(run.steps, [draft for draft in steps.drafts if not unshared.names(draft)], hidden=steps.hidden())
    result.plan = steps.plan
    if augmenting and run is plain:
        result.notes.append(draws.augmentation_note(augmenting))
    if unshared.steps and steps.plan.pairing.has_every_output:
        drafts, remarks = unshared.compare(referee, recorded, steps.plan.pairing)
        result.drafts += drafts
        result.notes += remarks
        # The layers around these draws were compared in evaluation mode, and are part of the outputs' statistics.
        result.hidden = result.hidden if len(result.drafts) > len(drafts) else []
    if not steps.plan.pairing.has_every_output or (
        not steps.structure.is_whole and steps.waivers.standing(steps.drafts)
    ):
        result.weakness = "the loss and the optimizer cannot be compared while the outputs differ in number or shape"
        result.notes.append(notes.not_compared("the loss and the optimizer, because the layers differ"))
        return result
    known = {inference.plan.steps[draft.step].layer for draft in inference.open_drafts if draft.step is not None}
    faulty = steps.faulty_steps | {index for index, step in enumerate(run.steps) if step.layer in known}
    replay, recorded = replay.as_keras_ran(), replace(recorded, forward=recorded.forward.as_keras_ran())
    _statistics(result, inference, replay, recorded, keras, faulty)
    loss = Loss(replay, recorded)
    _loss_and_gradients(result, inference, loss, referee, faulty, options)
    _optimizer(result, Updates(inference.connection.model, loss, keras), options.torch_optimizer)
    if options.weights == "keras":  # otherwise PyTorch's weights are trained ones
        result.notes += attempted(initial.note, inference.connection, recorded)
    return result


def _taking_names(loss: LossFunction, names: list[str]) -> LossFunction:
    """Targets that were given as a dict reach the user's loss as one."""
    if not names:
        return loss
    return lambda output, targets: loss(output, dict(zip(names, targets if len(names) > 1 else [targets], strict=True)))


def _referee(
    inference: Inference, run: SteppedPass, given: list[Array], keras: KerasWeights, loss: LossFunction
) -> Referee:
    """A referee whose traced call has worked. The targets get the layout of the outputs."""
    connection, targets = inference.connection, list(given)
    for position, index in list(connection.pairing.outputs.items())[: len(targets)]:
        anchor = connection.pairing.anchors.get(connection.pairing.graph.outputs[index])
        if anchor and targets[position].shape == (arrangement := anchor.arrangement).keras_shape:
            is_moved = arrangement.permutes or len(arrangement.torch_shape) == len(arrangement.keras_shape)
            targets[position] = arrangement.to_torch(targets[position]) if is_moved else targets[position]

    def traced(targets: list[Array], loss: LossFunction = loss) -> Referee:
        referee = Referee(connection, run.input_arrays, connection.in_torch(keras), loss, targets)
        _ = referee.traced
        return referee

    try:
        return traced(targets)
    except LossError as error:  # Keras casts and squeezes targets as its loss needs, so those forms get a try
        with suppress(LossError):
            return traced(targets, with_flat_labels(loss, given, [run.tensors[tensor] for tensor in run.outputs]))
        try:
            return traced([t.astype(np.float32 if t.dtype.kind != "f" or (t % 1).any() else np.int64) for t in targets])
        except CannotCheck:
            raise error from error.__cause__


def _forward(
    inference: Inference, recorded: Training, run: SteppedPass, keras: KerasWeights, referee: Referee, options: Options
) -> tuple[StepByStep, Replay, draws.Unshared]:
    """Pair the training call as in evaluation mode where that is possible, and compare it."""
    connection, outline = inference.connection, inference.connection.outline
    if recorded.settings.get("has_own_outputs"):  # they have no place among the port's, so their values decide
        outline = replace(outline, outputs_by_name=True, output_names=[f"result {n}" for n in range(len(run.outputs))])
    before = {link.key for link in connection.pairing.map.links()}
    pairing = pair(
        referee.traced.graph, connection.feed, connection.model, run, outline, keras,
        pins=options.mapping or {}, preferred=lambda binding: all(link.key in before for link in binding.links),
    )  # fmt: skip
    unshared, waivers = draws.Unshared.of(pairing, run), inference.steps.waivers
    if unshared.steps:  # the comparison goes on behind them, as behind a waiver
        waivers = replace(waivers, entries=(*waivers.entries, *draws.RULES))
    steps = StepByStep(Plan(pairing, run, outline, epsilon_of(outline.precision)), connection.model, waivers)
    weights = lru_cache(maxsize=8)(partial(pairing.map.torch_tensor, keras=keras, own=referee.weights))
    return steps, steps.compare(run, keras, weights), unshared


def _statistics(
    result: Trained, inference: Inference, replay: Replay, recorded: Training, keras: KerasWeights, faulty: set[int]
) -> None:
    for index, binding in replay.plan.pairing.bindings.items():
        step, position = replay.run.steps[index], binding.sites[0].op
        if not isinstance(step, BatchNorm) or step.is_frozen:
            continue
        op = replay.graph.ops[position]
        drafts = list(filter(None, [statistics_rules.momentum(index, step, position, op)]))
        fixed = replay.after(fixes_of(drafts)) if drafts else replay
        moved = statistics.compare(fixed, index, inference.connection.pairing.map, recorded, keras)
        result.drafts += tried(drafts, moved.agrees)
        if not moved.agrees and index not in faulty:
            result.drafts.append(statistics_rules.other_update(index, step, op))
        elif moved.is_corrected and not drafts:
            result.notes.append(statistics_rules.corrected_variance(index, op, moved))
    for link in () if faulty else statistics.other_state(replay, inference.connection.pairing.map, recorded, keras):
        result.drafts.append(statistics_rules.other_state(replay, link))


def _loss_and_gradients(
    result: Trained, inference: Inference, loss: Loss, referee: Referee, faulty: set[int], options: Options
) -> None:
    """Compare the loss, then its gradients, unless evaluation mode has already found a fault in them."""
    standing = {draft.rule for draft in inference.steps.waivers.standing(inference.drafts)}
    real = backward.RealBackward(referee, loss.replay, {})
    assert referee.loss is not None
    probes = LossProbes(loss, referee.connection, referee.loss, referee.targets, referee.weights)

    def difference() -> losses.LossDifference:
        return losses.LossDifference(loss, referee.traced.warnings, probes, logits=options.torch_logits)

    if not loss.agrees:
        result.drafts += losses.diagnose(difference())
    elif witness := probes.of_port():
        result.drafts.append(losses.on_probe(difference(), witness))
    if loss.agrees and standing.isdisjoint(_ABOUT_GRADIENTS):
        found = backward.step_by_step(loss.replay, loss.seeds, faulty)
        if found and not real.equals_keras():
            if inference.has_standing_in_hooks:
                result.notes.append(notes.not_compared("the gradients in training, since a hook takes part in them"))
            else:
                known = {draft.rule for draft in result.drafts}
                result.drafts += [draft for draft in losses.attribute(found, difference()) if draft.rule not in known]
    if probes.limit:
        result.notes.append(notes.not_compared(f"the loss beyond your batch, as {probes.limit}"))
    if not inference.has_standing_in_hooks and standing.isdisjoint(_ABOUT_REAL_CALLS):
        drafts, remarks = real.compare()
        result.drafts += Waivers(options.ignore, result.steps).up_to_first_standing(drafts)
        result.notes += remarks


def _optimizer(result: Trained, updates: Updates, factory: Factory) -> None:
    trial = updates.run(factory)
    drafts, remarks = optimizers.findings(updates, trial, factory)
    result.drafts += drafts
    result.notes += remarks
    result.curves = Curves(tuple(update.loss for update in updates.recorded.updates), tuple(trial.losses))
