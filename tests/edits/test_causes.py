"""Faults that look like others. Each gets its own cause, and an edit that leaves nothing over."""

from functools import cache

import numpy as np
import pytest
import torch
from keras import layers, ops
from torch import nn

import parity
from parity.keras_side.live import LiveRecording
from parity.project.mending import mend_port
from tests.engine.building import Net, chain, padded_ids

PORT = """\
import torch
import torch.nn.functional as F
from torch import nn


class build(nn.Module):
    def __init__(self):
        super().__init__()
        {}

    def forward(self, x):
        return {}
"""


class Gained(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=shape[-1:], initializer="ones")
        self.shift = self.add_weight(name="shift", shape=shape[-1:], initializer="zeros")

    def call(self, x):
        return ops.tanh(x) * self.gain + self.shift


def pad_after_scaling():
    return chain((4, 4, 2), layers.Rescaling(2.0, -1.0), layers.Conv2D(3, 3, padding="same")), None


def pad_before_scaling():
    return chain((4, 4, 2), layers.ZeroPadding2D(1), layers.Rescaling(1.0, -1.0), layers.Conv2D(3, 3)), None


def mirrored():
    mirror = layers.Lambda(lambda x: ops.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "reflect"))
    return chain((4, 4, 2), mirror, layers.Conv2D(3, 3)), None


def causal():
    return chain((6, 2), layers.Conv1D(3, 3, padding="causal"), layers.Dense(2)), None


def gained():
    return chain((3,), layers.Dense(4), Gained()), None


def factors():
    return chain((4, 4, 2), layers.Lambda(lambda x: x * np.float32([0.5, 3])), layers.Conv2D(3, 3)), None


def dense():
    return chain((3,), layers.Dense(4, "relu"), layers.Dense(2)), None


def pooled():
    return chain((4, 4, 2), layers.Conv2D(3, 3, activation="relu"), layers.AveragePooling2D(2)), None


def masked():
    table = layers.Embedding(11, 4, mask_zero=True)
    return chain((6,), table, layers.GlobalAveragePooling1D(), dtype="int32"), padded_ids()


@cache
def recording(pair):
    return LiveRecording(*pair())


CONV = "self.conv = nn.Conv2d(2, 3, 3)"
DENSE = "self.a, self.b = nn.Linear(3, 4), nn.Linear(4, 2)"
GAIN = "self.a, self.gain, self.shift = nn.Linear(3, 4), nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(4))"
MEAN = "(self.table(x) * (keep := {})[..., None]).sum(1) / keep.sum(1, keepdim=True).clamp(min=1e-7)"

# The Keras model, the port's modules, the rule, the wrong code and what the edit makes of it.
CASES = {
    "padded too early": (
        *(pad_after_scaling, CONV, "layer-order"),
        "self.conv(F.pad(x, (1, 1, 1, 1)) * 2 - 1)",
        "self.conv(F.pad(x * 2 - 1, (1, 1, 1, 1)))",
    ),
    "padded too late": (
        *(pad_before_scaling, CONV, "layer-order"),
        "self.conv(F.pad(x - 1, (1, 1, 1, 1)))",
        "self.conv(F.pad(x, (1, 1, 1, 1)) - 1)",
    ),
    "padded on one side": (
        *(pad_before_scaling, CONV, "padding"),
        "self.conv(F.pad(x, (2, 0, 1, 1)) - 1)",
        "self.conv(F.pad(x, (1, 1, 1, 1)) - 1)",
    ),
    "zeros for a mirror": (
        *(mirrored, CONV, "padding"),
        "F.conv2d(x, self.conv.weight, self.conv.bias, padding=1)",
        'F.conv2d(F.pad(x, (1, 1, 1, 1), mode="reflect"), self.conv.weight, self.conv.bias, padding=0)',
    ),
    "cut at the wrong end": (
        *(causal, "self.conv, self.b = nn.Conv1d(2, 3, 3, padding=2), nn.Linear(3, 2)", "padding"),
        "self.b(self.conv(x.mT)[:, :, 2:].mT)",
        "self.b(self.conv(x.mT)[:, :, :-2].mT)",
    ),
    "an activation behind an average": (
        *(pooled, CONV, "layer-order"),
        "F.relu(F.avg_pool2d(self.conv(x), 2))",
        "F.avg_pool2d(F.relu(self.conv(x)), 2)",
    ),
    "an unused gain": (
        *(gained, GAIN, "missing-scale"),
        "self.a(x).tanh() + self.shift",
        "self.a(x).tanh() * self.gain + self.shift",
    ),
    "an unused shift": (
        *(gained, GAIN, "missing-bias"),
        "self.a(x).tanh() * self.gain",
        "self.a(x).tanh() * self.gain + self.shift",
    ),
    "a factor for each channel": (
        *(factors, CONV, "constant-factor"),
        "self.conv(x)",
        "self.conv(x * x.new_tensor([0.5, 3.0]).view(-1, 1, 1))",
    ),
    "a clamp before an activation": (
        *(dense, DENSE, "extra-operation"),
        "self.b(self.a(x).clamp(-5, 5).relu())",
        "self.b(self.a(x).relu())",
    ),
    "a clamp that equals an activation": (
        *(dense, DENSE, "extra-operation"),
        "self.b(self.a(x).relu()).clamp(-1, 1)",
        "self.b(self.a(x).relu())",
    ),
    **{
        f"the mask {test}": (
            masked,
            "self.table = nn.Embedding(11, 4)",
            "mask",
            MEAN.format(test),
            MEAN.format("x != 0"),
        )
        for test in ("x != 1", "x > 1", "x == 0")
    },
}


@pytest.mark.parametrize(("pair", "modules", "rule", "wrong", "right"), CASES.values(), ids=CASES)
def test_the_cause_is_named_and_only_that_is_edited(tmp_path, pair, modules, rule, wrong, right):
    (path := tmp_path / "port.py").write_text(PORT.format(modules, wrong))
    mended = mend_port(path, recording(pair))

    assert [finding.rule for finding in mended.before[0].findings] == [rule], str(mended.before[0])
    assert mended.files[str(path)][1].decode() == PORT.format(modules, right)
    assert mended.after[0].ok


def test_a_port_that_pads_early_and_has_another_fault_is_not_told_to_pad_again(tmp_path):
    (path := tmp_path / "port.py").write_text(PORT.format(CONV, "self.conv(F.pad(x, (1, 1, 1, 1)) * 2 - 0.5)"))
    mended = mend_port(path, recording(pad_after_scaling))

    assert [finding.rule for finding in mended.before[0].findings] == ["unexplained"]
    assert not mended.files


def test_a_norm_by_hand_that_only_adds_lacks_the_scale_and_not_the_bias():
    model = chain((3,), layers.Dense(4), layers.LayerNormalization())
    parts = {"a": nn.Linear(3, 4), "beta": torch.zeros(4)}

    def forward(m, x):
        y = m.a(x)
        centred = y - y.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-3).rsqrt() + m.beta

    assert [finding.rule for finding in parity.check(model, Net(forward, **parts)).findings] == ["missing-scale"]


def test_a_custom_layer_that_is_wholly_absent_is_a_missing_layer():
    assert {finding.rule for finding in parity.check(gained()[0], nn.Linear(3, 4)).findings} == {"missing-layer"}


def test_a_keras_port_is_told_to_add_the_clamp_that_pytorch_has():
    original = Net(lambda m, x: m.a(x).clamp(0, 2), a=nn.Linear(3, 4))
    (finding,) = parity.check(chain((3,), layers.Dense(4, name="a")), original, reference="torch").findings

    assert finding.fix == 'add layers.ReLU(max_value=2) after "a"'
