"""What layouts share: optional operands, and the order of a flattened axis."""

from functools import partial

import numpy as np

from parity.pairing import edits
from parity.pairing.binding import Binding, Problem, Scene
from parity.pairing.links import Link, Pick, Slot, whole
from parity.pairing.sites import Site
from parity.recording.data import Array, Step

REORDERED = "channels-first order"


def input_order(step: Step, site: Site, scene: Scene) -> Array | None:
    """The order that PyTorch has the step's input features in, when it is not Keras's."""
    if step.inputs[0] not in scene.aligner.orders:
        return None
    anchor = scene.arrival(step.inputs[0], site.port)
    return anchor.arrangement.order if anchor else None


def ordered(order: Array | None) -> Pick:
    return whole if order is None else lambda array: np.ravel(array)[order]


def link_optional(
    binding: Binding, step: Step, role: str, site: Site, slot: Slot | None, scene: Scene, order: Array | None = None
) -> None:
    """Link a bias, shift or scale. One that a side lacks is a problem, and is made up for, so the rest is compared."""
    weight, pick, how = step.weights.get(role), ordered(order), "as is" if order is None else REORDERED
    what = "scale" if role == "scale" else "bias"
    if weight is not None and slot is not None:
        binding.links.append(Link(weight, pick, slot, how))
    elif weight is not None:
        binding.problems.append(Problem(f"missing-{what}", site=site, facts={"weight": weight}))
        op, argument = scene.sites.graph.ops[site.op], "weight" if role == "scale" else "bias"
        if argument in op.kwargs and op.kwargs[argument] is None:
            name, shape = stand_in(scene.weights[weight].path), tuple(scene.weights[weight].shape)
            shape = shape if site.kind == "norm" else (int(np.prod(shape)),)
            binding.edits.append(partial(edits.supply, site.op, argument, name, shape))
            binding.links.append(Link(weight, pick, Slot(name, shape, shape), how))
    elif slot is not None:
        binding.fills[slot.tensor] = 1.0 if role == "scale" else 0.0
        binding.problems.append(Problem(f"extra-{what}", site=site, facts={"tensor": slot.tensor, "slot": slot}))


def stand_in(path: str) -> str:
    """The name of a tensor that only the edited graph has."""
    return f"<{path}>"
