"""Run the user's `torch_inputs`, which turns Keras's inputs into the arguments of the PyTorch model.

A trace holds it as one operation. So the Keras steps that it stands for are compared with its result, like any others.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils import _pytree as pytree

from parity.blame import blaming
from parity.recording.data import Array
from parity.torch_side.arrays import text_of, to_array

Prepare = Callable[[Any], Any]
OPERATION = "torch_inputs"


def arguments(
    prepare: Prepare, tensors: Sequence[Tensor], names: Sequence[str] | None, dtype: torch.dtype, device: torch.device
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional arguments and the keywords. Floats get the model's `dtype`."""
    texts = list(map(text_of, tensors))
    made: list[Any] = []  # the leaves of the last result, and how they are nested

    def torch_inputs(*given: Tensor) -> list[Tensor]:
        if has_torch_function(given):
            return handle_torch_function(torch_inputs, given, *given)
        arrays: list[Array] = [
            to_array(tensor).copy() if text is None else text.copy() for tensor, text in zip(given, texts, strict=True)
        ]
        with blaming(OPERATION):
            result = prepare(
                dict(zip(names, arrays, strict=True)) if names else arrays if len(arrays) > 1 else arrays[0]
            )
        items, nesting = pytree.tree_flatten(dict(result) if isinstance(result, Mapping) else result)
        # A replay in float64 keeps all the digits that the function gives.
        precision = torch.float64 if torch.get_default_dtype() == torch.float64 else dtype
        made[:] = [_as_argument(item, precision, device) for item in items], nesting
        return [item for item in made[0] if isinstance(item, Tensor)]

    torch_inputs(*tensors)
    result = pytree.tree_unflatten(*made)
    return ((), result) if isinstance(result, dict) else (result if type(result) is tuple else (result,), {})


def _as_argument(item: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
        item = torch.from_numpy(np.array(item, np.int64 if item.dtype.kind in "iu" else None, order="C"))
    if not isinstance(item, Tensor):
        return item
    return item.detach().to(device, dtype if item.is_floating_point() else item.dtype, copy=True)
