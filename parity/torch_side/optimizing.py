"""Step the user's optimizer on the model's real parameters, and put them back afterwards.

The real ones are used because an optimizer factory may pick its groups from the model itself.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from parity.blame import blaming
from parity.errors import CannotCheck
from parity.recording.data import Array
from parity.torch_side.arrays import to_array, to_tensor
from parity.torch_side.model import TorchModel, TorchWeights

Factory = Callable[[Any], Any]  # takes the parameters, and returns optimizers or schedulers: one, or a list


def optimizers_in(made: Any) -> list[Any]:
    """The optimizers in what a factory returned, those inside schedulers included."""
    parts = made if isinstance(made, tuple | list) else [made]
    found = list({id(optimizer): optimizer for optimizer in (getattr(p, "optimizer", p) for p in parts)}.values())
    if not found or not all(hasattr(optimizer, "param_groups") for optimizer in found):
        raise CannotCheck(f"torch_optimizer must return an optimizer, not {type(made).__name__}")
    return found


class Stepper:
    """The user's optimizers and schedulers, stepped together. The first optimizer gives the name and the kind."""

    def __init__(self, model: TorchModel, factory: Factory) -> None:
        self._parameters = model.parameters()
        with blaming("torch_optimizer"):
            made = factory(iter(self._parameters.values()))
        self._optimizers = optimizers_in(made)
        self._schedulers = [
            part for part in (made if isinstance(made, tuple | list) else [made]) if hasattr(part, "optimizer")
        ]
        kind = type(self._optimizers[0])
        base = next(
            cls for cls in kind.__mro__ if cls.__module__.startswith(("torch.optim", "parity.optim", "builtins"))
        )
        self.name = kind.__name__ if base.__name__ in ("Optimizer", "object") else base.__name__
        self.is_stock, self.is_parity = kind.__module__.startswith("torch.optim"), kind.__module__ == "parity.optim"
        self.is_known = self.is_stock or self.is_parity  # so that its settings mean what they say
        self.has_constant_rate = self.is_stock and not (
            self._schedulers or self._optimizers[0]._optimizer_step_pre_hooks
        )

    def settings(self) -> dict[str, dict[str, Any]]:
        """For each parameter that an optimizer holds, its group's settings as they are now."""
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        return {
            names[id(parameter)]: {key: value for key, value in group.items() if key != "params"}
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if id(parameter) in names
        }

    def value(self, name: str) -> Array | None:
        """A parameter's present values, or None for any other tensor."""
        return to_array(self._parameters[name]) if name in self._parameters else None

    def step(self, gradients: Mapping[str, Array]) -> None:
        for name, parameter in self._parameters.items():
            gradient = gradients.get(name)
            parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(to_tensor(gradient))
        with blaming("torch_optimizer"):
            for part in (*self._optimizers, *self._schedulers):
                part.step()


@contextmanager
def stepping(model: TorchModel, weights: TorchWeights, factory: Factory) -> Iterator[Stepper]:
    """Make the user's optimizer, on parameters that hold these weights until the block ends."""
    saved = [(parameter, parameter.data, parameter.grad) for parameter in model.parameters().values()]
    try:
        for name, parameter in model.parameters().items():
            if name in model.tensors:
                parameter.data = torch.empty_like(parameter).copy_(to_tensor(weights(name)))
        yield Stepper(model, factory)
    finally:
        for parameter, data, gradient in saved:
            parameter.data, parameter.grad = data, gradient
