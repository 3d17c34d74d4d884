"""The update of each optimizer, in Keras's formula."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from parity.optim.base import Group, KerasOptimizer, Rate, updates_in


class SGD(KerasOptimizer):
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


class Adam(KerasOptimizer):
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
        first, second = (_bias_correction(group[beta], updates_in(group), weight) for beta in ("beta_1", "beta_2"))
        return mean * (group["lr"] * math.sqrt(second) / first) / (square.sqrt() + group["epsilon"])


class AdamW(Adam):
    """`Adam` with a weight decay of 0.004 by default. PyTorch's default is 0.01."""

    def __init__(self, params: ParamsT, lr: Rate = 0.001, weight_decay: float = 0.004, **settings: Any) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, **settings)


class Adamax(KerasOptimizer):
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
        correction = _bias_correction(group["beta_1"], updates_in(group), weight)
        return mean * group["lr"] / (correction * (largest + group["epsilon"]))


class RMSprop(KerasOptimizer):
    """`w -= lr * g / sqrt(v + epsilon)`. PyTorch adds epsilon outside the root."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        legacy: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(
            params, shared, lr=lr, rho=rho, momentum=momentum, epsilon=epsilon, centered=centered, legacy=legacy
        )

    def _descent(self, weight: Tensor, gradient: Tensor, group: Group) -> Tensor:
        square = self._slot(weight, "square").lerp_(gradient.square(), 1 - group["rho"])
        if group["centered"]:
            square = square - self._slot(weight, "mean").lerp_(gradient, 1 - group["rho"]).square()
        descent = gradient * group["lr"] / _root(square, group)
        if not group["momentum"]:
            return descent
        return self._slot(weight, "velocity").mul_(group["momentum"]).add_(descent)


class Adagrad(KerasOptimizer):
    """`w -= lr * g / sqrt(v + epsilon)`, where `v` sums the squares. PyTorch adds epsilon outside the root."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        legacy: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(
            params, shared, lr=lr, initial_accumulator_value=initial_accumulator_value, epsilon=epsilon, legacy=legacy
        )

    def _descent(self, weight: Tensor, gradient: Tensor, group: Group) -> Tensor:
        square = self._slot(weight, "square", group["initial_accumulator_value"]).add_(gradient.square())
        return gradient * group["lr"] / _root(square, group)


class Adadelta(KerasOptimizer):
    """PyTorch's formula, with Keras's defaults and shared settings."""

    def __init__(
        self, params: ParamsT, lr: Rate = 0.001, rho: float = 0.95, epsilon: float = 1e-7, **shared: Any
    ) -> None:
        super().__init__(params, shared, lr=lr, rho=rho, epsilon=epsilon)

    def _descent(self, weight: Tensor, gradient: Tensor, group: Group) -> Tensor:
        square = self._slot(weight, "square").lerp_(gradient.square(), 1 - group["rho"])
        moved = self._slot(weight, "square_moved")
        move = gradient * (moved + group["epsilon"]).sqrt() / (square + group["epsilon"]).sqrt()
        moved.lerp_(move.square(), 1 - group["rho"])
        return move * group["lr"]


class Nadam(KerasOptimizer):
    """PyTorch's `NAdam` at `momentum_decay=1`, with Keras's defaults and shared settings."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        legacy: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__(params, shared, lr=lr, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, legacy=legacy)

    def _descent(self, weight: Tensor, gradient: Tensor, group: Group) -> Tensor:
        turn, state = updates_in(group), self.state[weight]
        decay = 0.004 if group.get("legacy") else 1  # up to Keras 2.10, as in PyTorch
        now, then = (group["beta_1"] * (1 - 0.5 * 0.96 ** (decay * t)) for t in (turn, turn + 1))
        product = state["product"] = state.get("product", 1.0) * now
        mean = self._slot(weight, "mean").lerp_(gradient, 1 - group["beta_1"])
        # Unlike its Adam, Keras's Nadam rounds beta_2 before it takes it from one.
        square = self._slot(weight, "square").lerp_(gradient.square(), _bias_correction(group["beta_2"], 1, weight))
        ahead = mean * (then / (1 - product * then)) + gradient * ((1 - now) / (1 - product))
        root = (square / _bias_correction(group["beta_2"], turn, weight)).sqrt()
        return ahead * group["lr"] / (root + group["epsilon"])


def _root(square: Tensor, group: Group) -> Tensor:
    """`legacy` is the formula of Keras up to 2.10, which has epsilon outside the root unless there is momentum."""
    is_outside = group.get("legacy") and not group.get("momentum")
    return square.sqrt() + group["epsilon"] if is_outside else (square + group["epsilon"]).sqrt()


def _bias_correction(beta: float, step: int, weight: Tensor) -> float:
    """`1 - beta**step`, rounded as Keras rounds it: for 0.999 that changes the fifth digit."""
    rounded = torch.tensor(beta, dtype=torch.float32, device="cpu").to(torch.promote_types(weight.dtype, torch.float32))
    return (1 - rounded ** torch.full_like(rounded, step)).item()
