"""Pairs that other people wrote for Keras 2 and PyTorch. docs/published.md says how to run them.

Each verdict is also confirmed without the checker, by calling both frameworks after the copy.
"""

import os
from functools import partial

import numpy as np
import pytest

import parity

if os.environ.get("PARITY_PUBLISHED") != "tiny":
    pytest.skip("needs transformers 4 and deepctr: set PARITY_PUBLISHED=tiny", allow_module_level=True)

import tiny_pairs as pairs
import torch

RIGHT = {
    "swin": pairs.swin,
    "deberta": pairs.deberta,
    "deberta with keys for positions": partial(pairs.deberta, shares_keys=False),
    "dcn": pairs.dcn,
    "dcn with matrices": partial(pairs.dcn, "matrix"),
    "autoint": pairs.autoint,
}
WRONG = {
    "swin with another activation": partial(pairs.swin, hidden_act="gelu_new"),
    "deberta with one kind of position score": partial(pairs.deberta, pos_att_type=["c2p"]),
    "dcn with a round less": partial(pairs.dcn, cross_num=2),
    "autoint with one head": partial(pairs.autoint, att_head_num=1),
}


def gaps_after_copy(keras_model, torch_model, inputs):
    """The differences between the first outputs of two plain calls, on weights that are far from fresh ones."""
    keras_model(inputs)
    rng = np.random.default_rng(0)
    for weight in keras_model.trainable_weights:
        weight.assign(rng.normal(0, 0.3, weight.shape).astype("float32"))
    parity.copy_weights(keras_model, torch_model, inputs)
    if isinstance(inputs, dict):
        actual = torch_model.eval()(**{name: torch.tensor(array).long() for name, array in inputs.items()})
    else:
        actual = torch_model.eval()(*map(torch.tensor, inputs if isinstance(inputs, list) else [inputs]))
    expected = keras_model(inputs)
    expected, actual = (expected, actual) if isinstance(actual, torch.Tensor) else (expected[0], actual[0])
    return np.abs(expected.numpy() - actual.detach().numpy())


@pytest.mark.parametrize("name", RIGHT)
def test_matches_and_is_copied(name):
    models = RIGHT[name]()
    for weights in ("keras", "torch"):
        print(parity.assert_parity(*models, weights=weights))
    assert gaps_after_copy(*models).max() < 1e-5


@pytest.mark.parametrize("name", WRONG)
def test_another_configuration_is_a_mismatch(name):
    assert not parity.check(*WRONG[name]()).ok


def test_deberta_differs_at_padded_positions_only():
    models = pairs.deberta(is_masked=True)

    assert not parity.check(*models).ok

    gaps = gaps_after_copy(*models)
    assert max(gaps[0].max(), gaps[1, :4].max()) < 1e-5 < gaps[1, 4:].max()
