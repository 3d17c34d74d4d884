"""Large weights are moved in bands, which must cover every value once."""

import numpy as np
import pytest

from parity.matching.links import add_into, whole


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((301, 250), (1, 0)), ((301, 250), (0, 1)), ((3, 3, 70, 130), (3, 2, 0, 1)), ((7,) * 6, (5, 4, 0, 1, 2, 3))],
)
def test_a_large_kernel_moves_exactly_in_both_directions(shape, axes):
    kernel = np.random.default_rng(0).random(shape, "float32")
    moved, back = np.zeros(kernel.transpose(axes).shape, "float32"), np.ones(shape, "float32")

    add_into(moved, whole, kernel.transpose(axes))
    add_into(back, lambda array: array.transpose(axes), moved)

    assert np.array_equal(moved, kernel.transpose(axes))
    assert np.array_equal(back, kernel + 1)
