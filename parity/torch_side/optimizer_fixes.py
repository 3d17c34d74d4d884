"""Fixes for an optimizer. Each is printed, and is tried by making a new optimizer factory from the user's."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from parity import optim
from parity.torch_side.model import TorchModel
from parity.torch_side.optimizer_code import Code
from parity.torch_side.optimizing import Factory, optimizers_in

CLIPPING = ("clipnorm", "global_clipnorm", "clipvalue")

_FORMULAS = {  # the optimizers that `parity.optim` has, and the settings of each
    "SGD": ("momentum", "nesterov"),
    "Adam": ("beta_1", "beta_2", "epsilon", "amsgrad"),
    "AdamW": ("beta_1", "beta_2", "epsilon", "amsgrad"),
    "Adamax": ("beta_1", "beta_2", "epsilon"),
    "RMSprop": ("rho", "momentum", "epsilon", "centered", "legacy"),
    "Adagrad": ("initial_accumulator_value", "epsilon", "legacy"),
    "Adadelta": ("rho", "epsilon"),
    "Nadam": ("beta_1", "beta_2", "epsilon", "legacy"),
}
_OFF_BY_DEFAULT = ("weight_decay", *CLIPPING, "gradient_accumulation_steps", "use_ema", "ema_overwrite_frequency")
_PENALTIES = {"l1": "p.abs().sum()", "l2": "p.square().sum()"}


@dataclass(frozen=True)
class Freeze:
    """Stop training these parameters."""

    names: tuple[str, ...]

    def applied(self, factory: Factory, model: TorchModel) -> Factory:
        def drop_gradients(_: torch.optim.Optimizer) -> None:
            for name in self.names:
                model.parameters()[name].grad = None

        return _before_each_step(factory, drop_gradients)

    def __str__(self) -> str:
        return "; ".join(f"model.{name}.requires_grad_(False)" for name in self.names)


@dataclass(frozen=True)
class AddPenalty:
    """Add regularisers to the loss. `factors` has "l1" or "l2" for each tensor."""

    factors: Mapping[str, Mapping[str, float]]

    def applied(self, factory: Factory, model: TorchModel) -> Factory:
        def add_gradients(_: torch.optim.Optimizer) -> None:
            for name, weight in model.parameters().items():
                if name in self.factors and weight.grad is not None:
                    with torch.enable_grad():
                        eval(_penalty(self.factors[name]), {"__builtins__": {}, "p": weight}).backward()

        return _before_each_step(factory, add_gradients)

    def __str__(self) -> str:
        return "; ".join(
            f"add {_penalty(factors)} to the loss for {names}" for factors, names in _grouped(self.factors)
        )


def _penalty(factors: Mapping[str, float]) -> str:
    return (
        " + ".join(f"{float(factors[key])!r} * {code}" for key, code in _PENALTIES.items() if key in factors)
        or "0 * p.sum()"
    )


@dataclass(frozen=True)
class UseOptimizer:
    """Use this optimizer of `parity.optim` in place of the user's. `groups` has the settings of some tensors."""

    name: str
    arguments: Mapping[str, Any]
    groups: Sequence[tuple[Sequence[str], Mapping[str, Any]]]

    @classmethod
    def like(
        cls, keras: Mapping[str, Any], rate: object, groups: Sequence[tuple[Sequence[str], Mapping[str, Any]]]
    ) -> "UseOptimizer | None":
        """The PyTorch optimizer that equals Keras's, if there is one."""
        if (name := keras["name"]) not in _FORMULAS:
            return None
        is_off = {key: not keras.get(key) for key in (*_OFF_BY_DEFAULT, "momentum", "nesterov", "amsgrad", "centered")}
        is_off["weight_decay"] &= name != "AdamW"
        wanted = (*_FORMULAS[name], *_OFF_BY_DEFAULT, "ema_momentum", "ema_from_start")
        return cls(
            name, {"lr": rate, **{key: keras[key] for key in wanted if key in keras and not is_off.get(key)}}, groups
        )

    @property
    def is_complete(self) -> bool:
        """Whether the printed text is all of it, with no function left for the user to write."""
        return isinstance(self.arguments["lr"], float | Code)

    def applied(self, factory: Factory, model: TorchModel) -> Factory:
        weights, named = model.parameters(), {name for names, _ in self.groups for name in names}
        groups = [*self.groups, ([name for name in weights if name not in named], {})]
        return lambda _: getattr(optim, self.name)(
            [{"params": [weights[name] for name in names if name in weights], **own} for names, own in groups],
            **self.arguments,
        )

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        groups = (f", with {own} in a parameter group for {', '.join(names)}" for names, own in self.groups)
        return f"use parity.optim.{self.name}(parameters, {arguments}){''.join(groups)}"


def _grouped(settings: Mapping[str, Mapping[str, float]]) -> Iterator[tuple[Mapping[str, float], str]]:
    """Each distinct value, with the names of the tensors that have it."""
    for distinct in {str(each): each for each in settings.values()}.values():
        yield distinct, ", ".join(name for name, each in settings.items() if each == distinct)


def with_keras_epsilon(factory: Factory, keras: Mapping[str, Any]) -> Factory:
    """The user's optimizer with nothing changed but its epsilon, which enters the update as Keras's does."""
    epsilon, is_under_the_root = keras["epsilon"], not keras.get("legacy") or keras.get("momentum")

    def set_epsilon(optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            group["turn"] = group.get("turn", 0) + 1
            if isinstance(optimizer, torch.optim.Adam):
                group["eps"] = epsilon / math.sqrt(1 - group["betas"][1] ** group["turn"])
            elif isinstance(optimizer, torch.optim.RMSprop | torch.optim.Adagrad) and is_under_the_root:
                group["eps"] = 0.0
                for weight in group["params"]:
                    _add_under_the_root(optimizer.state[weight], weight, group, epsilon)
            elif isinstance(optimizer, torch.optim.Adamax):  # its maximum is then one epsilon above Keras's
                group["eps"], beta = epsilon, group["betas"][1]
                for state in filter(None, (optimizer.state[weight] for weight in group["params"])):
                    state["exp_inf"] += epsilon * (1 - beta) / beta
            else:
                group["epsilon" if "epsilon" in group else "eps"] = epsilon

    return _before_each_step(factory, set_epsilon)


def _add_under_the_root(state: dict[str, Any], weight: torch.Tensor, group: Mapping[str, Any], epsilon: float) -> None:
    """Keep the sum of squares one epsilon higher than it would be."""
    if "sum" in state:
        state["sum"] += epsilon * (group["turn"] == 1)
        return
    if not state:
        state.update({name: torch.zeros_like(weight) for name in ("momentum_buffer", "grad_avg")})
        state.update(step=torch.zeros(()), square_avg=torch.full_like(weight, epsilon))
    state["square_avg"] += epsilon * (1 - group["alpha"]) / group["alpha"]


def _before_each_step(factory: Factory, change: Callable[[torch.optim.Optimizer], None]) -> Factory:
    """The user's factory, with a change that comes before each step and before the user's own hooks."""

    def make(parameters: Any) -> Any:
        made = factory(parameters)
        first = optimizers_in(made)[0]
        step = first.step

        def changed_step() -> Any:
            change(first)
            return step()

        first.step = changed_step
        return made

    return make
