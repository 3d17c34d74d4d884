"""Why two optimizers move the same weights differently on the same gradients."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity.checks.updates import Trial, Updates
from parity.checks.waivers import Waivers
from parity.recording.data import Array
from parity.rules import optimizer_settings
from parity.rules.fault import Cause
from parity.rules.guard import attempted
from parity.torch_side.optimizing import Factory, Stepper, equivalent, with_keras_epsilon


def causes(updates: Updates, trial: Trial, factory: Factory, waivers: Waivers) -> Iterator[Cause]:
    found = _explained(updates, trial, factory)
    if any(cause.rule == "optimizer-epsilon" for cause in found) and not waivers.standing(found, []):
        # A waived epsilon must hide nothing else, so the user's optimizer is tried again with Keras's.
        factory = with_keras_epsilon(factory, updates.recorded.settings["optimizer"])
        more = _explained(updates, updates.run(factory), factory)
        found += [cause for cause in more if cause.rule not in {known.rule for known in found}]
    yield from found
    if trial.optimizer.has_constant_rate and not waivers.standing(found, []):
        yield from _later_rates(updates, trial)


def _explained(updates: Updates, trial: Trial, factory: Factory) -> list[Cause]:
    if not trial.gaps:
        return []
    gap = max(trial.gaps, key=lambda gap: (-gap.step, gap.distance.multiple))
    measured = f"update {gap.step + 1} of {updates.connection.outline.weights[gap.weight].path}: {gap.distance}"
    found = attempted(_by_trial, updates, trial, factory) or attempted(_by_settings, updates, trial)
    found = found or [_cause("optimizer-update", "the updates differ and no setting explains it", "")]
    return [replace(cause, measured=measured) for cause in found]


def notes(updates: Updates, trial: Trial) -> Iterator[Cause]:
    ours, theirs = updates.recorded.penalty, updates.loss.penalty
    if not trial.gaps and not math.isclose(ours, theirs, rel_tol=1e-3, abs_tol=1e-6):
        message = (
            f"the weight penalty in the loss is {ours:.4g} in Keras and {theirs:.4g} in PyTorch; the rest is in the"
            " optimizer, and the updates agree"
        )
        yield Cause("penalty-placement", None, None, message)
    name = updates.recorded.settings["optimizer"]["name"]
    if (
        not trial.gaps
        and trial.optimizer.is_stock
        and name in ("Adam", "AdamW", "RMSprop")
        and trial.optimizer.has_constant_rate
    ):
        message = (
            f"PyTorch's {name} adds epsilon elsewhere than Keras's; these gradients are too large to show it, and"
            " smaller ones will"
        )
        yield _cause("optimizer-epsilon", message, f"use parity.optim.{name}")
    if not trial.gaps and not trial.optimizer.has_constant_rate and updates.recorded.settings["schedule"]:
        yield Cause(
            "not-compared",
            None,
            None,
            f"the learning-rate schedule was compared for {len(trial.losses)} steps, and no further",
        )


def _cause(
    rule: str, message: str, fix: str, ours: object = None, theirs: object = None, *, verified: bool = False
) -> Cause:
    return Cause(rule, None, None, message, fix, verified, ours, theirs)


def _later_rates(updates: Updates, trial: Trial) -> Iterator[Cause]:
    schedule, first = updates.recorded.settings["schedule"], updates.recorded.updates[0].rate
    for step, rate in schedule["rates"] if schedule else ():
        if not math.isclose(rate, first, rel_tol=1e-4):
            message = (
                f"Keras's {schedule['name']} schedule has changed the learning rate to {rate:.4g} by step {step:,}, and"
                f" PyTorch's stays at {first:.4g}"
            )
            yield _cause(
                "learning-rate-schedule",
                message,
                "return a scheduler from torch_optimizer; it is stepped after each batch",
                f"{rate:.4g}",
                f"{first:.4g}",
            )
            return


def _penalties(updates: Updates) -> dict[str, dict[str, float]]:
    """Keras's regulariser factors, by PyTorch tensor."""
    return {
        link.slot.tensor: {key: float(f"{entry[key]:.6g}") for key in ("l1", "l2") if entry[key]}
        for entry in updates.recorded.settings["regularisers"]
        for link in updates.map.by_weight.get(entry["weight"], ())
        if not link.only
    }


def _by_trial(updates: Updates, trial: Trial, factory: Factory) -> list[Cause]:
    """Causes outside the optimizer's own formula. They are tried on the user's optimizer, whatever it is."""
    settings, weights = updates.recorded.settings, updates.connection.outline.weights
    failing, tensors = {gap.weight for gap in trial.gaps}, updates.connection.model.tensors
    links = [link for index in sorted(failing) for link in updates.map.by_weight[index]]
    if absent := [link.slot.tensor for link in links if not link.only and link.slot.tensor not in trial.settings[0]]:
        return [
            _cause(
                "optimizer-parameters",
                f"the PyTorch optimizer does not hold {', '.join(absent[:4])}, so it is never updated",
                "pass it all of the parameters",
            )
        ]
    seconds = [link.slot.tensor for link in links if link.only == "to keras" and tensors[link.slot.tensor].trainable]
    penalties = _penalties(updates)

    def drop_seconds(gradients: dict[str, Array], _: Stepper) -> None:
        for name in seconds:
            del gradients[name]

    def add_penalties(gradients: dict[str, Array], stepper: Stepper) -> None:
        for name, factors in penalties.items():
            if name in gradients and (value := stepper.value(name)) is not None:
                gradients[name] = (
                    gradients[name] + 2 * factors.get("l2", 0) * value + factors.get("l1", 0) * np.sign(value)
                )

    if seconds:
        message = (
            "PyTorch trains two biases where Keras has one, and both get the same gradient, so their sum moves twice"
            f" as far ({seconds[0]})"
        )
        fix = "; ".join(f"model.{name}.requires_grad_(False)" for name in seconds[:4])
        left = updates.run(factory, drop_seconds)
        return [
            _cause("double-bias", message, fix, "one bias", "two", verified=not left.gaps),
            *(_by_settings(updates, left) if left.gaps else ()),
        ]
    if penalties and not updates.run(factory, add_penalties).gaps:
        name, factors = next(iter(penalties.items()))
        terms = {"l1": "p.abs().sum()", "l2": "p.square().sum()"}
        fix = (
            f"add {' + '.join(f'{factor:g} * {terms[key]}' for key, factor in factors.items())} to the loss for"
            f" {', '.join(list(penalties)[:6])}"
        )
        fix += (
            f"; or give those tensors weight_decay={2 * factors['l2']:g} (not in AdamW)"
            if set(factors) == {"l2"}
            else ""
        )
        return [
            _cause(
                "penalty",
                f"Keras's regulariser adds a penalty on {name} to the loss, and PyTorch has neither it nor a weight"
                " decay",
                fix,
                factors,
                "none",
                verified=True,
            )
        ]
    if constrained := [entry for entry in settings["constraints"] if entry["weight"] in failing]:
        name, path = constrained[0]["name"], weights[constrained[0]["weight"]].path
        if failing <= {entry["weight"] for entry in settings["constraints"]}:
            return [
                _cause(
                    "weight-constraint",
                    f"Keras applies the constraint {name} to {path} after each step",
                    "apply it in optimizer.register_step_post_hook",
                    name,
                    "none",
                ),
                *_among_the_rest(updates, trial, {entry["weight"] for entry in settings["constraints"]}),
            ]
    config = settings["optimizer"]
    squares = config["name"] != "SGD" or any(key in config for key in optimizer_settings.CLIPPING)
    if squares and failing <= set(settings["repeated_rows"]):
        message = (
            f"an id occurs twice in the batch: Keras squares the embedding gradients of {weights[min(failing)].path}"
            " before it sums the repeated ids, and PyTorch after"
        )
        return [
            _cause(
                "repeated-ids",
                message,
                "in Keras, make the gradient dense with tf.convert_to_tensor before apply_gradients; or use plain SGD",
                "squared, then summed",
                "summed, then squared",
            ),
            *(() if "global_clipnorm" in config else _among_the_rest(updates, trial, set(settings["repeated_rows"]))),
        ]
    return []


def _among_the_rest(updates: Updates, trial: Trial, explained: set[int]) -> list[Cause]:
    """Other weights may part at a later step, for a reason of their own."""
    rest = [gap for gap in trial.first_gaps.values() if gap.weight not in explained]
    return _by_settings(updates, replace(trial, first_gaps={gap.weight: gap for gap in rest})) if rest else []


def _by_settings(updates: Updates, trial: Trial) -> list[Cause]:
    settings, penalties = updates.recorded.settings, _penalties(updates)
    rates = [update.rate for update in updates.recorded.updates]
    spared = {link.slot.tensor for index in settings.get("undecayed", ()) for link in updates.map.by_weight[index]}
    special = {name: penalties.get(name, {}) | {"weight_decay": 0.0} for name in sorted(spared)}
    found = list(
        optimizer_settings.differences(settings["optimizer"], rates, trial, penalties | special, updates.loss.penalty)
    )
    gap = trial.gaps[0]
    found = found or [
        (
            "optimizer-update",
            f"the updates differ and no setting explains it; PyTorch's is {gap.ratio:.4g} times the size",
            f"{gap.distance.keras:.7g}",
            f"{gap.distance.torch:.7g}",
        )
    ]
    form = optimizer_settings.equivalent(settings["optimizer"], rates[0])
    if form is None:
        return [
            _cause(rule, message, f"write Keras's {settings['optimizer']['name']} as a PyTorch optimizer", ours, theirs)
            for rule, message, ours, theirs in found
        ]
    name, arguments = form
    shown: dict[str, Any] = dict(arguments)
    if len(set(rates)) > 1 and name.startswith("parity"):
        arguments["lr"], shown["lr"] = lambda step: rates[min(step, len(rates) - 1)], "rate_at_step"
    groups = {name: {"weight_decay": 0.0} for name in special} if updates.loss.penalty else penalties | special
    fix = f"use {name}(parameters, {', '.join(f'{key}={value}' for key, value in shown.items())})"
    for group in {str(group): group for group in groups.values()}.values():
        names = [name for name in groups if groups[name] == group]
        fix += f", with {group} in a parameter group for {', '.join(names[:6])}"
    verified = not updates.run(equivalent(updates.connection.model, name, arguments, groups)).gaps
    return [_cause(rule, message, fix, ours, theirs, verified=verified) for rule, message, ours, theirs in found]
