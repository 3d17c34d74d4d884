"""Build a user's Keras model the same way every time, whatever this process built before."""

import os
import sys
from typing import Any

import keras
import tensorflow as tf

from parity.errors import CannotCheck

_LEGACY = "TF_USE_LEGACY_KERAS"
_LEGACY_AT_IMPORT = os.environ.get(_LEGACY, "0")


def start_afresh(seed: int) -> None:
    """Reset the automatic layer names and the random states."""
    _ = tf.keras.Model  # `tf.keras` picks its version on first use, which no one model may do for all later ones
    keras.backend.clear_session(free_memory=False)
    if tf_keras := sys.modules.get("tf_keras"):
        tf_keras.backend.clear_session()
    keras.utils.set_random_seed(seed)


def is_model(value: object) -> bool:
    tf_keras = sys.modules.get("tf_keras")
    return isinstance(value, keras.Layer) or (tf_keras is not None and isinstance(value, tf_keras.layers.Layer))


def as_model(value: object, source: str) -> Any:
    if not is_model(value):
        raise CannotCheck(f"{source} gave {type(value).__name__}, not a Keras model.")
    asked = os.environ.get(_LEGACY)
    if asked != _LEGACY_AT_IMPORT and asked in ("1", "true", "True") and isinstance(value, keras.Layer):
        raise CannotCheck(
            f"{source} sets {_LEGACY} after TensorFlow has been imported, so it got Keras 3. "
            "Set that variable in the shell, or write `import tf_keras as keras`."
        )
    return value
