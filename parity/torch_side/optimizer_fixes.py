"""Fixes for an optimizer. Each is printed, and is tried by making a new optimizer factory from the user's."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from parity import optim
from parity.torch_side.model import TorchModel
from parity.torch_side.optimizing import Factory, optimizers_in

CLIPPING = ("clipnorm", "global_clipnorm", "clipvalue")

_FORMULAS = {  # the optimizers that `parity.optim` has, and the settings of each
    "SGD": ("momentum", "nesterov"),
    "Adam": ("beta_1", "beta_2", "epsilon", "amsgrad"),
    "AdamW": ("beta_1", "beta_2", "epsilon", "amsgrad"),
    "Adamax": ("beta_1", "beta_2", "epsilon"),
    "RMSprop": ("rho", "momentum", "epsilon", "centered"),
}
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
class Schedule:
    """Keras's learning rates, as a function of the step."""

    rates: Sequence[float]

    def __call__(self, step: int) -> float:
        return self.rates[min(step, len(self.rates) - 1)]

    def __repr__(self) -> str:
        return "rate_at_step"


@dataclass(frozen=True)
class UseOptimizer:
    """Use this optimizer in place of the user's. `groups` has the settings of single tensors."""

    name: str
    arguments: Mapping[str, Any]
    groups: Mapping[str, Mapping[str, float]]

    @classmethod
    def like(
        cls, keras: Mapping[str, Any], rates: Sequence[float], groups: Mapping[str, Mapping[str, float]]
    ) -> "UseOptimizer | None":
        """The PyTorch optimizer that equals Keras's, if there is one."""
        name, rate = keras["name"], float(f"{rates[0]:.6g}")
        if name in _FORMULAS:
            wanted = (*_FORMULAS[name], "weight_decay", *CLIPPING)
            settings = {key: keras[key] for key in wanted if keras.get(key) or key == "epsilon"}
            return cls(
                f"parity.optim.{name}", {"lr": Schedule(rates) if len(set(rates)) > 1 else rate, **settings}, groups
            )
        if name == "Adagrad":
            settings = {"initial_accumulator_value": keras["initial_accumulator_value"] + keras["epsilon"], "eps": 0.0}
        elif name == "Adadelta":
            settings = {"rho": keras["rho"], "eps": keras["epsilon"]}
        elif name == "Nadam":
            name = "NAdam"
            settings = {"betas": (keras["beta_1"], keras["beta_2"]), "eps": keras["epsilon"], "momentum_decay": 1.0}
        else:
            return None
        return cls(f"torch.optim.{name}", {"lr": rate, **settings}, groups)

    def applied(self, factory: Factory, model: TorchModel) -> Factory:
        package, _, name = self.name.rpartition(".")
        make = getattr(optim if package == "parity.optim" else torch.optim, name)
        groups = model.parameters().items()
        return lambda _: make(
            [{"params": [weight], **self.groups.get(key, {})} for key, weight in groups], **self.arguments
        )

    def __str__(self) -> str:
        text = f"use {self.name}(parameters, {', '.join(f'{key}={value!r}' for key, value in self.arguments.items())})"
        return text + "".join(
            f", with {group} in a parameter group for {names}" for group, names in _grouped(self.groups)
        )


def _grouped(settings: Mapping[str, Mapping[str, float]]) -> Iterator[tuple[Mapping[str, float], str]]:
    """Each distinct value, with the names of the tensors that have it."""
    for distinct in {str(each): each for each in settings.values()}.values():
        yield distinct, ", ".join(name for name, each in settings.items() if each == distinct)


def with_keras_epsilon(factory: Factory, epsilon: float) -> Factory:
    """The user's optimizer with nothing changed but its epsilon, which enters the update as Keras's does."""

    def set_epsilon(optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            group["turn"] = group.get("turn", 0) + 1
            if isinstance(optimizer, torch.optim.Adam):
                group["eps"] = epsilon / math.sqrt(1 - group["betas"][1] ** group["turn"])
            elif isinstance(optimizer, torch.optim.RMSprop | torch.optim.Adagrad):
                group["eps"] = 0.0
                for weight in group["params"]:
                    _add_under_the_root(optimizer.state[weight], weight, group, epsilon)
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
