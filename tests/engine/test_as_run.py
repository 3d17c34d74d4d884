"""A match is about the models as the user runs them: `predict()`, `eval()` with `no_grad()`, and `backward()`."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import torch.nn.functional as F
from keras import layers as L
from torch import nn
from torch.utils.checkpoint import checkpoint

import parity
from parity.rules import guard
from tests.engine.building import Net, chain, data, found, graph

pytestmark = pytest.mark.filterwarnings("ignore")


def two_layers():
    return chain((4,), L.Dense(3, "tanh", name="a"), L.Dense(2, name="b"))


def two_linear(forward=lambda m, x: m.b(m.a(x).tanh())):
    return Net(forward, a=nn.Linear(4, 3), b=nn.Linear(3, 2))


def encoder(activation):
    def block(x):
        x = L.LayerNormalization(epsilon=1e-5)(x + L.MultiHeadAttention(2, 4)(x, x))
        return L.LayerNormalization(epsilon=1e-5)(x + L.Dense(8)(L.Dense(16, activation)(x)))

    return graph(block, (5, 8))


def test_the_fused_encoder_layer_ignores_the_tanh_form_of_gelu():
    def port(activation):
        return nn.TransformerEncoderLayer(8, 2, 16, 0.0, activation, batch_first=True)

    report = parity.check(encoder(keras.ops.gelu), port(nn.GELU("tanh")))

    assert [(f.rule, f.verified) for f in report.findings] == [("fast-path", True)]
    assert torch.backends.mha.get_fastpath_enabled()
    assert parity.check(encoder("gelu"), port(nn.GELU())).ok


def test_the_real_call_is_held_to_its_trace_behind_a_waiver():
    model = chain((4,), L.Dense(3), L.LayerNormalization())
    port = Net(lambda m, x: m.n(m.a(x)) * (2 - torch.is_grad_enabled()), a=nn.Linear(4, 3), n=nn.LayerNorm(3))
    assert [f.rule for f in parity.check(model, port, ignore=["norm-epsilon"]).findings] == ["real-call"]


def hook_in_forward(m, x):
    hidden = m.a(x)
    if hidden.requires_grad:
        hidden.register_hook(torch.neg)
    return m.b(hidden.tanh())


@pytest.mark.parametrize(
    "hook",
    [
        lambda port: port.a.bias.register_hook(torch.zeros_like),
        lambda port: port.a.weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad * 1.01)),
        lambda port: port.b.register_full_backward_hook(lambda m, given, made: (given[0] * 2,)),
        lambda port: port.a.register_full_backward_pre_hook(lambda m, made: (made[0].clamp(-0.01, 0.01),)),
    ],
)
def test_a_gradient_hook_is_found_and_left_in_place(hook):
    port = two_linear()
    hook(port)
    before = {name: tensor.clone() for name, tensor in port.state_dict().items()}

    assert found(parity.check(two_layers(), port)) == [("gradient-hook", "a")]
    assert all(torch.equal(tensor, before[name]) for name, tensor in port.state_dict().items())
    assert all(parameter.grad is None for parameter in port.parameters())


def test_a_hook_that_changes_nothing_is_no_fault():
    port = two_linear()
    port.a.weight.register_hook(lambda gradient: None)
    assert parity.check(two_layers(), port).ok


def test_a_hook_may_stand_for_a_custom_gradient():
    reverse = L.Lambda(lambda x: keras.ops.stop_gradient(2 * x) - x)
    model = chain((4,), L.Dense(3, name="a"), reverse, L.Activation("tanh"), L.Dense(2))

    assert parity.check(model, two_linear(hook_in_forward)).ok
    assert not parity.check(model, two_linear()).ok
    assert not parity.check(two_layers(), two_linear(hook_in_forward)).ok


def test_a_reentrant_checkpoint_on_the_inputs_trains_nothing():
    def port(reentrant):
        return two_linear(lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=reentrant).tanh()))

    assert found(parity.check(two_layers(), port(True))) == [("real-backward", "a")]
    assert parity.check(two_layers(), port(False)).ok


def test_a_hook_that_acts_only_in_training():
    def forward(m, x):
        hidden = m.drop(m.a(x).tanh())
        if m.training:
            hidden.register_hook(lambda gradient: gradient / 2)
        return m.b(hidden)

    model, port = chain((4,), L.Dense(3, "tanh", name="a"), L.Dropout(0.2), L.Dense(2)), two_linear(forward)
    port.drop = nn.Dropout(0.2)
    model.compile("sgd", "mse")
    training = {"targets": data(8, 2), "torch_loss": F.mse_loss, "torch_optimizer": parity.optim.SGD}

    assert found(parity.check(model, port, data(8, 4), **training)) == [("gradient-hook", "a")]


class Shift(L.Layer):
    def build(self, shape):
        start = keras.initializers.Constant(np.sin(np.arange(4.0)))
        self.table = self.add_weight(shape=(4,), initializer=start, trainable=False)

    def call(self, x):
        return x + self.table


@pytest.mark.parametrize(("function", "rules"), [(torch.sin, []), (torch.cos, ["unsaved-buffer"])])
def test_an_unsaved_buffer_must_be_right_already(function, rules):
    table = nn.Buffer(function(torch.arange(4.0)), persistent=False)
    port = Net(lambda m, x: m.a(x + m.table), a=nn.Linear(4, 2), table=table)
    assert [f.rule for f in parity.check(chain((4,), Shift(), L.Dense(2)), port).findings] == rules


def test_a_module_that_changes_what_it_loads():
    def double(module, keys):
        module.bias.data.mul_(2)

    port = nn.Linear(4, 2)
    port.register_load_state_dict_post_hook(double)
    assert not parity.check(chain((4,), L.Dense(2)), port).ok


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_keras_is_called_as_predict_calls_it(library):
    layers = library.layers
    flipping = library.Sequential([library.Input((6, 6, 2)), layers.RandomFlip(), layers.Conv2D(2, 3)])
    assert parity.check(flipping, nn.Conv2d(2, 2, 3), data(40, 6, 6, 2)).ok

    class Doubling(library.Sequential):
        def predict_step(self, data):
            return super().predict_step(data) * 2

    doubling = Doubling([library.Input((4,)), layers.Dense(2)])
    assert not parity.check(doubling, nn.Linear(4, 2)).ok
    assert parity.check(doubling, Net(lambda m, x: m.a(x) * 2, a=nn.Linear(4, 2))).ok


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_model_built_under_a_global_mixed_policy(library, policy):
    library.mixed_precision.set_global_policy(policy)
    try:
        model = library.Sequential([library.Input((4,)), library.layers.Dense(8, "relu"), library.layers.Dense(3)])
        assert parity.check(model, nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))).ok
        assert not parity.check(model, nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))).ok
    finally:
        library.mixed_precision.set_global_policy("float32")


def test_a_keras_2_subclass_that_was_never_called():
    class Outer(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.body = tf_keras.Sequential([tf_keras.layers.Dense(3, "tanh"), tf_keras.layers.Dense(2)])

        def call(self, x):
            return self.body(x)

    model, port, x = Outer(), two_linear(), data(5, 4)
    parity.copy_weights(model, port, x)

    np.testing.assert_allclose(port(torch.tensor(x)).detach(), model(x), atol=1e-6)
    assert parity.check(Outer(), port, x).ok


def test_a_tensorflow_op_layer():
    node = {"name": "Tanh", "op": "Tanh", "input": ["x"], "attr": {"T": {"type": "DT_FLOAT"}}}
    x = tf_keras.Input((4,))
    hidden = tf_keras.src.engine.base_layer.TensorFlowOpLayer(node, name="tanh")([tf_keras.layers.Dense(3)(x)])
    model = tf_keras.Model(x, tf_keras.layers.Dense(2)(hidden))

    assert parity.check(model, two_linear()).ok
    assert not parity.check(model, two_linear(lambda m, x: m.b(m.a(x).relu()))).ok


def test_the_precision_flags_are_usable_in_forward_and_restored():
    def forward(m, x):
        with torch.backends.cudnn.flags(enabled=False):
            seen.append(torch.backends.mkldnn.matmul.fp32_precision)
            return m.b(m.a(x).tanh())

    def flags():
        backends = torch.backends
        settings = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
        return [torch.get_float32_matmul_precision(), *(setting.fp32_precision for setting in settings)]

    seen, tf32 = [], tf.config.experimental.tensor_float_32_execution_enabled
    watching = L.Lambda(lambda x: seen.append(tf32()) or x, output_shape=(4,))
    model = chain((4,), watching, L.Dense(3, "tanh"), L.Dense(2))
    torch.set_float32_matmul_precision("medium")
    try:
        before, seen[:] = flags(), []
        assert parity.check(model, two_linear(forward)).ok
        assert (flags(), tf32(), set(seen)) == (before, True, {"ieee", False})
    finally:
        torch.set_float32_matmul_precision("highest")


STRIDED = """
import keras, parity
from torch import nn
from tests.engine.building import Net, chain

model = chain((16, 16, 3), keras.layers.Conv2D(4, 3, padding="same"), keras.layers.Conv2D(6, 1, strides=2))
for _ in range(5):
    port = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 6, 1, 2))
    parity.assert_parity(model, port)
    parity.assert_parity(model, Net(lambda m, x: m.body(x.permute(0, 3, 1, 2)), body=port))
"""


def test_a_strided_shortcut_on_one_thread():
    """The kernel that corrupts the heap is oneDNN's for AVX2."""
    settings = os.environ | {"OMP_NUM_THREADS": "1", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    result = subprocess.run([sys.executable, "-c", STRIDED], env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("holds", ["deviation", "variance"])
def test_a_copy_into_a_fresh_normalization(holds):
    def forward(m, x):
        return m.a((x - m.mean) / (m.spread.sqrt() if holds == "variance" else m.spread))

    buffers = {"mean": nn.Buffer(torch.arange(4.0)), "spread": nn.Buffer(torch.tensor([0.5, 2, 3, 1.5]))}
    port, model, x = Net(forward, a=nn.Linear(4, 2), **buffers), chain((4,), L.Normalization(), L.Dense(2)), data(5, 4)

    assert parity.check(model, port, weights="torch").ok
    parity.copy_weights(port, model)
    np.testing.assert_allclose(model(x), port(torch.tensor(x)).detach(), atol=1e-5)


def test_statistics_that_keras_does_not_use_yet_are_refused():
    model = chain((4,), L.Normalization(), L.Dense(2))
    model.layers[0].adapt_mean.assign(np.ones(4))
    with pytest.raises(parity.CannotCheck, match="finalize_state"):
        parity.check(model, nn.Linear(4, 2))


def test_a_copy_is_refused_where_only_fresh_statistics_agree():
    buffers = {"mean": nn.Buffer(torch.arange(4.0)), "inverse": nn.Buffer(torch.tensor([0.5, 2, 3, 1.5]))}
    port = Net(lambda m, x: m.a((x - m.mean) * m.inverse), a=nn.Linear(4, 2), **buffers)
    with pytest.raises(parity.CannotCheck, match="nothing was copied"):
        parity.copy_weights(port, chain((4,), L.Normalization(), L.Dense(2)))


def test_a_rule_that_fails_costs_only_its_explanation(monkeypatch):
    def broken(fault):
        yield fault[1]

    with pytest.raises(IndexError):
        guard.attempted(broken, [])
    monkeypatch.delenv(guard.STRICT)
    assert guard.attempted(broken, []) == []


@pytest.mark.parametrize(
    "mask", [torch.ones(6, 6).triu(1), torch.ones(6, 6).tril().bool().fill_diagonal_(False), torch.eye(6), None]
)
@pytest.mark.parametrize("heads", [1, 2])
def test_attention_faults_break_no_rule(mask, heads):
    model = graph(lambda x: L.MultiHeadAttention(2, 4, name="attend")(x, x, use_causal_mask=True), (6, 8))
    port = Net(lambda m, x: m.a(x, x, x, attn_mask=mask)[0], a=nn.MultiheadAttention(8, heads, batch_first=True))
    report = parity.check(model, port)

    assert {layer for _, layer in found(report)} == {"attend"}


def classifier(*middle):
    model = chain((4,), L.Dense(6, "tanh"), *middle, L.Dense(3))
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def trained(model, port, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1)):
    training = {"targets": np.arange(12) % 3, "torch_loss": nn.CrossEntropyLoss(), "torch_optimizer": optimizer}
    return parity.check(model, port, data(12, 4), **training)


def test_a_checkpoint_moves_the_running_statistics_twice():
    def port(run):
        norm = nn.BatchNorm1d(6, 1e-3, 0.01)
        return Net(lambda m, x: m.b(run(m.norm, m.a(x).tanh())), a=nn.Linear(4, 6), norm=norm, b=nn.Linear(6, 3))

    model = classifier(L.BatchNormalization())
    assert trained(model, port(lambda norm, x: norm(x))).ok
    assert not trained(model, port(lambda norm, x: checkpoint(norm, x, use_reentrant=True))).ok


def test_a_hook_beside_a_lazy_module():
    port = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.LazyLinear(3))
    port[0].weight.register_hook(lambda gradient: 0.1 * gradient)
    assert [finding.rule for finding in trained(classifier(), port).findings] == ["gradient-hook"]


def test_a_train_method_of_the_users_is_obeyed_and_undone():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[2].eval().requires_grad_(False)
            return self

    port = Frozen(nn.Linear(4, 6), nn.Tanh(), nn.BatchNorm1d(6, 1e-3), nn.Linear(6, 3))
    assert trained(classifier(L.BatchNormalization(trainable=False)), port).ok
    assert port[2].training and port[2].weight.requires_grad


def test_a_list_of_optimizers_steps_as_one():
    def optimizers(rate):
        return lambda _: [torch.optim.SGD(port[0].parameters(), 0.1), torch.optim.SGD(port[2].parameters(), rate)]

    model, port = classifier(), nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    assert trained(model, port, optimizers(0.1)).ok
    assert not trained(model, port, optimizers(0.2)).ok


def test_a_generator_and_a_counter_of_the_models_own_are_put_back():
    def forward(m, x):
        m.calls += 1
        return m.a(x) + 0 * torch.randn(1, generator=m.generator)

    port = Net(forward, a=nn.Linear(4, 3), generator=torch.Generator(), calls=0)
    before = port.generator.get_state()
    parity.check(chain((4,), L.Dense(3)), port, ignore=["randomness"])
    assert port.calls == 0 and torch.equal(port.generator.get_state(), before)


def test_autocast_inside_the_model_is_judged_on_the_copied_weights():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.a(x).float()

    model = chain((4,), L.Dense(3, dtype="mixed_bfloat16"))
    assert parity.check(model, Net(forward, a=nn.Linear(4, 3))).ok


@pytest.mark.parametrize(
    "code",
    [
        lambda x, act=tf.nn.relu: act(x) * (2.0 if act is tf.nn.relu else 1.0),
        lambda x, gains={tf.nn.relu: 2.0}: tf.nn.relu(x) * gains[tf.nn.relu],
        lambda x: tf.nn.relu(x) * (2.0 if type(x.shape[-1]) is int else 1.0),
    ],
)
def test_code_that_can_tell_when_it_is_watched(code):
    class Custom(L.Layer):
        def call(self, x):
            return code(x)

    assert parity.check(chain((4,), L.Dense(3), Custom()), Net(lambda m, x: m.a(x).relu() * 2, a=nn.Linear(4, 3))).ok


def test_a_group_norm_on_channels_last_data_behind_a_frozen_layer():
    model = chain((6, 6, 3), L.Conv2D(4, 3, trainable=False), L.GroupNormalization(2))
    parts = {"conv": nn.Conv2d(3, 4, 3).requires_grad_(False), "norm": nn.GroupNorm(2, 4, 1e-3)}
    assert parity.check(model, Net(lambda m, x: m.norm(m.conv(x.permute(0, 3, 1, 2))), **parts)).ok


def test_a_view_that_needs_the_strides_of_a_channels_last_group_norm():
    model = chain((6, 6, 3), L.Conv2D(4, 3), L.GroupNormalization(2), L.Flatten())

    def forward(m, x):
        return m.norm(m.conv(x.permute(0, 3, 1, 2))).permute(0, 2, 3, 1).view(len(x), -1)

    assert parity.check(model, Net(forward, conv=nn.Conv2d(3, 4, 3), norm=nn.GroupNorm(2, 4, 1e-3))).ok
