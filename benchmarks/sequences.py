"""The Keras models over tokens that the warm check is timed on."""

from typing import Any

import keras
import numpy as np
from keras import layers

_WORDS, _WIDTH = 5000, 256


def tokens(rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, _WORDS, (rows, length))


def transformer() -> Any:
    ids = keras.Input((None,), dtype="int64")
    x = layers.Embedding(_WORDS, _WIDTH)(ids)
    for _ in range(6):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(8, _WIDTH // 8)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(_WIDTH)(layers.Dense(4 * _WIDTH, "relu")(x)))
    return keras.Model(ids, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def bidirectional_lstm() -> Any:
    stack = [layers.Bidirectional(layers.LSTM(64, return_sequences=is_first)) for is_first in (True, False)]
    return keras.Sequential(
        [keras.Input((None,), dtype="int64"), layers.Embedding(_WORDS, 128), *stack, layers.Dense(1)]
    )
