from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def run_steps(step: Any, count: int, states: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A step returns its new states, and then what is stacked over all steps."""
    outputs = []
    for t in range(count):
        results = step(t, *states)
        states = results[: len(states)]
        outputs.append(results[len(states) :])
    return *states, *(torch.stack(each, 1) for each in zip(*outputs, strict=True))
