"""Look inside a saved Keras file without loading it: who wrote it, its configuration and its arrays."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from parity.errors import CannotCheck, summary
from parity.file_kinds import Kind

CONFIG_LIMIT = 256 * 2**20
WEIGHTS = "model.weights.h5"  # in a `.keras` file


@dataclass(frozen=True)
class Saved:
    keras_2: bool
    config: Any  # None in a file of weights alone
    training_config: Any = None
    places: Sequence[str] = ()  # the HDF5 paths of the layers' arrays, unless it is in the legacy layout


def describe(path: Path, kind: Kind) -> Saved:
    """Raises `CannotCheck` if the file is damaged, or if its arrays lie in other files."""
    try:
        names = [] if kind is Kind.JSON else _own_names(path, kind)
        places = [name for name in names if name.endswith("/vars")]
        if kind is Kind.HDF5:
            with h5py.File(path, "r") as file:
                version = _text(file.attrs.get("keras_version", "2"))
                model, training = (json.loads(file.attrs.get(n, "null")) for n in ("model_config", "training_config"))
                return Saved(_is_old(version), model, training, places)
        if kind is Kind.KERAS:
            with zipfile.ZipFile(path) as archive:
                metadata, config = (_member(archive, name, path) for name in ("metadata.json", "config.json"))
                return Saved(_is_old(metadata["keras_version"]), config, None, places)
        _require_small(path.stat().st_size, path)
        config = json.loads(path.read_bytes())
        return Saved(_is_old(config.get("keras_version", "3" if "module" in config else "2")), config)
    except (OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise CannotCheck(f"{path.name} is truncated or damaged: {summary(error)}") from error


@contextmanager
def layer_arrays(path: Path, kind: Kind) -> Iterator[dict[str, h5py.Dataset]]:
    """The layers' arrays in a `.weights.h5` or `.keras` file, by their place in it."""
    arrays: dict[str, h5py.Dataset] = {}

    def collect(name: str, item: object) -> None:
        *owners, _ = name.split("/")
        training_state = any(re.search("optimizer|metric|loss_tracker", owner) for owner in owners)
        if isinstance(item, h5py.Dataset) and owners[-1:] == ["vars"] and not training_state:
            arrays[name] = item

    with open_hdf5(path, kind) as file:
        file.visititems(collect)
        yield arrays


@contextmanager
def open_hdf5(path: Path, kind: Kind) -> Iterator[h5py.File]:
    with ExitStack() as stack:
        source: Any = path
        if kind is Kind.KERAS:
            # HDF5 jumps about, and each jump back in a zip member reads it again from its start.
            source = stack.enter_context(tempfile.TemporaryFile())
            with zipfile.ZipFile(path) as archive, archive.open(WEIGHTS) as member:
                shutil.copyfileobj(member, source)
        yield stack.enter_context(h5py.File(source, "r"))


def _own_names(path: Path, kind: Kind) -> list[str]:
    """All paths in the file. HDF5 can link to other files and keep an array's bytes in them; Keras writes neither."""
    with open_hdf5(path, kind) as file:
        names: list[bytes] = []
        file.id.links.visit(names.append)  # `visititems_links` needs h5py 3.11
        for name in names:
            item = file[name] if file.id.links.get_info(name).type == h5py.h5l.TYPE_HARD else None
            if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
                raise CannotCheck(
                    f"{path.name} does not hold {_text(name)!r} itself but points elsewhere for it, so loading it "
                    "could read other files. Save the model again with Keras."
                )
    return list(map(_text, names))


def _member(archive: zipfile.ZipFile, name: str, path: Path) -> Any:
    _require_small(archive.getinfo(name).file_size, path)
    return json.loads(archive.read(name))


def _require_small(size: int, path: Path) -> None:
    if size > CONFIG_LIMIT:
        raise CannotCheck(f"The JSON in {path.name} is larger than the limit of {CONFIG_LIMIT // 2**20} MiB.")


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _is_old(version: str) -> bool:
    return int(version.partition(".")[0]) < 3
