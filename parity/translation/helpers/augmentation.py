import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parity.translation.helpers.images import crop_to_ratio

Range = tuple[float, float]


def uniform(x: Tensor, bounds: Range) -> Tensor:
    """One random number for each image."""
    return x.new_empty(len(x)).uniform_(*bounds)


class RandomFlip(nn.Module):
    """Flips half of the images in training."""

    def __init__(self, dims: tuple[int, ...]) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        is_flipped = uniform(x, (0, 1)).view(-1, 1, 1, 1) < 0.5
        return torch.where(is_flipped, x.flip(self.dims), x)


class RandomAffine(nn.Module):
    """Warps each image in training, by a matrix whose entries a subclass gives."""

    def __init__(self, *ranges: Range, mode: str = "bilinear", padding_mode: str = "reflection") -> None:
        super().__init__()
        self.ranges, self.mode, self.padding_mode = ranges, mode, padding_mode

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        entries = self.entries(x, *(uniform(x, bounds) for bounds in self.ranges))  # type: ignore[operator]
        matrices = torch.stack(entries, 1).view(-1, 2, 3)
        grid = F.affine_grid(matrices, list(x.shape), align_corners=False)
        return F.grid_sample(x, grid, self.mode, self.padding_mode, align_corners=False)


class RandomRotation(RandomAffine):
    """The range is in whole turns."""

    def entries(self, x: Tensor, turns: Tensor) -> list[Tensor]:
        cos, sin = torch.cos(math.tau * turns), torch.sin(math.tau * turns)
        ratio, zero = x.shape[2] / x.shape[3], torch.zeros_like(turns)
        return [cos, -sin * ratio, zero, sin / ratio, cos, zero]


class RandomZoom(RandomAffine):
    """A positive amount zooms out. With one range, the proportions are kept."""

    def entries(self, x: Tensor, *amounts: Tensor) -> list[Tensor]:
        zero = torch.zeros_like(amounts[0])
        return [1 + amounts[-1], zero, zero, zero, 1 + amounts[0], zero]


class RandomTranslation(RandomAffine):
    """The ranges are shares of the height and of the width."""

    def entries(self, x: Tensor, down: Tensor, right: Tensor) -> list[Tensor]:
        zero, one = torch.zeros_like(down), torch.ones_like(down)
        return [one, zero, -2 * right, zero, one, -2 * down]


class RandomContrast(nn.Module):
    """Scales each channel about its mean in training."""

    def __init__(self, factors: Range, limits: Range = (0, 255)) -> None:
        super().__init__()
        self.factors, self.limits = factors, limits

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        mean, factor = x.mean((2, 3), keepdim=True), uniform(x, self.factors).view(-1, 1, 1, 1)
        return ((x - mean) * factor + mean).clamp(*self.limits)


class RandomBrightness(nn.Module):
    """Adds a share of the whole range in training."""

    def __init__(self, shares: Range, limits: Range = (0, 255)) -> None:
        super().__init__()
        self.shares, self.limits = shares, limits

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        low, high = self.limits
        return (x + uniform(x, self.shares).view(-1, 1, 1, 1) * (high - low)).clamp(low, high)


class RandomCrop(nn.Module):
    """Cuts one random window out of all the images in training."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        top = torch.randint(x.shape[2] - self.height + 1, ())
        left = torch.randint(x.shape[3] - self.width + 1, ())
        return x[..., top : top + self.height, left : left + self.width]


class RandomCropOrResize(RandomCrop):
    """Outside training, Keras 2 resizes the centre of the image."""

    def forward(self, x: Tensor) -> Tensor:
        size = self.height, self.width
        return super().forward(x) if self.training else F.interpolate(crop_to_ratio(x, *size), size, mode="bilinear")
