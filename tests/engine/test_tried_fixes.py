"""A fix that is marked as tried works when its printed text is put into the port."""

import re

import pytest
import torch
import torch.nn.functional as F
from keras import layers as L
from keras import ops
from torch import nn

import parity
from tests.engine.building import Net, chain, data, found, graph


def dense(*layers, **settings):
    return lambda: chain((4,), L.Dense(4, **settings), *layers)


def image(*layers):
    return lambda: chain((8, 8, 2), *(layer() for layer in layers))


AFTER_LINEAR = "Net(lambda m, out: (lambda x: {})(m.a(out)), a=nn.Linear(4, 4))"
# The Keras model, the port with a gap, the wrong code for the gap, and where the right code is in the fix.
CASES = {
    "bias": (dense(), "nn.Linear(4, 4, {})", "bias=False", "pass (.*)"),
    "activation": (dense(activation="gelu"), AFTER_LINEAR, "F.relu(x)", "use (.*)"),
    "slope": (dense(activation="leaky_relu"), AFTER_LINEAR, "F.leaky_relu(x)", "use (.*)"),
    "no activation": (dense(activation="tanh"), AFTER_LINEAR, "x", "add (.*)"),
    "factor": (dense(L.Rescaling(2.5, 1)), AFTER_LINEAR, "x", "add (.*)"),
    "axis": (lambda: chain((5, 4), L.Dense(4, "softmax")), AFTER_LINEAR, "x.softmax(1)", "use (.*)"),
    "epsilon": (lambda: chain((4,), L.LayerNormalization()), "nn.LayerNorm(4, {})", "eps=1e-5", "use (.*)"),
    "shortcut": (
        lambda: graph(lambda x: L.Dense(4)(x) + x, (4,)),
        "Net(lambda m, x: (lambda out: {})(m.a(x)), a=nn.Linear(4, 4))",
        "out",
        "add the shortcut: out = (.*)",
    ),
    "padding in a function": (
        image(lambda: L.Conv2D(3, 3, padding="same")),
        "Net(lambda m, x: F.conv2d(x, m.w, m.b, {}), w=torch.ones(3, 2, 3, 3), b=torch.ones(3))",
        "padding=0",
        "use (.*)",
    ),
    "padding mode": (
        image(lambda: L.Conv2D(3, 3, padding="same")),
        "nn.Conv2d(2, 3, 3, padding=1, {})",
        "padding_mode='reflect'",
        "use (.*)",
    ),
    "pooling": (
        image(lambda: L.Conv2D(3, 1), lambda: L.AveragePooling2D(3, 1, "same")),
        "nn.Sequential(nn.Conv2d(2, 3, 1), nn.AvgPool2d(3, 1, 1, {}))",
        "count_include_pad=True",
        "use (.*)",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_printed_fix_makes_the_port_match(name):
    build, source, wrong, pattern = CASES[name]
    model, names = build(), {"torch": torch, "F": F, "nn": nn, "Net": Net}

    (finding,) = parity.check(model, eval(source.format(wrong), names)).findings

    assert finding.verified
    assert parity.check(model, eval(source.format(re.fullmatch(pattern, finding.fix)[1]), names)).ok


def test_a_function_is_not_told_to_pass_a_modules_argument():
    model = dense()()
    (finding,) = parity.check(model, Net(lambda m, x: F.linear(x, m.w), w=torch.ones(4, 4))).findings

    assert (finding.fix, finding.verified) == ("pass an nn.Parameter of the shape (4,) to F.linear, as bias=", True)
    assert parity.check(model, Net(lambda m, x: F.linear(x, m.w, bias=m.b), w=torch.ones(4, 4), b=torch.ones(4))).ok


@pytest.mark.parametrize(
    ("keras_side", "torch_side", "expected"),
    [
        (lambda y: ops.clip(y, -5, 5), lambda y: y.clamp(-1, 1), "use x.clamp(-5, 5)"),
        (lambda y: ops.log(y * y + 1e-6), lambda y: (y * y + 1e-3).log(), "use 1e-06 in place of 0.001"),
        (
            lambda y: ops.softmax(y @ ops.swapaxes(y, 1, 2) / 8**0.5) @ y,
            lambda y: (y @ y.mT / 8).softmax(-1) @ y,
            "use 2.828427 in place of 8",
        ),
        # Where the floor acts on every value, a line fits too. Only the other probes tell the two apart.
        (lambda y: ops.sqrt(ops.maximum(y * y, 1e-7)), lambda y: (y * y).sqrt(), "add torch.clamp(x, min=1e-07)"),
    ],
)
def test_a_fix_that_works_on_one_probe_only_is_not_offered(keras_side, torch_side, expected):
    model = graph(lambda x: L.Dense(3)(keras_side(L.Dense(8)(x))), (6, 5))
    port = Net(lambda m, x: m.b(torch_side(m.a(x))), a=nn.Linear(5, 8), b=nn.Linear(8, 3))
    (finding,) = parity.check(model, port).findings
    assert finding.verified
    assert finding.fix == expected


def test_a_moved_stride_and_a_faint_epsilon_between_the_two_convolutions_are_all_named():
    norm = L.BatchNormalization(epsilon=1.001e-5, name="norm")
    model = chain((8, 8, 3), L.Conv2D(5, 1, 2, name="first"), norm, L.Conv2D(5, 3, padding="same", name="second"))
    port = nn.Sequential(nn.Conv2d(3, 5, 1), nn.BatchNorm2d(5), nn.Conv2d(5, 5, 3, 2, 1))

    report = parity.check(model, port, data(2, 8, 8, 3))

    assert found(report) == [("stride", "first"), ("norm-epsilon", "norm"), ("stride", "second")]
    assert all(finding.verified for finding in report.findings)
