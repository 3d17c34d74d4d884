"""Read and write PyTorch weight files. Reading runs no code from the file, and drops no weight silently."""

import argparse
import pickle
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from parity.errors import CannotCheck, summary
from parity.file_kinds import MODEL_LIMIT, Kind, kind_of, wrong_kind

_WRAPPERS = ("state_dict", "model_state_dict", "model")
_TRAINING_STATE = re.compile("optim|sched|scaler|rng|random|callbacks|loops|loss|metric|hyper|hparams", re.IGNORECASE)
# Added by DataParallel, by a training class around the model, and by torch.compile at any depth.
_PREFIXES = re.compile(r"^((module|model|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
# Training scripts often save their arguments and a best score beside the weights. These types hold only data.
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
    *((np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


def load_weights(model: torch.nn.Module, path: Path) -> None:
    """Fill the model from a checkpoint. Every tensor of each must have its place in the other."""
    own = model.state_dict(keep_vars=True)
    state = _renamed(_unwrapped(_read(path), path), list(own))
    try:
        missing, left_over = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise CannotCheck(f"{path.name} does not fit the PyTorch model: {summary(error)}") from error

    loaded = {id(own[name]) for name in state if name in own}  # a file may hold tied weights once
    missing = [name for name in missing if id(own.get(name)) not in loaded]
    faults = [
        f"{fault}: {_some(names)}"
        for fault, names in (("The model has no place for", left_over), ("The file has no value for", missing))
        if names
    ]
    if faults:
        raise CannotCheck(f"{path.name} does not fit the PyTorch model. {'. '.join(faults)}.")


def save_weights(state: Mapping[str, torch.Tensor], path: Path) -> None:
    """Write a plain state dict, in the format that the suffix names."""
    try:
        if path.suffix == ".safetensors":
            safetensors.torch.save_file(_separate(state), path, metadata={"format": "pt"})
        else:
            with path.open("wb") as file:  # given a path, PyTorch would write that name into the file
                torch.save({name: _on_cpu(value) for name, value in state.items()}, file)
    except (RuntimeError, safetensors.SafetensorError) as error:
        # Both report a full disk as an error of their own.
        raise error.__context__ if isinstance(error.__context__, OSError) else OSError(summary(error)) from None


def _on_cpu(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def _separate(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Safetensors refuses tensors that share memory, and `load_state_dict` wants tied ones under every name."""
    separate, seen = {}, set()
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            raise CannotCheck(f"The state dict's {name} is not a tensor, so safetensors cannot hold it. Write a .pt.")
        tensor = _on_cpu(value).contiguous()
        memory = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    return separate


def _read(path: Path) -> object:
    kind = kind_of(path, MODEL_LIMIT)
    if kind not in (Kind.SAFETENSORS, Kind.TORCH, Kind.PICKLE):
        raise wrong_kind(path, kind, "a state dict in a .pt, .pth, .ckpt or .safetensors file")
    try:
        if kind is Kind.SAFETENSORS:
            return safetensors.torch.load_file(path)
        # An open file, because torch.load would go by the suffix of a path.
        with path.open("rb") as file, torch.serialization.safe_globals(_PLAIN_DATA), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and named:
            raise CannotCheck(
                f"{path.name} holds a pickled {named[1]}, and loading that could run code. "
                "If you trust the file, load it yourself and save only the weights: "
                "torch.save(model.state_dict(), path)."
            ) from error
        # PyTorch wraps the real cause in advice to turn the safe loading off.
        cause = error.__context__ if isinstance(error, pickle.UnpicklingError) and error.__context__ else error
        raise CannotCheck(f"{path.name} is truncated, damaged or not a checkpoint: {summary(cause)}") from error


def _unwrapped(saved: object, path: Path) -> Mapping[str, Any]:
    if not isinstance(saved, Mapping):
        raise CannotCheck(f"{path.name} holds a {type(saved).__name__}, not a state dict.")
    for key in _WRAPPERS:
        if isinstance(saved.get(key), Mapping) and _has_weights(saved[key]):
            others = [str(name) for name, value in saved.items() if name != key and _has_weights(value)]
            if unread := [name for name in others if not _TRAINING_STATE.search(name)]:
                warnings.warn(
                    f"{path.name}: the weights under {key!r} are checked, and those under {_some(unread)} are not.",
                    stacklevel=1,
                )
            return _unwrapped(saved[key], path)
    if not any(isinstance(value, torch.Tensor) and value.ndim for value in saved.values()) and (
        nested := [str(name) for name, value in saved.items() if _has_weights(value)]
    ):
        raise CannotCheck(
            f"{path.name} has no state dict at its top or under {', '.join(_WRAPPERS)}. "
            f"It has tensors under {_some(nested)}: save the one that you mean on its own."
        )
    return {str(name): value for name, value in saved.items()}


def _has_weights(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(isinstance(each, torch.Tensor) or _has_weights(each) for each in value.values())
    if isinstance(value, list | tuple):
        return any(map(_has_weights, value))
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _renamed(state: Mapping[str, Any], names: Sequence[str]) -> Mapping[str, Any]:
    """The state under the model's names, whichever of the two was wrapped when it was named."""
    exact, by_plain_name = set(names), {_PREFIXES.sub("", name): name for name in names}
    renamed = {
        key if key in exact else by_plain_name.get(_PREFIXES.sub("", key), key): value for key, value in state.items()
    }
    return renamed if len(renamed) == len(state) else state  # two keys for one place: neither may be lost


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
