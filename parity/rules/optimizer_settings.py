"""Keras's optimizer settings beside PyTorch's."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from parity.checks.updates import Trial

CLIPPING = ("clipnorm", "global_clipnorm", "clipvalue")
Difference = tuple[str, str, object, object]  # rule, message, Keras's value, PyTorch's

_FORMULAS = {
    "SGD": ("momentum", "nesterov"),
    "Adam": ("beta_1", "beta_2", "epsilon", "amsgrad"),
    "AdamW": ("beta_1", "beta_2", "epsilon", "amsgrad"),
    "Adamax": ("beta_1", "beta_2", "epsilon"),
    "RMSprop": ("rho", "momentum", "epsilon", "centered"),
}
_EPSILON_PLACES = {
    "Adam": "Keras adds epsilon before the bias correction, and PyTorch after it",
    "RMSprop": "Keras adds epsilon inside the square root, and PyTorch outside it",
    "Adagrad": "Keras adds epsilon inside the square root, and PyTorch outside it",
    "Adamax": "Keras adds epsilon after the maximum, and PyTorch inside it",
}
_KERAS_NAMES = {"alpha": "rho", "eps": "epsilon", "beta1": "beta_1", "beta2": "beta_2"}
_PLAIN = ("momentum", "nesterov", "beta_1", "beta_2", "rho", "amsgrad", "centered", "initial_accumulator_value")


def equivalent(config: Mapping[str, Any], rate: float) -> tuple[str, dict[str, Any]] | None:
    """The name and arguments of a PyTorch optimizer that equals Keras's."""
    name, arguments = config["name"], {"lr": float(f"{rate:.6g}")}
    if name in _FORMULAS:
        wanted = (*_FORMULAS[name], "weight_decay", *CLIPPING)
        return f"parity.optim.{name}", arguments | {
            key: config[key] for key in wanted if config.get(key) or key == "epsilon"
        }
    if name == "Adagrad":
        return "torch.optim.Adagrad", arguments | {
            "initial_accumulator_value": config["initial_accumulator_value"] + config["epsilon"],
            "eps": 0.0,
        }
    if name == "Adadelta":
        return "torch.optim.Adadelta", arguments | {"rho": config["rho"], "eps": config["epsilon"]}
    if name == "Nadam":
        return "torch.optim.NAdam", arguments | {
            "betas": (config["beta_1"], config["beta_2"]),
            "eps": config["epsilon"],
            "momentum_decay": 1.0,
        }
    return None


def _in_keras_terms(group: Mapping[str, Any]) -> dict[str, Any]:
    named = {_KERAS_NAMES.get(key, key): value for key, value in group.items()}
    return named | dict(zip(("beta_1", "beta_2"), group.get("betas", ()), strict=False))


def _same(ours: Any, theirs: Any) -> bool:
    return math.isclose(float(ours or 0), float(theirs or 0), rel_tol=1e-5)


def differences(
    config: Mapping[str, Any],
    rates: list[float],
    trial: Trial,
    penalties: Mapping[str, Mapping[str, float]],
    torch_penalty: float,
) -> Iterator[Difference]:
    optimizer, name = trial.optimizer, config["name"]
    family = name.lower().removesuffix("w")
    if (optimizer.is_stock or optimizer.is_ours) and family != optimizer.name.lower().removesuffix("w"):
        yield "optimizer-type", f"Keras's optimizer is {name}, and PyTorch's is {optimizer.name}", name, optimizer.name
        return
    groups = {tensor: _in_keras_terms(group) for tensor, group in trial.settings[0].items()}
    found = [*_rates(rates, trial), *_decay(config, groups, trial, penalties, torch_penalty)]
    for key in _PLAIN:
        if key in config and (
            other := next((g for g in groups.values() if key in g and not _same(config[key], g[key])), None)
        ):
            found.append(
                (
                    "optimizer-setting",
                    f"Keras's {name} has {key}={config[key]}, and PyTorch's has {other[key]}",
                    config[key],
                    other[key],
                )
            )
    group = next(iter(groups.values()))
    if name == "Nadam" and not _same(1, group.get("momentum_decay", 1)):
        found.append(
            (
                "optimizer-setting",
                f"Keras's Nadam equals momentum_decay=1.0, and PyTorch's has {group['momentum_decay']}",
                1.0,
                group["momentum_decay"],
            )
        )
    if group.get("dampening"):
        found.append(
            (
                "optimizer-setting",
                f"PyTorch's momentum has dampening={group['dampening']}, and Keras's has none",
                0,
                group["dampening"],
            )
        )
    if not found and optimizer.is_stock and config.get("momentum") and not _same(rates[0], rates[trial.gaps[0].step]):
        found.append(
            (
                "momentum-schedule",
                (
                    "Keras keeps the learning rate inside the momentum and PyTorch outside it, so they part when"
                    " a schedule changes the rate"
                ),
                "inside",
                "outside",
            )
        )
    yield from found
    clipping = list(_clipping(config, group, trial, is_explained=bool(found)))
    yield from clipping
    ours, theirs = config.get("epsilon"), group.get("epsilon")
    place = _EPSILON_PLACES.get(name.removesuffix("W")) if optimizer.is_stock else None
    if (
        ours is not None
        and theirs is not None
        and ((not _same(ours, theirs) and name != "Adagrad") or (place and not found and not clipping))
    ):
        message = f"Keras's {name} has epsilon={ours:g}, and PyTorch's has eps={theirs:g}"
        yield (
            "optimizer-epsilon",
            message + (f". {place}, so no eps is exact" if place else ""),
            f"{ours:g}",
            f"{theirs:g}",
        )


def _rates(rates: list[float], trial: Trial) -> Iterator[Difference]:
    step = trial.gaps[0].step if trial.gaps[0].step else 0
    # A scheduler sets the rate after a step, and some optimizers set it during one.
    before, after = (
        [float(group.get("lr", rates[step])) for group in trial.settings[n].values()] for n in (step, step + 1)
    )
    theirs = next(
        (
            a
            for a, b in zip(before, after, strict=True)
            if not (_same(rates[step], a) or (_same(rates[step], b) and not trial.optimizer.is_stock))
        ),
        None,
    )
    if theirs is not None and step == 0 and len(set(rates)) == 1:
        yield (
            "learning-rate",
            f"Keras has a learning rate of {rates[0]:.6g}, and PyTorch has lr={theirs:.6g}",
            f"{rates[0]:.6g}",
            f"{theirs:.6g}",
        )
    elif theirs is not None:
        message = (
            f"the schedules differ: at step {step + 1} Keras has a learning rate of {rates[step]:.6g}, and PyTorch has"
            f" {theirs:.6g}"
        )
        yield "learning-rate-schedule", message, f"{rates[step]:.6g}", f"{theirs:.6g}"


def _decay(
    config: Mapping[str, Any],
    groups: Mapping[str, Mapping[str, Any]],
    trial: Trial,
    penalties: Mapping[str, Mapping[str, float]],
    torch_penalty: float,
) -> Iterator[Difference]:
    """Keras's weight decay is always decoupled. PyTorch's is an L2 penalty, except in AdamW."""
    optimizer = trial.optimizer
    for tensor, group in groups.items():
        decay = penalties.get(tensor, {}).get("weight_decay", config.get("weight_decay") or 0.0)
        theirs, l2 = (
            group.get("weight_decay") or 0.0,
            0.0 if torch_penalty else penalties.get(tensor, {}).get("l2", 0.0),
        )
        decoupled = optimizer.name == "AdamW" or optimizer.is_ours or group.get("decoupled_weight_decay")
        interchangeable = config["name"] == "SGD" and not config.get("momentum")
        coupled = 2 * group.get("l2", 0.0) + (0.0 if decoupled else theirs)
        if not (optimizer.is_stock or optimizer.is_ours):
            is_right = _same(decay + 2 * l2, theirs) or ("weight_decay" not in group and not decay)
        elif interchangeable:
            is_right = _same(decay + 2 * l2, theirs + 2 * group.get("l2", 0.0))
        else:
            is_right = _same(decay, theirs if decoupled else 0) and _same(2 * l2, coupled)
        if not is_right:
            ours = " and ".join(
                [f"a decoupled weight_decay={decay:g}"] * bool(decay)
                + [f"an L2 regulariser of {l2:g}, a penalty that equals twice that, weight_decay={2 * l2:g}"] * bool(l2)
            )
            kind = "decoupled" if decoupled else "added to the gradient as an L2 penalty"
            message = (
                f"on {tensor} Keras has {ours or 'no weight decay and no regulariser'}; PyTorch has"
                f" weight_decay={theirs:g}" + f", {kind}" * bool(theirs)
            )
            yield "weight-decay", message, f"{decay or 2 * l2:g}", f"{theirs:g}"
            return


def _clipping(
    config: Mapping[str, Any], group: Mapping[str, Any], trial: Trial, *, is_explained: bool
) -> Iterator[Difference]:
    ours, theirs = (", ".join(f"{key}={side[key]:g}" for key in CLIPPING if side.get(key)) for side in (config, group))
    only_when_large = trial.gaps[0].step == len(trial.losses) - 1 and not is_explained
    if ours != theirs and (trial.optimizer.has_constant_rate or trial.optimizer.is_ours or not is_explained):
        how = "; clipnorm clips each tensor alone, and global_clipnorm all of them together" * ("norm" in ours)
        yield (
            "gradient-clipping",
            (
                f"Keras clips gradients with {ours or 'nothing'}, and PyTorch"
                f" {'with ' + theirs if theirs else 'does not, or clips otherwise'}{how}"
            ),
            ours or "none",
            theirs or "none",
        )
    elif only_when_large and not ours and not trial.optimizer.has_constant_rate and trial.gaps[0].ratio < 0.9:
        yield (
            "gradient-clipping",
            (
                "the updates differ only when the gradients are large, and PyTorch's are smaller: it clips them, and"
                " Keras does not"
            ),
            "none",
            "clipped",
        )
