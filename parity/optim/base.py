"""What Keras does around every update: penalties, accumulation, clipping, decay, averaging and constraints."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

Rate = float | Callable[[int], float]
Group = dict[str, Any]

_SHARED = {
    "l1": 0.0,
    "l2": 0.0,
    "gradient_accumulation_steps": None,
    "clipnorm": None,
    "global_clipnorm": None,
    "clipvalue": None,
    "packed": 1,
    "clip_together": False,
    "weight_decay": None,
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
    "ema_from_start": False,
    "constraint": None,
}
_CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")
_LIMITS = dict.fromkeys(["momentum", "rho", "beta_1", "beta_2", "ema_momentum"], 1.0) | dict.fromkeys(
    ["lr", "epsilon", "initial_accumulator_value", "l1", "l2", "weight_decay", *_CLIPS], math.inf
)
_COUNTS = ("gradient_accumulation_steps", "ema_overwrite_frequency")
# What PyTorch, its schedulers and loggers keep in a group.
_NOT_SETTINGS = {"params", "param_names", "name", "step", "initial_lr", "max_lr", "min_lr"}


def updates_in(group: Group) -> int:
    """The number of the update under way, from 1. Steps that only accumulate do not count."""
    return group["step"] // (group["gradient_accumulation_steps"] or 1) + 1


class KerasOptimizer(Optimizer):
    """A subclass gives the update itself. `schedules` and `constraints` hold each group's function, or None."""

    # PyTorch hides this method and add_param_group from its compiler with a decorator that
    # imports the compiler, which takes as long as importing the rest of PyTorch.
    zero_grad = inspect.unwrap(Optimizer.zero_grad)

    def __init__(self, params: ParamsT, shared: Group, **own: Any) -> None:
        self._refuse_unknown(shared, own | _SHARED)
        # Functions stay out of the groups, so that a state dict is plain data.
        self.schedules: list[Callable[[int], float] | None] = []
        self.constraints: list[Callable[[Tensor], Tensor] | None] = []
        super().__init__(params, own | _SHARED | shared)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"schedules": self.schedules, "constraints": self.constraints}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # an older checkpoint lacks the newer settings
            group.update(_SHARED | group)

    def add_param_group(self, param_group: Group) -> None:
        self._refuse_unknown(param_group.keys() - _NOT_SETTINGS, self.defaults)
        group: Group = self.defaults | param_group | {"step": 0}
        schedule = group["lr"] if callable(group["lr"]) else None
        if schedule is not None:
            group["lr"] = float(schedule(0))
        _validate(group)
        inspect.unwrap(Optimizer.add_param_group)(self, group | {"constraint": None})
        self.schedules.append(schedule)
        self.constraints.append(group["constraint"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights. Their `.grad` is read and left as it is."""
        with torch.enable_grad():
            loss = closure() if closure else None
        given = [_penalised_gradients(group) for group in self.param_groups]
        due = [self._accumulated(*each) for each in zip(given, self.param_groups, strict=True)]
        clips_globally = any(group["global_clipnorm"] for group in self.param_groups)
        global_norm = _norm(g for gradients in due for g in gradients.values()) if clips_globally else 0.0

        for position, group in enumerate(self.param_groups):
            for weight in given[position] if group["use_ema"] else ():
                if "average" not in self.state[weight]:
                    self.state[weight]["average"] = weight.clone()
            for weight, gradient in _clipped(due[position], group, global_norm).items():
                if group["weight_decay"]:
                    weight.sub_(weight * group["weight_decay"] * group["lr"])
                weight.sub_(self._descent(weight, gradient, group))
            for weight in given[position]:
                if group["use_ema"]:
                    self._average(weight, group)
                if (constraint := self.constraints[position]) is not None:
                    for part in _parts(weight, group):
                        part.copy_(constraint(part))
            group["step"] += 1
            if (schedule := self.schedules[position]) is not None:
                group["lr"] = float(schedule(group["step"]))
        return loss

    @torch.no_grad()
    def finalize_variable_values(self) -> None:
        """With `use_ema`, replace the weights by their averages, as Keras does when `fit()` ends."""
        for weight, state in self.state.items():
            if "average" in state:
                weight.copy_(state["average"])

    def _descent(self, weight: Tensor, gradient: Tensor, group: Group) -> Tensor:
        """Advance the weight's state, and return what to subtract from it."""
        raise NotImplementedError

    def _slot(self, weight: Tensor, name: str, start: float = 0.0) -> Tensor:
        state = self.state[weight]
        if name not in state:
            state[name] = torch.full_like(weight, start)
        return state[name]

    def _accumulated(self, gradients: dict[Tensor, Tensor], group: Group) -> dict[Tensor, Tensor]:
        """The gradients to apply now: none, until a whole round of them can be averaged."""
        if (steps := group["gradient_accumulation_steps"] or 1) == 1:
            return gradients
        for weight, gradient in gradients.items():
            self._slot(weight, "accumulated").add_(gradient)
        if (group["step"] + 1) % steps:
            return {}
        return {w: self.state[w].pop("accumulated") / steps for w in group["params"] if "accumulated" in self.state[w]}

    def _average(self, weight: Tensor, group: Group) -> None:
        average, frequency = self.state[weight]["average"], group["ema_overwrite_frequency"]
        is_first = updates_in(group) == 1 and not group["ema_from_start"]
        average.lerp_(weight, 1.0 if is_first else 1 - group["ema_momentum"])
        if frequency and updates_in(group) % frequency == 0:
            weight.copy_(average)

    def _refuse_unknown(self, names: Iterable[str], known: Group) -> None:
        if unknown := sorted(set(names) - known.keys()):
            raise TypeError(f"{type(self).__name__} has no argument {unknown[0]!r}; it takes {', '.join(known)}")


def _validate(group: Group) -> None:
    for name, limit in _LIMITS.items():
        if group.get(name) is not None and not 0 <= group[name] <= limit:
            raise ValueError(f"{name} must be between 0 and {limit:g}, not {group[name]}")
    for name in _COUNTS:
        if group[name] is not None and not (isinstance(group[name], int) and group[name] >= 1):
            raise ValueError(f"{name} must be a whole number of steps, not {group[name]}")
    if len(clips := [name for name in _CLIPS if group[name] is not None]) > 1:
        raise ValueError(f"Keras clips in one way only, but {' and '.join(clips)} are set")
    if group["constraint"] is not None and not callable(group["constraint"]):
        raise TypeError(f"constraint must be a function of the weight, such as MaxNorm(3), not {group['constraint']!r}")


def _penalised_gradients(group: Group) -> dict[Tensor, Tensor]:
    """Each weight's gradient, with that of `l1 * sum(|w|) + l2 * sum(w**2)`, which Keras has in its loss."""
    gradients = {}
    for weight in group["params"]:
        if weight.grad is not None:
            gradient = weight.grad.to_dense()
        elif weight.requires_grad and (group["l1"] or group["l2"]):
            gradient = torch.zeros_like(weight)  # a penalty also reaches a weight that the batch did not use
        else:
            continue
        if group["l1"]:
            gradient = gradient + group["l1"] * weight.sign()
        if group["l2"]:
            gradient = gradient + 2 * group["l2"] * weight
        gradients[weight] = gradient
    return gradients


def _parts(tensor: Tensor, group: Group) -> Sequence[Tensor]:
    """The Keras weights that a tensor packs along its first axis. `packed` is their number, or their sizes."""
    packed = group["packed"]
    if packed == 1:
        return [tensor]
    return tensor.unflatten(0, (packed, -1)).unbind() if isinstance(packed, int) else tensor.split(list(packed))


def _clipped(gradients: dict[Tensor, Tensor], group: Group, global_norm: float) -> dict[Tensor, Tensor]:
    if limit := group["clipvalue"]:
        return {weight: gradient.clamp(-limit, limit) for weight, gradient in gradients.items()}
    if not (limit := group["clipnorm"] or group["global_clipnorm"]):
        return gradients
    clipped = {weight: gradient.clone() for weight, gradient in gradients.items()}
    parts = [part for gradient in clipped.values() for part in _parts(gradient, group)]
    for together in [parts] if group["clip_together"] else [[part] for part in parts]:
        norm = global_norm if group["global_clipnorm"] else _norm(together)
        for part in together:
            part.div_(max(norm / limit, 1))
    return clipped


def _norm(gradients: Iterable[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(gradient).item() for gradient in gradients))
