"""Step the user's optimizer on the model's real parameters, and put them back afterwards.

The real ones are used because an optimizer factory may pick its groups from the model itself.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from parity.blame import blaming
from parity.errors import CannotCheck
from parity.optim.base import KerasOptimizer
from parity.recording.data import Array
from parity.torch_side.arrays import to_array, to_tensor
from parity.torch_side.model import TorchModel, TorchWeights

Factory = Callable[[Any], Any]  # takes the parameters, and returns optimizers or schedulers: one, or a list

_KNOWN = ("torch.optim", "parity.optim")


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
        self.optimizers = optimizers_in(made)
        self.schedulers = [
            part for part in (made if isinstance(made, tuple | list) else [made]) if hasattr(part, "optimizer")
        ]
        self.groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        if any(torch.nn.parameter.is_lazy(weight) for group in self.groups for weight in group["params"]):
            raise CannotCheck(
                "torch_optimizer holds parameters of a lazy module, which have no shapes yet: call the model once"
                " before the check, or use the parameters that torch_optimizer is given"
            )
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        # For each parameter that an optimizer holds, the position of its group.
        self.group_of = {
            names[id(weight)]: position
            for position, group in enumerate(self.groups)
            for weight in group["params"]
            if id(weight) in names
        }
        kind = type(self.optimizers[0])
        base = next(cls for cls in kind.__mro__ if cls.__module__.startswith((*_KNOWN, "builtins")))
        self.name = kind.__name__ if base.__name__ in ("Optimizer", "KerasOptimizer", "object") else base.__name__
        self.is_stock, self.is_parity = (kind.__module__.startswith(package) for package in _KNOWN)
        self.is_known = self.is_stock or self.is_parity  # so that its settings mean what they say
        self.has_torch_formula = base.__module__.startswith("torch.optim") and base.__name__ != "Optimizer"
        self.has_own_code = any(map(_has_own_code, self.optimizers))  # which may do what no setting shows
        self.has_constant_rate = not (self.schedulers or self.has_own_code or any(self.functions("schedules")))
        constraints = filter(None, self.functions("constraints"))
        self.has_own_constraints = self.has_own_code or any(
            not type(c).__module__.startswith("parity.") for c in constraints
        )
        self.can_finish = any(hasattr(each, "finalize_variable_values") for each in self.optimizers)

    def functions(self, kind: str) -> list[Any]:
        """By group, the "schedules" or "constraints" that `parity.optim` was given, and None for any other."""
        kept = (
            getattr(o, kind) if isinstance(o, KerasOptimizer) else [None] * len(o.param_groups) for o in self.optimizers
        )
        return [function for functions in kept for function in functions]

    def rates(self) -> list[float]:
        """By group. NaN where a group has none."""
        return [math.nan if group.get("lr") is None else float(group["lr"]) for group in self.groups]

    def settings(self) -> dict[str, dict[str, Any]]:
        """For each parameter that an optimizer holds, its group's settings as they are now."""
        copies = [{key: value for key, value in group.items() if key != "params"} for group in self.groups]
        return {name: copies[position] for name, position in self.group_of.items()}

    def value(self, name: str) -> Array | None:
        """A parameter's present values, or None for any other tensor."""
        return to_array(self._parameters[name]) if name in self._parameters else None

    def assign(self, name: str, values: Array) -> None:
        self._parameters[name].data.copy_(to_tensor(values))

    def step(self, gradients: Mapping[str, Array]) -> None:
        for name, parameter in self._parameters.items():
            gradient = gradients.get(name)
            parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(to_tensor(gradient))
        with blaming("torch_optimizer"):
            for part in (*self.optimizers, *self.schedulers):
                part.step()

    def skip(self, steps: int) -> None:
        """Move the schedules on, and nothing else."""
        with blaming("torch_optimizer"):
            for scheduler in self.schedulers:
                for _ in range(steps):
                    scheduler.step()
            for group, schedule in zip(self.groups, self.functions("schedules"), strict=True):
                if schedule is not None:
                    group["step"] += steps
                    group["lr"] = float(schedule(group["step"]))

    def finish(self) -> None:
        """Do what Keras does when `fit()` ends."""
        with blaming("torch_optimizer"):
            for optimizer in self.optimizers:
                getattr(optimizer, "finalize_variable_values", lambda: None)()


def _has_own_code(optimizer: Any) -> bool:
    if not type(optimizer).__module__.startswith(_KNOWN):
        return True
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


@contextmanager
def stepping(model: TorchModel, weights: TorchWeights, factory: Factory, *, wide: bool = False) -> Iterator[Stepper]:
    """Make the user's optimizer, on parameters that hold these weights until the block ends. `wide` is float64."""
    saved = [(parameter, parameter.data, parameter.grad) for parameter in model.parameters().values()]
    try:
        for name, parameter in model.parameters().items():
            if name in model.tensors:
                parameter.grad, dtype = None, torch.float64 if wide else parameter.dtype
                parameter.data = torch.empty_like(parameter, dtype=dtype).copy_(to_tensor(weights(name)))
        yield Stepper(model, factory)
    finally:
        for parameter, data, gradient in saved:
            parameter.grad = None
            parameter.data, parameter.grad = data, gradient
