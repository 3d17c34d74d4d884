"""A recording can stand in for its model only on the data that it was made with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parity.errors import CannotCheck
from parity.recording.data import Array, Recording, as_text, is_text


def require_same_data(recording: Recording, inputs: Any, targets: Any, *, channels_first: bool = False) -> None:
    """Either may be None, as the recording holds its own. With `channels_first`, the inputs may be PyTorch's."""
    if inputs is not None:
        batches = [[run.tensors[tensor] for tensor in run.inputs] for run in recording.runs()]
        held = [np.concatenate(list(map(np.ravel, parts))) for parts in zip(*batches, strict=True)]
        given = _listed(inputs, recording.outline.input_names)
        moved = [np.moveaxis(array, 1, -1) if array.ndim > 2 else array for array in given]
        if not (_same(held, given) or (channels_first and _same(held, moved))):
            raise CannotCheck("the recording was made with other inputs: leave them out, or record again")
    if targets is not None:
        training, given = recording.training(), _listed(targets, recording.outline.output_names)
        held = training.targets if training else []
        if not held or not _same(held, [array[: len(held[0])] for array in given]):  # only the first batch trains
            raise CannotCheck("the recording was not made with these targets: leave them out, or record again")


def _listed(given: Any, names: Sequence[str]) -> list[Array]:
    if isinstance(given, Mapping):
        given = [given[name] for name in (names if set(names) == set(given) else given)]
    is_several = isinstance(given, list | tuple) and all(hasattr(item, "shape") for item in given)
    return [np.asarray(item) for item in (given if is_several else [given])]


def _same(held: Sequence[Array], given: Sequence[Array]) -> bool:
    pairs = zip(held, given, strict=False)
    return len(held) == len(given) and all(
        np.array_equal(a.ravel(), (as_text(b) if is_text(a) else b.astype(a.dtype)).ravel()) for a, b in pairs
    )
