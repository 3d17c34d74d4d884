"""The mapping between weights. One mapping serves both directions.

A link says that a rearranged piece of a Keras weight equals a rearranged piece of a PyTorch
tensor. Values only move, so writing through either rearrangement is exact.

>>> kernel = np.zeros((2, 3))
>>> add_into(kernel, np.transpose, np.arange(6.0).reshape(3, 2))
>>> kernel[0].tolist()
[0.0, 2.0, 4.0]
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from parity.recording.data import Array

Pick = Callable[[Array], Array]  # selects and rearranges values, and computes nothing
KerasWeights = Callable[[int], Array]  # gives the values of a Keras weight, by its position

_BAND = 16  # values of float32 in a cache line
_CACHED = 2**16  # an array with no more values fits in the cache whole


def whole(array: Array) -> Array:
    return array


def along(axis: int, positions: Array) -> Pick:
    return lambda array: array.take(positions, axis)


def then(first: Pick, second: Pick) -> Pick:
    return lambda array: second(first(array))


def shape_after(pick: Pick, shape: tuple[int, ...]) -> tuple[int, ...]:
    return pick(np.broadcast_to(np.float32(0), shape)).shape


@dataclass(frozen=True)
class Slot:
    """A PyTorch tensor, or a piece of one, as an operation uses it."""

    tensor: str
    tensor_shape: tuple[int, ...]
    shape: tuple[int, ...]
    pick: Pick = whole
    operand: int | None = None  # the value in the graph that it is
    flipped: bool = False  # stored as (in, out), like a Keras kernel

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        return self.size == math.prod(self.tensor_shape)

    @property
    def start(self) -> int:
        """Where in the tensor the piece begins."""
        if self.is_whole:
            return 0
        return int(self.pick(np.arange(math.prod(self.tensor_shape), dtype=np.int32).reshape(self.tensor_shape)).min())

    def then(self, pick: Pick) -> "Slot":
        """The slot that a further rearrangement makes of this one."""
        return replace(self, shape=shape_after(pick, self.shape), pick=then(self.pick, pick))

    def transposed(self) -> "Slot":
        """A kernel that is stored as (in, out), as (out, in). A vector becomes the kernel of one unit."""
        return replace(self.then(lambda array: np.atleast_2d(array.T)), flipped=not self.flipped)

    def cut(self, axis: int, positions: Array) -> "Slot":
        """A piece of this slot. It is no operand by itself, so the operation waits for the other pieces."""
        return replace(self.then(along(axis, positions)), operand=None)


@dataclass(frozen=True)
class Link:
    """`pick` of a Keras weight holds the same values as a slot. `how` says so in words, for the report."""

    weight: int
    pick: Pick
    slot: Slot
    how: str
    # A one-way link adds to what the two-way links wrote: a second bias, or a bias folded into a mean.
    only: Literal["to torch", "to keras"] | None = None
    sign: int = 1
    rooted: bool = False  # PyTorch holds the square root, a deviation for a variance

    @property
    def key(self) -> tuple[int, str, str, int]:
        return self.weight, self.slot.tensor, self.how, self.slot.start

    def as_second_bias(self, slot: Slot) -> "Link":
        """The link to a further bias that PyTorch adds where Keras has one."""
        return replace(self, slot=slot, how="zero; added on the way back", only="to keras")

    def as_merged_bias(self) -> "Link":
        """The link of a further bias that Keras adds where PyTorch has one."""
        return replace(self, how="added to another bias", only="to torch")

    def to_torch(self, weight: Array) -> Array:
        piece = self.pick(weight).reshape(self.slot.shape)
        return np.sqrt(piece) if self.rooted else piece if self.sign > 0 else -piece

    def to_keras(self, tensor: Array) -> Array:
        piece = self.slot.pick(tensor)
        return np.square(piece) if self.rooted else piece if self.sign > 0 else -piece


def add_into(array: Array, pick: Pick, values: Array) -> None:
    """Add values to the elements of an array that `pick` selects."""
    view = pick(array)
    if np.may_share_memory(view, array):
        _add_in_bands(view, values.reshape(view.shape))
    else:
        positions = pick(np.arange(array.size).reshape(array.shape))
        array.reshape(-1)[positions] += values.reshape(positions.shape)


def _add_in_bands(target: Array, values: Array) -> None:
    """`target += values`. Where one is transposed, NumPy alone misses the cache on every value, and is 10x slower."""
    if target.size <= _CACHED:
        target += values
        return
    axes = sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis]))
    target, values = target.transpose(axes), values.transpose(axes)
    axis = max((axis for axis, size in enumerate(target.shape) if size > _BAND), default=0)
    width = target.shape[axis] if values.flags.c_contiguous else _BAND
    for start in range(0, target.shape[axis], width):
        band = (slice(None),) * axis + (slice(start, start + width),)
        target[band] += values[band]


class WeightMap:
    """All the links of a pairing."""

    def __init__(self, links: Iterable[Link] = (), fills: Mapping[str, float] | None = None) -> None:
        self.by_tensor: dict[str, list[Link]] = defaultdict(list)
        self.by_weight: dict[int, list[Link]] = defaultdict(list)
        self.fills = dict(fills or {})  # the value at which a tensor that Keras lacks has no effect
        for link in links:
            self.add(link)

    def add(self, link: Link) -> None:
        self.by_tensor[link.slot.tensor].append(link)
        self.by_weight[link.weight].append(link)

    def remove(self, link: Link) -> None:
        self.by_tensor[link.slot.tensor].remove(link)
        self.by_weight[link.weight].remove(link)

    def links(self) -> list[Link]:
        return [link for links in self.by_weight.values() for link in links]

    def has_tensor(self, name: str) -> bool:
        return bool(self.by_tensor.get(name))

    def has_weight(self, index: int) -> bool:
        return bool(self.by_weight.get(index))

    def covers(self, name: str) -> bool:
        """Whether every element of a tensor has a value from Keras, or a fill."""
        links = self.by_tensor.get(name)
        if not links:
            return name in self.fills
        filled = sum(link.slot.size for link in links if link.only != "to torch")
        return filled >= math.prod(links[0].slot.tensor_shape)

    def taken(self, slot: Slot) -> Array:
        """Which elements of a slot are linked."""
        counts = np.zeros(slot.tensor_shape, np.float32)
        for link in self.by_tensor.get(slot.tensor, ()):
            add_into(counts, link.slot.pick, np.ones(link.slot.shape, np.float32))
        return slot.pick(counts) > 0

    def is_free(self, slot: Slot) -> bool:
        return not self.has_tensor(slot.tensor) or not (self.covers(slot.tensor) or self.taken(slot).any())

    def torch_tensor(self, name: str, keras: KerasWeights, own: Callable[[str], Array]) -> Array:
        """What a tensor holds once Keras's weights are copied. One that is not paired keeps its own."""
        if not self.has_tensor(name):
            return np.full_like(own(name), self.fills[name]) if name in self.fills else own(name)
        links = self.by_tensor[name]
        pieces = [(link.slot, link.to_torch(keras(link.weight))) for link in links if link.only != "to keras"]
        # PyTorch is quick with a transposed matrix, but would slowly copy a convolution's kernel at every use.
        if len(pieces) == 1 and pieces[0][0].pick is whole and pieces[0][1].ndim < 3:
            return pieces[0][1]
        tensor = np.zeros(links[0].slot.tensor_shape, pieces[0][1].dtype if pieces else np.float32)
        for slot, piece in pieces:
            add_into(tensor, slot.pick, piece)
        return tensor

    def keras_weight(self, index: int, shape: Iterable[int], torch: Callable[[str], Array]) -> Array:
        """What a paired weight holds once PyTorch's weights are copied."""
        links = [link for link in self.by_weight[index] if link.only != "to torch"]
        pieces = [link.to_keras(torch(link.slot.tensor)) for link in links]
        weight = np.zeros(tuple(shape), pieces[0].dtype if pieces else np.float32)
        for link, piece in zip(links, pieces, strict=True):
            add_into(weight, link.pick, piece)
        return weight
