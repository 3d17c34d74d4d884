"""The training check, stage by stage: forward pass, statistics, loss, gradients and optimizer.

Each stage starts from Keras's recorded values, so a fault in one does not spoil the next.
"""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from parity.checks import real_gradients
from parity.checks.connect import Connection, Keras, inputs_of
from parity.checks.forward import Forward
from parity.checks.loss import Loss
from parity.checks.options import Options
from parity.checks.referee import Referee
from parity.checks.replay import Plan, Replay
from parity.checks.updates import Updates
from parity.checks.waivers import Waivers
from parity.errors import CannotCheck
from parity.pairing.binding import Binding
from parity.pairing.pair import pair
from parity.recording.data import Array, Step, Training
from parity.report.data import Curves
from parity.rules import gradients, losses, notes, optimizers, statistics
from parity.rules.fault import Cause


@dataclass
class Result:
    steps: list[Step]  # those that the causes refer to
    causes: list[Cause] = field(default_factory=list)
    notes: list[Cause] = field(default_factory=list)
    curves: Curves | None = None
    hidden: list[str] = field(default_factory=list)  # layers that were only compared together with a faulty one
    weakness: str | None = None  # why agreement would not be a match


def compare(
    connection: Connection, plan: Plan, recorded: Training | None, keras: Keras, options: Options, known: list[Cause]
) -> Result:
    """`plan` and `known` are the plan and the findings of evaluation mode."""
    if recorded is None or options.torch_loss is None or options.torch_optimizer is None:
        raise CannotCheck("the training check needs all of targets, torch_loss and torch_optimizer")
    run, model, outline, keras = recorded.forward, connection.model, connection.outline, lru_cache(maxsize=8)(keras)
    if not np.isfinite(recorded.loss):
        raise CannotCheck("Keras's loss on these targets is NaN or infinite, which proves nothing")
    try:
        referee = _referee(connection, plan, recorded, keras, options)
    except CannotCheck as error:
        return Result(run.steps, [losses.refused(error, recorded)], weakness=str(error))
    call, waivers = referee.traced, Waivers(options.ignore)
    graph = call.graph.copy()
    paired = {link.key for links in plan.pairing.map.by_weight.values() for link in links}

    def as_before(binding: Binding) -> bool:
        return all(link.key in paired for link in binding.links)

    pairing = pair(graph, connection.feed, model, run, outline, keras, pins=options.mapping or {}, preferred=as_before)
    training_plan = Plan(pairing, run, outline, outline.precision)
    forward = Forward(training_plan, run, outline, model, waivers)
    replay = Replay(
        training_plan, graph, run, lambda name: pairing.map.torch_tensor(name, keras, connection.in_torch(keras))
    )
    forward.compare(replay, keras)
    result = Result(run.steps, forward.causes, hidden=forward.hidden())
    faulty_layers = {plan.steps[cause.step].layer for cause in known if cause.step is not None}
    faulty = forward.faulty_steps | {index for index, step in enumerate(run.steps) if step.layer in faulty_layers}
    if not pairing.has_every_output(run) or (not forward.is_whole and waivers.standing(forward.causes, run.steps)):
        result.weakness = "the loss and the optimizer cannot be compared while the outputs differ in number or shape"
        result.notes.append(notes.not_compared("the loss and the optimizer, because the layers differ"))
        return result
    for cause, is_note in statistics.causes(replay, plan.pairing.map, recorded, keras, faulty):
        (result.notes if is_note else result.causes).append(cause)
    loss = Loss(replay, recorded)
    if not loss.equals_keras(loss.value):
        result.causes.append(losses.diagnose(loss, call.warnings, logits=options.torch_logits))
    elif not any(cause.rule.startswith(("gradient", "padding-index")) for cause in waivers.standing(known, plan.steps)):
        result.causes += losses.attribute(
            list(gradients.causes(replay, outline, loss.cotangents, faulty)),
            loss,
            call.warnings,
            logits=options.torch_logits,
        )
    if not any(cause.rule in ("gradient-hook", "real-backward", "real-call") for cause in known):
        causes, remarks = real_gradients.compare(referee, replay, {})
        result.causes, result.notes = result.causes + causes, result.notes + remarks
    updates = Updates(connection, loss, keras)
    trial = updates.run(options.torch_optimizer)
    result.causes += optimizers.causes(updates, trial, options.torch_optimizer, waivers)
    result.notes += optimizers.notes(updates, trial)
    result.curves = Curves(tuple(update.loss for update in recorded.updates), tuple(trial.losses))
    return result


def _referee(connection: Connection, plan: Plan, recorded: Training, keras: Keras, options: Options) -> Referee:
    """Keras casts targets as its loss needs. PyTorch's losses do not, so the other number type gets a try."""
    targets = list(recorded.targets)
    for ours, theirs in list(plan.pairing.outputs.items())[: len(targets)]:
        anchor = plan.anchors.get(plan.pairing.graph.outputs[theirs])
        if (
            anchor
            and targets[ours].shape == anchor.arrangement.keras_shape
            and list(anchor.arrangement.axes) != sorted(anchor.arrangement.axes)
        ):
            targets[ours] = anchor.arrangement.to_torch(targets[ours])

    def call(targets: list[Array]) -> Referee:
        referee = Referee(
            connection, inputs_of(recorded.forward), connection.in_torch(keras), options.torch_loss, targets
        )
        _ = referee.traced
        return referee

    try:
        return call(targets)
    except CannotCheck as error:
        try:
            return call([t.astype(np.float32 if t.dtype.kind != "f" or (t % 1).any() else np.int64) for t in targets])
        except CannotCheck:
            raise error from error.__cause__
