"""What the binders share: optional operands, and the order of a flattened axis."""

import numpy as np

from parity.layers.norms import Norm
from parity.layers.step import Step
from parity.matching.binding import Binding, Scene
from parity.matching.differences import ExtraOperand, MissingOperand
from parity.matching.edits import Supply, stand_in
from parity.matching.links import Link, Pick, Slot, whole
from parity.matching.sites import Site
from parity.recording.data import Array

REORDERED = "channels-first order"


def input_order(step: Step, site: Site, scene: Scene) -> Array | None:
    """The order that PyTorch has the step's input features in, when it is not Keras's."""
    if not scene.aligner.orders.get(step.inputs[0]):
        return None
    anchor = scene.arrival(step.inputs[0], site.data)
    return anchor.arrangement.order if anchor else None


def ordered(order: Array | None) -> Pick:
    return whole if order is None else lambda array: np.ravel(array)[order]


def reordered(pick: Pick, rows: Array | None, columns: Array | None) -> Pick:
    """`pick`, which gives a kernel as (out, in, *window), and then its outputs and its inputs in these orders."""
    outputs, inputs = (slice(None) if order is None else order for order in (rows, columns))
    return lambda kernel: pick(kernel)[outputs][:, inputs]


def how_stored(kernel: Slot, *, has_window: bool) -> str:
    """In words, how PyTorch's tensor holds a Keras kernel."""
    return "output channels first" if has_window else "as is" if kernel.flipped else "transposed"


def link_optional(
    binding: Binding, role: str, weight: int | None, slot: Slot | None, site: Site, scene: Scene,
    order: Array | None = None, *, can_supply: bool = True,
) -> None:  # fmt: skip
    """Add a bias, shift or scale to a binding. One that a side lacks is made up for, so that the rest is compared."""
    pick, how = ordered(order), "as is" if order is None else REORDERED
    what = "scale" if role == "scale" else "bias"
    if weight is not None and slot is not None:
        binding.links.append(Link(weight, pick, slot, how))
    elif weight is not None:
        op, argument, supply = scene.op(site), "weight" if role == "scale" else "bias", None
        if can_supply and argument in op.kwargs and op.kwargs[argument] is None:
            shape = scene.shape(weight) if issubclass(site.family, Norm) else (scene.size(weight),)
            supply = Supply(site.op, op, argument, stand_in(scene.weights[weight].path), shape)
            binding.edits.append(supply)
            binding.links.append(Link(weight, pick, Slot(supply.name, shape, shape), how))
        binding.differences.append(MissingOperand(site=site, what=what, weight=weight, supply=supply))
    elif slot is not None:
        extra = ExtraOperand(site=site, what=what, slots=(slot,))
        binding.fills[slot.tensor] = extra.neutral
        binding.differences.append(extra)
