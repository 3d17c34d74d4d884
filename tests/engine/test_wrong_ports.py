"""Faults that are hard to place: each must be named once, at its layer, and nothing else with it."""

import keras
import pytest
import torch
import torch.nn.functional as F
from keras import layers as L
from torch import nn

import parity
from tests.engine.building import Net, chain, data, found, graph, padded_ids

S = nn.Sequential
CASES = []


def case(*expected):
    return lambda build: CASES.append(pytest.param(build, list(expected), id=build.__name__))


def two_layers(between, activation=None, **parts):
    model = chain((4,), L.Dense(6, activation, name="a"), L.Dense(3, name="b"))
    return model, Net(lambda m, x: m.b(between(m.a(x))), a=nn.Linear(4, 6), b=nn.Linear(6, 3), **parts)


@case(("missing-activation", "a"), ("missing-bias", "b"), ("norm-epsilon", "n"), ("activation-slope", "r"))
def several_faults_in_a_row():
    model = chain(
        (4,), L.Dense(6, "relu", name="a"), L.Dense(5, name="b"), L.LayerNormalization(name="n"), L.LeakyReLU(name="r")
    )
    return model, S(nn.Linear(4, 6), nn.Linear(6, 5, bias=False), nn.LayerNorm(5), nn.LeakyReLU(0.2))


@case(("activation-cap", "a"))
def a_far_cap_in_torch():
    return two_layers(lambda h: h.clamp(0, 50), "relu")


@case(("activation-cap", "a"))
def a_missing_cap():
    return two_layers(F.relu, "relu6")


@case(("missing-activation", "c"))
def a_relu_that_a_maximum_hides():
    model = chain((200, 4), L.Conv1D(2, 3, activation="relu", name="c"), L.GlobalMaxPooling1D(), L.Dense(2))
    return model, Net(lambda m, x: m.o(m.c(x).amax(-1)), c=nn.Conv1d(4, 2, 3), o=nn.Linear(2, 2))


@case(("missing-activation", "r"))
def a_relu_that_the_middle_probe_does_not_need():
    model = chain((4,), L.Dense(4), L.Rescaling(1.0, 8.0), L.ReLU(name="r"), L.Dense(2))
    return model, Net(lambda m, x: m.b(m.a(x) + 8), a=nn.Linear(4, 4), b=nn.Linear(4, 2))


@case(("activation-axis", "a"))
def softmax_over_the_batch():
    return two_layers(lambda h: h.softmax(0), "softmax")


@case(("different-operation", "a"))
def something_unknown():
    return two_layers(lambda h: h * h.cos(), "relu")


@case(("dropout-in-evaluation", "a"), ("activation-approximation", "a"))
def dropout_cannot_raise_the_floor():
    return two_layers(lambda h: F.dropout(F.gelu(h, approximate="tanh")), "gelu")


@case(("precision", "a"), ("activation-approximation", "a"))
def a_low_cast_cannot_raise_the_floor():
    return two_layers(lambda h: F.gelu(h.bfloat16(), approximate="tanh").float(), "gelu")


@case(("norm-epsilon", "n"))
def rms_norm_epsilon_follows_the_dtype():
    return chain((4,), L.Dense(6), L.RMSNormalization(name="n")), S(nn.Linear(4, 6), nn.RMSNorm(6))


@case(("norm-epsilon", "n"))
def a_difference_that_later_steps_only_shrink():
    model = chain(
        (13,), L.Dense(13), L.BatchNormalization(epsilon=1e-6, name="n"), L.Activation("sigmoid"), L.Dense(2, "softmax")
    )
    return model, S(nn.Linear(13, 13), nn.BatchNorm1d(13), nn.Sigmoid(), nn.Linear(13, 2), nn.Softmax(1))


@case(("missing-bias", "a"))
def one_of_three_equal_branches():
    model = graph(lambda x: L.Dense(2)(L.Concatenate()([L.Dense(3, "relu", name=name)(x) for name in "abc"])), (5,))
    parts = {name: nn.Linear(5, 3, bias=name != "a") for name in "cab"}
    return model, Net(lambda m, x: m.o(torch.cat([m.a(x), m.b(x), m.c(x)], 1).relu()), o=nn.Linear(9, 2), **parts)


@case(("missing-activation", "a"))
def one_of_two_equal_branches_lacks_its_activation():
    model = graph(lambda x: L.Dense(1)(L.Concatenate()([L.Dense(9, "sigmoid", name=name)(x) for name in "ab"])), (5,))
    parts = {"a": nn.Linear(5, 9), "b": nn.Linear(5, 9), "o": nn.Linear(18, 1)}
    return model, Net(lambda m, x: m.o(torch.cat([m.a(x), m.b(x).sigmoid()], 1)), **parts)


@case(("missing-layer", "n"))
def a_missing_norm_does_not_take_a_later_bias():
    model = chain((3,), L.LayerNormalization(name="n"), L.Dense(7, "tanh"), L.Dense(3), L.Dense(3))
    parts = {"a": nn.Linear(3, 7), "w": torch.ones(7, 3), "b": torch.ones(3), "v": torch.ones(3, 3), "c": torch.ones(3)}
    return model, Net(lambda m, x: (m.a(x).tanh() @ m.w + m.b) @ m.v + m.c, **parts)


@case(("constant-factor", "n"))
def a_wrong_value_with_two_users():
    model = graph(lambda x: L.Add()([n := L.LayerNormalization(name="n")(x), L.Dense(4)(n)]), (4,))
    return model, Net(lambda m, x: (h := m.n(x) / 2) + m.a(h), a=nn.Linear(4, 4), n=nn.LayerNorm(4, 1e-3))


@case(("layer-order", "a"))
def norm_before_the_activation():
    model = chain((4,), L.Dense(6, "relu", name="a"), L.BatchNormalization(), L.Dense(2))
    return model, S(nn.Linear(4, 6), nn.BatchNorm1d(6, 1e-3), nn.ReLU(), nn.Linear(6, 2))


@case(("dropout-in-evaluation", "drop"))
def dropout_is_named_at_its_keras_layer():
    model = chain((4,), L.Dense(6, "relu"), L.Dropout(0.5, name="drop"), L.Dense(3))
    return model, two_layers(lambda h: F.dropout(h.relu()))[1]


@case(("layer-order", "a"))
def norm_before_the_layer():
    model = chain((4,), L.Dense(4, name="a"), L.LayerNormalization(name="n"), L.Dense(2))
    return model, S(nn.LayerNorm(4, 1e-3), nn.Linear(4, 4), nn.Linear(4, 2))


@case(("missing-layer", "n"))
def a_norm_left_out():
    model = chain(
        (4,), L.Dense(6), L.BatchNormalization(name="n"), L.ReLU(), L.Dense(6), L.BatchNormalization(), L.Dense(2)
    )
    return model, S(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 6), nn.BatchNorm1d(6, 1e-3), nn.Linear(6, 2))


@case(("missing-layer", "a"))
def modules_in_a_plain_list():
    return two_layers(None)[0], Net(lambda m, x: m.b(m.hidden[0](x)), hidden=[nn.Linear(4, 6)], b=nn.Linear(6, 3))


@case(("extra-layer", "a"))
def a_norm_too_many():
    return two_layers(None)[0], S(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3))


@case(("layer-type", "n"))
def another_norm():
    return chain((4,), L.Dense(6), L.BatchNormalization(name="n"), L.Dense(2)), S(
        nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 2)
    )


@case(("layer-width", "a"))
def another_width():
    model = chain((4,), L.Dense(6, name="a"), L.BatchNormalization(), L.ReLU(), L.Dense(2))
    return model, S(nn.Linear(4, 7), nn.BatchNorm1d(7, 1e-3), nn.ReLU(), nn.Linear(7, 2))


@case(("concatenation-order", "c"))
def parts_joined_the_other_way():
    model = graph(lambda x: L.Dense(2)(L.Concatenate(name="c")([L.Dense(3, "tanh")(x), x])), (4,))
    return model, Net(lambda m, x: m.b(torch.cat([x, m.a(x).tanh()], 1)), a=nn.Linear(4, 3), b=nn.Linear(7, 2))


@case(("wrong-input", "sum"))
def shortcut_from_after_the_norm():
    model = graph(lambda x: L.Add(name="sum")([x, L.Dense(4)(L.LayerNormalization()(x))]), (4,))
    return model, Net(lambda m, x: (h := m.n(x)) + m.a(h), a=nn.Linear(4, 4), n=nn.LayerNorm(4, 1e-3))


@case(("constant-factor", "scale"))
def inputs_not_rescaled():
    return chain((4,), L.Rescaling(1 / 127.5, -1, name="scale"), L.Dense(2)), nn.Linear(4, 2)


@case(("tied-weights", "b"))
def one_module_for_two_layers():
    model = chain((4,), L.Dense(4, "tanh"), L.Dense(4, name="b"))
    return model, Net(lambda m, x: m.a(m.a(x).tanh()), a=nn.Linear(4, 4))


@case(("tied-weights", "a"))
def two_modules_for_one_layer():
    shared = L.Dense(4, "tanh", name="a")
    return graph(lambda x: shared(shared(x)), (4,)), S(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())


@case(("wrong-input", "a"), ("wrong-input", "b"))
def outputs_swapped():
    model = graph(lambda x: [h := L.Dense(4, name="a")(x), L.Dense(4, name="b")(h)], (4,))
    return model, Net(lambda m, x: (m.b(h := m.a(x)), h), a=nn.Linear(4, 4), b=nn.Linear(4, 4))


@case(("gradient-stopped", "a"))
def through_numpy():
    return two_layers(lambda h: torch.from_numpy(h.detach().numpy()).relu(), "relu")


@case(("gradient-stopped", "a"))
def a_detached_half():
    return two_layers(lambda h: h * h.sigmoid().detach(), "silu")


@case(("end-to-end", "a"))
def a_branch_that_only_large_values_take():
    return two_layers(lambda h: h / 2 if h.abs().max() > 30 else h)


@case(("padding", "c"))
def valid_for_same_changes_the_head():
    model = chain((6, 6, 2), L.Conv2D(3, 3, padding="same", activation="relu", name="c"), L.Flatten(), L.Dense(2))
    return model, S(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 2))


@case(("padding", "c"))
def causal_padding_on_both_sides():
    return chain((9, 2), L.Conv1D(3, 3, padding="causal", dilation_rate=2, name="c")), nn.Conv1d(
        2, 3, 3, padding=2, dilation=2
    )


@case(("padding", "c"))
def transposed_same():
    return chain((4, 5, 2), L.Conv2DTranspose(3, 3, 2, "same", name="c")), nn.ConvTranspose2d(2, 3, 3, 2, 1, 1)


@case(("stride", "c"), ("stride", "d"))
def stride_on_the_other_layer():
    model = chain(
        (8, 2), L.Conv1D(3, 1, 2, name="c"), L.BatchNormalization(), L.ReLU(), L.Conv1D(4, 3, padding="same", name="d")
    )
    return model, S(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3, 1e-3), nn.ReLU(), nn.Conv1d(3, 4, 3, 2, 1))


@case(("pooling-padding", "p"))
def average_counts_the_padding():
    model = chain((5, 6, 2), L.Conv2D(3, 1), L.AveragePooling2D(3, 1, "same", name="p"), L.Flatten(), L.Dense(2))
    return model, S(nn.Conv2d(2, 3, 1), nn.AvgPool2d(3, 1, 1), nn.Flatten(), nn.Linear(90, 2))


@case(("padding", "p"))
def max_pooling_same():
    model = chain((8, 8, 2), L.Conv2D(3, 1), L.MaxPooling2D(3, 2, "same", name="p"), L.Conv2D(2, 1))
    return model, S(nn.Conv2d(2, 3, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(3, 2, 1))


@case(("different-activation", "c"))
def another_activation_before_pooling():
    model = chain((8, 2), L.Conv1D(3, 1, activation="relu", name="c"), L.MaxPooling1D(), L.Flatten(), L.Dense(2))
    return model, S(nn.Conv1d(2, 3, 1), nn.Tanh(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(12, 2))


@case(("value-order", "c"))
def view_for_a_transpose():
    model = chain((6, 2), L.Conv1D(4, 2, name="c"), L.LSTM(3))
    return model, Net(
        lambda m, x: m.r(m.c(x).reshape(-1, 5, 4))[1][0][0], c=nn.Conv1d(2, 4, 2), r=nn.LSTM(4, 3, batch_first=True)
    )


def recurrent(layer, module, take):
    return chain((5, 3), layer, L.Dense(2)), Net(lambda m, x: m.o(take(m.r(x))), r=module, o=nn.LazyLinear(2))


@case(("gru-reset-gate", "r"))
def reset_gate():
    return recurrent(L.GRU(4, reset_after=False, name="r"), nn.GRU(3, 4, batch_first=True), lambda out: out[1][0])


@case(("recurrent-batch-first", "r"))
def steps_through_the_batch():
    return recurrent(L.LSTM(4, name="r"), nn.LSTM(3, 4), lambda out: out[0][:, -1])


@case(("recurrent-output", "r"))
def last_step_of_both_directions():
    return recurrent(
        L.Bidirectional(L.LSTM(4), name="r"),
        nn.LSTM(3, 4, batch_first=True, bidirectional=True),
        lambda out: out[0][:, -1],
    )


@case(("recurrent-activation", "r"))
def hard_sigmoid_gates():
    return recurrent(
        L.LSTM(4, recurrent_activation="hard_sigmoid", name="r"),
        nn.LSTM(3, 4, batch_first=True),
        lambda out: out[0][:, -1],
    )


@case(("layer-type", "r"))
def gru_for_lstm():
    return recurrent(L.LSTM(4, name="r"), nn.GRU(3, 4, batch_first=True), lambda out: out[0][:, -1])


@case(("recurrent-output", "r"))
def state_of_the_first_layer():
    model = chain((4, 3), L.LSTM(3, return_sequences=True), L.LSTM(3, name="r"))
    return model, Net(lambda m, x: m.r(x)[1][0][0], r=nn.LSTM(3, 3, 2, batch_first=True))


@case(("mask", "r"))
def made_up_inputs_are_padded():
    return chain((4, 3), L.Masking(), L.GRU(3, name="r")), Net(
        lambda m, x: m.r(x)[0][:, -1], r=nn.GRU(3, 3, batch_first=True)
    )


@case(("wrong-axis", "n"))
def batch_norm_over_time():
    return chain((4, 4), L.Dense(4), L.BatchNormalization(name="n")), S(nn.Linear(4, 4), nn.BatchNorm1d(4, 1e-3))


@case(("missing-scale", "n"))
def a_norm_without_weights():
    return chain((4,), L.Dense(5), L.LayerNormalization(name="n")), S(nn.Linear(4, 5), nn.LayerNorm(5, 1e-3, False))


@case(("layer-order", "sum"))
def activation_before_the_shortcut():
    model = graph(lambda x: L.ReLU()(L.Add(name="sum")([L.Dense(4)(x), x])), (4,))
    return model, Net(lambda m, x: m.a(x).relu() + x, a=nn.Linear(4, 4))


@case(("tied-weights", "b"))
def a_tied_decoder():
    model = chain((4,), L.Dense(3, "relu"), L.Dense(4, name="b"))
    return model, Net(lambda m, x: F.linear(m.a(x).relu(), m.a.weight.T, m.b), a=nn.Linear(4, 3), b=torch.zeros(4))


@case(("wrong-input", "a"))
def key_and_value_swapped():
    model = graph(lambda *parts: L.MultiHeadAttention(2, 4, name="a")(*parts), (5, 8), (5, 8), (5, 8))
    return model, Net(lambda m, *parts: m.a(*parts)[0], a=nn.MultiheadAttention(8, 2, batch_first=True))


def attention(module, *, causal=False, call=lambda a, x: a(x, x, x)[0]):
    model = graph(lambda x: L.MultiHeadAttention(2, 4, name="a")(x, x, use_causal_mask=causal), (5, 8))
    return model, Net(lambda m, x: call(m.a, x), a=module)


@case(("attention-heads", "a"))
def other_heads():
    return attention(nn.MultiheadAttention(8, 4, batch_first=True))


@case(("attention-mask", "a"))
def not_causal():
    return attention(nn.MultiheadAttention(8, 2, batch_first=True), causal=True)


@case(("attention-mask", "a"))
def mask_inverted():
    mask = torch.ones(5, 5, dtype=torch.bool).tril()
    return attention(
        nn.MultiheadAttention(8, 2, batch_first=True), causal=True, call=lambda a, x: a(x, x, x, attn_mask=mask)[0]
    )


@case(("attention-batch-first", "a"))
def attends_over_the_batch():
    return attention(nn.MultiheadAttention(8, 2))


@case(("mask", "p"))
def average_over_the_padding():
    model = chain(
        (6,), L.Embedding(11, 4, mask_zero=True), L.GlobalAveragePooling1D(name="p"), L.Dense(2), dtype="int32"
    )
    return model, Net(lambda m, x: m.o(m.e(x).mean(1)), e=nn.Embedding(11, 4), o=nn.Linear(4, 2)), padded_ids()


@case(("norm-epsilon", "inner/n"))
def nested_name():
    inner = keras.Sequential([L.Dense(6), L.LayerNormalization(epsilon=1e-6, name="n")], name="inner")
    return chain((4,), inner), S(nn.Linear(4, 6), nn.LayerNorm(6)), data(1, 4) * 255


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("build", "expected"), CASES)
def test_a_fault_is_named_at_its_layer(build, expected):
    keras.utils.set_random_seed(0)
    report = parity.check(*build())
    assert found(report) == expected, str(report)
