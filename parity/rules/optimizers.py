"""Why two optimizers move the same weights differently on the same gradients."""

import math
from collections.abc import Iterator
from dataclasses import replace

from parity.measure.updates import Trial, Updates
from parity.rules import optimizer_settings
from parity.rules.draft import Draft, some, tried
from parity.rules.guard import attempted
from parity.torch_side.optimizer_fixes import CLIPPING, AddPenalty, Freeze, UseOptimizer
from parity.torch_side.optimizing import Factory


def explain(updates: Updates, trial: Trial, factory: Factory) -> list[Draft]:
    """The causes of a trial's differences. `factory` made its optimizer."""
    if not trial.differences:
        return []
    worst = max(trial.earliest, key=lambda difference: difference.distance.multiple)
    measured = f"update {worst.step + 1} of {updates.outline.weights[worst.weight].path}: {worst.distance}"
    rules = _not_held, _double_bias, _penalty, _constraint, _repeated_ids, _settings
    found = next(filter(None, (attempted(rule, updates, trial, factory) for rule in rules)), None)
    return [replace(draft, measured=measured) for draft in found or [_unexplained(trial)]]


def later_rates(updates: Updates) -> Iterator[Draft]:
    """A Keras schedule that changes the rate only after the steps that were taken, beside a constant rate."""
    schedule, first = updates.recorded.settings["schedule"], updates.recorded.updates[0].rate
    for step, rate in schedule["rates"] if schedule else ():
        if not math.isclose(rate, first, rel_tol=1e-4):
            message = (
                f"Keras's {schedule['name']} schedule has changed the learning rate to {rate:.4g} by step {step:,}, and"
                f" PyTorch's stays at {first:.4g}"
            )
            advice = "return a scheduler from torch_optimizer; it is stepped after each batch"
            yield Draft("learning-rate-schedule", message, advice, f"{rate:.4g}", f"{first:.4g}")
            return


def notes(updates: Updates, trial: Trial) -> Iterator[Draft]:
    """What is worth knowing about updates that agree."""
    keras, torch, settings = updates.recorded.penalty, updates.loss.penalty, updates.recorded.settings
    if not math.isclose(keras, torch, rel_tol=1e-3, abs_tol=1e-6):
        message = (
            f"the weight penalty in the loss is {keras:.4g} in Keras and {torch:.4g} in PyTorch; the rest is in the"
            " optimizer, and the updates agree"
        )
        yield Draft("penalty-placement", message)
    if trial.optimizer.has_constant_rate and (name := settings["optimizer"]["name"]) in ("Adam", "AdamW", "RMSprop"):
        message = (
            f"PyTorch's {name} adds epsilon elsewhere than Keras's; these gradients are too large to show it, and"
            " smaller ones will"
        )
        yield Draft("optimizer-epsilon", message, f"use parity.optim.{name}")
    if not trial.optimizer.has_constant_rate and settings["schedule"]:
        message = f"the learning-rate schedule was compared for {len(trial.losses)} steps, and no further"
        yield Draft("not-compared", message)


def _failing(trial: Trial) -> set[int]:
    return {difference.weight for difference in trial.earliest}


def _penalties(updates: Updates) -> dict[str, dict[str, float]]:
    """Keras's regulariser factors, by PyTorch tensor."""
    return {
        link.slot.tensor: {key: float(f"{entry[key]:.6g}") for key in ("l1", "l2") if entry[key]}
        for entry in updates.recorded.settings["regularisers"]
        for link in updates.map.by_weight.get(entry["weight"], ())
        if not link.only
    }


def _not_held(updates: Updates, trial: Trial, factory: Factory) -> Iterator[Draft]:
    links = (link for weight in sorted(_failing(trial)) for link in updates.map.by_weight[weight] if not link.only)
    if absent := [link.slot.tensor for link in links if link.slot.tensor not in trial.settings[0]]:
        message = f"the PyTorch optimizer does not hold {some(absent, 4)}, so it is never updated"
        yield Draft("optimizer-parameters", message, "pass it all of the parameters")


def _double_bias(updates: Updates, trial: Trial, factory: Factory) -> Iterator[Draft]:
    links = (link for weight in sorted(_failing(trial)) for link in updates.map.by_weight[weight])
    names = (link.slot.tensor for link in links if link.only == "to keras")
    if seconds := tuple(name for name in names if updates.model.tensors[name].trainable):
        message = (
            "PyTorch trains two biases where Keras has one, and both get the same gradient, so their sum moves twice"
            f" as far ({seconds[0]})"
        )
        fix = Freeze(seconds)
        left = updates.run(fix.applied(factory, updates.model))
        yield from tried([Draft("double-bias", message, fix, "one bias", "two")], not left.differences)
        yield from _settings(updates, left, factory) if left.differences else ()


def _penalty(updates: Updates, trial: Trial, factory: Factory) -> Iterator[Draft]:
    fix = AddPenalty(penalties := _penalties(updates))
    if penalties and not updates.run(fix.applied(factory, updates.model)).differences:
        name, factors = next(iter(penalties.items()))
        message = (
            f"Keras's regulariser adds a penalty on {name} to the loss, and PyTorch has neither it nor a weight decay"
        )
        if set(factors) == {"l2"}:
            message += f" (weight_decay={2 * factors['l2']:g} on those tensors is the same, except in AdamW)"
        yield from tried([Draft("penalty", message, fix, factors, "none")], True)


def _constraint(updates: Updates, trial: Trial, factory: Factory) -> Iterator[Draft]:
    names = {entry["weight"]: entry["name"] for entry in updates.recorded.settings["constraints"]}
    if _failing(trial) <= names.keys():
        weight = min(_failing(trial))
        message = (
            f"Keras applies the constraint {names[weight]} to {updates.outline.weights[weight].path} after each step"
        )
        yield Draft(
            "weight-constraint", message, "apply it in optimizer.register_step_post_hook", names[weight], "none"
        )
        yield from _among_the_rest(updates, trial, factory, set(names))


def _repeated_ids(updates: Updates, trial: Trial, factory: Factory) -> Iterator[Draft]:
    keras, tables = updates.recorded.settings["optimizer"], set(updates.recorded.settings["repeated_rows"])
    squares = keras["name"] != "SGD" or any(key in keras for key in CLIPPING)
    if squares and _failing(trial) <= tables:
        message = (
            "an id occurs twice in the batch: Keras squares the embedding gradients of"
            f" {updates.outline.weights[min(_failing(trial))].path} before it sums the repeated ids, and PyTorch after"
        )
        advice = "in Keras, make the gradient dense with tf.convert_to_tensor before apply_gradients; or use plain SGD"
        yield Draft("repeated-ids", message, advice, "squared, then summed", "summed, then squared")
        if "global_clipnorm" not in keras:  # with that, the table's norm reaches every weight
            yield from _among_the_rest(updates, trial, factory, tables)


def _among_the_rest(updates: Updates, trial: Trial, factory: Factory, explained: set[int]) -> Iterator[Draft]:
    """Other weights may part at a later step, for a reason of their own."""
    if rest := [difference for difference in trial.differences if difference.weight not in explained]:
        yield from _settings(updates, replace(trial, differences=rest), factory)


def _settings(updates: Updates, trial: Trial, factory: Factory) -> list[Draft]:
    """The settings that differ. Their one fix is the optimizer that equals Keras's."""
    settings, rates = updates.recorded.settings, [update.rate for update in updates.recorded.updates]
    spared = (link.slot.tensor for weight in settings.get("undecayed", ()) for link in updates.map.by_weight[weight])
    penalties, undecayed = _penalties(updates), {name: {"weight_decay": 0.0} for name in spared}
    special = {name: penalties.get(name, {}) | undecayed.get(name, {}) for name in penalties | undecayed}
    found = optimizer_settings.differences(settings["optimizer"], rates, trial, special, updates.loss.penalty)
    found = found or [_unexplained(trial)]
    fix = UseOptimizer.like(settings["optimizer"], rates, undecayed if updates.loss.penalty else special)
    if fix is None:
        return [replace(d, fix=f"write Keras's {settings['optimizer']['name']} as a PyTorch optimizer") for d in found]
    agrees = not updates.run(fix.applied(factory, updates.model)).differences
    return tried([replace(draft, fix=fix) for draft in found], agrees)


def _unexplained(trial: Trial) -> Draft:
    first = trial.differences[0]
    message = f"the updates differ and no setting explains it; PyTorch's is {first.ratio:.4g} times the size"
    return Draft("optimizer-update", message, "", f"{first.distance.keras:.7g}", f"{first.distance.torch:.7g}")
