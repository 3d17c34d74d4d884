"""Read the global settings of Keras and TensorFlow that can change what a model computes.

They are only read. Some cannot be undone, such as NumPy-style promotion, so a process
whose settings have changed is replaced and not repaired.
"""

import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend import config as keras_config
from tensorflow.python.eager import context
from tensorflow.python.framework import config


def settings() -> list[Any]:
    """A value that stays equal until a setting changes. Importing `tf_keras` is no change."""
    tf_keras = sys.modules.get("tf_keras")
    libraries = [keras, tf_keras] if tf_keras else [keras]
    return [
        {_common_settings(library) for library in libraries},
        {name: value for name, value in vars(keras_config).items() if name.isupper() and isinstance(value, str | int)},
        # A name with no package can take the place of a stock one, such as "gelu".
        [item for library in libraries for item in library.utils.get_custom_objects().items() if ">" not in item[0]],
        bool(tf_keras and tf_keras.backend.experimental.is_tf_random_generator_enabled()),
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
