import math

import torch
import torch.nn.functional as F
from torch import Tensor


def overlap_and_add(frames: Tensor, step: int) -> Tensor:
    """Joins (..., frames, samples) into one signal."""
    *batch, count, length = frames.shape
    size = (1, (count - 1) * step + length)
    return F.fold(frames.reshape(-1, count, length).mT, size, (1, length), stride=(1, step)).reshape(*batch, -1)


def dct_matrix(x: Tensor, orthonormal: bool = False) -> Tensor:
    """The cosine transform of the second type along the last axis, which PyTorch lacks."""
    n = torch.arange(x.shape[-1], dtype=torch.double)
    matrix = 2 * torch.cos(math.pi * (n[:, None] + 0.5) * n / len(n))
    return (F.normalize(matrix, dim=0) if orthonormal else matrix).to(x)
