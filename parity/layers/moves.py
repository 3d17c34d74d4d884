"""Layers and operations that only move values about. The two sides need not do that at the same places."""

from __future__ import annotations

import numpy as np

from parity.layers.step import Shape, Step, each_rank
from parity.layers.window import Pads

TRANSPOSES = frozenset("T mT t transpose swapaxes swapdims permute movedim moveaxis".split())
RESHAPES = frozenset("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze".split())
COPIES = frozenset("contiguous clone to type type_as float double half bfloat16 cpu cuda detach data tap".split())
SELECTIONS = frozenset("getitem chunk split split_with_sizes tensor_split unbind narrow select index_select".split())
MOVES = TRANSPOSES | RESHAPES | COPIES | SELECTIONS  # all such PyTorch operations
# These give the channels of several pixels to one pixel, or the other way round. Each has its channels on axis 1.
PATCHES = frozenset("pixel_shuffle pixel_unshuffle unfold fold".split())


class Move(Step):
    kinds = ("Reshape", "Permute", "Identity", "Masking", *each_rank("Cropping{}D"))
    only_moves = True


class Flatten(Move):
    kinds = ("Flatten",)

    def as_flattened(self, shape: Shape) -> tuple[int, ...]:
        """Keras puts the channels last before it flattens, whatever the data format."""
        return (shape[0], *shape[2:], shape[1]) if self.has_channels_first and len(shape) > 2 else tuple(shape)


class ZeroPadding(Move):
    kinds = each_rank("ZeroPadding{}D")

    @property
    def pads(self) -> Pads:
        return [(before, after) for before, after in np.reshape(self.settings["padding"], (-1, 2)).tolist()]
