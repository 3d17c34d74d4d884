"""Read a PyTorch optimizer's learning rates far into training, without training."""

import math
from typing import Any

import torch

from parity.blame import blaming
from parity.errors import CannotCheck
from parity.torch_side.optimizing import Stepper

_WATCHED_STEPS = 1100  # for which the user's own code is run, to see whether it sets the rate
_WATCHED_VALUES = 200_000_000  # parameters times those steps
_FEWEST_WATCHED = 16
_LENGTHS = ("milestones", "_milestones", "T_max", "total_iters", "total_steps")  # of the stock schedulers that end


class Unfollowed(Exception):
    """The user's code does not run on idle steps."""


def named_steps(stepper: Stepper) -> list[int]:
    """The steps at which a stock scheduler says that it changes or ends."""
    waiting, steps = list(stepper.schedulers), []
    for scheduler in waiting:
        waiting += getattr(scheduler, "_schedulers", ())
        for value in filter(None, (getattr(scheduler, name, None) for name in _LENGTHS)):
            steps += [int(step) for step in (value if hasattr(value, "__iter__") else [value])]
    return steps


def last_step(stepper: Stepper) -> int | None:
    """The step beyond which a scheduler refuses to go, as `OneCycleLR` does."""
    ends = (
        each.total_steps - 1 for each in stepper.schedulers if isinstance(each, torch.optim.lr_scheduler.OneCycleLR)
    )
    return min(ends, default=None)


class Walk:
    """Uses up a fresh optimizer. `is_scheduled` says that Keras's rate changes, so that something here should too."""

    def __init__(self, stepper: Stepper, *, is_scheduled: bool) -> None:
        self._stepper, self._step = stepper, 0
        weights = [weight for group in stepper.groups for weight in group["params"] if weight.requires_grad]
        for weight in weights if stepper.has_own_code else ():
            weight.grad = torch.zeros_like(weight)
        affordable = max(_WATCHED_VALUES // max(sum(weight.numel() for weight in weights), 1), _FEWEST_WATCHED)
        self._watched = min(_WATCHED_STEPS, affordable) if stepper.has_own_code else 0
        has_source = stepper.schedulers or any(stepper.functions("schedules"))
        self._sets_rate = stepper.has_own_code and is_scheduled and not has_source

    def at(self, step: int) -> list[tuple[float, float]]:
        """Each group's rate before a later step and after it, since some code sets the rate during the step."""
        with blaming("torch_optimizer", Unfollowed):
            while self._step < step and self._runs_code:
                self._take()
            if self._runs_code:
                return self._take()
            self._skip(step - self._step)
            return [(rate, rate) for rate in self._stepper.rates()]

    @property
    def _runs_code(self) -> bool:
        return self._sets_rate or self._step < self._watched

    def _skip(self, steps: int) -> None:
        try:
            self._stepper.skip(steps)
        except CannotCheck as error:
            raise Unfollowed(str(error)) from error
        self._step += steps

    def _take(self) -> list[tuple[float, float]]:
        stepper, before = self._stepper, self._stepper.rates()
        for optimizer in stepper.optimizers:
            if self._step < self._watched:
                optimizer.step()
            else:
                _step_without_weights(optimizer)
        after = stepper.rates()
        if before != after and not any(stepper.functions("schedules")):
            self._sets_rate = self._sets_rate or not all(map(math.isnan, after))
        for scheduler in stepper.schedulers:
            scheduler.step()
        self._step += 1
        return list(zip(before, after, strict=True))


def _step_without_weights(optimizer: Any) -> None:
    """Run only the user's own code. PyTorch's wrappers and its formulas would take most of the time."""
    for group in optimizer.param_groups:
        group["params"] = []
    for hook in getattr(optimizer, "_optimizer_step_pre_hooks", {}).values():
        hook(optimizer, (optimizer,), {})
    if not (step := type(optimizer).step).__module__.startswith("torch.optim"):
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)
    for hook in getattr(optimizer, "_optimizer_step_post_hooks", {}).values():
        hook(optimizer, (optimizer,), {})
