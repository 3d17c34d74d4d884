"""Short ways to write a pair of models."""

import keras
import numpy as np
import torch
from torch import nn

import parity


class Net(nn.Module):
    """A module from its forward function and its parts. Bare tensors become parameters."""

    def __init__(self, forward, **parts):
        super().__init__()
        self._forward = forward
        for name, part in parts.items():
            setattr(
                self,
                name,
                nn.Parameter(part) if type(part) is torch.Tensor and not isinstance(part, nn.Buffer) else part,
            )

    def forward(self, *inputs):
        return self._forward(self, *inputs)


def chain(shape, *layers, dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])


def graph(function, *shapes, dtype="float32"):
    inputs = [keras.Input(shape, dtype=dtype) for shape in shapes]
    return keras.Model(inputs if len(inputs) > 1 else inputs[0], function(*inputs))


def data(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def padded_ids(vocabulary=11):
    ids = np.random.default_rng(0).integers(1, vocabulary, size=(4, 6))
    return ids * (np.arange(6) < np.array([[6], [2], [4], [5]]))


def found(report):
    return [(finding.rule, finding.keras_layer) for finding in report.findings]


def noted(report):
    return {note.rule for note in report.notes}


def assert_right(model, port, inputs=None):
    """A match in both directions. With inputs, also a copy whose result is compared without parity."""
    for weights in ("keras", "torch"):
        report = parity.check(model, port, inputs, weights=weights)
        assert report.ok, str(report)
    if inputs is None:
        return
    rng = np.random.default_rng(1)
    for weight in model.weights:
        if len(weight.shape) == 1 or weight.name == "bias":
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
    parity.copy_weights(model, port, inputs)
    arrays = inputs if isinstance(inputs, list) else [inputs]
    moved = any("was given" in note.message for note in report.notes)
    tensors = [torch.tensor(np.moveaxis(a, -1, 1) if moved and a.ndim > 2 else a) for a in arrays]
    actual = keras.tree.flatten(port.eval()(*tensors))
    for ours, theirs in zip(keras.tree.flatten(model(inputs)), actual, strict=True):
        theirs = theirs.detach().numpy()
        theirs = np.moveaxis(theirs, 1, -1) if theirs.shape != ours.shape else theirs
        np.testing.assert_allclose(theirs, ours, atol=1e-4 * np.abs(ours).max())
    report = parity.check(model, port, inputs, weights="own")
    assert report.ok, str(report)
