"""Write `optimizer(parameters)`: PyTorch's own where it takes Keras's steps, and otherwise one of `parity.optim`."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parity import optim
from parity.recording.blueprint import Blueprint
from parity.recording.data import Weight
from parity.torch_side import optimizer_code
from parity.torch_side.optimizer_fixes import UseOptimizer
from parity.translation.code import Text, rounded_to
from parity.translation.lines import Stored

Settings = dict[str, dict[str, Any]]  # by parameter


def optimizer_function(blueprint: Blueprint, stored: Mapping[str, Stored], weights: Sequence[Weight]) -> str:
    keras = blueprint.settings["optimizer"]
    rate = optimizer_code.rate(blueprint.schedules[0])
    equal = UseOptimizer.like(keras, rate, []) if keras["is_stock"] and len(blueprint.schedules) == 1 else None
    if equal is None:
        return f"def optimizer(parameters):\n return not_ported({Text('the optimizer ' + keras['name'])})"
    own, arguments = parameter_settings(blueprint, stored, weights), dict(equal.arguments)
    if not equal.is_complete:
        arguments["lr"] = optimizer_code.Code(f"not_ported({Text('the schedule ' + blueprint.schedules[0].name)})")
    body = _stock(equal.name, arguments, own) or _like_keras(equal.name, arguments, own)
    return "\n ".join(["def optimizer(parameters):", *body])


def _parameters(own: Settings) -> tuple[list[str], str]:
    """The statements that gather the settings of single parameters, and the optimizer's first argument."""
    alike = defaultdict(list)
    for name, settings in own.items():
        # The tensors that are clipped together are those of one Keras weight.
        text = repr({**settings, "clip_together": True} if "clip_together" in settings else settings)
        alike[text.replace("parity.optim.", "optim."), settings.get("clip_together")].append(name)
    groups = ", ".join(f"({names}, {text})" for (text, _), names in alike.items())
    return ([f"groups = [{groups}]"], "grouped(parameters, groups)") if own else ([], "parameters")


def _stock(name: str, arguments: dict[str, Any], own: Settings) -> list[str] | None:
    """The statements that make one of `torch.optim`, if one is equal. Its `weight_decay` acts as an L2 penalty."""
    rate, rest = arguments["lr"], {key: value for key, value in arguments.items() if key != "lr"}
    if any(settings.keys() - {"l2"} for settings in own.values()):
        return None
    before, parameters = _parameters({key: {"weight_decay": 2 * settings["l2"]} for key, settings in own.items()})
    if name == "SGD" and not rest and not isinstance(rate, float):
        sgd = f"torch.optim.SGD({parameters}, lr=1.0)"
        return [*before, f"return torch.optim.lr_scheduler.LambdaLR({sgd}, {rate!r})"]
    if not isinstance(rate, float):
        return None
    if name == "SGD" and rest.keys() <= {"momentum", "nesterov"}:
        options = rest if rest.get("momentum") else {}
    elif name == "Adadelta" and rest.keys() == {"rho", "epsilon"}:
        options = {"rho": rest["rho"], "eps": rest["epsilon"]}
    elif name == "Nadam" and rest.keys() == {"beta_1", "beta_2", "epsilon"}:
        name = "NAdam"
        options = {"betas": (rest["beta_1"], rest["beta_2"]), "eps": rest["epsilon"], "momentum_decay": 1}
    else:
        return None
    return [*before, f"return torch.optim.{name}({parameters}, {_keywords({'lr': rate, **options})})"]


def _like_keras(name: str, arguments: dict[str, Any], own: Settings) -> list[str]:
    classes = (cls for cls in reversed(getattr(optim, name).__mro__) if cls.__module__.startswith("parity."))
    defaults = {key: each.default for cls in classes for key, each in inspect.signature(cls).parameters.items()}
    changed = {key: value for key, value in arguments.items() if key == "lr" or value != defaults.get(key)}
    before, parameters = _parameters(own)
    reason = '"""No optimizer of torch.optim takes the same steps as Keras\'s."""'
    return [reason, "from parity import optim", *before, f"return optim.{name}({parameters}, {_keywords(changed)})"]


def _keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in arguments.items())


def parameter_settings(blueprint: Blueprint, stored: Mapping[str, Stored], weights: Sequence[Weight]) -> Settings:
    """The penalties, constraints and exceptions that Keras has for single weights."""
    settings, keys = blueprint.settings, defaultdict(list)
    for key, each in stored.items():
        for weight in (weight for weight in each.weights if weights[weight].trainable):
            keys[weight].append(key)
    own: Settings = defaultdict(dict)
    for entry in settings["regularisers"]:
        for key in keys[entry["weight"]]:
            own[key] |= {name: rounded_to(6, entry[name]) for name in ("l1", "l2") if entry[name]}
    for key in (key for weight in settings["undecayed"] for key in keys[weight]):
        own[key]["weight_decay"] = 0.0
    for entry in settings["constraints"]:
        for key in keys[entry["weight"]]:
            own[key]["constraint"] = _constraint(entry, stored[key], weights[entry["weight"]])
    if "clipnorm" in (settings["optimizer"] or ()):  # Keras clips each of its own weights by itself
        for key in (key for key, each in stored.items() if len(each.weights) > 1):
            own[key]["packed"] = len(stored[key].weights)
        for weight, parts in keys.items():
            for key in parts if len(parts) > 1 else ():
                own[key]["clip_together"] = weight
    return {key: each for key, each in own.items() if each}


def _constraint(entry: dict[str, Any], stored: Stored, weight: Weight) -> Any:
    config, code = entry.get("config"), None
    if config is not None and len(stored.weights) == 1:
        numbers = np.asarray(stored.make(optimizer_code.norm_numbers(weight.shape, config)))
        code = optimizer_code.constraint(entry["name"], config, optimizer_code.constant_dims(numbers))
    return code or optimizer_code.Code(f"not_ported({Text('the constraint ' + entry['name'])})")
