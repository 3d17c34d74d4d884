"""Plant one fault in a right port, mend it, and compare the source with what a person would have written."""

from functools import cache

import keras
import numpy as np
import pytest
from keras import layers

from parity.keras_side.live import LiveRecording
from parity.project.mending import mend_port


@cache
def dense():
    x = start = keras.Input((4,))
    for slope in (0.1, 0.2):
        y = layers.LeakyReLU(slope)(layers.Dense(4)(layers.LayerNormalization()(x)))
        x = layers.Add()([x, y])
    x = layers.Dense(3, activation="tanh")(layers.Rescaling(0.5)(x))
    return LiveRecording(keras.Model(start, x))


DENSE = """\
import torch
from torch import nn

EPS = 1e-3


class Block(nn.Module):
    def __init__(self, slope, eps=EPS):
        super().__init__()
        self.norm = nn.LayerNorm(4, eps=eps)
        self.linear = nn.Linear(4, 4)
        self.slope = slope

    def forward(self, x):
        y = self.linear(self.norm(x))
        y = nn.functional.leaky_relu(y, self.slope)
        return x + y


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(slope) for slope in (0.1, 0.2)])
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        x = self.head(0.5 * x)  # the scores
        return torch.tanh(x)


build = Net
"""


@cache
def image():
    stack = [
        layers.Conv2D(4, 3, strides=2, padding="same", use_bias=False),
        layers.BatchNormalization(),
        layers.Activation("gelu"),
        layers.Conv2D(4, 3, padding="same", use_bias=False),
        layers.BatchNormalization(epsilon=1e-4),
        layers.Activation("gelu"),
        layers.MaxPooling2D(),
        layers.GlobalAveragePooling2D(),
    ]
    return LiveRecording(keras.Sequential([keras.Input((8, 8, 2)), *stack]))


IMAGE = """\
from torch import nn


def unit(channels, stride, padding, eps):
    return [nn.Conv2d(channels, 4, 3, stride, padding, bias=False), nn.BatchNorm2d(4, eps), nn.GELU()]


def build():
    return nn.Sequential(
        nn.ZeroPad2d((0, 1, 0, 1)),
        *unit(2, 2, 0, 0.001),
        *unit(4, 1, 1, eps=0.0001),
        nn.MaxPool2d(2),  # to 2x2
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
"""


def mended(tmp_path, recording, source, **settings):
    path = tmp_path / "port.py"
    path.write_bytes(data := source if isinstance(source, bytes) else source.encode())
    result = mend_port(path, recording, **settings)

    assert path.read_bytes() == data
    assert result.before[0].verdict == "mismatch", str(result.before[0])
    return result.after[0], result.files.get(str(path), (data, data))[1]


def planted(source, right, wrong):
    assert source.count(right) == 1
    return source.replace(right, wrong)


# The right code, the wrong code, and what the edit makes of that if it is not the right code again.
IN_DENSE = {
    "a global behind a default": ("EPS = 1e-3", "EPS = 1e-5", "EPS = 0.001"),
    "a keyword left out": ("4, eps=eps)", "4)", None),
    "a module that is never called": ("self.linear(self.norm(x))", "self.linear(x)", None),
    "an item of a loop's list": ("(0.1, 0.2)", "(0.1, 0.3)", None),
    "another function": ("torch.tanh(x)", "torch.sigmoid(x)", None),
    "a missing factor": ("0.5 * x)", "x)", "x * 0.5)"),
    "a missing shortcut": (")\n        return x + y", ")\n        return y", ") + x\n        return y"),
    "another operator": ("x + y", "x * y", None),
    "an extra statement": ("        return x + y", "        y = y.sigmoid()\n        return x + y", None),
    "an extra method": ("self.norm(x))", "self.norm(x).relu())", None),
}
IN_IMAGE = {
    "a helper's argument": ("eps=0.0001", "eps=0.01", None),
    "a positional stride": ("unit(4, 1, 1,", "unit(4, 2, 1,", None),
    "another module": ("nn.GELU()", "nn.ReLU()", None),
    "a missing module": (", nn.GELU()]", "]", None),
    "an extra module": ("        nn.Flatten(),\n", "        nn.Tanh(),\n        nn.Flatten(),\n", None),
    "another pooling": ("nn.MaxPool2d", "nn.AvgPool2d", None),
    "another global pooling": ("AdaptiveAvg", "AdaptiveMax", None),
    "the amounts of a padding": ("(0, 1, 0, 1)", "(1, 0, 0, 1)", None),
}
CASES = {
    **{name: (dense, DENSE, *case) for name, case in IN_DENSE.items()},
    **{name: (image, IMAGE, *case) for name, case in IN_IMAGE.items()},
}


@pytest.mark.parametrize(("recording", "source", "right", "wrong", "expected"), CASES.values(), ids=CASES)
def test_a_planted_fault_is_mended_where_it_is(tmp_path, recording, source, right, wrong, expected):
    report, text = mended(tmp_path, recording(), planted(source, right, wrong))

    assert text.decode() == source.replace(right, expected or right)
    assert report.ok, str(report)


def test_a_line_that_builds_two_layers_stays_if_they_want_different_things(tmp_path):
    source = planted(IMAGE, "(4, eps)", "(4)").replace(", eps):", ", **unused):").replace("0, 0.001", "0")
    report, text = mended(tmp_path, image(), source)

    assert text.decode() == source
    assert [(finding.rule, finding.line, finding.edit) for finding in report.findings] == [
        ("norm-epsilon", 5, None)
    ] * 2


def test_a_waived_layer_keeps_its_setting(tmp_path):
    source = planted(DENSE, "4, eps=eps)", "4)")
    first = dense().outline.weights[0].layer

    assert mended(tmp_path, dense(), source, ignore=(f"norm-epsilon:{first}",))[1].decode() == source


def test_a_global_that_other_code_reads_stays(tmp_path):
    source = planted(DENSE, "EPS = 1e-3", "EPS = 1e-5\nTOLERANCE = 2 * EPS")
    report, text = mended(tmp_path, dense(), source)

    assert text.decode() == source.replace("eps=eps", "eps=0.001")
    assert report.ok


def test_an_edit_brings_its_import(tmp_path):
    source = "from torch.nn import *\nimport os\n" + IMAGE.removeprefix("from torch import nn\n").replace("nn.", "")
    report, text = mended(tmp_path, image(), planted(source, "GELU", "ReLU"))

    assert report.ok
    assert text.decode().startswith("from torch.nn import *\nfrom torch import nn\nimport os\n")


@pytest.mark.parametrize(
    ("encoding", "newline", "indent"), [("utf-8-sig", "\r\n", "\t"), ("latin-1", "\n", "  "), ("utf-8", "\r", "    ")]
)
def test_every_other_byte_stays_as_it_was_saved(tmp_path, encoding, newline, indent):
    def saved(source):
        source = source.replace("nn.MaxPool2d(2)", '{"é½": nn.MaxPool2d(2)}["é½"]').rstrip("\n")
        header = "# coding: latin-1\n" * (encoding == "latin-1")
        return (header + source).replace("    ", indent).replace("\n", newline).encode(encoding)

    wrong = saved(planted(IMAGE, "        nn.ZeroPad2d((0, 1, 0, 1)),\n", "        nn.ZeroPad2d((1, 1, 0, 1)),\n"))
    report, text = mended(tmp_path, image(), wrong.replace(b"MaxPool", b"AvgPool"))

    assert text == saved(IMAGE)
    assert report.ok


def test_a_width_changes_together_with_the_layers_that_take_it(tmp_path):
    stack = [layers.Dense(8), layers.LayerNormalization(epsilon=1e-5), layers.Dense(2)]
    recording = LiveRecording(keras.Sequential([keras.Input((4,)), *stack]))
    source = "from torch import nn\nbuild = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 2))\n"
    report, text = mended(tmp_path, recording, source)

    assert text.decode() == source.replace("6", "8")
    assert report.ok


def test_an_optimizer_keeps_its_class_if_another_number_is_enough(tmp_path):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    source = (
        "import torch\nbuild = torch.nn.Linear(4, 3)\n"
        "def loss(scores, wanted):\n    return (scores - wanted).abs().mean()\n"
        "def optimizer(parameters):\n    return torch.optim.SGD(parameters, 0.1)\n"
    )
    report, text = mended(tmp_path, LiveRecording(model, targets=np.ones((16, 3))), source, twin=True)

    assert report.ok, str(report)
    assert text.decode().splitlines()[3::2] == [
        "    return torch.nn.functional.mse_loss(scores, wanted.view_as(scores))",
        "    return torch.optim.SGD(parameters, 0.05)",
    ]
