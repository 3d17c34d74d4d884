"""Models that write to their own weights during a call."""

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers as L
from torch import nn

import parity
from tests.engine.building import Net, chain, data, found

MASK = np.triu(np.ones((4, 3), "float32"))
TRAINING = {"targets": data(6, 3), "torch_loss": F.mse_loss, "torch_optimizer": lambda p: torch.optim.SGD(p, 0.1)}


class Masked(L.Layer):
    """As PixelCNN and MADE are often written."""

    def __init__(self):
        super().__init__()
        self.dense = L.Dense(3)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        self.dense.kernel.assign(self.dense.kernel * MASK)
        return self.dense(x)


def set_data(weight, mask):
    weight.data = weight.data * mask


def through_data(weight, mask):
    weight.data.mul_(mask)


@torch.no_grad()
def without_gradient(weight, mask):
    weight.mul_(mask)


def through_a_view(weight, mask):
    weight.detach().view(-1).mul_(mask.flatten())


def port(write, mask=MASK):
    def forward(m, x):
        write(m.linear.weight, m.mask)
        return m.linear(x)

    return Net(forward, linear=nn.Linear(4, 3), mask=nn.Buffer(torch.tensor(mask.T.copy())))


@pytest.mark.parametrize("write", [set_data, through_data, without_gradient, through_a_view])
def test_a_weight_that_both_sides_mask_in_each_call(write):
    model, right = chain((4,), Masked()), port(write)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    before, keras_before = right.linear.weight.detach().clone(), model.get_weights()[0]

    parity.assert_parity(model, right, data(6, 4), **TRAINING)

    assert torch.equal(right.linear.weight, before)
    assert np.array_equal(model.get_weights()[0], keras_before)
    assert not parity.check(model, port(write, np.triu(MASK, 1)), data(6, 4)).ok


def test_a_recording_holds_the_masked_probes(tmp_path):
    parity.record(chain((4,), Masked()), tmp_path / "model.parity", data(6, 4))

    assert parity.check(tmp_path / "model.parity", port(set_data)).ok
    assert not parity.check(tmp_path / "model.parity", nn.Linear(4, 3)).ok


def test_a_buffer_that_is_written_twice_is_followed_and_left_alone():
    def forward(m, x):
        m.scale.fill_(1)
        m.scale.add_(1)
        return m.linear(x) * m.scale

    right = Net(forward, linear=nn.Linear(4, 3), scale=nn.Buffer(torch.zeros(())))

    assert parity.check(chain((4,), L.Dense(3), L.Rescaling(2.0)), right, data(6, 4)).ok
    assert right.scale == 0


class Centred(L.Layer):
    def build(self, shape):
        self.centre = self.add_weight(shape=shape[-1:], initializer="zeros", trainable=False)

    def call(self, x, training=False):
        centred = x - self.centre
        if training:
            self.centre.assign(0.9 * self.centre + 0.1 * keras.ops.mean(x, 0))
        return centred


@pytest.mark.parametrize(("share", "rules"), [(0.1, []), (0.01, ["running-statistics"]), (0, ["running-statistics"])])
def test_a_moving_average_of_the_users_own(share, rules):
    def forward(m, x):
        centred = (hidden := m.linear(x)) - m.centre
        if m.training and share:
            m.centre = m.centre.lerp(hidden.detach().mean(0), share)
        return centred

    model = chain((4,), L.Dense(3), Centred(name="centred"))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    written = Net(forward, linear=nn.Linear(4, 3), centre=nn.Buffer(torch.zeros(3)))

    assert found(parity.check(model, written, data(6, 4), **TRAINING)) == [(rule, "centred") for rule in rules]


def test_caches_are_left_as_they_were():
    class History:
        def __init__(self):
            self.results = []

    def forward(m, x):
        m.cache[: len(x)] = m.linear(x)
        m.history.results.append(x)
        return m.cache[: len(x)] * 1

    right = Net(forward, linear=nn.Linear(4, 3), history=History())
    right.cache = torch.zeros(16, 3)

    assert parity.check(chain((4,), L.Dense(3)), right, data(6, 4)).ok
    assert (right.history.results, right.cache.any(), right.cache.requires_grad) == ([], False, False)


@pytest.mark.parametrize(("constraint", "activation"), [(keras.constraints.MaxNorm(0.25), None), (None, "tanh")])
def test_a_write_that_only_the_port_has_is_named_and_never_deleted(constraint, activation):
    def forward(m, x):
        m.linear.weight.data = torch.renorm(m.linear.weight.data, 2, 0, 0.25)
        return m.linear(x)

    model = chain((4,), L.Dense(3, activation, kernel_constraint=constraint))
    findings = {each.rule: each for each in parity.check(model, Net(forward, linear=nn.Linear(4, 3))).findings}

    write = findings.pop("written-weight")
    assert ("MaxNorm" in write.message) == bool(constraint)
    assert not write.edit and not write.verified
    assert list(findings) == ["missing-activation"] * bool(activation)
