"""Open and write Keras's files, with Keras's own loaders.

A file that Keras 2 wrote is opened by Keras 2 (`tf_keras`). Keras 3 refuses many
of them, and gives others a different `hard_sigmoid` without a word.
"""

from __future__ import annotations

import json
import re
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from parity.errors import CannotCheck, some, summary
from parity.file_kinds import MODEL_LIMIT, Kind, kind_of, wrong_kind
from parity.keras_side import load_lines
from parity.keras_side.checkpoints import load_checkpoint
from parity.keras_side.guard import BUILD_IT_IN_CODE, HasLambda, custom_object, require_stock
from parity.keras_side.libraries import HAS_KERAS_3, MAIN, has_safe_mode, library_of
from parity.keras_side.repacking import plain_file
from parity.keras_side.saved import Saved, layer_arrays

_WEIGHTS = "Keras weights in a .weights.h5, .weights.json, .h5 or .keras file, or a TensorFlow checkpoint"
_NEWER = "Check it in a newer environment, as parity's own is: leave --keras-python out."
_UNKNOWN_OBJECT = re.compile(
    r"(?:Could not locate \w+|Could not deserialize (?:class|function)|Unknown [\w ]+:"
    r"|Could not interpret [\w ]+ identifier:) '?([\w.>]+)"
)


def load_model(path: Path, *, compiled: bool, weights_follow: bool) -> Any:
    """The model in a `.keras`, HDF5 or JSON file. It is compiled only on request, since a loss may be custom."""
    kind = kind_of(path, MODEL_LIMIT)
    if kind is Kind.SAVED_MODEL:
        raise CannotCheck(load_lines.for_saved_model(path if path.is_dir() else path.parent, compiled))
    if kind is Kind.CHECKPOINT:
        raise _no_model(path)
    if kind not in (Kind.KERAS, Kind.KERAS_FOLDER, Kind.HDF5, Kind.JSON):
        raise wrong_kind(path, kind, "a .keras, .h5, .json or .parity file, or file.py:name")
    with plain_file(path, kind) as (file, plain_kind, saved):
        if saved.config is None:
            raise _no_model(path)
        if not isinstance(saved.config, dict) or "class_name" not in saved.config:
            raise CannotCheck(f"{path.name} does not describe a Keras model.")
        if kind is Kind.JSON and not weights_follow:
            raise CannotCheck(f"{path.name} is an architecture without weights. Give its weights with --keras-weights.")
        library = _library_for(path, saved)
        try:
            return _load_stock(library, file, plain_kind, saved, compiled)
        except HasLambda as error:
            raise CannotCheck(f"{error} {load_lines.for_lambda(library, path, kind, compiled)}") from error


def _load_stock(library: Any, path: Path, kind: Kind, saved: Saved, compiled: bool) -> Any:
    # Without compile, Keras does not read the outermost model's loss and metrics, so those may be custom.
    config = saved.config if compiled or kind is Kind.HDF5 else {**saved.config, "compile_config": None}
    require_stock([config, saved.training_config if compiled else None], library, path)
    with _explained(path, "cannot be loaded"):
        if kind is Kind.JSON:
            return library.models.model_from_json(json.dumps(config))
        if kind is Kind.KERAS:
            _require_new_formats(library, path)
        safely = {"safe_mode": True} if has_safe_mode(library) else {}
        with _named(path, ".keras" if kind is Kind.KERAS else ".h5") as name:
            model = library.models.load_model(name, compile=compiled, **safely)
        if kind is Kind.KERAS:
            _refuse_left_over(model, path, kind)
        return model


def load_weights(model: Any, path: Path) -> None:
    """Fill a built model from a weights file or a checkpoint, or from the weights of a saved model."""
    kind = kind_of(path, MODEL_LIMIT)
    if kind is Kind.SAVED_MODEL:
        path = (path if path.is_dir() else path.parent) / "variables" / "variables.index"
    if kind in (Kind.CHECKPOINT, Kind.SAVED_MODEL):
        load_checkpoint(model, path)
        return
    if kind not in (Kind.KERAS, Kind.KERAS_FOLDER, Kind.HDF5, Kind.JSON):
        raise wrong_kind(path, kind, _WEIGHTS)
    with plain_file(path, kind) as (path, kind, _), _explained(path, "does not fit the Keras model"):
        if kind is Kind.JSON:
            raise wrong_kind(path, kind, _WEIGHTS)
        suffix = ".keras" if kind is Kind.KERAS else ".h5" if _has_legacy_layout(path) else ".weights.h5"
        if suffix != ".h5":
            _require_new_formats(library_of(model), path)
        with _named(path, suffix) as name:
            model.load_weights(name)
        if suffix != ".h5":  # the loader of the legacy layout counts for itself
            _refuse_left_over(model, path, kind)


def save(model: Any, path: Path) -> None:
    """Write the whole model to `.keras`, or its weights to `.weights.h5`."""
    try:
        if path.name.endswith(".weights.h5"):
            model.save_weights(str(path))
        else:
            model.save(str(path))
    except Exception as error:
        raise CannotCheck(f"Keras could not write the file: {summary(_first_cause(error))}") from error


def _no_model(path: Path) -> CannotCheck:
    return CannotCheck(f"{path.name} holds no model. If it holds weights, they need their code. {BUILD_IT_IN_CODE}")


def _require_new_formats(library: Any, path: Path) -> None:
    if not has_safe_mode(library):  # the two came together
        raise CannotCheck(f"{path.name} is in a format that Keras {library.__version__} cannot read. {_NEWER}")


def _library_for(path: Path, saved: Saved) -> Any:
    if saved.keras_2 != HAS_KERAS_3:
        return MAIN
    if not saved.keras_2:
        raise CannotCheck(f"{path.name} was written by Keras 3, and this is Keras {MAIN.__version__}. {_NEWER}")
    try:
        import tf_keras
    except Exception as error:
        raise CannotCheck(
            f"{path.name} was written by Keras 2 and needs tf_keras, in the version that matches your TensorFlow. "
            f"It cannot be imported: {summary(error)}"
        ) from error
    return tf_keras


def _has_legacy_layout(path: Path) -> bool:
    with h5py.File(path, "r") as file:
        return "model_weights" in file or any(name.startswith("layer_names") for name in file.attrs)


@contextmanager
def _named(path: Path, suffix: str) -> Iterator[str]:
    """The file under a name that says what it is, because Keras picks its reader by the name."""
    if path.name.endswith(suffix) and path.name.endswith(".weights.h5") == (suffix == ".weights.h5"):
        yield str(path.absolute())
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield str(shutil.copyfile(path, Path(folder, f"model{suffix}")))


@contextmanager
def _explained(path: Path, failure: str) -> Iterator[None]:
    """Keras buries the cause of a failure under pages of configuration."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Skipping nested container")  # it would leave fresh weights in place
            yield
    except CannotCheck:
        raise
    except Exception as error:
        if names := _UNKNOWN_OBJECT.findall(str(error)):
            raise custom_object(path, names[-1]) from error
        raise CannotCheck(f"{path.name} {failure}: {summary(_first_cause(error))}") from error


def _first_cause(error: BaseException) -> BaseException:
    """The error that Keras wrapped. A wrapper ends by quoting it, and any other earlier error was dealt with."""
    earlier = error.__cause__ or error.__context__
    quoted = str(earlier or "").strip()
    return _first_cause(earlier) if earlier and quoted and str(error).strip().endswith(quoted) else error


def _refuse_left_over(model: Any, path: Path, kind: Kind) -> None:
    """Keras reads what the model asks for, and ignores whatever else the file holds."""
    variables = [v for v in model.variables if hasattr(v, "shape")]  # Keras 2 lists vocabularies too
    with layer_arrays(path, kind) as arrays:
        surplus = Counter(array.shape for array in arrays.values()) - Counter(tuple(v.shape) for v in variables)
        # A surplus alone proves nothing, because a weight that two layers share is saved twice.
        left_over = [
            name
            for name, array in arrays.items()
            if array.shape in surplus and not any(_holds(variable, array) for variable in variables)
        ]
    if left_over:
        raise CannotCheck(f"{path.name} holds weights that the Keras model has no place for: {some(left_over)}.")


def _holds(variable: Any, array: h5py.Dataset) -> bool:
    if tuple(variable.shape) != array.shape:
        return False
    value, stored = np.asarray(variable.numpy()), np.asarray(array)
    stored = stored if stored.dtype.kind == "V" else stored.astype(value.dtype)  # bfloat16 is saved as raw bytes
    return value.tobytes() == stored.tobytes()
