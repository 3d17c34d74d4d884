"""Build a user's PyTorch model repeatably, and leave the global settings as they were."""

import hashlib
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


def weights_digest(model: torch.nn.Module) -> bytes:
    """A hash of the values in the model's state dict."""
    digest = hashlib.sha256()
    for value in model.state_dict().values():
        if torch.nn.parameter.is_lazy(value):  # it has no values yet, and will draw them from the seed
            digest.update(str(torch.initial_seed()).encode())
        elif isinstance(value, torch.Tensor):
            digest.update(value.to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()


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
