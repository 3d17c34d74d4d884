from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def scan(
    step: Callable[..., list[Tensor]],
    sequences: Sequence[Tensor],
    states: list[Tensor],
    reverse: bool = False,
    stacks_states: bool = False,
) -> list[Tensor]:
    """A step gives the next states and its results. Returns the last states, and the results stacked."""
    rows, kept = list(zip(*sequences, strict=True)), []
    for row in rows[::-1] if reverse else rows:
        returned = step(*row, *states)
        states = returned[: len(states)]
        kept.append(states if stacks_states else returned[len(states) :])
    return [*states, *map(torch.stack, zip(*(kept[::-1] if reverse else kept), strict=True))]


def with_gradient(y: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    """Keras's custom gradient: the values of y, whose gradient reaches x times the slope."""
    return y + (x - x.detach()) * slope.detach()


def run_steps(step: Any, count: int, states: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A step returns its new states, and then what is stacked over all steps."""
    outputs = []
    for t in range(count):
        results = step(t, *states)
        states = results[: len(states)]
        outputs.append(results[len(states) :])
    return *states, *(torch.stack(each, 1) for each in zip(*outputs, strict=True))
