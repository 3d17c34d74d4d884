"""Lines, edits and Keras fixes for models that were built before parity was called."""

import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn

import parity


def cited(finding):
    return Path(finding.file).read_text().splitlines()[finding.line - 1].strip()


def norms(*epsilons):
    stack = [layer for each in epsilons for layer in (layers.Dense(4), layers.LayerNormalization(epsilon=each))]
    return keras.Sequential([keras.Input((4,)), *stack])


def normed(eps):
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4, eps))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        parts = [nn.Linear(4, 4)]
        parts.append(nn.LayerNorm(4))
        self.body = nn.Sequential(*parts)

    def forward(self, x):
        return self.body(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(2)))
        self.tail = nn.Sequential(
            normed(1e-3),
            normed(1e-2),
        )

    def forward(self, x):
        return self.tail(self.blocks(x))


def test_each_finding_cites_and_edits_the_line_that_has_its_value():
    findings = parity.check(norms(1e-3, 1e-3, 1e-3, 1e-3), Net()).findings

    assert [cited(finding) for finding in findings] == [
        "parts.append(nn.LayerNorm(4))",
        "parts.append(nn.LayerNorm(4))",
        "normed(1e-2),",
    ]
    assert [finding.edit.diff.splitlines()[-1].strip("+ ") for finding in findings[1:]] == [
        "parts.append(nn.LayerNorm(4, eps=0.001))",
        "normed(0.001),",
    ]


def test_a_model_without_source_has_its_finding_and_no_edit():
    port = eval("nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))")
    (finding,) = parity.check(norms(1e-3), port).findings

    assert (finding.fix, finding.line, finding.edit) == ("use eps=0.001", None, None)


def convolutional():
    image = keras.Input((8, 6, 3))
    x = layers.Conv2D(4, 3, activation="relu")(image)
    x = layers.BatchNormalization(name="norm")(x)
    return keras.Model(image, layers.GlobalAveragePooling2D()(x))


@pytest.mark.parametrize("options", [{"reference": "torch"}, {"weights": "torch"}])
def test_with_torch_as_the_reference_the_fixes_are_for_keras(options):
    model = convolutional()
    original = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    report = parity.check(model, original, torch.randn(4, 3, 8, 6), **options)

    assert report.reference == "torch"
    assert [(finding.fix, finding.verified) for finding in report.findings] == [
        ('use activation="tanh"', True),
        ("use epsilon=1e-05", True),
    ]
    assert [cited(finding) for finding in report.findings] == [
        line.strip() for line in inspect.getsourcelines(convolutional)[0][2:4]
    ]
    assert report.findings[1].edit.text == ", epsilon=1e-05"
    assert "use momentum=0.9" in [note.fix for note in report.notes]
    assert model.get_layer("norm").epsilon == 1e-3


def test_channels_first_samples_are_refused_while_keras_is_the_reference():
    with pytest.raises(parity.CannotCheck, match=re.escape("(4, 3, 8, 6)")):
        parity.check(convolutional(), nn.Conv2d(3, 4, 3), np.ones((4, 3, 8, 6)))


def test_an_unknown_reference_is_refused():
    with pytest.raises(ValueError, match="'pytorch'"):
        parity.check(norms(1e-3), normed(1e-3), reference="pytorch")
