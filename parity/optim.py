"""PyTorch optimizers that take the same steps as Keras's.

No setting makes `torch.optim.Adam`, `RMSprop` or `Adamax` equal to Keras's, because epsilon enters their
formulas elsewhere, and `torch.optim.SGD` with momentum parts from it when the rate changes. These have
Keras's formulas, argument names and defaults; only `learning_rate` is called `lr`, as schedulers expect.

>>> weight = torch.nn.Parameter(torch.ones(1))
>>> optimizer = SGD([weight], lr=lambda step: 0.5 / (step + 1))
>>> weight.sum().backward()
>>> optimizer.step()
>>> weight.item(), optimizer.param_groups[0]["lr"]
(0.5, 0.25)
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

__all__ = ["SGD", "Adam", "AdamW", "Adamax", "RMSprop"]

Rate = float | Callable[[int], float]
Group = dict[str, Any]

_SHARED = {"weight_decay": None, "clipnorm": None, "global_clipnorm": None, "clipvalue": None, "l1": 0.0, "l2": 0.0}
_CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")
_LIMITS = {"momentum": 1, "rho": 1, "beta_1": 1, "beta_2": 1} | dict.fromkeys(["lr", "epsilon", *_SHARED], math.inf)


class _KerasOptimizer(Optimizer):
    """What Keras does around every update, in its order: penalties, clipping, weight decay."""

    # PyTorch hides this method and add_param_group from its compiler with a decorator that
    # imports the compiler, which takes as long as importing the rest of PyTorch.
    zero_grad = inspect.unwrap(Optimizer.zero_grad)

    def __init__(self, params: ParamsT, shared: Group, **own: Any) -> None:
        if unknown := sorted(shared.keys() - _SHARED.keys()):
            known = ", ".join([*own, *_SHARED])
            raise TypeError(f"{type(self).__name__} has no argument {unknown[0]!r}; it takes {known}")
        # Functions stay out of the groups, so that a state dict is plain data.
        self._schedules: list[Callable[[int], float] | None] = []
        super().__init__(params, own | _SHARED | shared)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_schedules": self._schedules}

    def add_param_group(self, param_group: Group) -> None:
        group = self.defaults | param_group | {"step": 0}
        schedule = group["lr"] if callable(group["lr"]) else None
        if schedule is not None:
            group["lr"] = float(schedule(0))
        _validate(group)
        inspect.unwrap(Optimizer.add_param_group)(self, group)
        self._schedules.append(schedule)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights. Their `.grad` is read and left as it is."""
        with torch.enable_grad():
            loss = closure() if closure else None
        gradients = {
            weight: gradient
            for group in self.param_groups
            for weight in group["params"]
            if (gradient := _penalised_gradient(weight, group)) is not None
        }
        clips_globally = any(group["global_clipnorm"] for group in self.param_groups)
        global_norm = math.hypot(*map(_norm, gradients.values())) if clips_globally else 0.0

        for group, schedule in zip(self.param_groups, self._schedules, strict=True):
            group["step"] += 1
            for weight in filter(gradients.__contains__, group["params"]):
                if group["weight_decay"]:
                    weight.sub_(weight * group["weight_decay"] * group["lr"])
                weight.sub_(self._descent(weight, _clipped(gradients[weight], group, global_norm), group))
            if schedule is not None:
                group["lr"] = float(schedule(group["step"]))
        return loss

    def _descent(self, weight: Tensor, gradient: Tensor, group: Group) -> Tensor:
        """Advance the weight's state, and return what to subtract from it."""
        raise NotImplementedError

    def _slot(self, weight: Tensor, name: str) -> Tensor:
        state = self.state[weight]
        if name not in state:
            state[name] = torch.zeros_like(weight)
        return state[name]


class SGD(_KerasOptimizer):
    """`v = momentum * v + lr * g`, then `w -= v`. PyTorch keeps `lr` outside the velocity."""

    def __init__(
        self, params: ParamsT, lr: Rate = 0.01, momentum: float = 0.0, nesterov: bool = False, **shared: Any
    ) -> None:
        super().__init__(params, shared, lr=lr, momentum=momentum, nesterov=nesterov)

    def _descent(self, weight: Tensor, gradient: Tensor, group: Group) -> Tensor:
        descent = gradient * group["lr"]
        if not group["momentum"]:
            return descent
        velocity = self._slot(weight, "velocity").mul_(group["momentum"]).add_(descent)
        return velocity * group["momentum"] + descent if group["nesterov"] else velocity


class Adam(_KerasOptimizer):
    """`w -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)`.

    PyTorch corrects the bias of `v` before it adds epsilon.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(params, shared, lr=lr, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, amsgrad=amsgrad)

    def _descent(self, weight: Tensor, gradient: Tensor, group: Group) -> Tensor:
        mean = self._slot(weight, "mean").lerp_(gradient, 1 - group["beta_1"])
        square = self._slot(weight, "square").lerp_(gradient.square(), 1 - group["beta_2"])
        if group["amsgrad"]:
            square = self._slot(weight, "largest_square").clamp_(min=square)
        first, second = (_bias_correction(group[beta], group["step"], weight) for beta in ("beta_1", "beta_2"))
        return mean * (group["lr"] * math.sqrt(second) / first) / (square.sqrt() + group["epsilon"])


class AdamW(Adam):
    """`Adam` with a weight decay of 0.004 by default. PyTorch's default is 0.01."""

    def __init__(self, params: ParamsT, lr: Rate = 0.001, weight_decay: float = 0.004, **settings: Any) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, **settings)


class Adamax(_KerasOptimizer):
    """`u = max(beta_2 * u, |g|)`, then `w -= lr / (1 - beta_1**t) * m / (u + epsilon)`.

    PyTorch adds epsilon to `|g|`, inside the maximum.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **shared: Any,
    ) -> None:
        super().__init__(params, shared, lr=lr, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon)

    def _descent(self, weight: Tensor, gradient: Tensor, group: Group) -> Tensor:
        mean = self._slot(weight, "mean").lerp_(gradient, 1 - group["beta_1"])
        largest = self._slot(weight, "largest").mul_(group["beta_2"]).clamp_(min=gradient.abs())
        correction = _bias_correction(group["beta_1"], group["step"], weight)
        return mean * group["lr"] / (correction * (largest + group["epsilon"]))


class RMSprop(_KerasOptimizer):
    """`w -= lr * g / sqrt(v + epsilon)`. PyTorch adds epsilon outside the root."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(params, shared, lr=lr, rho=rho, momentum=momentum, epsilon=epsilon, centered=centered)

    def _descent(self, weight: Tensor, gradient: Tensor, group: Group) -> Tensor:
        square = self._slot(weight, "square").lerp_(gradient.square(), 1 - group["rho"])
        if group["centered"]:
            square = square - self._slot(weight, "mean").lerp_(gradient, 1 - group["rho"]).square()
        descent = gradient * group["lr"] / (square + group["epsilon"]).sqrt()
        if not group["momentum"]:
            return descent
        return self._slot(weight, "velocity").mul_(group["momentum"]).add_(descent)


def _validate(group: Group) -> None:
    for name, limit in _LIMITS.items():
        if group.get(name) is not None and not 0 <= group[name] <= limit:
            raise ValueError(f"{name} must be between 0 and {limit}, not {group[name]}")
    if len(clips := [name for name in _CLIPS if group[name] is not None]) > 1:
        raise ValueError(f"Keras clips in one way only, but {' and '.join(clips)} are set")


def _penalised_gradient(weight: Tensor, group: Group) -> Tensor | None:
    """The gradient, with that of `l1 * sum(|w|) + l2 * sum(w**2)`, which Keras has in its loss."""
    if weight.grad is not None:
        gradient = weight.grad.to_dense()
    elif weight.requires_grad and (group["l1"] or group["l2"]):
        gradient = torch.zeros_like(weight)  # a penalty also reaches a weight that the batch did not use
    else:
        return None
    if group["l1"]:
        gradient = gradient + group["l1"] * weight.sign()
    if group["l2"]:
        gradient = gradient + 2 * group["l2"] * weight
    return gradient


def _clipped(gradient: Tensor, group: Group, global_norm: float) -> Tensor:
    if limit := group["clipnorm"]:
        return gradient / max(_norm(gradient) / limit, 1)
    if limit := group["global_clipnorm"]:
        return gradient / max(global_norm / limit, 1)
    if limit := group["clipvalue"]:
        return gradient.clamp(-limit, limit)
    return gradient


def _norm(gradient: Tensor) -> float:
    return torch.linalg.vector_norm(gradient).item()


def _bias_correction(beta: float, step: int, weight: Tensor) -> float:
    """`1 - beta**step`, rounded as Keras rounds it: for 0.999 that changes the fifth digit."""
    rounded = torch.tensor(beta, dtype=torch.float32, device="cpu").to(torch.promote_types(weight.dtype, torch.float32))
    return (1 - rounded ** torch.full_like(rounded, step)).item()
