"""Raw code whose last operation changes nearly nothing on ordinary values, as a small offset or a wide cap does."""

import keras
import pytest
import torch
import torch.nn.functional as F
from keras import layers, ops
from torch import nn

import parity

ENDINGS = {
    "offset": (lambda x: ops.softplus(x) + 1e-6, lambda x: F.softplus(x) + 1e-6),
    "offset on a magnitude": (lambda x: ops.abs(x) + 1e-6, lambda x: x.abs() + 1e-6),
    "cap": (lambda x: ops.minimum(ops.square(x), 50.0), lambda x: x.square().clamp(max=50)),
}
WRONG = [
    ("offset on a magnitude", torch.abs),
    ("offset", lambda x: F.softplus(x) + 1e-4),
    ("offset", lambda x: (F.softplus(x) + 1e-6).clamp(max=20)),
    ("offset on a magnitude", lambda x: x.abs() + 1e-6 + 1e-6),
    ("cap", torch.square),
    ("cap", lambda x: x.square().clamp(max=60)),
]


def check(ending, function, has_head):
    class Port(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.head = nn.Linear(4, 6), nn.Linear(6, 2) if has_head else nn.Identity()

        def forward(self, x):
            return self.head(function(self.first(x)))

    keras.utils.set_random_seed(0)
    stack = [layers.Dense(6), layers.Lambda(ENDINGS[ending][0]), *[layers.Dense(2)] * has_head]
    return parity.check(keras.Sequential([keras.Input((4,)), *stack]), Port())


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_same_ending_matches(ending, has_head):
    report = check(ending, ENDINGS[ending][1], has_head)

    assert report.ok, str(report)


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize(("ending", "function"), WRONG)
def test_another_ending_is_one_finding(ending, function, has_head):
    report = check(ending, function, has_head)

    assert len(report.findings) == 1, str(report)
