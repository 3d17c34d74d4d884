"""Operations that stand in a graph for a write to shared memory, which a graph of values cannot show otherwise."""

import torch
from torch import Tensor


def positions_in(base: Tensor, view: Tensor) -> Tensor:
    """For each element of a view, its flat position in its base."""
    extent = base.untyped_storage().nbytes() // base.element_size()
    order = torch.zeros(extent, dtype=torch.long, device=base.device)
    order.as_strided(base.shape, base.stride(), base.storage_offset()).copy_(
        torch.arange(base.numel()).view(base.shape)
    )
    return order.as_strided(view.shape, view.stride(), view.storage_offset())


def write_through(base: Tensor, view: Tensor, positions: Tensor) -> Tensor:
    """The base after a write to its view."""
    return base.flatten().index_put((positions.flatten(),), view.flatten()).view(base.shape)


def read_through(base: Tensor, positions: Tensor) -> Tensor:
    """The view after a write to its base."""
    return base.flatten()[positions]


def overwrite(old: Tensor, new: Tensor) -> Tensor:
    """A write that autograd does not see, as through `.data`. The gradient goes on as if nothing had changed."""
    return new.detach() + (old - old.detach()) if old.requires_grad else new.detach()
