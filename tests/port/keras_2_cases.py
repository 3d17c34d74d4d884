"""Models in Keras 2, where a few layers compute otherwise and raw operations can stand between layers."""

import tensorflow as tf
import tf_keras as keras
from tf_keras import layers as L

from tests.port.cases import FEW_STEPS, Cases, ids, numbers

CASES = Cases()


@CASES.add
def operations_between_layers():
    images = keras.Input((8, 8, 3))
    x = tf.nn.relu(L.Conv2D(4, 3, 2, "same")(images / 255.0))
    x = tf.concat([x, tf.nn.leaky_relu(L.BatchNormalization()(x)) * 2], -1)[:, 1:]
    x = L.Lambda(lambda y: keras.backend.mean(y, axis=(1, 2)) + keras.backend.max(y, axis=(1, 2)))(L.LeakyReLU(0.1)(x))
    x = tf.reshape(L.ThresholdedReLU(0.1)(x), (tf.shape(x)[0], 2, 4))
    return keras.Model(images, L.Dense(2, "hard_sigmoid")(tf.reduce_sum(x, 1)))


@CASES.add
def sequences():
    source, target = keras.Input((FEW_STEPS,), dtype="int32"), keras.Input((2, 3))
    memory, h, c = L.LSTM(4, return_sequences=True, return_state=True)(L.Embedding(20, 4, mask_zero=True)(source))
    x = L.LSTM(4, return_sequences=True)(target, initial_state=[h, c])
    x = L.Add()([L.Attention()([x, memory]), L.MultiHeadAttention(2, 2)(x, memory)])
    x = L.Bidirectional(L.GRU(2, return_sequences=True, reset_after=False, recurrent_activation="hard_sigmoid"))(x)
    return keras.Model([source, target], L.TimeDistributed(L.Dense(2))(x))


@CASES.add
def masked_attention():
    tokens = keras.Input((None,), dtype="int32")
    x = L.Embedding(20, 4, mask_zero=True)(tokens)
    return keras.Model(tokens, L.Dense(2)(L.GlobalAveragePooling1D()(L.MultiHeadAttention(2, 2)(x, x))))


class Attention(L.Layer):
    def build(self, shape):
        self.w = self.add_weight("w", (shape[-1], 1), initializer="normal")

    def call(self, x):
        weights = keras.backend.softmax(keras.backend.tanh(keras.backend.dot(x, self.w)), axis=1)
        return keras.backend.sum(x * weights, axis=1)


class Classifier(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention, self.head = L.Embedding(20, 4), Attention(), L.Dense(2, "softmax")

    def call(self, ids, training=False):
        x = self.attention(self.embedding(ids))
        return self.head(tf.nn.dropout(x, 0.2) if training else x)


@CASES.add
def subclassed():
    model = Classifier()
    model.compile("adam", "sparse_categorical_crossentropy")
    return model, ids(20, 4, 6), ids(2, 4)


@CASES.add
def preprocessing():
    normalization = L.Normalization()
    normalization.adapt(numbers(8, 8, 8, 3))
    layers = [
        L.RandomCrop(6, 6),
        L.RandomFlip(),
        L.RandomContrast(0.1),
        L.RandomZoom(0.1),
        normalization,
        L.SeparableConv2D(2, 3),
        L.UnitNormalization(),
    ]
    return keras.Sequential([keras.Input((8, 8, 3)), *layers])
