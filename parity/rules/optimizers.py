"""Why two optimizers move the same weights differently on the same gradients."""

import math
from collections.abc import Iterator
from dataclasses import replace

from parity.errors import some
from parity.measure import rates
from parity.measure.updates import Trial, Updates
from parity.recording import stages
from parity.rules import optimizer_settings, schedules
from parity.rules.draft import Draft, Tried, tried
from parity.rules.guard import attempted
from parity.rules.losses import penalised
from parity.rules.optimizer_replacement import equal_optimizer, penalty_factors
from parity.torch_side.optimizer_fixes import CLIPPING, AddPenalty, Freeze, with_keras_epsilon
from parity.torch_side.optimizing import Factory

_CONSTRAIN = "apply it in optimizer.register_step_post_hook, or as the constraint of a group in parity.optim"

_OTHER_PENALTY = 0.1  # a small penalty is known only roughly, as it is the difference of two losses


def findings(updates: Updates, trial: Trial, factory: Factory) -> tuple[list[Draft], list[Draft]]:
    """All that sets the two optimizers apart, and the notes. `factory` made the trial's optimizer."""
    compared = rates.compare(updates, factory)
    later, remarks = schedules.findings(updates, trial, compared)

    def explained(trial: Trial, factory: Factory) -> list[Draft]:
        return _explain(updates, trial if later else _followed_up(updates, trial, factory), factory)

    found = explained(trial, factory)
    if epsilon := [draft for draft in found if draft.rule == "optimizer-epsilon"]:
        # An epsilon must hide nothing else, so the user's optimizer is tried again with Keras's.
        factory = with_keras_epsilon(factory, updates.recorded.settings["optimizer"])
        again = updates.run(factory)
        rest = explained(again, factory)
        others = [draft for draft in rest if draft.rule != "optimizer-epsilon"]
        if rest and not others:
            others = [replace(_unexplained(again), measured=rest[0].measured)]
        found = [*others, *epsilon] if updates.recorded.optimizer_probe or not others else found + others
    if later and not any(draft.rule == "learning-rate-schedule" for draft in found):
        found += _with_replacement(later, updates, factory)
    found = found or list(_penalty_behind_a_constraint(updates, trial))
    return found, [*remarks, *(() if trial.differences or found else _notes(updates, trial))]


def _followed_up(updates: Updates, trial: Trial, factory: Factory) -> Trial:
    """A setting may act only after the probe ends, so take further steps beside an optimizer that equals Keras's."""
    is_stock = updates.recorded.settings["optimizer"].get("is_stock")
    if not trial.differences and trial.is_probed and is_stock and (fix := equal_optimizer(updates)):
        trial.differences = updates.probing.against_stand_in(
            factory, fix.applied(factory, updates.model), trial.optimizer
        )
    return trial


def _explain(updates: Updates, trial: Trial, factory: Factory) -> list[Draft]:
    if not trial.differences:
        return []
    worst = max(trial.earliest, key=lambda difference: difference.distance.multiple)
    path = updates.outline.weights[worst.weight].path
    what = (
        f"update {worst.step + 1} of {path}" if worst.stage is None else f"update of {path}, probed with {worst.stage}"
    )
    rules = _not_held, _double_bias, _penalty, _repeated_ids, _settings
    found = next(filter(None, (attempted(rule, updates, trial, factory) for rule in rules)), None)
    return [replace(draft, measured=f"{what}: {worst.distance}") for draft in found or [_unexplained(trial)]]


def _notes(updates: Updates, trial: Trial) -> Iterator[Draft]:
    """What is worth knowing about updates that agree."""
    keras, torch, settings = updates.recorded.penalty, updates.loss.penalty, updates.recorded.settings
    if not math.isclose(keras, torch, rel_tol=1e-3, abs_tol=1e-6):
        message = (
            f"the weight penalty in the loss is {keras:.4g} in Keras and {torch:.4g} in PyTorch; the rest is in the"
            " optimizer, and the updates agree"
        )
        yield Draft("penalty-placement", message)
    for weight in settings.get("summed_rows", ()) if _squares_gradients(updates) else ():
        message = (
            "an id occurs twice in the batch: Keras squares its gradients before it sums them, and PyTorch after; no"
            " setting changes this, and the check corrects for it"
        )
        values = "squared, then summed", "summed, then squared"
        yield Draft("repeated-ids", message, "", *values, layer=updates.outline.weights[weight].layer)
    if not trial.is_probed:
        cause = "its code takes no made-up values" if updates.recorded.schedules else "the recording is older: renew it"
        yield Draft("not-compared", f"settings that are idle for {len(trial.losses)} steps were not probed, as {cause}")
    elif settings["optimizer"].get("use_ema") and not trial.optimizer.can_finish:
        yield Draft("not-compared", "the end of fit(), where Keras replaces the weights by their averages once more")


def _squares_gradients(updates: Updates) -> bool:
    keras = updates.recorded.settings["optimizer"]
    return keras["name"] != "SGD" or any(key in keras for key in CLIPPING)


def _failing(trial: Trial) -> set[int]:
    return {difference.weight for difference in trial.earliest}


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
    keras, torch, penalties = updates.recorded.penalty, updates.loss.penalty, penalty_factors(updates)
    in_loss = penalised(updates.loss) if updates.loss.sets_penalty_apart else set()
    lacking = {name: factors for name, factors in penalties.items() if not (torch and name in in_loss)}
    fix = AddPenalty(lacking)
    if lacking and not updates.run(fix.applied(factory, updates.model)).differences:
        name, factors = next(iter(lacking.items()))
        message = (
            f"Keras's regulariser adds a penalty on {name} to the loss, and PyTorch has neither it nor a weight decay"
        )
        if set(factors) == {"l2"}:
            message += f" (weight_decay={2 * factors['l2']:g} on those tensors is the same, except in AdamW)"
        yield Draft("penalty", message, Tried(fix), factors, "none")
    elif extra := _wrongly_penalised(updates, trial, in_loss - penalties.keys()):
        message = f"PyTorch's loss has a penalty on {some(extra, 4)}, where Keras has no regulariser"
        yield Draft("penalty", message, "penalise only the weights that Keras does", "none", some(extra, 4))
    elif keras and torch and abs(torch / keras - 1) > _OTHER_PENALTY:
        message = f"the penalty on the weights in PyTorch's loss is {torch / keras:.3g} times Keras's"
        yield Draft("penalty", message, "use the factors of Keras's regularisers", f"{keras:.4g}", f"{torch:.4g}")


def _wrongly_penalised(updates: Updates, trial: Trial, names: set[str]) -> list[str]:
    """The tensors whose updates differ, if all are among these. Their penalty may also stand for Keras's decay."""
    failing = {link.slot.tensor for weight in _failing(trial) for link in updates.map.by_weight[weight]}
    has_decay = updates.recorded.settings["optimizer"].get("weight_decay")
    is_apart = updates.loss.penalty or failing < updates.probing.tensors  # a wrong setting would move all of them
    return sorted(failing) if failing <= names and is_apart and not has_decay else []


def _penalty_behind_a_constraint(updates: Updates, trial: Trial) -> Iterator[Draft]:
    """A constraint's own rounding can hide a small penalty from the updates. The losses still show it."""
    settings, keras, torch = updates.recorded.settings, updates.recorded.penalty, updates.loss.penalty
    regularised, constrained = ({entry["weight"] for entry in settings[key]} for key in ("regularisers", "constraints"))
    has_decay = any(group.get(key) for group in trial.optimizer.groups for key in ("weight_decay", "l1", "l2"))
    is_open = has_decay or not (trial.is_probed and trial.optimizer.is_known)
    if regularised & constrained and not is_open and not math.isclose(keras, torch, rel_tol=1e-3, abs_tol=1e-9):
        message = "Keras's regularisers add a penalty to the loss, and PyTorch has neither that one nor a weight decay"
        fix = "add the same penalty" if torch else AddPenalty(penalty_factors(updates))
        measured = f"penalty: keras {keras:.7g}, torch {torch:.7g}"
        yield Draft("penalty", message, fix, f"{keras:.4g}", f"{torch:.4g}", measured=measured)


def _constraints(updates: Updates, trial: Trial) -> Iterator[Draft]:
    """A hook may constrain where no setting shows it, so then only the weights that differ can tell."""
    names = {entry["weight"]: entry["name"] for entry in updates.recorded.settings["constraints"]}
    optimizer, functions = trial.optimizer, trial.optimizer.functions("constraints")
    for difference in trial.differences:
        weight, path = difference.weight, updates.outline.weights[difference.weight].path
        groups = (optimizer.group_of.get(link.slot.tensor) for link in updates.map.by_weight[weight])
        torch = next((functions[group] for group in groups if group is not None and functions[group]), None)
        is_open = bool(torch) or optimizer.has_own_code
        stage = trial.stages.get(weight)
        is_shown = stage in (stages.TINY, stages.LARGE_WEIGHTS) or not trial.is_probed
        if weight in names and (not is_open or (is_shown and _failing(trial) <= names.keys())):
            message = f"Keras applies the constraint {names[weight]} to {path} after each step"
            message += ", and PyTorch applies none, or another" if is_open else ""
            yield Draft("weight-constraint", message, _CONSTRAIN, names[weight], torch or "none")
            return
        is_alone = len(trial.differences) < len(updates.probing.weights)
        if weight not in names and (torch or (is_open and is_alone and stage == stages.LARGE_WEIGHTS)):
            message = f"PyTorch {'has' if torch else 'may have'} a constraint on {path}, and Keras has none"
            yield Draft("weight-constraint", message, "remove it", "none", torch or "a hook")
            return


def _repeated_ids(updates: Updates, trial: Trial, factory: Factory) -> Iterator[Draft]:
    """An older recording holds updates that are not corrected for an id that occurs twice."""
    keras, tables = updates.recorded.settings["optimizer"], set(updates.recorded.settings.get("repeated_rows", ()))
    if _squares_gradients(updates) and _failing(trial) <= tables:
        message = (
            "an id occurs twice in the batch: Keras squares the embedding gradients of"
            f" {updates.outline.weights[min(_failing(trial))].path} before it sums the repeated ids, and PyTorch after"
        )
        advice = "record again, since the check now corrects for this"
        yield Draft("repeated-ids", message, advice, "squared, then summed", "summed, then squared")
        # Other weights may part later for a reason of their own, unless a global norm carries the table's to them.
        rest = [difference for difference in trial.differences if difference.weight not in tables]
        if rest and "global_clipnorm" not in keras:
            yield from _settings(updates, replace(trial, differences=rest), factory)


def _settings(updates: Updates, trial: Trial, factory: Factory) -> list[Draft]:
    found = optimizer_settings.differences(updates, trial, list(_constraints(updates, trial)))
    return _with_replacement(found or [_unexplained(trial)], updates, factory)


def _with_replacement(drafts: list[Draft], updates: Updates, factory: Factory) -> list[Draft]:
    """The one fix for all settings is the optimizer that equals Keras's."""
    if (fix := equal_optimizer(updates)) is None:
        advice = f"write Keras's {updates.recorded.settings['optimizer']['name']} as a PyTorch optimizer"
        return [replace(draft, fix=draft.fix or advice) for draft in drafts]
    fixed = fix.applied(factory, updates.model)
    agrees = not updates.run(fixed).differences and not rates.compare(updates, fixed).difference
    if not agrees and penalised(updates.loss) and [draft.rule for draft in drafts] == ["optimizer-update"]:
        advice = "compare the penalty in the loss with Keras's regularisers, since an equal optimizer differs too"
        return [replace(drafts[0], fix=advice)]
    offered = [replace(draft, fix=fix if agrees else draft.fix or fix) for draft in drafts]
    return tried(offered, agrees and fix.is_complete)


def _unexplained(trial: Trial) -> Draft:
    first = trial.differences[0]
    message = f"the updates differ and no setting explains it; PyTorch's is {first.ratio:.4g} times the size"
    return Draft("optimizer-update", message, "", f"{first.distance.keras:.7g}", f"{first.distance.torch:.7g}")
