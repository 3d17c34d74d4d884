"""Build a user's Keras model the same way every time, whatever this process built before."""

from __future__ import annotations

import inspect
import os
from typing import Any

import tensorflow as tf

from parity.errors import CannotCheck
from parity.keras_side.libraries import HAS_KERAS_3, MAIN, loaded

_LEGACY = "TF_USE_LEGACY_KERAS"
_LEGACY_AT_IMPORT = os.environ.get(_LEGACY, "0")


def start_afresh(seed: int) -> None:
    """Reset the automatic layer names and the random states."""
    _ = tf.keras.Model  # `tf.keras` picks its version on first use, which no one model may do for all later ones
    for clear in (library.backend.clear_session for library in loaded()):
        clear(**{"free_memory": False} if "free_memory" in inspect.signature(clear).parameters else {})
    MAIN.utils.set_random_seed(seed)


def is_model(value: object) -> bool:
    return any(isinstance(value, library.layers.Layer) for library in loaded())


def as_model(value: object, source: str) -> Any:
    if any(cls.__module__.startswith("tensorflow.python.keras") for cls in type(value).__mro__):
        raise CannotCheck(
            f"{source} uses tensorflow.python.keras, a stale private copy. Import tensorflow.keras instead."
        )
    if not tf.executing_eagerly():
        raise CannotCheck(f"{source} turns eager execution off, and a check needs it. Leave that call out.")
    if not is_model(value):
        raise CannotCheck(f"{source} gave {type(value).__name__}, not a Keras model.")
    asked = os.environ.get(_LEGACY)
    if asked != _LEGACY_AT_IMPORT and asked in ("1", "true", "True") and HAS_KERAS_3 and isinstance(value, MAIN.Layer):
        raise CannotCheck(
            f"{source} sets {_LEGACY} after TensorFlow has been imported, so it got Keras 3. "
            "Set that variable in the shell, or write `import tf_keras as keras`."
        )
    return value
