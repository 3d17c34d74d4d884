"""PyTorch's global settings during a check. Each is put back exactly as it was."""

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from parity.program.graph import Graph
from parity.torch_side import patches


@contextmanager
def judging(module: nn.Module) -> Iterator[None]:
    """Compute in full precision, eagerly and with gradients on, on a device that has float64."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        device = device_of(module)
        if not _has_float64(device):
            stack.callback(module.to, device)
            device = device_of(module.cpu())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        if device.type == "cuda":
            # cuDNN rounds convolutions to TF32 by default, and no setting turns that off and can be undone.
            stack.enter_context(_switched_off(backends.cudnn))
            stack.enter_context(_in_float32(backends.cuda.matmul))
        for setting in (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn):
            stack.enter_context(_in_float32(setting))
        if "torch._dynamo" in sys.modules:  # then parts of the model may be compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # Autocast inside the model would otherwise keep its casts of weights that have since been replaced.
        stack.enter_context(torch.autocast(device.type, enabled=False, cache_enabled=False))
        stack.enter_context(patches.normals_by_randn())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        yield


def reseed(seed: int, device: torch.device) -> None:
    """Make the next call draw the same numbers as any other that follows this seed. Only for use in `judging`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def safe_kernels(graph: Graph) -> AbstractContextManager[None]:
    """Turn oneDNN off if the graph has a strided 1x1 convolution that runs channels last.

    On one thread, oneDNN corrupts the heap in the backward pass of such a convolution.
    """
    return _switched_off(torch.backends.mkldnn, when=graph.has_fragile_convolution)


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))


def _has_float64(device: torch.device) -> bool:
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


@contextmanager
def _switched_off(backend: Any, when: bool = True) -> Iterator[None]:
    was_on = backend.enabled
    backend.enabled = was_on and not when
    try:
        yield
    finally:
        backend.enabled = was_on


@contextmanager
def _in_float32(setting: Any) -> Iterator[None]:
    """Force full float32 for one backend.

    A setting that is already full is left alone, because PyTorch's older flags raise once they disagree with it.
    """
    before = setting.fp32_precision
    if before in ("none", "ieee"):
        yield
        return
    setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        setting.fp32_precision = "none"  # it then follows the more general setting again, as it may have before
        if setting.fp32_precision != before:
            setting.fp32_precision = before
