"""Put back PyTorch's global settings after a user's code has run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]  # how to read it, and how to write it

# Below `torch.backends`. Writing one of these may write later ones too, so the order matters.
_BACKEND_FLAGS = """
    cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.allow_tf32 mkldnn.enabled mkldnn.deterministic
    cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_bf16_reduced_precision_reduction
    cuda.matmul.allow_fp16_accumulation fp32_precision cudnn.fp32_precision mkldnn.fp32_precision
    cuda.matmul.fp32_precision cudnn.conv.fp32_precision cudnn.rnn.fp32_precision
    mkldnn.matmul.fp32_precision mkldnn.conv.fp32_precision mkldnn.rnn.fp32_precision
    opt_einsum.enabled
""".split()


@contextmanager
def settings_kept() -> Iterator[None]:
    """Only a setting that has changed is written, since writing some of them has side effects."""
    saved = [(read, write, _attempt(read)) for read, write in _settings()]
    try:
        yield
    finally:
        for read, write, value in saved:
            if value is not None and _attempt(read) != value:
                write(value)


def _attempt(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except RuntimeError:  # PyTorch refuses to read an old TF32 flag that the new ones contradict
        return None


def _settings() -> Iterator[Setting]:
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield torch.is_anomaly_enabled, torch.set_anomaly_enabled
    yield torch.get_num_threads, torch.set_num_threads
    yield torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal
    yield torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
    yield np.geterr, lambda handling: np.seterr(**handling)
    yield lambda: set(torch.serialization.get_safe_globals()), _trust_only
    for way in ("swap", "overwrite"):
        switch = f"{way}_module_params_on_conversion"
        yield attrgetter(f"get_{switch}", f"set_{switch}")(torch.__future__)
    for device in ("cpu", "cuda"):
        yield partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)
        yield partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        yield attrgetter(f"{kernel}_sdp_enabled", f"enable_{kernel}_sdp")(torch.backends.cuda)
    for flag in _BACKEND_FLAGS:
        path, _, name = f"backends.{flag}".rpartition(".")
        owner = attrgetter(path)(torch)
        yield partial(getattr, owner, name), partial(setattr, owner, name)
    module_globals = [value for name, value in vars(torch.nn.modules.module).items() if name.startswith("_global_")]
    for hooks in (*module_globals, _global_optimizer_pre_hooks, _global_optimizer_post_hooks):
        if isinstance(hooks, dict):
            yield hooks.copy, partial(_refill, hooks)


def _trust_only(saved: set[Any]) -> None:
    """Forget the classes that the user's code let checkpoints name. PyTorch adds its own as it imports them."""
    trusted = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(
        [each for each in trusted if each in saved or getattr(each, "__module__", "").startswith("torch.")]
    )


def _refill(hooks: dict[Any, Any], saved: dict[Any, Any]) -> None:
    hooks.clear()
    hooks.update(saved)
