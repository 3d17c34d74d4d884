"""Compare Keras's optimizer settings with PyTorch's. Both are read in Keras's words."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from parity.measure.floor import rate_tolerance
from parity.measure.updates import Trial, Updates
from parity.recording import stages
from parity.rules.draft import Draft
from parity.rules.optimizer_replacement import penalties_and_decays
from parity.torch_side.optimizer_fixes import CLIPPING

Settings = Mapping[str, Any]

_EPSILON_PLACES = {
    "Adam": "Keras adds epsilon before the bias correction, and PyTorch after it",
    "RMSprop": "Keras adds epsilon inside the square root, and PyTorch outside it",
    "Adagrad": "Keras adds epsilon inside the square root, and PyTorch outside it",
    "Adamax": "Keras adds epsilon after the maximum, and PyTorch inside it",
}
_KERAS_NAMES = {"alpha": "rho", "eps": "epsilon", "beta1": "beta_1", "beta2": "beta_2"}
_ALIKE = ("momentum", "nesterov", "beta_1", "beta_2", "rho", "amsgrad", "centered", "initial_accumulator_value")
_AVERAGING = ("ema_momentum", "ema_overwrite_frequency", "ema_from_start")
_LEGACY_MOMENTUM_DECAY = 0.004  # Keras 2's older Nadam has PyTorch's default
_ONLY_IN_TORCH = {"dampening": 0, "maximize": False, "momentum_decay": 1.0}  # and the value that equals Keras


def differences(updates: Updates, trial: Trial, known: list[Draft]) -> list[Draft]:
    """The `known` drafts, and one without a fix for each setting that differs.

    A port's own code may do what no setting shows. So some rules hold back once the difference `is_explained`.
    """
    keras, rates = updates.recorded.settings["optimizer"], [update.rate for update in updates.recorded.updates]
    peak = max([*rates, *(rate for schedule in updates.recorded.schedules for rate in schedule.rates)])
    optimizer, name = trial.optimizer, keras["name"]
    if optimizer.is_known and name.lower().removesuffix("w") != optimizer.name.lower().removesuffix("w"):
        message = f"Keras's optimizer is {name}, and PyTorch's is {optimizer.name}"
        return [Draft("optimizer-type", message, "", name, optimizer.name), *known]
    groups = {tensor: _in_keras_words(group) for tensor, group in trial.settings[0].items()}
    first = next(iter(groups.values()))
    found = [*known, *_rates(rates, peak, trial)]
    found += _decay(keras, groups, trial, penalties_and_decays(updates), updates.loss.penalty)
    found += _plain(keras, groups)
    found += _accumulation(keras, first, trial, is_explained=bool(found))
    found += _averaging(keras, first, trial)
    found = found or list(_momentum_and_schedule(keras, rates, trial))
    found += _clipping(keras, first, trial, is_explained=bool(found))
    # These leave tiny gradients alone, so they do not explain a difference there.
    others = {draft.rule for draft in found} - {"weight-constraint", "gradient-clipping", "weight-averaging"}
    is_tiny = list(trial.stages.values()).count(stages.TINY) > len(updates.recorded.settings["constraints"])
    return [*found, *_epsilon(keras, first, trial, is_explained=bool(others if is_tiny else found))]


def _in_keras_words(group: Settings) -> Settings:
    named = {_KERAS_NAMES.get(key, key): value for key, value in group.items()}
    return named | dict(zip(("beta_1", "beta_2"), group.get("betas", ()), strict=False))


def _same(keras: Any, torch: Any) -> bool:
    return math.isclose(float(keras or 0), float(torch or 0), rel_tol=1e-5)


def _plain(keras: Settings, groups: Mapping[str, Settings]) -> Iterator[Draft]:
    """The settings that only have to be equal."""
    wanted = {key: keras[key] for key in _ALIKE if key in keras} | _ONLY_IN_TORCH
    wanted |= {"momentum_decay": _LEGACY_MOMENTUM_DECAY} if keras.get("legacy") else {}
    for key, value in wanted.items():
        if other := next((group for group in groups.values() if key in group and not _same(value, group[key])), None):
            verb = "equals" if key in _ONLY_IN_TORCH else "has"
            message = f"Keras's {keras['name']} {verb} {key}={value}, and PyTorch's has {other[key]}"
            yield Draft("optimizer-setting", message, "", value, other[key])


def _rates(rates: list[float], peak: float, trial: Trial) -> Iterator[Draft]:
    """The first rate, and then how it changes."""

    def torch_rate(step: int, expected: float) -> float:
        """The rate of a group that differs, if one does. Some optimizers only set the rate during the step."""
        before, after = ([float(g.get("lr", expected)) for g in trial.settings[n].values()] for n in (step, step + 1))
        pairs = zip(before, before if trial.optimizer.is_stock else after, strict=True)
        tolerance = rate_tolerance(expected, peak, step)
        return next((a for a, b in pairs if min(abs(expected - a), abs(expected - b)) > tolerance), expected)

    first = torch_rate(0, rates[0])
    scale = first / rates[0] if first and rates[0] else 1.0  # a warm-up may start at zero on one side
    if scale != 1:
        message = f"Keras has a learning rate of {rates[0]:.6g}, and PyTorch has lr={first:.6g}"
        yield Draft("learning-rate", message, "", f"{rates[0]:.6g}", f"{first:.6g}")
    for step, keras in enumerate(rates):
        if (torch := torch_rate(step, keras)) != keras and not _same(keras * scale, torch):
            message = (
                f"the schedules differ: at step {step + 1} Keras has a learning rate of {keras:.6g}, and PyTorch has"
                f" {torch:.6g}"
            )
            yield Draft("learning-rate-schedule", message, "", f"{keras:.6g}", f"{torch:.6g}")
            return


def _accumulation(keras: Settings, group: Settings, trial: Trial, *, is_explained: bool) -> Iterator[Draft]:
    steps, torch = (side.get("gradient_accumulation_steps") or 1 for side in (keras, group))
    if steps != torch and not (trial.optimizer.has_own_code and is_explained):
        how = "otherwise" if trial.optimizer.has_own_code else f"over {torch}" if torch > 1 else "over none"
        message = f"Keras has gradient accumulation over {steps if steps > 1 else 'no'} steps, and PyTorch {how}"
        yield Draft("gradient-accumulation", message, "", steps, torch)


def _averaging(keras: Settings, group: Settings, trial: Trial) -> Iterator[Draft]:
    texts = [
        ", ".join(f"{key}={side[key]}" for key in _AVERAGING if side.get(key)) if side.get("use_ema") else "none"
        for side in (keras, group)
    ]
    is_late = trial.differences[0].stage in (stages.LONG, stages.LATE, stages.END)
    if texts[0] != texts[1] and (is_late or not trial.optimizer.has_own_code):
        message = f"the moving averages (EMA) of the weights differ: Keras has {texts[0]}, and PyTorch has {texts[1]}"
        message += "; Keras replaces the weights by their averages when fit() ends" * bool(keras.get("use_ema"))
        yield Draft("weight-averaging", message, "", texts[0], texts[1])


def _momentum_and_schedule(keras: Settings, rates: list[float], trial: Trial) -> Iterator[Draft]:
    has_changed = trial.differences[0].stage == stages.RATE_CHANGE or not _same(min(rates), max(rates))
    if trial.optimizer.is_stock and keras.get("momentum") and has_changed:
        message = (
            "Keras keeps the learning rate inside the momentum and PyTorch outside it, so they part when a schedule"
            " changes the rate"
        )
        yield Draft("momentum-schedule", message, "", "inside", "outside")


def _decay(
    keras: Settings, groups: Mapping[str, Settings], trial: Trial, special: Mapping[str, Settings], torch_penalty: float
) -> Iterator[Draft]:
    """Keras's weight decay is always decoupled. PyTorch's is an L2 penalty, except in AdamW."""
    optimizer = trial.optimizer
    for tensor, group in groups.items():
        decay = special.get(tensor, {}).get("weight_decay", keras.get("weight_decay") or 0.0)
        l2 = 0.0 if torch_penalty else special.get(tensor, {}).get("l2", 0.0)
        torch, torch_l2 = group.get("weight_decay") or 0.0, group.get("l2", 0.0)
        is_decoupled = optimizer.name == "AdamW" or optimizer.is_parity or group.get("decoupled_weight_decay")
        if not optimizer.is_known:
            is_right = _same(decay + 2 * l2, torch) or ("weight_decay" not in group and not decay)
        elif keras["name"] == "SGD" and not keras.get("momentum"):  # then a decay and a penalty are the same thing
            is_right = _same(decay + 2 * l2, torch + 2 * torch_l2)
        elif is_decoupled:
            is_right = _same(decay, torch) and _same(l2, torch_l2)
        else:
            is_right = not decay and _same(2 * l2, torch)
        if not is_right:
            parts = [f"a decoupled weight_decay={decay:g}"] * bool(decay)
            if l2:
                parts.append(f"an L2 regulariser of {l2:g}, a penalty that equals twice that, weight_decay={2 * l2:g}")
            how = "" if not torch else ", decoupled" if is_decoupled else ", added to the gradient as an L2 penalty"
            message = (
                f"on {tensor} Keras has {' and '.join(parts) or 'no weight decay and no regulariser'}; PyTorch has"
                f" weight_decay={torch:g}{how}"
            )
            yield Draft("weight-decay", message, "", f"{decay or 2 * l2:g}", f"{torch:g}")
            return


def _clipping(keras: Settings, group: Settings, trial: Trial, *, is_explained: bool) -> Iterator[Draft]:
    """A hook may clip where no setting shows it, so a difference in settings counts only if there can be none."""
    clips, torch = (", ".join(f"{key}={side[key]:g}" for key in CLIPPING if side.get(key)) for side in (keras, group))
    optimizer, first = trial.optimizer, trial.differences[0]
    # The gradients of the last real step are made large too.
    only_when_large = (first.stage == stages.LARGE or first.step == len(trial.losses) - 1) and not is_explained
    if clips != torch and not (optimizer.has_own_code and is_explained):
        message = f"Keras clips gradients with {clips or 'nothing'}, and PyTorch "
        message += f"with {torch}" if torch else "does not, or clips otherwise"
        message += "; clipnorm clips each tensor alone, and global_clipnorm all of them together" * ("norm" in clips)
        yield Draft("gradient-clipping", message, "", clips or "none", torch or "none")
    elif "clipnorm" in keras and not (is_explained or optimizer.has_own_code):
        message = "clipnorm clips each Keras weight alone, and PyTorch packs or splits them into other tensors"
        yield Draft("gradient-clipping", message, "", "each weight", "each tensor")
    elif only_when_large and not clips and optimizer.has_own_code:
        message = "the updates differ only when the gradients are large: PyTorch clips them, and Keras does not"
        yield Draft("gradient-clipping", message, "", "none", "clipped")


def _epsilon(keras: Settings, group: Settings, trial: Trial, *, is_explained: bool) -> Iterator[Draft]:
    name, epsilon, torch = keras["name"], keras.get("epsilon"), group.get("epsilon")
    if epsilon is None or torch is None:
        return
    place = _EPSILON_PLACES.get(name.removesuffix("W")) if trial.optimizer.has_torch_formula else None
    if keras.get("legacy") and name in ("RMSprop", "Adagrad") and not keras.get("momentum"):
        place = None  # up to Keras 2.10, these have PyTorch's formula
    needs_other_eps = name == "Adagrad" and "legacy" not in keras  # its exact form in PyTorch has an eps of zero
    is_other = not _same(epsilon, torch) and not needs_other_eps
    if is_other or (place and not is_explained):
        message = f"Keras's {name} has epsilon={epsilon:g}, and PyTorch's has eps={torch:g}"
        message += f". {place}, so no eps is exact" if place else ""
        yield Draft("optimizer-epsilon", message, "", f"{epsilon:g}", f"{torch:g}")
