"""Models of text and of time series."""

import keras
from keras import layers, ops

from tests.mutation.models.subject import Subject, floats, ids, padded, trained


class CausalAttention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.qkv, self.project = layers.Dense(24), layers.Dense(8)

    def call(self, x):
        rows, length = ops.shape(x)[0], ops.shape(x)[1]
        q, k, v = (
            ops.transpose(ops.reshape(each, (rows, length, 2, 4)), (0, 2, 1, 3))
            for each in ops.split(self.qkv(x), 3, axis=-1)
        )
        scores = ops.matmul(q, ops.transpose(k, (0, 1, 3, 2))) * 0.5
        scores = ops.where(ops.tril(ops.ones((length, length))) > 0, scores, -1e9)
        mixed = ops.transpose(ops.matmul(ops.softmax(scores, axis=-1), v), (0, 2, 1, 3))
        return self.project(ops.reshape(mixed, (rows, length, 8)))


class Positions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(32, 8)

    def call(self, x):
        return x + self.table(ops.arange(ops.shape(x)[1]))


def gpt(rng):
    tokens = keras.Input((None,), dtype="int32")
    x = Positions()(layers.Embedding(11, 8)(tokens))
    x = x + CausalAttention()(layers.LayerNormalization(epsilon=1e-5)(x))
    x = x + layers.Dense(8)(ops.gelu(layers.Dense(16)(layers.LayerNormalization(epsilon=1e-5)(x))))
    return Subject(keras.Model(tokens, layers.Dense(11)(x)), ids(rng, 11, 5))


class RootMeanSquare(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones", name="scale")

    def call(self, x):
        return x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + 1e-5) * self.scale


def llama(rng):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(11, 8)(tokens)
    y = RootMeanSquare()(x)
    x = x + layers.GroupQueryAttention(2, 4, 2, use_bias=False)(y, y, use_causal_mask=True)
    y = RootMeanSquare()(x)
    y = ops.silu(layers.Dense(12, use_bias=False)(y)) * layers.Dense(12, use_bias=False)(y)
    x = x + layers.Dense(8, use_bias=False)(y)
    model = keras.Model(tokens, layers.Dense(11, use_bias=False)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return trained(model, ids(rng, 11, 5), ids(rng, 11, 5), keras.optimizers.SGD(0.05), loss)


def bert(rng):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(11, 8, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(layers.Add()([x, layers.Dropout(0.1)(layers.MultiHeadAttention(2, 4)(x, x))]))
    x = layers.LayerNormalization()(layers.Add()([x, layers.Dense(8)(layers.Dense(12, activation="gelu")(x))]))
    model = keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return trained(model, padded(rng, 11, 6), ids(rng, 3), keras.optimizers.AdamW(1e-3, weight_decay=0.01), loss)


def translator(rng):
    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    memory, *state = layers.LSTM(6, return_sequences=True, return_state=True)(layers.Embedding(9, 4)(source))
    x = layers.LSTM(6, return_sequences=True)(layers.Embedding(7, 4)(target), initial_state=state)
    x = layers.Concatenate()([x, layers.Attention()([x, memory])])
    model = keras.Model([source, target], layers.Dense(7, activation="softmax")(x))
    return Subject(model, [ids(rng, 9, 5), ids(rng, 7, 3)])


def tagger(rng):
    stack = [
        keras.Input((None,), dtype="int32"),
        layers.Embedding(11, 5, mask_zero=True),
        layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
        layers.Dense(4, activation="softmax"),
    ]
    return Subject(keras.Sequential(stack), padded(rng, 11, 6))


def forecaster(rng):
    stack = [
        keras.Input((None, 3)),
        layers.GRU(6, return_sequences=True),
        layers.Dropout(0.25),
        layers.GRU(5),
        layers.Dense(2),
    ]
    optimizer = keras.optimizers.Adam(0.01, global_clipnorm=1.0)
    return trained(keras.Sequential(stack), floats(rng, 5, 3), floats(rng, 2), optimizer, keras.losses.Huber(0.5))


def wavenet(rng):
    signal = keras.Input((None, 2))
    x, skips = layers.Conv1D(4, 1)(signal), []
    for rate in (1, 2):
        value = layers.Conv1D(4, 2, padding="causal", dilation_rate=rate, activation="tanh")(x)
        gate = layers.Conv1D(4, 2, padding="causal", dilation_rate=rate, activation="sigmoid")(x)
        skips.append(layers.Conv1D(4, 1)(value * gate))
        x = x + skips[-1]
    return Subject(keras.Model(signal, layers.Conv1D(3, 1)(ops.relu(layers.Add()(skips)))), floats(rng, 7, 2))


def text_cnn(rng):
    tokens = keras.Input((7,), dtype="int32")
    x = layers.SpatialDropout1D(0.2)(layers.Embedding(11, 5)(tokens))
    pooled = [layers.GlobalMaxPooling1D()(layers.Conv1D(3, size, activation="relu")(x)) for size in (2, 3)]
    model = keras.Model(tokens, layers.Dense(1, activation="sigmoid")(layers.Concatenate()(pooled)))
    return trained(model, ids(rng, 11, 7), ids(rng, 2, 1).astype("float32"), "adam", "binary_crossentropy")


def mixer(rng):
    tokens = keras.Input((5, 6))
    y = layers.Permute((2, 1))(layers.LayerNormalization()(tokens))
    x = tokens + layers.Permute((2, 1))(layers.Dense(5)(layers.Dense(7, activation="gelu")(y)))
    x = x + layers.Dense(6)(layers.Dense(9, activation="gelu")(layers.LayerNormalization()(x)))
    return Subject(keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x))), floats(rng, 5, 6))


class AttentionPool(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 4), name="kernel")
        self.context = self.add_weight(shape=(4, 1), name="context")

    def call(self, x):
        weights = ops.exp(ops.matmul(ops.tanh(ops.matmul(x, self.kernel)), self.context))
        return ops.sum(x * weights / (ops.sum(weights, axis=1, keepdims=True) + 1e-3), axis=1)


def speech(rng):
    stack = [
        keras.Input((None, 3)),
        layers.Conv1D(5, 3, padding="same", activation="relu"),
        layers.MaxPooling1D(2),
        layers.Bidirectional(layers.GRU(3, return_sequences=True)),
        AttentionPool(),
        layers.Dense(4, activation="log_softmax"),
    ]
    return Subject(keras.Sequential(stack), floats(rng, 10, 3))


MODELS = (gpt, llama, bert, translator, tagger, forecaster, wavenet, text_cnn, mixer, speech)
