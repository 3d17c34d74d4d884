"""Which Keras a model belongs to, and where each version keeps its parts.

    TensorFlow      `keras` is    its code is in    and Keras 2 is
    2.10 to 2.12    Keras 2       keras             keras.api._v2.keras, the only place with all public names
    2.13 to 2.15    Keras 2       keras.src         keras
    2.16 and later  Keras 3       keras.src         tf_keras, if that is installed

A *library* is the module that has one Keras's public names.
"""

from __future__ import annotations

import inspect
import sys
from importlib import import_module
from typing import Any

import keras

from parity.errors import CannotCheck
from parity.frameworks import version_of

HAS_KERAS_3 = version_of(keras) >= (3, 0)
_SOURCE = "keras.src" if version_of(keras) >= (2, 13) else "keras"
MAIN: Any = keras if _SOURCE == "keras.src" else import_module("keras.api._v2.keras")


def modules(part: str, *, keras_2_only: bool = False) -> tuple[str, ...]:
    """The names that one part of the code, such as "layers", has in the libraries that may be here."""
    sources = ["tf_keras.src"] if keras_2_only and HAS_KERAS_3 else [_SOURCE, "tf_keras.src"]
    return tuple(f"{source}.{part}" for source in sources)


def loaded() -> list[Any]:
    """The libraries that have been imported."""
    tf_keras = sys.modules.get("tf_keras")
    return [MAIN, tf_keras] if tf_keras else [MAIN]


def package_of(library: Any) -> str:
    return library.__name__.partition(".")[0]


def has_safe_mode(library: Any) -> bool:
    return "safe_mode" in inspect.signature(library.models.load_model).parameters


def library_of(model: Any) -> Any:
    for library in loaded():
        if isinstance(model, library.layers.Layer):
            if library.backend.backend() != "tensorflow":
                raise CannotCheck("Keras must run on TensorFlow: set KERAS_BACKEND=tensorflow")
            return library
    raise CannotCheck(f"expected a Keras model, but got {type(model).__name__}")
