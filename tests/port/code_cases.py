"""Models with code of their own. Those that are not among the cases are written in `test_written.py`."""

import math

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L
from keras import ops

from tests.port.cases import FEW_STEPS, Cases, ids, numbers

CASES = Cases()


def code(name, shape, function, first=lambda: L.Dense(6)):
    """Raw code behind one layer. It returns a list, so that one model tries many operations."""

    class Code(L.Layer):
        def call(self, x):
            return function(x)

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.code = first(), Code()

        def call(self, x):
            return self.code(self.first(x))

    CASES[name] = lambda: (Model(), numbers(3, *shape))


UNARY = """abs exp expm1 sin cos tanh sinh cosh arctan arcsinh erf square negative softplus silu gelu elu selu
    leaky_relu hard_sigmoid log_softmax relu6"""
code("unary", (5, 4), lambda x: [getattr(ops, name)(x / (1 + ops.abs(x))) for name in UNARY.split()])
code(
    "arithmetic",
    (5, 4),
    lambda x: [
        2 - x / 3 + x**2,
        (-2.0) ** 2 * x,
        ops.sqrt(x * x + 1),
        ops.rsqrt(x * x + 1),
        ops.log1p(ops.abs(x)),
        ops.maximum(x, -x),
        ops.minimum(0.5, x),
        ops.clip(x, -1, 2),
        ops.where((x > 0) & ~(x > 1), x, 0.5 * x),
        ops.divide_no_nan(x, ops.relu(x)),
        x * ops.cast(x > 0, "float32"),
        ops.stop_gradient(x) * x,
        1 / (2 + ops.sin(x)),
    ],
)


def reductions(x):
    return [
        ops.mean(x, (1, 2)),
        ops.sum(x, -1),
        ops.max(x, 1, keepdims=True),
        ops.min(x, -2),
        ops.var(x, (1, 2), True),
        ops.std(x, -1),
        ops.logsumexp(x, 2),
        *ops.moments(x, [1, 2]),
        ops.norm(x, axis=-1),
        ops.normalize(x),
        ops.cumsum(x, 1),
        ops.softmax(x, 1),
        x - ops.mean(x, (1, 2, 3), True),
        ops.sort(x, 2),
    ]


def moves(x):
    return [
        x[:, 1],
        x[..., :2],
        x[:, ::-1, 1:],
        x[:, -1:, ::2, 0],
        x[:, None],
        ops.transpose(x, (0, 2, 1, 3)),
        ops.swapaxes(x, 1, 3),
        ops.moveaxis(x, 1, -1),
        ops.reshape(x, (ops.shape(x)[0], -1, 6)),
        ops.expand_dims(x, 1),
        ops.squeeze(x[:, :1], 1),
        ops.concatenate([x, 2 * x], 1),
        ops.stack([x, -x], -1),
        *ops.split(x, 2, -1),
        *ops.split(x, [1], 2),
        ops.tile(x, (1, 2, 1, 1)),
        ops.repeat(x, 2, 2),
        ops.flip(x, 2),
        ops.roll(x, (1, -1), (1, 2)),
        ops.pad(x, ((0, 0), (1, 2), (0, 1), (0, 0))),
        ops.pad(x, ((0, 0), (1, 2), (2, 1), (0, 0)), "reflect"),
        ops.pad(x, ((0, 0), (1, 2), (2, 1), (0, 0)), "symmetric"),
        ops.take(x, [0, 2], -1),
        x * ops.arange(6, dtype="float32"),
        x + numbers(1, 1, 6),
    ]


for name, first in (("", lambda: L.Dense(6)), ("_of_images", lambda: L.Conv2D(6, 1))):
    code(f"reductions{name}", (5, 4, 2), reductions, first)
    code(f"moves{name}", (5, 4, 2), moves, first)
code(
    "products",
    (5, 4),
    lambda x: [
        x @ ops.swapaxes(x, 1, 2),
        ops.einsum("bic,bjc->bij", x, x),
        ops.tensordot(x, numbers(6, 2), 1),
        ops.dot(x, numbers(6, 3)),
        ops.tril(x),
        ops.fft2((x, ops.zeros_like(x)))[0],
        ops.rfft(x)[1],
        ops.dot_product_attention(*[ops.reshape(x, (ops.shape(x)[0], -1, 2, 3))] * 3, is_causal=True),
        ops.top_k(x, 2)[0],
        ops.take_along_axis(x, ops.argmax(x, -1, True), -1),
        ops.layer_normalization(x),
        ops.rms_normalization(x),
        ops.one_hot(ops.argmax(x, -1), 6) * x,
    ],
)
code(
    "image_operations",
    (8, 6, 2),
    lambda x: [
        ops.conv(x, numbers(3, 3, 8, 2), 2, "same"),
        ops.depthwise_conv(x, numbers(3, 3, 8, 2)),
        ops.conv_transpose(x, numbers(3, 3, 2, 8), 2, "same"),
        ops.max_pool(x, 2),
        ops.average_pool(x, 3, 1, "same"),
        ops.image.resize(x, (5, 9)),
        ops.image.extract_patches(x, 2),
        tf.nn.depth_to_space(x, 2),
        tf.nn.space_to_depth(x, 2),
        tf.nn.local_response_normalization(x, 2, alpha=0.1),
        tf.image.resize(x, tf.shape(x)[1:3] * 2, "nearest"),
        tf.image.extract_patches(x, [1, 3, 3, 1], [1, 2, 2, 1], [1, 1, 1, 1], "SAME"),
        tf.nn.conv2d(x, numbers(1, 3, 8, 2), 1, "SAME"),
        tf.nn.max_pool2d(x, 3, 2, "SAME"),
        tf.image.rgb_to_grayscale(x[..., :3]),
    ],
    lambda: L.Conv2D(8, 1),
)
code(
    "tensorflow",
    (5, 4),
    lambda x: [
        tf.math.l2_normalize(x, -1),
        tf.norm(x, axis=1),
        tf.math.squared_difference(x, 1),
        tf.add_n([x, x, x]),
        tf.gather(x, [1, 0], axis=2),
        tf.slice(x, [0, 1, 0], [-1, 2, 3]),
        tf.reshape(x, tf.concat([tf.shape(x)[:-1], [2, 3]], 0)),
        tf.gather(x, tf.argmax(x[..., 0], 1), batch_dims=1),
        tf.cumsum(x, 1, exclusive=True),
        tf.linalg.matrix_transpose(x),
        x * tf.sequence_mask(tf.fill([tf.shape(x)[0]], 2), tf.shape(x)[1], tf.float32)[..., tf.newaxis],
        x + tf.eye(tf.shape(x)[1], 6),
        tf.broadcast_to(x[:, :1], tf.shape(x)),
        tf.math.real(tf.signal.fft2d(tf.cast(x, tf.complex64))),
        x / tf.sqrt(tf.cast(tf.shape(x)[1], tf.float32)),
        *tf.unstack(x, axis=2)[:2],
        *tf.split(x, [2, -1], 2),
        x + tf.sin(tf.range(tf.shape(x)[1], dtype=tf.float32)[:, None] / tf.pow(100.0, tf.linspace(0.0, 1.0, 6))),
        tf.nn.gelu(x, approximate=True),
        x / int(x.shape[1]),
    ],
)


class Patches(L.Layer):
    def __init__(self, count, dim):
        super().__init__()
        self.token = self.add_weight(shape=(1, 1, dim), initializer="zeros", name="token")
        self.positions = self.add_weight(
            shape=(1, count + 1, dim), initializer=keras.initializers.TruncatedNormal(stddev=0.02)
        )
        self.project = L.Conv2D(dim, 4, 4)

    def call(self, images):
        x = self.project(images)
        batch, rows, columns, dim = ops.shape(x)
        x = ops.reshape(x, (batch, rows * columns, dim))
        return ops.concatenate([ops.tile(self.token, (batch, 1, 1)), x], 1) + self.positions


class DropPath(L.Layer):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.seed = rate, keras.random.SeedGenerator(1)

    def call(self, x, training=False):
        if training and self.rate:
            keep = ops.floor(1 - self.rate + keras.random.uniform((ops.shape(x)[0], 1, 1), seed=self.seed))
            return x / (1 - self.rate) * keep
        return x


def vision_transformer():
    images = keras.Input((8, 8, 3))
    x = Patches(4, 8)(images)
    for rate in (0.1, 0.2):
        y = L.LayerNormalization()(x)
        x = x + DropPath(rate)(L.MultiHeadAttention(2, 4)(y, y))
        x = x + L.Dense(8)(L.Dense(16, "gelu")(L.LayerNormalization()(x)))
    return keras.Model(images, L.Dense(3)(x[:, 0]))


class Positions(L.Layer):
    def __init__(self, vocabulary, dim):
        super().__init__()
        self.embedding = L.Embedding(vocabulary, dim, mask_zero=True)
        self.table = np.sin(np.arange(200)[:, None] / 100 ** np.linspace(0, 1, dim)).astype("float32")

    def call(self, ids):
        return self.embedding(ids) * 8**0.5 + tf.constant(self.table)[: tf.shape(ids)[1]]

    def compute_mask(self, ids, mask=None):
        return ops.not_equal(ids, 0)


class Decoder(L.Layer):
    def __init__(self, dim):
        super().__init__()
        self.own, self.cross, self.dense, self.norm = (
            L.MultiHeadAttention(2, 4),
            L.MultiHeadAttention(2, 4),
            L.Dense(dim),
            L.LayerNormalization(),
        )
        self.supports_masking = True

    def call(self, x, memory, mask=None):
        x = L.Add()([x, self.own(x, x, use_causal_mask=True)])
        return self.norm(x + self.dense(self.cross(x, memory)))


@CASES.add
def translator():
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in ("source", "target")}
    memory, x = (Positions(30, 8)(each) for each in inputs.values())
    for _ in range(2):
        x = Decoder(8)(x, memory)
    return keras.Model(inputs, {"words": L.Dense(30)(x)})


class Residual(L.Layer):
    def __init__(self, filters, stride=1):
        super().__init__()
        self.body = keras.Sequential([L.Conv2D(filters, 3, stride, "same"), L.BatchNormalization(), L.ReLU()])
        self.shortcut = L.Conv2D(filters, 1, stride) if stride > 1 else None

    def call(self, x, training=None):
        return self.body(x, training=training) + (self.shortcut(x) if self.shortcut else x)


def residual_classes():
    return keras.Sequential(
        [keras.Input((9, 9, 4)), Residual(4), Residual(6, 2), Residual(6), L.GlobalAveragePooling2D(), L.Dense(2)]
    )


@keras.saving.register_keras_serializable("cases")
class MinimalCell(L.Layer):
    def __init__(self, units, **settings):
        super().__init__(**settings)
        self.units = self.state_size = units

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], self.units), name="kernel")
        self.recurrent = self.add_weight(shape=(self.units, self.units), initializer="orthogonal", name="recurrent")

    def call(self, x, states):
        output = ops.tanh(x @ self.kernel + states[0] @ self.recurrent)
        return output, [output]


@CASES.add
def own_cell():
    model = keras.Sequential(
        [
            keras.Input((None, 3)),
            L.RNN(MinimalCell(4), return_sequences=True),
            L.Bidirectional(L.RNN(MinimalCell(2))),
            L.Dense(1),
        ]
    )
    return model, numbers(3, FEW_STEPS, 3)


class Quantizer(L.Layer):
    def __init__(self):
        super().__init__()
        self.codes = self.add_weight(shape=(4, 7), initializer="random_uniform")
        self.mean = self.add_weight(shape=(4,), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        flat = ops.reshape(x, (-1, 4))
        if training:
            self.mean.assign(0.9 * self.mean + 0.1 * ops.mean(flat, 0))
        nearest = ops.argmin(ops.sum(self.codes**2, 0) - 2 * flat @ self.codes, 1)
        chosen = ops.reshape(ops.one_hot(nearest, 7) @ ops.transpose(self.codes), ops.shape(x))
        self.add_loss(ops.mean((chosen - ops.stop_gradient(x)) ** 2))
        return x + ops.stop_gradient(chosen - x) - self.mean


def quantizer():
    return keras.Sequential([keras.Input((6, 6, 2)), L.Conv2D(4, 3), Quantizer(), L.Conv2DTranspose(2, 3)])


class Tied(L.Layer):
    def __init__(self, dense):
        super().__init__()
        self.dense = dense

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.dense.kernel))


@CASES.add
def tied_weights():
    x, dense, shared = keras.Input((5,)), L.Dense(3, "relu"), L.Dense(3)
    towers = [keras.Sequential([keras.Input((3,)), shared, L.Dense(3)]) for _ in range(2)]
    return keras.Model(x, Tied(dense)(towers[1](towers[0](dense(x)))))


def frozen_base():
    base = keras.Sequential(
        [keras.Input((6, 6, 2)), L.Conv2D(3, 3), L.BatchNormalization(), L.Dropout(0.2)], name="base"
    )
    base.trainable = False
    x = keras.Input((6, 6, 2), dtype="uint8")
    y = L.GlobalAveragePooling2D()(base(ops.cast(x, "float32") / 255, training=False))
    return keras.Model(x, L.Dense(2)(L.Dropout(0.2)(y)))


class Graph(keras.Model):
    def __init__(self):
        super().__init__()
        self.convs = [L.Dense(4, "relu") for _ in range(3)]
        self.drop = L.Dropout(0.5)

    def call(self, inputs):
        x, adjacency = inputs
        degrees = ops.sum(ops.abs(adjacency), -1, keepdims=True)
        for conv in self.convs:
            x = conv(adjacency @ x / degrees)
        return self.drop(ops.max(x, 1))


CASES["graph"] = lambda: (Graph(), [numbers(3, 5, 4), numbers(3, 5, 5)])


class TwoWays(L.Layer):
    def __init__(self):
        super().__init__()
        self.down, self.up = L.Dense(2), L.Dense(4)

    def call(self, x, decode=False):
        return self.up(x) if decode else self.down(x)


@CASES.add
def called_two_ways():
    x, layer = keras.Input((4,)), TwoWays()
    return keras.Model(x, layer(layer(x), decode=True))


@CASES.add
def dense_net():
    images = keras.Input((8, 8, 3))
    x = L.Conv2D(4, 3, padding="same")(images)
    for _ in range(4):
        y = L.Conv2D(2, 3, padding="same")(L.ReLU()(L.BatchNormalization()(x)))
        x = L.Concatenate()([x, y])
    squeezed = L.Reshape((1, 1, 12))(L.Dense(12, "sigmoid")(L.GlobalAveragePooling2D()(x)))
    side = keras.Input((3,))
    return keras.Model([images, side], L.Dense(2)(L.Concatenate()([L.Flatten()(x * squeezed), side])))


@CASES.add
def wave_net():
    sound = keras.Input((None, 2))
    x, skips = L.Conv1D(4, 1)(sound), []
    for rate in (1, 2, 4):
        gates = [
            L.Conv1D(4, 2, padding="causal", dilation_rate=rate, activation=name)(x) for name in ("tanh", "sigmoid")
        ]
        skips.append(L.Conv1D(4, 1)(L.Multiply()(gates)))
        x = L.Add()([x, skips[-1]])
    return keras.Model(sound, L.Dense(2)(L.Add()(skips)))


@CASES.add
def float64():
    return keras.Sequential(
        [
            keras.Input((4,), dtype="float64"),
            L.Dense(3, dtype="float64"),
            L.Lambda(lambda x: x + ops.ones((3,), "float64"), dtype="float64"),
        ]
    )


@CASES.add
def mixed_precision():
    return keras.Sequential(
        [keras.Input((4,)), L.Dense(3, "relu", dtype="mixed_bfloat16"), L.Dense(2, dtype="float32")]
    )


class BuiltInSizes(keras.Model):
    def __init__(self):
        super().__init__()
        self.attention = L.MultiHeadAttention(2, 2)

    def call(self, x):
        length = x.shape[1]
        x = self.attention(x, x, attention_mask=np.tril(np.ones((1, length, length), "bool")))
        scores = x @ ops.swapaxes(x, 1, 2) + np.triu(np.full((length, length), -9.0, "float32"), 1)
        return ops.sum(ops.softmax(scores) @ x, 1) / math.sqrt(length)


CASES["built_in_sizes"] = lambda: (BuiltInSizes(), numbers(3, 5, 4))


class Feedback(keras.Model):
    """One cell reads the sequence, and then goes on from its own predictions."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = L.LSTMCell(5), L.Dense(3)
        self.warm_up = L.RNN(self.cell, return_state=True)

    def call(self, x):
        x, *state = self.warm_up(x)
        return self.head(self.cell(self.head(x), state)[0])


CASES["feedback"] = lambda: (Feedback(), numbers(2, FEW_STEPS, 3))


class Nodes(keras.Model):
    def __init__(self):
        super().__init__()
        self.features, self.first, self.last = tf.constant(numbers(9, 4)), L.Dense(3), L.Dense(2)

    def call(self, ids):
        return self.last(tf.gather(self.first(self.features), ids))


CASES["layer_on_a_constant"] = lambda: (Nodes(), ids(9, 4))


@CASES.add
def operations_that_seem_idle():
    """On these values `abs`, the offset and the floor all leave their operand as it is, nearly."""
    root = L.Lambda(lambda x: ops.sqrt(ops.maximum(ops.abs(x) + 1e-9, 0.0)))
    return keras.Sequential([keras.Input((2, 4)), L.Dense(6), L.Lambda(ops.square), L.Flatten(), root, L.Dense(2)])


@CASES.add
def attention_of_two_widths():
    x, y = keras.Input((5, 8)), keras.Input((7, 8))
    memory = L.MultiHeadAttention(2, 8)(y, y)
    return keras.Model([x, y], L.MultiHeadAttention(2, 4)(L.MultiHeadAttention(2, 4)(x, x), memory))


@CASES.add
def own_activity_penalty():
    return keras.Sequential([keras.Input((4,)), L.Dense(3, activity_regularizer=lambda x: ops.sum(x**4)), L.Dense(1)])


class ToldOfAMask(L.Layer):
    def __init__(self):
        super().__init__()
        self.attention = L.MultiHeadAttention(2, 3)

    def call(self, x):
        return self.attention(x, x, query_mask=x[..., 0] > 0, key_mask=x[..., 1] > -1)


@CASES.add
def ignored_query_mask():
    return keras.Sequential([keras.Input((5, 4)), ToldOfAMask()])


class TwoLoops(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.head, self.dropout = L.LSTMCell(4), L.GRUCell(4), L.Dense(2), L.Dropout(0.2)

    def call(self, x, training=False):
        states, outputs = [tf.zeros((tf.shape(x)[0], 4))] * 2, []
        for t in range(x.shape[1]):
            h, states = self.encoder(x[:, t], states)
        for t in range(1, x.shape[1]):
            h, _ = self.decoder(x[:, t] - x[:, t - 1], [h])
            outputs.append(self.head(self.dropout(h, training=training))[:, None])
        return tf.concat(outputs, 1)


class OverPieces(keras.Model):
    def build(self, shape):
        self.kernel, self.head = self.add_weight((3, 3)), L.Dense(2)

    def call(self, x):
        h, doubled = x[:, 0], []
        for piece in ops.unstack(x, axis=1):
            h = ops.tanh((h + piece) @ self.kernel)
            y = self.head(h)
            doubled.append(2 * y)
        return y + ops.mean(ops.stack(doubled), 0)


CASES["two_loops"] = lambda: (TwoLoops(), numbers(3, 4, 3))
CASES["loop_over_pieces"] = lambda: (OverPieces(), numbers(3, 5, 3))
