"""Each program is computed again from its nodes, at the size that was captured and at another."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import ops
from keras.ops import reshape as imported_reshape
from tensorflow import reduce_sum as imported_sum

from tests.program.capturing import LIBRARIES, assert_complete, captured, custom, data, interpreter
from tests.program.interpreter import BrokenAssumption

K = tf_keras.backend
TABLE = data(20, 6)
SEQUENCES = [data(2, 4, 6)], [data(3, 7, 6)]


def heads(x):
    batch, length, width = x.shape
    parts = tf.transpose(tf.reshape(x, (batch, length, 2, width // 2)), [0, 2, 1, 3])
    scores = tf.matmul(parts, parts, transpose_b=True) * length**-0.5
    scores += (1 - tf.linalg.band_part(tf.ones((length, length)), -1, 0)) * -1e9
    return tf.nn.softmax(scores) @ parts


def dynamic_shape(x):
    batch, length, _ = tf.unstack(tf.shape(x))
    return tf.reshape(x, (batch * length, -1)) / tf.sqrt(tf.cast(length, x.dtype))


@tf.function
def compiled(x):
    return tf.tanh(x) * 3


RAW = {
    "operators": lambda x: (1 - x) * 2 / (abs(x) + 1) ** 1.5 + -x % 3 + 2**x // 1,
    "comparisons": lambda x: tf.where((x > 0) & ~(x >= 1) | (x == 2), x, 0.1 * x),
    "slices": lambda x: x[:, ::-1, None, 1:3][..., 0] + x[:, -1:, :1],
    "slice_by_size": lambda x: x[:, : x.shape[1] // 2] + x[:, x.shape[1] - 1, None],
    "heads": heads,
    "dynamic_shape": dynamic_shape,
    "whole_shape": lambda x: tf.reshape(x + tf.ones(x.shape), x.shape[:-1] + (2, 3)),  # noqa: RUF005
    "shape_as_list": lambda x: tf.reshape(x, [-1, math.prod(x.get_shape().as_list()[1:])]),
    "constants": lambda x: x * TABLE[0] + tf.constant(TABLE)[: tf.shape(x)[1]] + np.float32(2) * tf.constant(0.5),
    "reductions": lambda x: tf.reduce_max(x, 1) - tf.reduce_mean(x, [1]) * tf.math.reduce_std(x) + tf.reduce_prod(x, 1),
    "moments": lambda x: tf.stack(tf.nn.moments(x, [1], keepdims=True), -1),
    "splits": lambda x: tf.concat([*tf.split(x, [1, 2, -1], -1)[::-1], *tf.split(x, 2, axis=2)], -1),
    "padding": lambda x: tf.pad(
        tf.pad(x, [[0, 0], [1, 2], [0, 0]], "REFLECT"), [[0, 0]] * 2 + [[1, 0]], constant_values=2
    ),
    "ordering": lambda x: tf.roll(tf.reverse(tf.cumsum(x, 1), [1]), 1, 2) + tf.cumsum(x, 1, exclusive=True),
    "indices": lambda x: tf.gather(x, [2, 0], axis=2) * tf.one_hot(tf.argmax(x, -1) % 2, 2) + tf.math.top_k(x, 2)[0],
    "ranges": lambda x: x * tf.range(x.shape[1], dtype=x.dtype)[:, None] + tf.fill([x.shape[1], 1], 0.5),
    "activations": lambda x: (
        tf.nn.gelu(x) + tf.nn.leaky_relu(x) + tf.nn.elu(x) + tf.nn.silu(x) + tf.nn.log_softmax(x, 1)
    ),
    "no_equal": lambda x: tf.nn.l2_normalize(x, 1) * tf.cast(tf.sequence_mask(2, x.shape[1]), x.dtype)[:, None],
    "image": lambda x: tf.image.resize(x[..., None], (x.shape[1] * 2, 3)),
    "kernels": lambda x: tf.raw_ops.Cumsum(x=tf.raw_ops.AddV2(x=x, y=tf.raw_ops.Elu(features=x)), axis=1, reverse=True),
    "kernel_lists": lambda x: tf.raw_ops.AddN(inputs=[tf.raw_ops.Pack(values=[x, x], axis=1)] * 3),
    "imported": lambda x: imported_sum(imported_reshape(x, (x.shape[0], x.shape[1] * 2, 3)), 1),
    "compiled": lambda x: compiled(x),
    "keras_2_backend": lambda x: K.dot(K.relu(x, alpha=0.1), K.constant(TABLE[:6])) / K.int_shape(x)[1],
    "ops": lambda x: ops.gelu(ops.einsum("btd,bsd->bts", x, x)) * ops.tril(ops.ones((ops.shape(x)[1],) * 2)),
    "ops_sizes": lambda x: ops.tile(ops.mean(x, 1, keepdims=True), (1, ops.shape(x)[1], 1)) + ops.arange(6.0),
    "ops_attention": lambda x: ops.dot_product_attention(*[ops.expand_dims(x, 2)] * 3, is_causal=True),
    "named_activations": lambda x: keras.activations.gelu(x) + keras.activations.mish(x),
    "several_results": lambda x: {"low": tf.minimum(x, 0), "rest": [x, tf.clip_by_value(x, -1, 1)]},
}
WEIGHTED = {
    "product": lambda x, w, b: tf.nn.bias_add(x @ w, b),
    "tensordot": lambda x, w, b: tf.tensordot(x, w, 1) * tf.nn.softplus(b),
    "tied": lambda x, w, b: ops.matmul(ops.matmul(x, w), ops.transpose(w)) - b[0],
    "positions": lambda x, w, b: 2 * b * x + tf.tile(w, [2, 1])[: x.shape[1]],
    "norm": lambda x, w, b: ops.layer_normalization(x, w[0], b),
    "kernel": lambda x, w, b: tf.raw_ops.Mul(x=x, y=b),
}
both = pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)


@both
@pytest.mark.parametrize("name", RAW)
def test_raw_code(library, name):
    assert_complete(custom(library, RAW[name]), *SEQUENCES)


@both
@pytest.mark.parametrize("name", WEIGHTED)
def test_raw_code_with_weights(library, name):
    assert_complete(custom(library, WEIGHTED[name], w=(6, 6), b=(6,)), *SEQUENCES)


def ids(rows, length):
    return (np.arange(1, rows * length + 1).reshape(rows, length) % 9 + 1) * (
        np.arange(length) < length - np.arange(rows)[:, None]
    )


@both
def test_masks_states_and_attention(library):
    L = library.layers

    class MaskedMean(L.Layer):
        def compute_output_shape(self, shape):
            return shape[0], shape[2]

        def call(self, x, mask=None):
            kept = tf.cast(mask, x.dtype)[..., None]
            return tf.reduce_sum(x * kept, 1) / tf.reduce_sum(kept, 1)

    tokens = library.Input((None,), dtype="int64")
    embedded = L.Embedding(10, 4, mask_zero=True)(tokens)
    x = L.Bidirectional(L.GRU(3, return_sequences=True))(embedded)
    _, *states = L.RNN(L.LSTMCell(4), return_state=True)(x)
    x = L.LSTM(4, return_sequences=True)(x, initial_state=states)
    attended = L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    outputs = [MaskedMean()(embedded), L.GlobalAveragePooling1D()(L.TimeDistributed(L.Dense(2, "tanh"))(attended))]

    assert_complete(library.Model(tokens, outputs), [ids(2, 5)], [ids(3, 8)])


@both
def test_operations_lambdas_and_activations_in_a_functional_model(library):
    L, mean = library.layers, ops.mean if library is keras else tf.reduce_mean
    image = library.Input((None, None, 2))
    inner = library.Sequential([L.Conv2D(2, 3, padding="same", activation=tf.nn.gelu), L.UpSampling2D((1, 3))])
    x = L.Dense(2, activation=lambda x: x * tf.tanh(x))(inner(inner(image)))
    x = L.Activation(tf.nn.leaky_relu)(x[:, 1:] * 2 - mean(x, axis=1, keepdims=True))
    x = L.Lambda(lambda x: x / tf.cast(tf.shape(x)[1], x.dtype))(L.Dense(3, activation=L.LeakyReLU(0.4))(x))

    assert_complete(library.Model(image, L.Lambda(tf.sin)(x)), [data(2, 4, 4, 2)], [data(1, 5, 3, 2)])


@both
def test_a_subclassed_model_with_a_kept_function_and_a_layer_made_in_its_call(library):
    class Model(library.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.pool = library.layers.Dense(6), tf.reduce_max

        def call(self, x):
            return self.pool(library.layers.Flatten()(self.dense(x) @ self.dense.kernel), 1)

    assert_complete(Model(), *SEQUENCES)


@both
def test_losses_and_assignments_are_results(library):
    class Tracking(library.layers.Layer):
        def build(self, _):
            self.total = self.add_weight(name="total", shape=(6,), initializer="ones", trainable=False)

        def call(self, x):
            self.add_loss(0.5 * tf.reduce_sum(x**2))
            self.total.assign(0.9 * self.total + tf.reduce_mean(x, (0, 1)))
            return x

    layer, (x,) = Tracking(), SEQUENCES[1]
    program = captured(layer, *SEQUENCES[0]).program
    again, before = interpreter(layer, program), layer.total.numpy()
    again.run([x])

    assert [node.kind for node in program.effects] == ["add_loss", "assign"]
    np.testing.assert_allclose(again.losses, [0.5 * np.sum(x**2)], rtol=1e-5)
    np.testing.assert_allclose(again.weights[0], 0.9 * before + x.mean((0, 1)), rtol=1e-5)


BUILT_IN = {
    "comparison": lambda x: x * 2 if x.shape[1] > 5 else x,
    "int": lambda x: x * int(x.shape[1]),
    "float": lambda x: x / math.sqrt(x.shape[1]),
    "range": lambda x: sum(x[:, t] for t in range(x.shape[1])),
    "numpy": lambda x: x / np.sqrt(x.shape[1]).astype("float32"),
    "len": lambda x: x / len(x),
    "iteration": lambda x: tf.add_n(list(x)),
    "multiply": lambda x: tf.concat([x] * x.shape[1], 1),
    "hash": lambda x: x * {4: 1.0, 7: 2.0}[x.shape[1]],
    "value": lambda x: tf.cond(tf.reduce_sum(tf.abs(x)) > 60, lambda: x, lambda: -x),
}


@both
@pytest.mark.parametrize("reason", BUILT_IN)
def test_what_python_read_is_recorded_as_an_assumption(library, reason):
    layer = custom(library, BUILT_IN[reason])
    assert_complete(layer, SEQUENCES[0])

    with pytest.raises(BrokenAssumption, match=reason):
        interpreter(layer, captured(layer, *SEQUENCES[0]).program).run(SEQUENCES[1])


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x * np.arange(x.shape[1], dtype="float32")[:, None],
        lambda x: x / float(np.prod(x.shape[1:])),
        lambda x: x + x.numpy().max(),
    ],
)
def test_what_numpy_read_is_recorded_as_an_assumption(code):
    assert "assume" in [node.kind for node in captured(custom(keras, code), *SEQUENCES[0]).program.all_nodes()]


@pytest.mark.parametrize("code", [lambda x: x + np.ones((x.shape[1], 1), "float32"), lambda x: x + TABLE[: x.shape[1]]])
def test_a_size_that_only_compiled_code_read_shows_in_a_second_capture(code):
    first, second = (captured(custom(keras, code), *arrays).program for arrays in SEQUENCES)

    assert [array.shape[0] for program in (first, second) for array in program.constants.values()] == [4, 7]


@both
def test_the_code_of_a_custom_cell_is_a_scope(library):
    class Cell(library.layers.Layer):
        state_size = 6

        def call(self, x, states):
            state = tf.tanh(x + 0.5 * states[0])
            return state, [state]

    layer = library.layers.RNN(Cell(), return_sequences=True)
    assert_complete(layer, SEQUENCES[0])

    (scope,) = captured(layer, *SEQUENCES[0]).program.nodes
    assert scope.config["cell"]["class_name"] == "Cell"
    assert {tuple(n.kind for n in node.body) for node in scope.body if node.kind == "Cell"} == {
        ("multiply", "add", "tanh")
    }
