"""Edits that need the Keras source to be run. With PyTorch as the reference, that is edited and recorded again."""

import pytest

from parity.project.pair import Pair
from parity.project.runner import Runner

ORIGINAL = """\
from torch import nn


def build():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4), nn.LeakyReLU(), nn.AvgPool2d(2),
        nn.Flatten(), nn.Linear(16, 3), nn.Tanh(),
    )
"""

FUNCTIONAL = """\
import keras
from keras import layers


def unit(x, slope):
    x = layers.Conv2D(4, 3, 2, "same")(x)  # halves the size
    return layers.LeakyReLU(slope)(layers.BatchNormalization()(x))


def build():
    image = keras.Input((8, 8, 2))
    x = layers.MaxPooling2D()(unit(image, 0.3))
    return keras.Model(image, layers.Dense(3)(layers.Flatten()(x)))
"""

SUBCLASSED = """\
import keras
import numpy as np


class Net(keras.Model):
    def __init__(self, epsilon=1e-3):
        super().__init__()
        self.dense = keras.layers.Conv1D(4, 1)
        self.norm = keras.layers.GroupNormalization(2, epsilon=epsilon)

    def call(self, x):
        return self.norm(self.dense(x)) * 3


def samples():
    return np.random.normal(size=(4, 2, 5))
"""

SCALED = """\
from torch import nn


class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * 2


def build():
    return Net(nn.Conv1d(2, 4, 1), nn.GroupNorm(2, 4))
"""


@pytest.fixture(scope="module")
def runner():
    with Runner() as shared:
        yield shared


def pair_of(folder, keras, torch, name="build", **settings):
    (folder / "port.py").write_text(keras)
    (folder / "original.py").write_text(torch)
    return Pair("port", folder, f"port.py:{name}", "original.py:build", reference="torch", **settings)


def test_a_functional_port_is_mended(runner, tmp_path):
    mended = runner.mend([pair_of(tmp_path, FUNCTIONAL, ORIGINAL)])

    assert mended.after[0].ok, str(mended.after[0])
    assert list(mended.files) == [str(tmp_path / "port.py")]
    assert mended.files[str(tmp_path / "port.py")][1].decode().splitlines()[5:] == [
        '    x = layers.Conv2D(4, 3, 2, "valid")(layers.ZeroPadding2D(1)(x))  # halves the size',
        "    return layers.LeakyReLU(slope)(layers.BatchNormalization(epsilon=1e-05)(x))",
        "",
        "",
        "def build():",
        "    image = keras.Input((8, 8, 2))",
        "    x = layers.AveragePooling2D(pool_size=2)(unit(image, 0.01))",
        '    return keras.Model(image, layers.Dense(3, activation="tanh")(layers.Flatten()(x)))',
    ]


def test_a_check_tries_each_fix_by_recording_again(runner, tmp_path):
    report = runner.check(pair_of(tmp_path, SUBCLASSED, SCALED, "Net", inputs="port.py:samples"))

    assert [(each.fix, each.verified, each.line, each.edit.span.line) for each in report.findings] == [
        ("use epsilon=1e-05", True, 6, 6),
        ("use 2 in place of 3", True, 12, 12),
    ]
    assert {finding.file for finding in report.findings} == {str(tmp_path / "port.py")}
    assert (tmp_path / "port.py").read_text() == SUBCLASSED


def test_a_constant_that_the_reference_shares_is_not_edited(runner, tmp_path):
    (tmp_path / "blocks.py").write_text(
        "from torch import nn\nSLOPE = 0.1\ndef act():\n    return nn.LeakyReLU(SLOPE)\n"
    )
    (tmp_path / "port.py").write_text(
        "from torch import nn\nimport blocks\nbuild = nn.Sequential(nn.Linear(4, 4), blocks.act())\n"
    )
    (tmp_path / "model.py").write_text(
        "import keras\nimport blocks\n"
        "model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), "
        "keras.layers.LeakyReLU(2 * blocks.SLOPE)])\n"
    )
    mended = runner.mend([Pair("port", tmp_path, "model.py:model", "port.py:build")])

    assert mended.after[0].ok, str(mended.after[0])
    assert [text.splitlines()[1:] for _, text in mended.files.values()] == [
        [b"SLOPE = 0.1", b"def act():", b"    return nn.LeakyReLU(0.2)"]
    ]
