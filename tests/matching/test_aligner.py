import itertools

import numpy as np
import pytest
from keras import layers as L

from parity.keras_side.live import LiveRecording
from parity.layers.stepped import SteppedPass
from parity.matching.align import Aligner
from parity.matching.arrangement import Arrangement, permutations
from tests.engine.building import chain, data

IMAGE, FLAT = 1, 2  # the tensors after the convolution and after `Flatten`


@pytest.fixture(scope="module")
def run():
    model = chain((5, 5, 2), L.Conv2D(5, 1), L.Flatten(), L.Dense(3))
    return SteppedPass.of(next(LiveRecording(model, data(4, 5, 5, 2)).probes()))


@pytest.mark.parametrize("axes", list(itertools.permutations(range(4))))
def test_every_order_of_axes_is_told_by_the_values_alone(run, axes):
    anchor = Aligner(run).match(IMAGE, run.tensors[IMAGE].transpose(axes))
    assert anchor.arrangement.axes == axes


def test_a_flatten_with_channels_first_is_found_with_its_order(run):
    value = np.moveaxis(run.tensors[IMAGE], -1, 1).reshape(4, -1)
    anchors = {anchor.tensor: anchor.arrangement for anchor in Aligner(run).find(value)}
    np.testing.assert_array_equal(anchors[FLAT].to_keras(value), run.tensors[FLAT])


def test_rounding_is_no_difference_but_a_shuffle_or_one_wrong_value_is(run):
    aligner, image = Aligner(run), run.tensors[IMAGE]
    assert aligner.match(IMAGE, image * np.float32(1 + 1e-6))
    assert not aligner.find(np.random.default_rng(0).permutation(image.ravel()).reshape(image.shape))
    for position in range(0, image.size, 7):  # also those that the first, sampled look leaves out
        spoiled = image.copy()
        spoiled.flat[position] += 1
        assert not aligner.match(IMAGE, spoiled)


def test_a_wrong_value_keeps_the_usual_layout_unless_another_is_clearly_nearer(run):
    aligner, image, usual = Aligner(run), run.tensors[IMAGE], (0, 3, 1, 2)
    alike = np.tanh(image).transpose(0, 2, 1, 3)
    assert aligner.nearest(IMAGE, alike, usual, reordered=False).arrangement.axes == (0, 2, 1, 3)
    assert aligner.nearest(IMAGE, data(*image.shape, seed=1), usual, reordered=False).arrangement.axes == usual


@pytest.mark.parametrize("seed", range(20))
def test_an_arrangement_and_its_way_back_lose_nothing(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 5, rng.integers(2, 5)).tolist())
    array, moved = data(*shape), rng.permutation(shape).tolist()
    target = (moved[0], int(np.prod(moved[1:])))
    options = [Arrangement(shape, axes, target, rng.permutation(shape[-1])) for axes in permutations(shape, target)]
    assert options
    for option in options:
        np.testing.assert_array_equal(option.to_keras(option.to_torch(array)), array)
