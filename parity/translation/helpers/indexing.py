from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def gather_in_batches(x: Tensor, ids: Tensor, batch_dims: int) -> Any:
    """Index the axis after the batch axes, with other ids for each row."""
    rows = torch.meshgrid([torch.arange(n, device=x.device) for n in x.shape[:batch_dims]], indexing="ij")
    shape = *x.shape[:batch_dims], *[1] * (ids.ndim - batch_dims)
    return x[(*(row.reshape(shape) for row in rows), ids)]


def segment_sum(x: Tensor, ids: Tensor, count: int) -> Tensor:
    """TensorFlow drops a row whose id is negative. Here it goes to a spare first segment."""
    zeros = x.new_zeros(count + 1, *x.shape[1:])
    return zeros.index_add(0, ids.clamp(min=-1) + 1, x)[1:]


def segment_mean(x: Tensor, ids: Tensor, count: int) -> Tensor:
    return segment_sum(x, ids, count) / segment_sum(torch.ones_like(x), ids, count).clamp(min=1)


def segment_extreme(x: Tensor, ids: Tensor, count: int, reduce: str, empty: float | None = None) -> Tensor:
    """A row with a negative id is dropped. An empty segment holds `empty`, or else the type's limit."""
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    first = x.new_full((count + 1, *x.shape[1:]), limits.min if reduce == "amax" else limits.max)
    places = (ids.long().clamp(min=-1) + 1).reshape(-1, *[1] * (x.ndim - 1))
    found = first.scatter_reduce(0, places.expand_as(x), x, reduce)
    return (found if empty is None else found.masked_fill(found == first, empty))[1:]


def gather_nd_in_batches(x: Tensor, ids: Tensor, batch_dims: int) -> Any:
    """The last axis of the ids holds a position in the axes after the batch axes."""
    rows = torch.meshgrid([torch.arange(n, device=x.device) for n in x.shape[:batch_dims]], indexing="ij")
    shape = *x.shape[:batch_dims], *[1] * (ids.ndim - 1 - batch_dims)
    return x[(*(row.reshape(shape) for row in rows), *ids.unbind(-1))]


def reverse_within(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverses the first steps of each sequence, and leaves its padding in place."""
    steps, ends = torch.arange(x.shape[1], device=x.device), lengths[:, None]
    return x[torch.arange(len(x), device=x.device)[:, None], torch.where(steps < ends, ends - 1 - steps, steps)]


def with_slice(x: Tensor, starts: Sequence[int], values: Tensor) -> Tensor:
    """A copy of x that has these values from these positions on."""
    x = x.clone()
    x[tuple(slice(start, start + n) for start, n in zip(starts, values.shape, strict=True))] = values
    return x


def shifted(x: Tensor, dim: int, first: float) -> Tensor:
    """Each element one place later, so that a running total leaves the element itself out."""
    return torch.cat([torch.full_like(x.narrow(dim, 0, 1), first), x.narrow(dim, 0, x.shape[dim] - 1)], dim)
