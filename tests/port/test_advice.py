"""A layer that a hand-written port lacks, or has in another form, is given as code that mends it."""

import re

import keras
import pytest
from keras import layers
from torch import nn

import parity


@pytest.mark.parametrize(
    ("layer", "wrong", "code"),
    [
        (
            lambda: layers.Conv1D(4, 3, padding="same", use_bias=False),
            None,
            "nn.Conv1d(4, 4, 3, padding=1, bias=False)",
        ),
        (lambda: layers.BatchNormalization(), None, "nn.BatchNorm1d(4, eps=0.001, momentum=0.01)"),
        (lambda: layers.GroupNormalization(2), lambda: nn.BatchNorm1d(4), "nn.GroupNorm(2, 4, eps=0.001)"),
    ],
)
def test_the_advice_is_the_layers_translation_and_it_mends_the_port(layer, wrong, code):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((6, 3)), layers.Conv1D(4, 2, activation="tanh"), layer(), layers.ReLU(), layers.Conv1D(2, 2)]
    )

    def port(middle):
        return nn.Sequential(nn.Conv1d(3, 4, 2), nn.Tanh(), middle, nn.ReLU(), nn.Conv1d(4, 2, 2))

    (finding,) = parity.check(model, port(wrong() if wrong else nn.Identity())).findings

    assert re.search(r": (nn\..*)", finding.fix)[1] == code
    assert parity.check(model, port(eval(code))).ok
