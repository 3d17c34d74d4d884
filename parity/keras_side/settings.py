"""Read the global settings of Keras and TensorFlow that can change what a model computes.

They are only read. Some cannot be undone, such as NumPy-style promotion, so a process
whose settings have changed is replaced and not repaired.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import config

from parity.keras_side.libraries import HAS_KERAS_3, MAIN, loaded


def settings() -> list[Any]:
    """A value that stays equal until a setting changes. Importing `tf_keras` is no change."""
    libraries = loaded()
    keras_2 = [library for library in libraries if not (HAS_KERAS_3 and library is MAIN)]
    keras_3_config = vars(sys.modules["keras.src.backend.config"]) if HAS_KERAS_3 else {}
    return [
        {_common_settings(library) for library in libraries},
        {name: value for name, value in keras_3_config.items() if name.isupper() and isinstance(value, (str, int))},
        # A name with no package can take the place of a stock one, such as "gelu".
        [item for library in libraries for item in library.utils.get_custom_objects().items() if ">" not in item[0]],
        any(library.backend.experimental.is_tf_random_generator_enabled() for library in keras_2),
        tf.executing_eagerly(),
        tf.config.functions_run_eagerly(),
        tf.config.get_soft_device_placement(),
        tf.config.optimizer.get_jit(),
        tf.config.optimizer.get_experimental_options(),
        tf.config.experimental.tensor_float_32_execution_enabled(),
        tf.compat.v1.control_flow_v2_enabled(),
        isinstance(tf.TensorShape([1])[0], int),  # TensorFlow 1's shapes hold objects
        config.is_op_determinism_enabled(),
        hasattr(tf.Tensor, "astype"),  # `experimental_enable_numpy_behavior` adds it
        list(context.context().op_callbacks),  # `enable_check_numerics` adds one
        np.geterr(),
    ]


def _common_settings(library: Any) -> tuple[Any, ...]:
    backend = library.backend
    return (
        backend.floatx(),
        backend.epsilon(),
        backend.image_data_format(),
        library.mixed_precision.global_policy().name,
    )
