"""The MNIST examples, on the real digits."""

import numpy as np
import pytest

import parity
from examples import copy_trained, digits, train_side_by_side


@pytest.fixture(scope="module")
def data():
    return digits.load()


@pytest.mark.parametrize("train_and_copy", [copy_trained.keras_to_torch, copy_trained.torch_to_keras])
def test_a_trained_model_and_its_copy_read_every_held_out_digit_alike(train_and_copy, data):
    train, _, held_out = data
    models = train_and_copy(train)
    in_keras, in_torch = copy_trained.predictions(*models, held_out.images)

    parity.assert_parity(*models, held_out.images, weights="own")
    np.testing.assert_array_equal(in_keras, in_torch)
    assert (in_keras == held_out.labels).mean() > 0.9


def test_both_sides_start_out_alike_and_stop_early(data):
    train, *rest = data
    few = digits.Digits(train.images[:200], train.labels[:200])
    runs = train_side_by_side.train_side_by_side([few, *rest], seed=0)

    assert train_side_by_side.distance(runs["Keras"], runs["PyTorch"])[:5].max() < 1e-5
    for run in runs.values():
        assert run.validation_losses[-1] < run.validation_losses[0] / 2
        assert len(run.validation_losses) == run.best_epoch + train_side_by_side.PATIENCE
