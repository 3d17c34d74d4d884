"""Build a user's PyTorch model repeatably, and leave the global settings as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from parity.errors import CannotCheck


def is_model(value: object) -> bool:
    return isinstance(value, torch.nn.Module)


def as_model(value: object, source: str) -> torch.nn.Module:
    if not isinstance(value, torch.nn.Module):
        raise CannotCheck(f"{source} gave {type(value).__name__}, not a torch.nn.Module.")
    return value


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Asking an idle GPU for its state would start it, which takes seconds.
    with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
        try:
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def half_the_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
