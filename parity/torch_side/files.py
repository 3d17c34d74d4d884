"""Read and write PyTorch weight files. Reading runs no code from the file, and drops no weight silently."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from parity.errors import CannotCheck, some, summary
from parity.torch_side.reading import Unread, read_checkpoint

_WRAPPERS = ("state_dict", "model_state_dict", "model")
_TRAINING_STATE = re.compile("optim|sched|scaler|rng|random|callbacks|loops|loss|metric|hyper|hparams", re.IGNORECASE)
# Added by DataParallel, by a training class around the model, and by torch.compile at any depth.
_PREFIXES = re.compile(r"^((module|model|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_SHARD = re.compile(r"-\d+-of-\d+\.")


def load_weights(model: torch.nn.Module, path: Path) -> None:
    """Fill the model from a checkpoint. Every tensor of each must have its place in the other."""
    own = model.state_dict(keep_vars=True)
    state = _renamed(_unwrapped(read_checkpoint(path), list(own), path), list(own))
    if arrays := [name for name, value in state.items() if name in own and _has_array(value)]:
        raise CannotCheck(
            f"{path.name} has pickled NumPy arrays, which are not read, in place of tensors: {some(arrays)}."
        )
    try:
        missing, left_over = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise CannotCheck(f"{path.name} does not fit the PyTorch model: {summary(error)}") from error

    loaded = {id(own[name]) for name in state if name in own}  # a file may hold tied weights once
    missing = [name for name in missing if id(own.get(name)) not in loaded]
    faults = [
        f"{fault}: {some(names)}"
        for fault, names in (("The model has no place for", left_over), ("The file has no value for", missing))
        if names
    ]
    if faults:
        advice = " It is one shard: give the .index.json file beside it." if _SHARD.search(path.name) else ""
        raise CannotCheck(f"{path.name} does not fit the PyTorch model. {'. '.join(faults)}.{advice}")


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


def _unwrapped(saved: object, names: Sequence[str], path: Path) -> Mapping[str, Any]:
    """The state dict: at the top, under a usual key, or under the only key that can hold it."""
    if not isinstance(saved, Mapping):
        raise CannotCheck(f"{path.name} holds a {type(saved).__name__}, not a state dict.")
    nested = [key for key, value in saved.items() if isinstance(value, Mapping) and _has_weights(value)]
    usual = [key for key in _WRAPPERS if key in nested][:1]
    if not usual and (not nested or _has_any(saved, names)):
        return {str(name): value for name, value in saved.items()}
    weighty = [key for key, value in saved.items() if _has_weights(value) and not _is_training_state(key, value)]
    found = usual or [key for key in nested if _has_all(saved[key], names)] or [key for key in nested if key in weighty]
    if len(found) != 1:
        raise CannotCheck(
            f"{path.name} does not show which weights are the model's. "
            f"It has tensors under {some(list(map(str, found or nested)))}: save the one that you mean on its own."
        )
    if unread := [str(key) for key in weighty if key != found[0]]:
        warnings.warn(
            f"{path.name}: the weights under {found[0]!r} are checked, and those under {some(unread)} are not.",
            stacklevel=1,
        )
    return _unwrapped(saved[found[0]], names, path)


def _is_training_state(key: object, value: object) -> bool:
    return bool(_TRAINING_STATE.search(str(key))) or (isinstance(value, Mapping) and "param_groups" in value)


def _has_any(state: Mapping[Any, Any], names: Sequence[str]) -> bool:
    return not _renamed({str(key): None for key in state}, names).keys().isdisjoint(names)


def _has_all(state: Mapping[Any, Any], names: Sequence[str]) -> bool:
    return _renamed({str(key): None for key in state}, names).keys() >= set(names)


def _has_weights(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(isinstance(each, torch.Tensor) or _has_weights(each) for each in value.values())
    if isinstance(value, list | tuple):
        return any(map(_has_weights, value))
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _has_array(value: object) -> bool:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, Unread) or any(map(_has_array, items))


def _renamed(state: Mapping[str, Any], names: Sequence[str]) -> Mapping[str, Any]:
    """The state under the model's names, whichever of the two was wrapped when it was named."""
    exact, by_plain_name = set(names), {_PREFIXES.sub("", name): name for name in names}
    plain = {key: _PREFIXES.sub("", key) for key in state}
    if by_plain_name.keys().isdisjoint(plain.values()):
        if prefix := _prefix(list(plain.values()), list(by_plain_name)):
            plain = {key: name.removeprefix(prefix) for key, name in plain.items()}
        elif prefix := _prefix(list(by_plain_name), list(plain.values())):
            plain = {key: prefix + name for key, name in plain.items()}
    renamed = {key if key in exact else by_plain_name.get(plain[key], key): value for key, value in state.items()}
    return renamed if len(renamed) == len(state) else state  # two keys for one place: neither may be lost


def _prefix(longer: Sequence[str], shorter: Sequence[str]) -> str:
    """What makes most of the shorter names into longer ones, such as "net.". It is empty if there is no one best."""
    known = set(shorter)
    cuts = ((name[: dot.end()], name[dot.end() :]) for name in longer for dot in re.finditer(r"\.", name))
    best = Counter(prefix for prefix, rest in cuts if rest in known).most_common(2)
    return best[0][0] if len(best) == 1 or (best and best[0][1] > best[1][1]) else ""
