"""Models as people wrote them for Keras 2. This file runs in the old interpreter, where it can also save them."""

import sys

import numpy as np
import tensorflow as tf
from tensorflow import keras

L = keras.layers


def convnet():
    layers = [
        L.Rescaling(0.5),
        L.Conv2D(4, 3, padding="same", activation="relu"),
        L.BatchNormalization(name="norm"),
        L.MaxPooling2D(),
        L.Flatten(),
        L.Dropout(0.25),
        L.Dense(3, activation="softmax"),
    ]
    return keras.Sequential([keras.Input((6, 6, 2)), *layers])


def residual():
    x = keras.Input((5,))
    hidden = L.LayerNormalization()(L.Dense(5, activation="gelu")(x))
    return keras.Model(x, tf.nn.relu(hidden + x)[:, :3] * 2.0)


def with_lambda():
    layers = L.Dense(4), L.Lambda(lambda x: tf.math.l2_normalize(x, axis=-1) * 3.0, name="unit"), L.Dense(2)
    return keras.Sequential([keras.Input((5,)), *layers])


class Pooling(L.Layer):
    def build(self, shape):
        self.query = self.add_weight(name="query", shape=(shape[-1], 1))
        self.gain = self.add_weight(name="gain", shape=(), initializer="ones")

    def call(self, x):
        scores = tf.matmul(tf.tanh(x), self.query) / tf.sqrt(tf.cast(tf.shape(x)[1], tf.float32))
        pooled = tf.reduce_sum(x * tf.nn.softmax(scores, axis=1), axis=1)
        return keras.backend.clip(tf.reshape(pooled, (-1, x.shape[-1])) * self.gain, -6.0, 6.0)


def raw_code():
    return keras.Sequential([keras.Input((None, 3)), L.Dense(4), Pooling(name="pooling")])


def recurrent():
    layers = L.Embedding(11, 4), L.Bidirectional(L.LSTM(3, return_sequences=True)), L.GRU(2, name="gru")
    return keras.Sequential([keras.Input((None,), dtype="int32"), *layers])


def masked():
    return keras.Sequential([keras.Input((6,), dtype="int32"), L.Embedding(11, 4, mask_zero=True), L.LSTM(3)])


class Attention(keras.Model):
    def __init__(self):
        super().__init__()
        self.attention, self.head = L.MultiHeadAttention(2, 4), L.Dense(2)

    def call(self, x):
        return self.head(tf.reduce_mean(x + self.attention(x, x), axis=1))


def sequences():
    return np.random.normal(size=(3, 5, 8)).astype("float32")


def text():
    words = L.TextVectorization(vocabulary=["a", "b", "c"], output_sequence_length=4)
    return keras.Sequential([keras.Input((1,), dtype="string"), words, L.Embedding(5, 3), L.GlobalAveragePooling1D()])


def classifier(optimizer="adam"):
    layers = L.Dense(4, "tanh"), L.BatchNormalization(), L.Dropout(0.2), L.Dense(3)
    model = keras.Sequential([keras.Input((5,)), *layers])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def scheduled():
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, decay_steps=1, decay_rate=0.5)
    return classifier(keras.optimizers.experimental.SGD(rate))


def with_nadam():
    """In TensorFlow 2.10 every optimizer is one of these."""
    return classifier(keras.optimizers.legacy.Nadam())


def features():
    return np.random.normal(size=(8, 5))


def labels():
    return np.arange(8).reshape(8, 1) % 3


def alone():
    """It runs in the interpreter's own libraries."""
    assert all(module.__file__.startswith(sys.prefix) for module in (np, tf))
    try:
        import torch  # noqa: F401
    except ImportError:
        return residual()
    raise AssertionError("PyTorch is visible")


if __name__ == "__main__":
    trained = classifier()
    trained.fit(features(), labels(), verbose=0)
    trained.save("classifier.h5")
    trained.save_weights("checkpoint/classifier")
    trained.save("saved_model")
    np.save("classifier.npy", trained.predict(np.ones((1, 5)), verbose=0))
    residual().save("residual.h5")
    with_lambda().save("lambda.h5")
    convnet().save("convnet.keras")
