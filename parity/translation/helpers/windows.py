from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Sizes = int | Sequence[int]


def pad_same(x: Tensor, window: Sizes, stride: Sizes, value: float = 0) -> Tensor:
    """Keras's "same" with a stride depends on the size, and pads more at the end."""
    windows, strides = ([n] * (x.ndim - 2) if isinstance(n, int) else n for n in (window, stride))
    pads: list[int] = []
    for size, width, step in zip(x.shape[2:], windows, strides, strict=True):
        total = max(width - 1 - (size - 1) % step, 0)
        pads = [total // 2, total - total // 2, *pads]
    return F.pad(x, pads, value=value)


class PadSame(nn.Module):
    def __init__(self, window: Sizes, stride: Sizes, value: float = 0) -> None:
        super().__init__()
        self.settings = window, stride, value

    def forward(self, x: Tensor) -> Tensor:
        return pad_same(x, *self.settings)


def average_same2d(x: Tensor, window: Sizes, stride: Sizes) -> Tensor:
    """Keras leaves uneven padding out of the average, which nn.AvgPool2d cannot."""
    total, share = (F.avg_pool2d(pad_same(each, window, stride), window, stride) for each in (x, torch.ones_like(x)))  # type: ignore[arg-type]
    return total / share


def pad_symmetric(x: Tensor, pads: Sequence[int]) -> Tensor:
    """Mirrors the edge too, which F.pad's "reflect" leaves out."""
    for n, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        dim, mirror = -1 - n, x.flip(-1 - n)
        x = torch.cat([mirror.narrow(dim, x.shape[dim] - before, before), x, mirror.narrow(dim, 0, after)], dim)
    return x


def depth_to_space(x: Tensor, block: int) -> Tensor:
    """TensorFlow has the channel last within a block, and F.pixel_shuffle first."""
    return F.pixel_shuffle(x.unflatten(1, (block**2, -1)).transpose(1, 2).flatten(1, 2), block)


def space_to_depth(x: Tensor, block: int) -> Tensor:
    """TensorFlow has the channel last within a block, and F.pixel_unshuffle first."""
    return F.pixel_unshuffle(x, block).unflatten(1, (-1, block**2)).transpose(1, 2).flatten(1, 2)


def extract_patches(x: Tensor, size: Sizes, stride: Sizes, dilation: Sizes = 1) -> Tensor:
    """Gives (batch, rows, columns, features), with a patch's channels last."""
    sizes = ((n, n) if isinstance(n, int) else n for n in (size, stride, dilation))
    for dim, (width, step, gap) in enumerate(zip(*sizes, strict=True), start=2):
        x = x.unfold(dim, (width - 1) * gap + 1, step)[..., ::gap]
    return x.movedim(1, -1).flatten(3)


def fit_transposed(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """TensorFlow is told the size of a transposed convolution. It cuts both ends, or adds zeros at the end."""
    pads: list[int] = []
    for size, wanted in zip(x.shape[2:], sizes, strict=True):
        start = max(size - wanted, 0) // 2
        pads = [-start, wanted - size + start, *pads]
    return F.pad(x, pads)
