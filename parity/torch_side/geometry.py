"""Try a convolution or a pooling with other padding and strides."""

import math
from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from parity.recording.data import Array
from parity.torch_side.arrays import to_array, to_tensor
from parity.torch_side.graph import Op


def pooling(op: Op, kind: str, rank: int) -> Op:
    name = f"{kind}_pool{rank}d"
    return replace(op, name=name, call=getattr(F, name), kwargs={"count_include_pad": False} if kind == "avg" else {})


def run(
    op: Op, given: Array, pads: list[tuple[int, int]], operands: dict[str, Array], changes: dict[str, Any]
) -> Array | None:
    """In float64, channels first. None if the shapes do not fit."""
    arguments = op.kwargs | {name: to_tensor(array) for name, array in operands.items()} | changes
    crop, x = arguments.pop("crop", ()), to_tensor(given).double()
    if op.name.startswith("avg"):
        arguments |= {"input": x, "padding": [before for before, _ in pads]}
    else:
        amounts = [n for pair in pads[::-1] for n in pair]
        arguments |= {"input": F.pad(x, amounts, value=-math.inf if op.name.startswith("max") else 0.0), "padding": 0}
    try:
        result = op.call(**arguments)
    except RuntimeError:
        return None
    return to_array(result[(..., *(slice(start, start + size) for start, size in crop))])
