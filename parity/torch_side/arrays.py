"""Convert between NumPy arrays and tensors."""

import numpy as np
import torch
from torch import Tensor

from parity.recording.data import Array, is_text


def to_tensor(array: Array) -> Tensor:
    """The result shares the array's memory where it can, so it must not be written to."""
    array = np.asarray(array)
    if is_text(array):
        stand_in = torch.zeros(array.shape, dtype=torch.int64)  # PyTorch has no tensors of strings
        vars(stand_in)["text"] = array
        return stand_in
    return torch.from_numpy(array.copy() if any(stride < 0 for stride in array.strides) else array)


def text_of(tensor: Tensor) -> Array | None:
    """The strings that a tensor stands for, if it does."""
    return vars(tensor).get("text")


def to_array(tensor: Tensor) -> Array:
    """Half precision is widened, as NumPy has no bfloat16."""
    return (tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).numpy(force=True)
