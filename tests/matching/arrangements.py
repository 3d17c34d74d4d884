"""Ports that hold Keras's weights in another arrangement. Each takes `fault`, a function that it applies midway."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
import torch
import torch.nn.functional as F
from keras import layers as L
from keras import ops
from torch import nn

from parity.matching import scores
from tests.engine.building import Net, chain, data, graph

CASES = {}
ROWS, STEPS, IMAGES = data(6, 4), data(3, 5, 4), data(2, 4, 6, 3)
HEADS = scores.SIBLINGS_IN_ANY_ORDER + 1  # too many to try in every order
WIDTH = 2 * HEADS
IDS = np.arange(8) % 7


def case(build):
    CASES[build.__name__] = build
    return build


class Raw(L.Layer):
    """A custom layer from its function and the shapes of its weights."""

    def __init__(self, function, name=None, **shapes):
        super().__init__(name=name)
        self.function = function
        for key, shape in shapes.items():
            setattr(self, key, self.add_weight(shape=shape, initializer="glorot_uniform", name=key))

    def call(self, x):
        return self.function(self, x)


def weights(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


# One layer for several.


@case
def glu(fault):
    def keras_side(x):
        return L.Dense(2)(L.Dense(5, "sigmoid")(x) * L.Dense(5)(x))

    return (
        graph(keras_side, (4,)),
        Net(lambda m, x: m.b(fault(F.glu(m.a(x)))), a=nn.Linear(4, 10), b=nn.Linear(5, 2)),
        ROWS,
    )


@case
def gated_convolution(fault):
    model = graph(lambda x: L.Conv2D(4, 3, activation="tanh")(x) * L.Conv2D(4, 3, activation="sigmoid")(x), (4, 6, 3))

    def forward(m, x):
        gate, value = m.both(x).chunk(2, 1)
        return fault(value.tanh()) * gate.sigmoid()

    return model, Net(forward, both=nn.Conv2d(3, 8, 3)), IMAGES


@case
def fused_outputs(fault):
    model = graph(lambda x: L.Concatenate()([L.Dense(n)(x) for n in (2, 3, 1)]), (4,))
    return model, Net(lambda m, x: fault(m.all(x)), all=nn.Linear(4, 6)), ROWS


@case
def one_dense_for_three_linear(fault):
    def keras_side(x):
        a, b, c = ops.split(L.Dense(9)(x), 3, -1)
        return ops.tanh(a) * b + c

    parts = {name: nn.Linear(4, 3) for name in "abc"}
    return graph(keras_side, (4,)), Net(lambda m, x: m.c(x) + fault(m.b(x)) * m.a(x).tanh(), **parts), ROWS


@case
def one_dense_for_heads(fault):
    def keras_side(x):
        both = ops.reshape(L.Dense(12)(x), (-1, 2, 2, 3))
        return ops.reshape(ops.softmax(both[:, :, 0]) * both[:, :, 1], (-1, 6))

    def forward(m, x):
        return (fault(m.a(x)).view(-1, 2, 3).softmax(-1) * m.b(x).view(-1, 2, 3)).flatten(1)

    return graph(keras_side, (4,)), Net(forward, a=nn.Linear(4, 6), b=nn.Linear(4, 6)), ROWS


def attend(q, k, v, softmax):
    return softmax(q @ (k.mT if isinstance(k, torch.Tensor) else ops.swapaxes(k, -1, -2)) / 2, -1) @ v


def head_by_head():
    def keras_side(x):
        return L.Dense(4)(L.Concatenate()([attend(*(L.Dense(2)(x) for _ in "qkv"), ops.softmax) for _ in range(HEADS)]))

    return graph(keras_side, (5, 4))


def all_heads(m, parts, fault):
    return m.out(fault(attend(*(part.transpose(1, 2) for part in parts), F.softmax)).transpose(1, 2).flatten(2))


@case
def heads_in_three_linear(fault):
    def forward(m, x):
        return all_heads(m, [layer(x).unflatten(2, (HEADS, 2)) for layer in (m.q, m.k, m.v)], fault)

    return head_by_head(), Net(forward, **{name: nn.Linear(4, WIDTH) for name in "kvq"}, out=nn.Linear(WIDTH, 4)), STEPS


@case
def heads_in_one_linear(fault):
    def forward(m, x):
        k, q, v = m.all(x).unflatten(2, (3, HEADS, 2)).unbind(2)
        return all_heads(m, (q, k, v), fault)

    return head_by_head(), Net(forward, all=nn.Linear(4, 3 * WIDTH), out=nn.Linear(WIDTH, 4)), STEPS


@case
def heads_in_one_linear_head_after_head(fault):
    def forward(m, x):
        return all_heads(m, m.all(x).unflatten(2, (HEADS, 6)).chunk(3, -1), fault)

    return head_by_head(), Net(forward, all=nn.Linear(4, 3 * WIDTH), out=nn.Linear(WIDTH, 4)), STEPS


@case
def a_linear_for_each_head(fault):
    def forward(m, x):
        heads = [F.scaled_dot_product_attention(*(layer(x) for layer in head)) for head in m.heads]
        return m.out(fault(torch.cat(heads, -1)))

    heads = nn.ModuleList(nn.ModuleList(nn.Linear(4, 2) for _ in "qkv") for _ in range(HEADS))
    return (
        graph(lambda x: L.MultiHeadAttention(HEADS, 2)(x, x), (5, 4)),
        Net(forward, heads=heads, out=nn.Linear(WIDTH, 4)),
        STEPS,
    )


@case
def split_over_a_concatenation(fault):
    model = graph(lambda x: L.Dense(3, "tanh")(L.Concatenate()([L.Dense(5, "tanh")(x), x])), (4,))
    parts = {"first": nn.Linear(4, 5), "a": nn.Linear(5, 3), "b": nn.Linear(4, 3)}
    return model, Net(lambda m, x: (m.b(x) + fault(m.a(m.first(x).tanh()))).tanh(), **parts), ROWS


@case
def joined_over_a_concatenation(fault):
    model = graph(lambda x: L.Dense(3)(x) + L.Dense(3)(L.Dense(5, "tanh")(x)), (4,))
    parts = {"first": nn.Linear(4, 5), "both": nn.Linear(9, 3)}
    return model, Net(lambda m, x: m.both(torch.cat([fault(m.first(x).tanh()), x], 1)), **parts), ROWS


@case
def groups_for_two_convolutions(fault):
    model = graph(lambda x: L.Concatenate()([L.Conv1D(3, 2)(x[..., at : at + 2]) for at in (0, 2)]), (5, 4))
    return model, Net(lambda m, x: fault(m.both(x)), both=nn.Conv1d(4, 6, 2, groups=2)), STEPS


@case
def fused_convolutions_and_norms(fault):
    def keras_side(x):
        return L.Concatenate()([L.BatchNormalization()(L.Conv2D(n, 1, use_bias=False)(x)) for n in (2, 4)])

    parts = {"both": nn.Conv2d(3, 6, 1, bias=False), "norm": nn.BatchNorm2d(6, 1e-3, 0.01)}
    return graph(keras_side, (4, 6, 3)), Net(lambda m, x: fault(m.norm(m.both(x))), **parts), IMAGES


# Stacked weights.


@case
def experts_in_one_einsum_dense(fault):
    def forward(m, x):
        return fault(torch.stack([expert(x[:, at]) for at, expert in enumerate(m.experts)], 1))

    model = chain((5, 4), L.EinsumDense("bei,eio->beo", (5, 3), bias_axes="eo"))
    return model, Net(forward, experts=nn.ModuleList(nn.Linear(4, 3) for _ in range(5))), STEPS


@case
def experts_in_one_parameter(fault):
    model = graph(lambda x: ops.stack([L.Dense(4, "tanh")(x) for _ in range(3)], 1), (4,))

    def forward(m, x):
        return fault(torch.einsum("bi,eio->beo", x, m.w) + m.b).tanh()

    return model, Net(forward, **weights(w=(3, 4, 4), b=(3, 4))), ROWS


@case
def experts_by_bmm(fault):
    model = graph(lambda x: ops.stack([L.Dense(5, "tanh")(x) for _ in range(3)], 1), (4,))

    def forward(m, x):
        return fault(torch.baddbmm(m.b, x.expand(3, -1, -1), m.w)).tanh().transpose(0, 1)

    return model, Net(forward, **weights(w=(3, 4, 5), b=(3, 1, 5))), ROWS


def cross(first, kernels, biases):
    x = first
    for kernel, bias in zip(kernels, biases, strict=True):
        x = first * (x @ kernel) + bias + x
    return x


@case
def rounds_stacked_in_pytorch(fault):
    shapes = {f"{name}{n}": shape for name, shape in (("k", (4, 1)), ("b", (4,))) for n in range(3)}
    layer = Raw(lambda s, x: cross(x, [s.k0, s.k1, s.k2], [s.b0, s.b1, s.b2]), **shapes)
    return chain((4,), layer), Net(lambda m, x: fault(cross(x, m.k, m.b)), **weights(k=(3, 4, 1), b=(3, 4))), ROWS


@case
def rounds_stacked_in_keras(fault):
    layer = Raw(lambda s, x: ops.tanh(ops.tanh(x @ s.k[0] + s.b[0]) @ s.k[1] + s.b[1]), k=(2, 4, 4), b=(2, 4))
    port = Net(lambda m, x: m.b(fault(m.a(x).tanh())).tanh(), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    return chain((4,), layer), port, ROWS


@case
def one_table_for_two_fields(fault):
    model = graph(lambda x: L.Embedding(7, 3)(x[:, 0]) * ops.tanh(L.Embedding(5, 3)(x[:, 1])), (2,), dtype="int32")

    def forward(m, x):
        both = m.table(x + torch.tensor([0, 7]))
        return both[:, 0] * fault(both[:, 1]).tanh()

    return model, Net(forward, table=nn.Embedding(12, 3)), np.stack([IDS, IDS % 5], 1)


@case
def embedding_for_one_hot_dense(fault):
    model = graph(lambda x: L.Dense(2)(L.Dense(3, "tanh")(ops.one_hot(x, 7))), (), dtype="int32")
    return model, Net(lambda m, x: m.b(fault(m.a(x)).tanh()), a=nn.Embedding(7, 3), b=nn.Linear(3, 2)), IDS


@case
def one_hot_linear_for_embedding(fault):
    port = Net(lambda m, x: fault(m.a(F.one_hot(x, 7).float())), a=nn.Linear(7, 3, bias=False))
    return chain((), L.Embedding(7, 3), dtype="int32"), port, IDS


# Channels in another order.


@case
def pixel_shuffle(fault):
    def keras_side(x):
        for _ in range(2):
            x = L.Lambda(lambda t: tf.nn.depth_to_space(t, 2))(L.ReLU()(L.BatchNormalization()(L.Conv2D(12, 1)(x))))
        return L.Conv2D(2, 3)(x)

    def block():
        return nn.Sequential(nn.Conv2d(3, 12, 1), nn.BatchNorm2d(12, 1e-3, 0.01), nn.ReLU(), nn.PixelShuffle(2))

    port = Net(lambda m, x: m.c(fault(m.b(m.a(x)))), a=block(), b=block(), c=nn.Conv2d(3, 2, 3))
    return graph(keras_side, (4, 6, 3)), port, IMAGES


@case
def slopes_before_a_pixel_shuffle(fault):
    layers = L.Conv2D(8, 1), L.PReLU(shared_axes=[1, 2]), L.Lambda(lambda t: tf.nn.depth_to_space(t, 2))
    port = Net(lambda m, x: F.pixel_shuffle(fault(m.slopes(m.a(x))), 2), a=nn.Conv2d(3, 8, 1), slopes=nn.PReLU(8))
    return chain((4, 6, 3), *layers), port, IMAGES


@case
def pixel_unshuffle(fault):
    model = chain((4, 6, 3), L.Lambda(lambda t: tf.nn.space_to_depth(t, 2)), L.Conv2D(5, 2))
    return model, Net(lambda m, x: fault(m.a(F.pixel_unshuffle(x, 2))), a=nn.Conv2d(12, 5, 2)), IMAGES


@case
def unfold(fault):
    def keras_side(x):
        patches = ops.reshape(ops.image.extract_patches(L.Conv2D(3, 1)(x), 2), (-1, 6, 12))
        return L.Dense(5)(L.LayerNormalization()(patches))

    parts = {"a": nn.Conv2d(3, 3, 1), "n": nn.LayerNorm(12, 1e-3), "b": nn.Linear(12, 5)}
    port = Net(lambda m, x: m.b(fault(m.n(F.unfold(m.a(x), 2, stride=2).transpose(1, 2)))), **parts)
    return graph(keras_side, (4, 6, 3)), port, IMAGES


@case
def outer_product(fault):
    outer = L.Lambda(lambda pair: ops.reshape(pair[0][:, :, None] * pair[1][:, None], (-1, 12)))
    model = graph(lambda x: L.Dense(2)(outer([L.Dense(3)(x), x])), (4,))

    def forward(m, x):
        return m.b(fault(torch.einsum("bi,bj->bji", m.a(x), x)).flatten(1))

    return model, Net(forward, a=nn.Linear(4, 3), b=nn.Linear(12, 2)), ROWS


# Weights that pass through code.


def normed(fault, wrap):
    layer = Raw(lambda s, x: x @ (s.g * s.v / ops.norm(s.v, axis=0)) + s.b, v=(4, 4), g=(4,), b=(4,))
    return chain((4,), layer), Net(lambda m, x: fault(m.a(x)), a=wrap(nn.Linear(4, 4))), ROWS


@case
def weight_norm(fault):
    return normed(fault, nn.utils.parametrizations.weight_norm)


@case
def weight_norm_by_a_hook(fault):
    return normed(fault, nn.utils.weight_norm)


@case
def spectral_norm(fault):
    layer = Raw(lambda s, x: x @ (s.w / ops.sum(s.v * ops.matmul(s.w, s.u))) + s.b, w=(4, 3), b=(3,))
    for name, size in ("u", 3), ("v", 4):
        setattr(layer, name, layer.add_weight(shape=(size,), initializer="random_normal", trainable=False, name=name))
    port = Net(lambda m, x: fault(m.a(x)), a=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)))
    return chain((4,), layer), port, ROWS


@case
def lora_merged_in_keras(fault):
    model = chain((4,), L.Dense(3))
    model.layers[0].enable_lora(2)
    parts = {"base": nn.Linear(4, 3), "a": nn.Linear(4, 2, bias=False), "b": nn.Linear(2, 3, bias=False)}
    parts["base"].weight.requires_grad_(False)
    return model, Net(lambda m, x: m.base(x) + fault(m.b(m.a(x))), **parts), ROWS


@case
def lora_merged_in_pytorch(fault):
    model = graph(lambda x: L.Dense(3)(x) + L.Dense(3, use_bias=False)(L.Dense(2, use_bias=False)(x)), (4,))
    parts = weights(w=(3, 4), bias=(3,), a=(2, 4), b=(3, 2))
    return model, Net(lambda m, x: F.linear(x, m.w + fault(m.b @ m.a), m.bias), **parts), ROWS


@case
def kernels_merged_in_the_call(fault):
    def forward(m, x):
        a, b = F.linear(x, torch.cat([m.a.weight, m.b.weight]), torch.cat([m.a.bias, m.b.bias])).chunk(2, -1)
        return fault(a) * b.tanh()

    model = graph(lambda x: L.Dense(4, "tanh")(x) * L.Dense(4)(x), (4,))
    return model, Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), ROWS


@case
def table_that_a_parent_hands_on(fault):
    class Block(L.Layer):
        def __init__(self):
            super().__init__()
            self.project = L.Dense(4)

        def call(self, x, table):
            return ops.tanh(x * self.project(table[None, :5]))

    layer = Raw(lambda s, x: s.blocks[1](s.blocks[0](x, table=s.table), table=s.table), table=(6, 4))
    layer.blocks = [Block(), Block()]

    def forward(m, x):
        return (fault((x * m.a(m.table[:5])).tanh()) * m.b(m.table[:5])).tanh()

    return chain((5, 4), layer), Net(forward, table=torch.randn(6, 4), a=nn.Linear(4, 4), b=nn.Linear(4, 4)), STEPS


@case
def integer_index(fault):
    layer = Raw(lambda s, x: x + ops.take(s.table, s.index), table=(7,))
    layer.index = layer.add_weight(shape=(1, 4), dtype="int32", initializer="zeros", trainable=False)
    layer.index.assign([[6, 0, 3, 3]])
    port = Net(
        lambda m, x: x + fault(m.table[m.index]), table=torch.randn(7), index=nn.Buffer(torch.tensor([6, 0, 3, 3]))
    )
    return chain((4,), layer), port, ROWS


@case
def constant_as_a_frozen_parameter(fault):
    mask = np.tril(np.ones((4, 4), "float32"))
    layer = Raw(lambda s, x: ops.tanh(x @ (s.a * mask)) @ mask @ s.b, a=(4, 4), b=(4, 4))
    parts = {"mask": nn.Parameter(torch.tensor(mask), requires_grad=False), **weights(a=(4, 4), b=(4, 4))}
    return chain((4,), layer), Net(lambda m, x: fault(x @ (m.a * m.mask)).tanh() @ m.mask @ m.b, **parts), ROWS


@case
def computed_table(fault):
    table = np.sin(np.arange(300)[:, None] / 100 ** (np.arange(4) / 7)).astype("float32")
    rounded = (torch.arange(300)[:, None] * torch.exp(torch.arange(4) * (-np.log(100) / 7))).sin()
    port = Net(lambda m, x: m.a(x + fault(m.table)), table=nn.Buffer(rounded), a=nn.Linear(4, 2))
    return graph(lambda x: L.Dense(2)(x + table), (300, 4)), port, data(2, 300, 4)


# Cells.


def looped(cells, x):
    states = [None] * len(cells)
    for step in x.unbind(1):
        for index, cell in enumerate(cells):
            states[index] = cell(step, states[index])
            step = states[index][0] if isinstance(cell, nn.LSTMCell) else states[index]
    return step


@case
def stacked_cells_for_a_stacked_module(fault):
    port = Net(lambda m, x: fault(m.rnn(x)[0]), rnn=nn.LSTM(4, 3, 2, batch_first=True))
    return chain((5, 4), L.RNN([L.LSTMCell(3), L.LSTMCell(3)], return_sequences=True)), port, STEPS


@case
def stacked_cells_for_a_loop(fault):
    port = Net(lambda m, x: fault(looped(m.cells, x)), cells=nn.ModuleList([nn.GRUCell(4, 3), nn.LSTMCell(3, 2)]))
    return chain((5, 4), L.RNN([L.GRUCell(3), L.LSTMCell(2)])), port, STEPS


@case
def stock_cell_in_a_loop(fault):
    def loop(layer, x):
        states = [ops.zeros((ops.shape(x)[0], 3))]
        for turn in range(5):
            output, states = layer.cell(x[:, turn], states)
        return output

    layer = Raw(loop)
    layer.cell = L.GRUCell(3)
    return chain((5, 4), layer), Net(lambda m, x: fault(looped([m.cell], x)), cell=nn.GRUCell(4, 3)), STEPS


def custom_cell(library, fault):
    class Cell(library.layers.Layer):
        state_size = 3

        def build(self, shape):
            self.w, self.u = self.add_weight(shape=(4, 3), name="w"), self.add_weight(shape=(3, 3), name="u")
            self.leak, self.rest = (self.add_weight(shape=(3,), name=name) for name in ("leak", "rest"))

        def call(self, x, states):
            state = self.leak * self.rest + tf.tanh(x @ self.w + states[0] @ self.u) / (1 + tf.nn.softplus(self.leak))
            return state, [state]

    def forward(m, x):
        state = x.new_zeros(len(x), 3)
        for step in x.unbind(1):
            state = fault(m.u(state) + m.w(step)).tanh() / (F.softplus(m.leak) + 1) + m.rest * m.leak
        return state

    parts = {"w": nn.Linear(4, 3, bias=False), "u": nn.Linear(3, 3, bias=False), **weights(rest=(3,), leak=(3,))}
    return library.Sequential([library.Input((5, 4)), library.layers.RNN(Cell())]), Net(forward, **parts), STEPS


@case
def custom_cell_in_keras_3(fault):
    return custom_cell(keras, fault)


@case
def custom_cell_in_keras_2(fault):
    return custom_cell(tf_keras, fault)


def in_rnn(function, **shapes):
    """A custom cell of three units, from its function of (cell, input, state)."""

    class Cell(Raw):
        state_size = 3

        def call(self, x, states):
            return (state := function(self, x, states[0])), [state]

    return chain((5, 4), L.RNN(Cell(None, **shapes)))


@case
def custom_cell_for_a_stock_one(fault):
    def gru(s, x, state):
        (z, r, n), (hz, hr, hn) = ops.split(x @ s.w + s.b, 3, -1), ops.split(state @ s.u + s.c, 3, -1)
        return ops.sigmoid(z + hz) * state + ops.sigmoid(-z - hz) * ops.tanh(n + ops.sigmoid(r + hr) * hn)

    port = Net(lambda m, x: fault(looped([m.cell], x)), cell=nn.GRUCell(4, 3))
    return in_rnn(gru, w=(4, 9), u=(3, 9), b=(9,), c=(9,)), port, STEPS


@case
def bare_weights_that_meet_the_first_state(fault):
    def step(s, x, state, sigmoid):
        active = (s.gain * sigmoid(s.slope * (state[..., None] - s.middle)))[:, 0]
        return (s.keep * state + s.leak * s.rest + active + x @ s.w) / (2 + s.leak * s.leak)

    def forward(m, x):
        state = torch.zeros(len(x), 3)
        for row in x.unbind(1):
            state = fault(step(m, row, state, torch.sigmoid))
        return state

    shapes = dict.fromkeys(("gain", "slope", "middle"), (3, 3)) | dict.fromkeys(("keep", "leak", "rest"), (3,))
    model = in_rnn(lambda s, x, state: step(s, x, state, ops.sigmoid), w=(4, 3), **shapes)
    return model, Net(forward, **weights(w=(4, 3), **shapes)), STEPS


# Code that the tracer cannot look into.


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(context, gradient):
        return gradient * (1 - context.saved_tensors[0] ** 2)


def around(function, fault):
    port = Net(lambda m, x: m.b(fault(function(m.a(x)))), a=nn.Linear(4, 3), b=nn.Linear(3, 2))
    return chain((4,), L.Dense(3, "tanh"), L.Dense(2)), port, ROWS


@case
def function_under_an_alias(fault):
    return around(Tanh.apply, fault)


def tanh(x):
    return x.tanh()


@case
def scripted_function(fault):
    return around(torch.jit.script(tanh), fault)


@case
def bare_weights_of_one_shape(fault):
    def keras_side(s, x):
        return ops.softmax((x @ s.q) @ ops.swapaxes(x @ s.k, 1, 2)) @ (x @ s.v) + x @ s.r

    def forward(m, x):
        return x @ m.r + fault((x @ m.k) @ (x @ m.q).mT).mT.softmax(-1) @ (x @ m.v)

    shapes = dict.fromkeys("qkvr", (4, 4))
    return chain((5, 4), Raw(keras_side, **shapes)), Net(forward, **weights(**shapes)), STEPS
