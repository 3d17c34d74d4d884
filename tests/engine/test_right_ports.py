"""Ports that are right, written the many ways that people write them. None may raise an alarm."""

import math

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers as L
from keras import ops
from torch import nn

from tests.engine.building import Net, assert_right, chain, data, graph, padded_ids

CASES = []


def case(build):
    CASES.append(build)
    return build


@case
def bare_parameters():
    port = Net(
        lambda m, x: torch.addmm(m.c, torch.tanh(x @ m.w + m.b), m.v),
        v=torch.ones(4, 4),
        w=torch.eye(4),
        b=torch.ones(4),
        c=torch.zeros(4),
    )
    return chain((4,), L.Dense(4, "tanh"), L.Dense(4)), port, data(5, 4)


@case
def transposed_matmul_and_einsum():
    port = Net(
        lambda m, x: torch.einsum("bi,oi->bo", (x @ m.w.T).relu(), m.v) + m.b,
        w=torch.randn(4, 4),
        v=torch.randn(4, 4),
        b=torch.ones(4),
    )
    return chain((4,), L.Dense(4, "relu", use_bias=False), L.Dense(4)), port, data(5, 4)


@case
def writes_through_views():
    def forward(m, x):
        h = m.a(x)
        h[:, :3].relu_()
        out = torch.zeros(len(x), 6)
        out[:, 3:] = h[:, :3]
        out[:, :3] += h[:, 3:]
        return m.b(out)

    def build(x):
        h = L.Dense(6)(x)
        return L.Dense(2)(ops.concatenate([h[:, 3:], ops.relu(h[:, :3])], axis=1))

    return graph(build, (4,)), Net(forward, a=nn.Linear(4, 6), b=nn.Linear(6, 2)), data(5, 4)


@case
def lazy_modules():
    port = nn.Sequential(nn.LazyConv1d(4, 3), nn.LazyBatchNorm1d(eps=1e-3), nn.Flatten(), nn.LazyLinear(2))
    return chain((7, 3), L.Conv1D(4, 3), L.BatchNormalization(), L.Flatten(), L.Dense(2)), port.train(), data(5, 7, 3)


@case
def gated_branches_called_the_other_way():
    model = graph(lambda x: L.Dense(3)(L.Multiply()([L.Dense(6, "silu")(x), L.Dense(6)(x)])), (4,))
    return (
        model,
        Net(lambda m, x: m.c(m.up(x) * F.silu(m.gate(x))), up=nn.Linear(4, 6), gate=nn.Linear(4, 6), c=nn.Linear(6, 3)),
        data(5, 4),
    )


@case
def added_branches_that_only_a_cap_tells_apart():
    model = graph(lambda x: L.Dense(8, "relu")(x) + L.Dense(8, "relu6")(x), (4,))
    return (
        model,
        Net(lambda m, x: F.relu6(m.b(x)) + m.a(x).clamp(min=0), a=nn.Linear(4, 8), b=nn.Linear(4, 8)),
        data(5, 4),
    )


@case
def fused_gate_in_torch():
    def forward(m, x):
        up, gate = m.both(x).chunk(2, -1)
        return m.c(F.silu(gate) * up)

    model = graph(lambda x: L.Dense(3)(L.Dense(6, "silu")(x) * L.Dense(6)(x)), (4,))
    return model, Net(forward, both=nn.Linear(4, 12), c=nn.Linear(6, 3)), data(5, 4)


@case
def fused_gate_in_keras():
    def build(x):
        gate, up = ops.split(L.Dense(12)(x), 2, axis=-1)
        return L.Dense(3)(ops.silu(gate) * up)

    port = Net(
        lambda m, x: m.c(m.up(x) * F.silu(m.gate(x))), up=nn.Linear(4, 6), gate=nn.Linear(4, 6), c=nn.Linear(6, 3)
    )
    return graph(build, (4,)), port, data(5, 4)


@case
def shared_layer():
    shared = L.Dense(5, "tanh")
    model = graph(lambda a, b: L.Dense(1)(L.Subtract()([shared(a), shared(b)])), (4,), (4,))
    port = Net(lambda m, a, b: m.o(m.s(a).tanh() - m.s(b).tanh()), s=nn.Linear(4, 5), o=nn.Linear(5, 1))
    return model, port, [data(5, 4), data(5, 4, seed=1)]


@case
def subclassed_with_raw_code_and_weights():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.last, self.norm, self.first = L.Dense(4), L.LayerNormalization(), L.Dense(4)
            self.gain = self.add_weight(shape=(4,), initializer="ones")
            self.mix = self.add_weight(shape=(4, 4))

        def call(self, x):
            return self.last(ops.matmul(x + self.gain * ops.tanh(self.first(self.norm(x))), self.mix))

    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "mix": nn.Linear(4, 4, bias=False), "n": nn.LayerNorm(4, 1e-3)}
    return (
        Model(),
        Net(lambda m, x: m.b(m.mix(x + m.a(m.n(x)).tanh() * m.gain)), gain=torch.ones(4), **parts),
        data(5, 4),
    )


@case
def adapted_normalization_with_a_deviation_buffer():
    norm = L.Normalization()
    norm.adapt(data(50, 4) * 3 + 10)
    port = Net(
        lambda m, x: m.a((x - m.mean) / m.std),
        a=nn.Linear(4, 2),
        mean=nn.Buffer(torch.zeros(4)),
        std=nn.Buffer(torch.ones(4)),
    )
    return chain((4,), norm, L.Dense(2)), port


@case
def frozen_batch_norm_written_by_hand():
    def forward(m, x):
        scale = m.weight * (m.running_var + 1e-3).rsqrt()
        return m.a(x) * scale + (m.bias - m.running_mean * scale)

    buffers = {name: nn.Buffer(torch.ones(3)) for name in ("weight", "bias", "running_mean", "running_var")}
    return (
        chain((4,), L.Dense(3), L.BatchNormalization(trainable=False)),
        Net(forward, a=nn.Linear(4, 3), **buffers),
        data(5, 4),
    )


@case
def rms_norm_that_casts():
    def forward(m, x):
        h = m.a(x).float()
        return m.w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)

    return chain((4,), L.Dense(8), L.RMSNormalization()), Net(forward, a=nn.Linear(4, 8), w=torch.ones(8)), data(5, 4)


@case
def prelu_and_einsum_dense():
    model = chain(
        (3, 4), L.EinsumDense("abc,cde->abde", (3, 2, 5), bias_axes="de"), L.Reshape((3, 10)), L.PReLU(shared_axes=[1])
    )
    return model, Net(lambda m, x: m.p(m.a(x).mT).mT, a=nn.Linear(4, 10), p=nn.PReLU(10)), data(5, 3, 4)


@case
def scale_applied_before_the_layer():
    model = chain((4,), L.Dense(5, use_bias=False), L.Rescaling(0.5), L.Dense(2, "tanh"))
    return (
        model,
        Net(lambda m, x: m.b(m.a(x * 0.5)).tanh(), a=nn.Linear(4, 5, bias=False), b=nn.Linear(5, 2)),
        data(5, 4),
    )


@case
def cap_written_in_two_steps():
    port = Net(lambda m, x: m.b(m.a(x).relu().clamp(max=6)), a=nn.Linear(4, 5), b=nn.Linear(5, 2))
    return chain((4,), L.Dense(5, "relu6"), L.Dense(2)), port, data(5, 4)


@case
def pooling_before_the_activation_and_padding_inside():
    model = chain(
        (8, 8, 2),
        L.ZeroPadding2D(1),
        L.Conv2D(4, 3, activation="relu"),
        L.MaxPooling2D(),
        L.Flatten(),
        L.Dropout(0.1),
        L.BatchNormalization(),
        L.Dense(3),
    )
    port = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.BatchNorm1d(64, 1e-3),
        nn.Linear(64, 3),
    )
    return model, port, data(3, 8, 8, 2)


@case
def every_axis_the_same_size():
    model = chain((4, 4, 4), L.Conv2D(4, 3, padding="same"), L.GroupNormalization(2), L.Flatten(), L.Dense(4))
    return (
        model,
        nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4, 1e-3), nn.Flatten(), nn.Linear(64, 4)),
        data(4, 4, 4, 4),
    )


@case
def flattened_image_joined_with_features():
    model = graph(lambda a, b: L.Dense(2)(L.Concatenate()([L.Flatten()(L.Conv2D(3, 2)(a)), b])), (4, 5, 2), (3,))
    port = Net(lambda m, a, b: m.o(torch.cat([m.c(a).flatten(1), b], 1)), c=nn.Conv2d(2, 3, 2), o=nn.Linear(39, 2))
    return model, port, [data(3, 4, 5, 2), data(3, 3)]


@case
def decoder_that_reshapes_channels_first():
    model = chain(
        (3,), L.Dense(24), L.BatchNormalization(), L.ReLU(), L.Reshape((2, 3, 4)), L.Conv2DTranspose(2, 4, 2, "same")
    )
    port = nn.Sequential(
        nn.Linear(3, 24),
        nn.BatchNorm1d(24, 1e-3),
        nn.ReLU(),
        nn.Unflatten(1, (4, 2, 3)),
        nn.ConvTranspose2d(4, 2, 4, 2, 1),
    )
    return model, port, data(5, 3)


@case
def cropped_transposed_convolution():
    port = Net(lambda m, x: m.c(x)[..., :-1].relu(), c=nn.ConvTranspose1d(3, 3, 3, 2))
    return chain((5, 3), L.Conv1DTranspose(3, 3, 2, "same", activation="relu")), port, data(2, 5, 3)


@case
def separable_depthwise_and_grouped():
    model = chain(
        (7, 8, 2),
        L.SeparableConv2D(4, 3, depth_multiplier=2),
        L.DepthwiseConv2D(2, depth_multiplier=2),
        L.Conv2D(6, 2, groups=2),
    )
    port = nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=2, bias=False),
        nn.Conv2d(4, 4, 1),
        nn.Conv2d(4, 8, 2, groups=4),
        nn.Conv2d(8, 6, 2, groups=2),
    )
    return model, port, data(2, 7, 8, 2)


@case
def bias_folded_into_batch_norm():
    model = chain(
        (6, 2), L.Conv1D(3, 2), L.BatchNormalization(), L.ReLU(), L.Conv1D(3, 2, use_bias=False), L.BatchNormalization()
    )
    port = nn.Sequential(
        nn.Conv1d(2, 3, 2, bias=False), nn.BatchNorm1d(3, 1e-3), nn.ReLU(), nn.Conv1d(3, 3, 2), nn.BatchNorm1d(3, 1e-3)
    )
    return model, port, data(2, 6, 2)


@case
def squeeze_and_excite_with_pointwise_convolutions():
    def build(x):
        h = L.Conv2D(4, 2)(x)
        return L.GlobalMaxPooling2D()(h * L.Reshape((1, 1, 4))(L.Dense(4, "sigmoid")(L.GlobalAveragePooling2D()(h))))

    def forward(m, x):
        h = m.c(x)
        return (h * m.g(h.mean((2, 3), keepdim=True)).sigmoid()).amax((2, 3))

    return graph(build, (5, 6, 2)), Net(forward, c=nn.Conv2d(2, 4, 2), g=nn.Conv2d(4, 4, 1)), data(3, 5, 6, 2)


@case
def ties_in_a_three_dimensional_maximum():
    model = chain((4, 5, 4, 2), L.Conv3D(2, 1), L.MaxPooling3D(3, 1, "same"), L.Conv3D(2, 1), L.MaxPooling3D(2))
    return model, nn.Sequential(nn.Conv3d(2, 2, 1), nn.MaxPool3d(3, 1, 1), nn.Conv3d(2, 2, 1), nn.MaxPool3d(2))


@case
def a_sentence_taken_for_an_image():
    model = chain((6,), L.Embedding(11, 4), L.Conv1D(3, 2, activation="relu"), L.GlobalMaxPooling1D(), dtype="int32")
    return (
        model,
        Net(lambda m, x: m.c(m.e(x)[:, None]).relu().amax((2, 3)), e=nn.Embedding(11, 4), c=nn.Conv2d(1, 3, (2, 4))),
        padded_ids(),
    )


@case
def a_tagger_whose_padding_row_is_not_trained():
    model = chain((6,), L.Embedding(11, 4, mask_zero=True), L.Dense(3), dtype="int32")
    return model, nn.Sequential(nn.Embedding(11, 4, padding_idx=0), nn.Linear(4, 3)), padded_ids()


@case
def formulas_that_overflow_only_on_a_probe():
    port = Net(
        lambda m, x: (e := m.b(m.a(x).exp().log1p()).exp()) / e.sum(1, keepdim=True),
        a=nn.Linear(4, 8),
        b=nn.Linear(8, 5),
    )
    return chain((4,), L.Dense(8, "softplus"), L.Dense(5, "softmax")), port, data(16, 4)


@case
def convolution_into_a_recurrent_layer():
    model = chain((5, 4, 2), L.Conv2D(3, 2), L.Reshape((4, 9)), L.GRU(4, dropout=0.1), L.Dense(2))
    port = Net(
        lambda m, x: m.o(m.r(m.c(x).permute(2, 0, 1, 3).flatten(2))[0][-1]),
        c=nn.Conv2d(2, 3, 2),
        r=nn.GRU(9, 4),
        o=nn.Linear(4, 2),
    )
    return model, port, data(3, 5, 4, 2)


@case
def stacked_bidirectional_layers():
    model = chain((4, 3), L.Bidirectional(L.GRU(3, return_sequences=True)), L.Bidirectional(L.GRU(3)), L.Dense(2))
    port = Net(
        lambda m, x: m.o(torch.cat(list(m.r(x)[1][-2:]), 1)),
        r=nn.GRU(3, 3, 2, batch_first=True, bidirectional=True, dropout=0.1),
        o=nn.Linear(6, 2),
    )
    return model, port, data(4, 4, 3)


@case
def cell_in_a_loop_and_time_distributed():
    def forward(m, x):
        state, outputs = None, []
        for frame in x.unbind(1):
            state = m.cell(frame, state)
            outputs.append(m.o(state[0]).tanh())
        return torch.stack(outputs, 1)

    model = chain((4, 3), L.LSTM(3, return_sequences=True), L.TimeDistributed(L.Dense(2, "tanh")))
    return model, Net(forward, cell=nn.LSTMCell(3, 3), o=nn.Linear(3, 2)), data(5, 4, 3)


@case
def lstm_written_with_one_linear_layer():
    def forward(m, x):
        h = c = x.new_zeros(len(x), 3)
        for frame in x.unbind(1):
            i, f, o, g = m.gates(torch.cat([frame, h], 1)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return m.o(h)

    return chain((4, 2), L.LSTM(3), L.Dense(2)), Net(forward, gates=nn.Linear(5, 12), o=nn.Linear(3, 2)), data(5, 4, 2)


@case
def gru_written_with_a_layer_for_each_gate():
    def forward(m, x):
        h = x.new_zeros(len(x), 3)
        for frame in x.unbind(1):
            r, z = (m.wr(frame) + m.ur(h)).sigmoid(), (m.wz(frame) + m.uz(h)).sigmoid()
            h = z * h + (1 - z) * (m.wh(frame) + m.uh(r * h)).tanh()
        return m.o(h)

    parts = {f"w{gate}": nn.Linear(2, 3) for gate in "zrh"} | {
        f"u{gate}": nn.Linear(3, 3, bias=False) for gate in "zrh"
    }
    return (
        chain((4, 2), L.GRU(3, reset_after=False), L.Dense(3)),
        Net(forward, o=nn.Linear(3, 3), **parts),
        data(5, 4, 2),
    )


@case
def encoder_and_decoder_share_a_state():
    def build(a, b):
        _, h, c = L.LSTM(3, return_state=True)(a)
        return L.Dense(2)(L.LSTM(3, return_sequences=True)(b, initial_state=[h, c]))

    port = Net(
        lambda m, a, b: m.o(m.d(b, m.e(a)[1])[0]),
        d=nn.LSTM(2, 3, batch_first=True),
        e=nn.LSTM(2, 3, batch_first=True),
        o=nn.Linear(3, 2),
    )
    return graph(build, (4, 2), (4, 2)), port, [data(5, 4, 2), data(5, 4, 2, seed=1)]


@case
def stock_transformer_layer():
    def build(x):
        h = L.LayerNormalization(epsilon=1e-5)(x + L.MultiHeadAttention(2, 4)(x, x))
        return L.LayerNormalization(epsilon=1e-5)(h + L.Dense(8)(L.Dense(24, "relu")(h)))

    return graph(build, (5, 8)), nn.TransformerEncoderLayer(8, 2, 24, batch_first=True), data(5, 5, 8)


@case
def cross_attention():
    model = graph(lambda a, b: L.MultiHeadAttention(2, 4)(a, b), (3, 8), (5, 8))
    return (
        model,
        Net(lambda m, a, b: m.a(a, b, b)[0], a=nn.MultiheadAttention(8, 2, batch_first=True)),
        [data(2, 3, 8), data(2, 5, 8, seed=1)],
    )


@case
def causal_attention_with_heads_interleaved():
    def forward(m, x):
        v, q, k = m.qkv(x).view(len(x), 5, 2, 12).transpose(1, 2).chunk(3, -1)
        scores = (q / 2 @ k.mT).masked_fill(m.mask == 0, -math.inf)
        return m.o((scores.softmax(-1) @ v).transpose(1, 2).reshape(len(x), 5, 8))

    model = graph(lambda x: L.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True), (5, 8))
    return (
        model,
        Net(forward, qkv=nn.Linear(8, 24), o=nn.Linear(8, 8), mask=nn.Buffer(torch.ones(5, 5).tril())),
        data(3, 5, 8),
    )


@case
def padded_positions_differ_until_the_masked_average():
    def build(ids):
        h, real = L.Embedding(11, 4)(ids), ids != 0
        for _ in range(3):
            attended = L.MultiHeadAttention(2, 2)(h, h, query_mask=real, value_mask=real)
            h = L.Dense(4, "tanh")(L.LayerNormalization()(h + attended))
        return L.GlobalAveragePooling1D()(h, mask=real)

    def forward(m, ids):
        h, real = m.e(ids), ids != 0
        for attend, norm, dense in m.blocks:
            h = dense(norm(h + attend(h, h, h, key_padding_mask=~real)[0])).tanh()
        return (h * real[..., None]).sum(1) / real.sum(1, keepdim=True)

    blocks = [
        nn.ModuleList([nn.MultiheadAttention(4, 2, batch_first=True), nn.LayerNorm(4, 1e-3), nn.Linear(4, 4)])
        for _ in range(3)
    ]
    return (
        graph(build, (6,), dtype="int32"),
        Net(forward, e=nn.Embedding(11, 4), blocks=nn.ModuleList(blocks)),
        padded_ids(),
    )


@case
def tied_embedding_with_learned_positions():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.tokens, self.places, self.mix = L.Embedding(11, 4), L.Embedding(6, 4), L.Dense(4, "gelu")

        def call(self, ids):
            h = self.mix(self.places(ops.arange(6)) + self.tokens(ids) * 2)
            return ops.matmul(h, ops.transpose(self.tokens.embeddings))

    port = Net(
        lambda m, ids: m.head(F.gelu(m.mix(m.e(ids) * 2 + m.places))),
        e=nn.Embedding(11, 4),
        head=nn.Linear(4, 11, bias=False),
        mix=nn.Linear(4, 4),
        places=torch.ones(1, 6, 4),
    )
    port.head.weight = port.e.weight
    return Model(), port, padded_ids()


@case
def class_token_and_patches():
    class Token(L.Layer):
        def build(self, shape):
            self.token = self.add_weight(shape=(1, 1, 5))

        def call(self, x):
            return ops.concatenate([ops.tile(self.token, [ops.shape(x)[0], 1, 1]), x], axis=1)

    model = chain(
        (4, 6, 2),
        L.Lambda(lambda x: ops.image.extract_patches(x, 2)),
        L.Reshape((6, 8)),
        L.Dense(5),
        Token(),
        L.Dense(3),
    )
    port = Net(
        lambda m, x: m.o(torch.cat([m.token.expand(len(x), -1, -1), m.c(x).flatten(2).mT], 1)),
        c=nn.Conv2d(2, 5, 2, 2),
        token=torch.ones(1, 1, 5),
        o=nn.Linear(5, 3),
    )
    return model, port, data(3, 4, 6, 2)


@case
def ids_given_as_floats_and_made_up():
    return chain((6,), L.Embedding(11, 4), L.GlobalMaxPooling1D(), L.Dense(2)), Net(
        lambda m, x: m.o(m.e(x).max(1)[0]), e=nn.Embedding(11, 4), o=nn.Linear(4, 2)
    )


@case
def dict_outputs():
    model = graph(lambda x: {"b": L.Dense(2)(x), "a": L.Dense(2)(x)}, (4,))
    return model, Net(lambda m, x: {"a": m.a(x), "b": m.b(x)}, a=nn.Linear(4, 2), b=nn.Linear(4, 2)), data(5, 4)


@case
def sampling_noise():
    model = graph(
        lambda x: L.Dense(2)(
            L.Lambda(lambda t: t[0] + ops.exp(t[1] / 2) * keras.random.normal(ops.shape(t[0]), seed=1), (3,))(
                [L.Dense(3)(x), L.Dense(3)(x)]
            )
        ),
        (4,),
    )
    return model, Net(
        lambda m, x: m.o(torch.randn(len(x), 3) * (m.s(x) / 2).exp() + m.m(x)),
        m=nn.Linear(4, 3),
        s=nn.Linear(4, 3),
        o=nn.Linear(3, 2),
    )


@case
def custom_autograd_and_checkpointing():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, gradient):
            return gradient * 3 * context.saved_tensors[0] ** 2

    port = Net(
        lambda m, x: torch.utils.checkpoint.checkpoint(m.b, Cube.apply(m.a(x)), use_reentrant=True),
        a=nn.Linear(4, 5),
        b=nn.Linear(5, 2),
    )
    return chain((4,), L.Dense(5, lambda x: x**3), L.Dense(2)), port, data(5, 4)


@case
def positions_computed_ahead():
    angles = np.arange(40)[:, None] / 100 ** (np.arange(4) / 4)
    table = torch.sin(torch.arange(40.0)[:, None] * torch.exp(-math.log(100) * torch.arange(4) / 4))
    model = chain((40, 3), L.Dense(4), L.Lambda(lambda x: x + np.sin(angles).astype("float32")), L.Dense(2))
    return (
        model,
        Net(lambda m, x: m.b(m.a(x) + m.table), a=nn.Linear(3, 4), b=nn.Linear(4, 2), table=nn.Buffer(table)),
        data(3, 40, 3),
    )


@case
def nested_models_over_time():
    inner = chain((5, 2), L.Conv1D(3, 2, activation="relu"), L.Flatten(), L.Dense(4))
    model = chain((3, 5, 2), L.TimeDistributed(inner), L.SimpleRNN(2))
    port = Net(
        lambda m, x: m.r(m.d(m.c(x.flatten(0, 1).mT).relu().mT.flatten(1)).view(len(x), 3, 4))[1][0],
        c=nn.Conv1d(2, 3, 2),
        d=nn.Linear(12, 4),
        r=nn.RNN(4, 2, batch_first=True),
    )
    return model, port, data(2, 3, 5, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", CASES, ids=lambda build: build.__name__)
def test_a_right_port_matches_and_copies(build):
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    assert_right(*build())
