"""Turn Keras's other layouts into a plain `.keras` or `.weights.h5` file, so that one guard serves them all."""

from __future__ import annotations

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py

from parity.errors import CannotCheck
from parity.file_kinds import KERAS_MEMBERS, MODEL_LIMIT, Kind, files_behind, kind_of, shards_of, wrong_kind
from parity.frameworks import version_of
from parity.keras_side.libraries import HAS_KERAS_3, MAIN
from parity.keras_side.saved import WEIGHTS, Saved, describe, open_hdf5


@contextmanager
def plain_file(path: Path, kind: Kind) -> Iterator[tuple[Path, Kind, Saved]]:
    """The file itself, or a copy that has its name, with its kind and its description."""
    with ExitStack() as stack:

        def scratch() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory()), path.absolute().name)

        if kind is Kind.KERAS_FOLDER:
            path, kind = _zipped(path, scratch()), Kind.KERAS
        saved = describe(path, kind)
        if kind is Kind.JSON and "weight_map" in saved.config:
            path, kind = _merged([_checked(shard) for shard in shards_of(path)], Kind.HDF5, scratch()), Kind.HDF5
            saved = describe(path, kind)
        elif any(_as_expected(place) != place for place in saved.places):
            weights = _merged([path], kind, scratch())
            path = weights if kind is Kind.HDF5 else _with_weights(path, weights, scratch())
        yield path, kind, saved


def _as_expected(place: str) -> str:
    """Keras 2 joins a path as the system does, with backslashes on Windows. Keras 2.13 had its own word for layers."""
    if version_of(MAIN) >= (2, 14):
        place = place.replace("_layer_checkpoint_dependencies", "layers")
    return place.replace("\\", "/") if os.sep == "/" or HAS_KERAS_3 else place


def _zipped(folder: Path, target: Path) -> Path:
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
        for file in files_behind(folder):
            name = file.relative_to(folder).as_posix()
            if name not in KERAS_MEMBERS and file.resolve() != folder.resolve() / name:
                raise CannotCheck(f"{name} in {folder.name} is a link, so loading it could read other files.")
            archive.write(file, name)
    return target


def _checked(shard: Path) -> Path:
    if (kind := kind_of(shard, MODEL_LIMIT)) is not Kind.HDF5:
        raise wrong_kind(shard, kind, "a shard of Keras weights")
    describe(shard, kind)  # so that one that points to other files is refused first
    return shard


def _merged(sources: Sequence[Path], kind: Kind, target: Path) -> Path:
    """One file with the arrays of all, under the paths that Keras looks for."""

    def copy(name: str, item: Any) -> None:
        name = _as_expected(name)
        if not isinstance(item, h5py.Dataset):
            merged.require_group(name).attrs.update(item.attrs)
        elif name in merged:
            raise CannotCheck(f"{target.name} holds {name} twice, so its parts do not belong together.")
        else:
            merged.copy(item, name)

    with h5py.File(target, "w") as merged:
        for source in sources:
            with open_hdf5(source, kind) as file:
                file.visititems(copy)
    return target


def _with_weights(model: Path, weights: Path, target: Path) -> Path:
    with zipfile.ZipFile(model) as old, zipfile.ZipFile(target, "w") as new:
        new.write(weights, WEIGHTS)
        for name in (name for name in old.namelist() if name != WEIGHTS):
            with old.open(name) as source, new.open(name, "w", force_zip64=True) as copy:
                shutil.copyfileobj(source, copy)
    return target
