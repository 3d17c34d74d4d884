"""Step the user's optimizer on the model's real parameters, and put them back afterwards.

The real ones are used because an optimizer factory may pick its groups from the model itself.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from parity import optim
from parity.errors import CannotCheck, blaming
from parity.recording.data import Array
from parity.torch_side.arrays import to_array, to_tensor
from parity.torch_side.model import TorchModel

Factory = Callable[[Any], Any]


class Stepper:
    def __init__(self, model: TorchModel, factory: Factory) -> None:
        self._parameters = model.parameters()
        with blaming("torch_optimizer"):
            made = factory(iter(self._parameters.values()))
        parts = list(made) if isinstance(made, tuple | list) else [made]
        self._schedulers = [part for part in parts if hasattr(part, "optimizer")]
        self._optimizer = self._schedulers[0].optimizer if self._schedulers else parts[0]
        if not hasattr(self._optimizer, "param_groups"):
            raise CannotCheck(f"torch_optimizer must return an optimizer, not {type(made).__name__}")
        kind = type(self._optimizer)
        known = next(
            cls for cls in kind.__mro__ if cls.__module__.startswith(("torch.optim", "parity.optim", "builtins"))
        )
        self.name = known.__name__ if known.__name__ not in ("Optimizer", "object") else kind.__name__
        self.is_stock = kind.__module__.startswith("torch.optim")
        self.is_ours = kind.__module__ == "parity.optim"
        self.has_constant_rate = self.is_stock and not (self._schedulers or self._optimizer._optimizer_step_pre_hooks)

    def settings(self) -> dict[str, dict[str, Any]]:
        """For each parameter that the optimizer holds, its group's settings as they are now."""
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        return {
            names[id(parameter)]: {key: value for key, value in group.items() if key != "params"}
            for group in self._optimizer.param_groups
            for parameter in group["params"]
            if id(parameter) in names
        }

    def value(self, name: str) -> Array | None:
        return to_array(self._parameters[name]) if name in self._parameters else None

    def step(self, gradients: Mapping[str, Array]) -> None:
        for name, parameter in self._parameters.items():
            wanted = name in gradients and parameter.requires_grad
            parameter.grad = torch.empty_like(parameter).copy_(to_tensor(gradients[name])) if wanted else None
        with blaming("torch_optimizer"):
            self._optimizer.step()
            for scheduler in self._schedulers:
                scheduler.step()


@contextmanager
def stepping(model: TorchModel, weights: Callable[[str], Array], factory: Factory) -> Iterator[Stepper]:
    saved = [(parameter, parameter.data, parameter.grad) for parameter in model.parameters().values()]
    try:
        for name, parameter in model.parameters().items():
            if name in model.tensors:
                parameter.data = torch.empty_like(parameter).copy_(to_tensor(weights(name)))
        yield Stepper(model, factory)
    finally:
        for parameter, data, gradient in saved:
            parameter.data, parameter.grad = data, gradient


def with_keras_epsilon(factory: Factory, keras: Mapping[str, Any]) -> Factory:
    """The user's optimizer with nothing changed but its epsilon, which enters the update as Keras's does."""
    epsilon = keras["epsilon"]

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            group["turn"] = group.get("turn", 0) + 1
            if "epsilon" in group:
                group["epsilon"] = epsilon
            elif isinstance(optimizer, torch.optim.Adam):
                group["eps"] = epsilon / math.sqrt(1 - group["betas"][1] ** group["turn"])
            elif isinstance(optimizer, torch.optim.RMSprop | torch.optim.Adagrad):
                group["eps"] = 0.0
                for weight in group["params"]:
                    _add_under_the_root(optimizer.state[weight], weight, group, epsilon)
            else:
                group["eps"] = epsilon

    def make(parameters: Any) -> Any:
        made = factory(parameters)
        first: Any = made[0] if isinstance(made, tuple | list) else made
        getattr(first, "optimizer", first).register_step_pre_hook(before_step)
        return made

    return make


def _add_under_the_root(state: dict[str, Any], weight: torch.Tensor, group: Mapping[str, Any], epsilon: float) -> None:
    """Keep the sum of squares one epsilon higher than it would be."""
    if "sum" in state:
        state["sum"] += epsilon * (group["turn"] == 1)
        return
    if not state:
        state.update({name: torch.zeros_like(weight) for name in ("momentum_buffer", "grad_avg")})
        state.update(step=torch.zeros(()), square_avg=torch.full_like(weight, epsilon))
    state["square_avg"] += epsilon * (1 - group["alpha"]) / group["alpha"]


def equivalent(
    model: TorchModel, name: str, arguments: dict[str, Any], groups: Mapping[str, dict[str, float]]
) -> Factory:
    """Makes an optimizer of `parity.optim` or `torch.optim`. `groups` has the settings of single parameters."""
    cls = getattr(optim if name.startswith("parity") else torch.optim, name.rpartition(".")[2])
    return lambda _: cls([{"params": [p], **groups.get(key, {})} for key, p in model.parameters().items()], **arguments)
