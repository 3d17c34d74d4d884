"""A fault adds no false finding after it, hides no other, and gets no fix that would do harm."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import torch.nn.functional as F
from keras import layers as L
from keras import ops
from torch import nn

import parity
from tests.engine.building import Net, chain, data, found, graph

S = nn.Sequential


def pools(branch):
    def build(x):
        x = L.MaxPooling1D(3, 2, "same", name="down")(L.Conv1D(3, 1)(x))
        return L.Concatenate()([L.Conv1D(4, 1)(x), L.Conv1D(2, 1)(L.MaxPooling1D(3, 1, "same", name="branch")(x))])

    def forward(m, x):
        x = F.max_pool1d(m.stem(x), 3, 2, 1)
        return torch.cat([m.a(x), m.b(branch(x, 3, 1, 1))], 1)

    return graph(build, (8, 2)), Net(forward, stem=nn.Conv1d(2, 3, 1), a=nn.Conv1d(3, 4, 1), b=nn.Conv1d(3, 2, 1))


def test_a_wrong_pool_neither_blames_the_next_nor_hides_it():
    assert found(parity.check(*pools(F.max_pool1d))) == [("padding", "down")]
    assert found(parity.check(*pools(F.avg_pool1d))) == [("padding", "down"), ("pooling-type", "branch")]


def test_a_layer_whose_result_is_dropped_is_not_missing():
    model = graph(lambda x: L.Dense(2, name="last")(L.Dense(4, name="b")(L.Dense(4, "tanh")(x))), (3,))

    def forward(m, x):
        x = m.a(x).tanh()
        m.b(x)
        return m.last(x)

    (finding,) = parity.check(model, Net(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 4), last=nn.Linear(4, 2))).findings
    assert (finding.rule, finding.fix, finding.verified) == ("wrong-input", 'use the output of "b"', True)


def test_a_fault_does_not_hide_one_that_only_another_size_shows():
    model = chain((3,), L.Dense(4), L.LayerNormalization(name="norm"), L.Dense(2))
    parts = {"a": nn.Linear(3, 4), "n": nn.LayerNorm(4), "b": nn.Linear(4, 2)}
    report = parity.check(model, Net(lambda m, x: m.b(m.n(m.a(x)).view(5, 4)), **parts), data(5, 3))

    assert [finding.rule for finding in report.findings] == ["norm-epsilon", "fixed-size"]


def test_repeats_that_name_their_own_tensors_are_one_block():
    model = chain((3,), *(layer for _ in range(3) for layer in (L.Dense(3), L.BatchNormalization(scale=False))))
    report = parity.check(
        model, S(*(module for _ in range(3) for module in (nn.Linear(3, 3), nn.BatchNorm1d(3, 1e-3))))
    )

    assert len(report.findings) == 3
    assert str(report).count("extra-scale: at") == 1


def test_a_row_has_the_error_of_the_pass_that_gave_its_multiple():
    model = chain((3,), L.Dense(4, "relu6", name="capped"))
    (row,) = parity.check(model, S(nn.Linear(3, 4), nn.ReLU()), data(4, 3)).layers

    assert row.multiple > 1e4
    assert row.error > 1


def test_slopes_for_each_position_are_not_given_to_nn_prelu():
    model = chain((4, 3, 2), L.Conv2D(5, 1), L.PReLU())
    (finding,) = parity.check(model, S(nn.Conv2d(2, 5, 1), nn.PReLU(5))).findings

    assert finding.fix.startswith("write torch.where(x > 0, x, self.slopes * x)")


class AlwaysTraining(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(True)


def test_a_batch_norm_that_keras_always_trains_is_not_told_to_follow_the_mode():
    x = tf_keras.Input((5, 3))
    model = tf_keras.Model(x, tf_keras.layers.BatchNormalization()(tf_keras.layers.Conv1D(4, 1)(x), training=True))

    def findings(norm):
        return [
            (f.rule, f.fix, f.verified)
            for f in parity.check(model, S(nn.Conv1d(3, 4, 1), norm), data(6, 5, 3)).findings
        ]

    ((rule, fix, is_tried),) = findings(nn.BatchNorm1d(4, 1e-3, 0.01))
    assert (rule, is_tried) == ("norm-mode", True)
    assert "keep this module in training mode" in fix
    assert findings(AlwaysTraining(4, 1e-5, 0.01)) == [("norm-epsilon", "use eps=0.001", True)]
    assert not findings(AlwaysTraining(4, 1e-3, 0.01))
    assert all("track_running_stats" not in fix for _, fix, _ in findings(nn.BatchNorm1d(4, 1e-3, None, True, False)))


@pytest.mark.filterwarnings("ignore:dropout2d")
def test_dropout2d_on_flat_data_is_plain_dropout():
    model = chain((3,), L.Dense(4), L.Dropout(0.5), L.Dense(2))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    port = S(nn.Linear(3, 4), nn.Dropout2d(0.5), nn.Linear(4, 2))
    training = {"torch_loss": F.mse_loss, "torch_optimizer": lambda weights: torch.optim.SGD(weights, 0.1)}

    assert parity.check(model, port, data(6, 3), targets=data(6, 2), **training).ok


def dropout_notes(report):
    return [
        (note.torch_module, note.keras_value, note.torch_value) for note in report.notes if note.rule == "dropout-rate"
    ]


def test_the_dropout_that_only_an_encoder_layer_has_is_named():
    def block(x):
        x = L.LayerNormalization()(x + L.Dropout(0.1)(L.MultiHeadAttention(2, 2, dropout=0.1)(x, x)))
        return L.LayerNormalization()(x + L.Dropout(0.1)(L.Dense(4)(L.Dense(6, "relu")(x))))

    port = S(nn.TransformerEncoderLayer(4, 2, 6, layer_norm_eps=1e-3, batch_first=True))
    assert dropout_notes(parity.check(graph(block, (5, 4)), port)) == [("0.dropout", "0", "0.1")]


def attention(x, scores):
    q, k, v = (L.Dense(4)(x) for _ in range(3))
    return scores(q @ ops.swapaxes(k, 1, 2) / 2) @ v


def attending(forward, **parts):
    return Net(forward, q=nn.Linear(4, 4), k=nn.Linear(4, 4), v=nn.Linear(4, 4), **parts)


def test_a_dropout_inside_fused_attention_does_not_take_the_next_one():
    def forward(m, x):
        return m.drop(F.scaled_dot_product_attention(m.q(x), m.k(x), m.v(x), dropout_p=0.2 * m.training))

    model = graph(lambda x: L.Dropout(0.3)(attention(x, lambda s: L.Dropout(0.2)(ops.softmax(s)))), (5, 4))
    assert dropout_notes(parity.check(model, attending(forward, drop=nn.Dropout(0.2)))) == [("drop", "0.3", "0.2")]


@pytest.mark.parametrize("as_added", [lambda mask: mask, lambda mask: (1 - mask) * -1e9], ids=["additive", "ones"])
def test_a_mask_that_raw_attention_ignores_is_no_shortcut(as_added):
    keep = np.broadcast_to(np.tri(5, dtype="float32"), (3, 5, 5)).copy()
    mask = keep if as_added(1.0) == 0 else (1 - keep) * -1e9
    model = graph(lambda x, m: attention(x, lambda s: ops.softmax(s + as_added(m))), (5, 4), (5, 5))
    port = attending(lambda m, x, mask: (m.q(x) @ m.k(x).mT / 2).softmax(-1) @ m.v(x))
    (finding,) = parity.check(model, port, [data(3, 5, 4), mask]).findings

    assert (finding.rule, finding.verified) == ("attention-mask", True)


@pytest.mark.parametrize("in_module", [False, True])
def test_a_mask_of_floats_is_added_and_hides_nothing(in_module):
    if in_module:
        model = graph(lambda x: L.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True), (5, 4))
        module = nn.MultiheadAttention(4, 2, batch_first=True)
        port = Net(lambda m, x: m.a(x, x, x, attn_mask=torch.ones(5, 5).triu(1))[0], a=module)
    else:
        model = graph(lambda x: attention(x, lambda s: ops.softmax(s - 1e9 * (1 - np.tri(5, dtype="float32")))), (5, 4))
        port = attending(lambda m, x: F.scaled_dot_product_attention(m.q(x), m.k(x), m.v(x), torch.ones(5, 5).tril()))
    (finding,) = parity.check(model, port).findings

    assert (finding.rule, finding.verified) == ("attention-mask", True)
    assert "float mask" in finding.message


@pytest.mark.parametrize(
    ("layer", "mode", "fix"),
    [
        (lambda: L.Resizing(7, 6, "nearest"), "nearest", "use mode='nearest-exact'"),
        (
            lambda: L.Lambda(lambda x: tf.compat.v1.image.resize_bilinear(x, (7, 6), True), output_shape=(7, 6, 3)),
            "bilinear",
            "use align_corners=True",
        ),
        (
            lambda: L.Lambda(lambda x: tf.compat.v1.image.resize_bilinear(x, (7, 6)), output_shape=(7, 6, 3)),
            "bilinear",
            "use F.interpolate(F.pad(",
        ),
    ],
)
def test_a_resize_gets_the_convention_that_keras_has(layer, mode, fix):
    port = S(nn.Conv2d(2, 3, 1), nn.Upsample((7, 6), mode=mode))
    (finding,) = parity.check(chain((5, 4, 2), L.Conv2D(3, 1), layer()), port).findings

    assert (finding.rule, finding.verified) == ("interpolation", True)
    assert finding.fix.startswith(fix)


def test_a_short_window_starts_its_frame_in_tensorflow():
    spectrum = L.Lambda(lambda x: tf.abs(tf.signal.stft(x, 12, 4, 16)), output_shape=(14, 9))
    model = chain((64,), spectrum, L.GlobalAveragePooling1D(), L.Dense(3))

    def forward(m, x):
        return m.a(torch.stft(x, 16, 4, 12, torch.hann_window(12), return_complex=True).abs().mean(2))

    (finding,) = parity.check(model, Net(forward, a=nn.Linear(9, 3))).findings
    assert (finding.fix, finding.verified) == ("use center=False, then call it on F.pad(x, (2, 2))", True)


def test_an_activation_that_two_readers_lack_is_one_finding():
    model = graph(lambda x: L.Dense(2)((y := L.Dense(4, "tanh", name="a")(x)) + L.Dense(4)(y)), (3,))
    port = Net(lambda m, x: m.c((y := m.a(x)) + m.b(y)), a=nn.Linear(3, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 2))

    assert found(parity.check(model, port)) == [("missing-activation", "a")]
    assert parity.check(model, port, ignore=["missing-activation"]).ok


def test_the_fix_for_a_pooled_gate_keeps_its_axes():
    model = graph(lambda x: x * L.Conv1D(3, 1)(L.GlobalAveragePooling1D(keepdims=True)(x)), (5, 3))
    (finding,) = parity.check(model, Net(lambda m, x: x * m.a(x.sum(2, keepdim=True)), a=nn.Conv1d(3, 3, 1))).findings

    assert (finding.fix, finding.verified) == ("use x.mean(dim=(2,), keepdim=True)", True)


@pytest.mark.parametrize(("keras_pads", "pads"), [(((0, 1), (2, 1)), (0, 1, 2, 1)), (((0, 0), (1, 1)), (0, 0, 1, 1))])
def test_padding_with_height_and_width_exchanged(keras_pads, pads):
    model = chain((8, 8, 2), L.ZeroPadding2D(keras_pads), L.Conv2D(4, 3, 2, name="conv"), L.ReLU(), L.Conv2D(2, 1))
    port = S(nn.ZeroPad2d(pads), nn.Conv2d(2, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 2, 1))

    assert found(parity.check(model, port)) == [("padding", "conv")]
