"""A layer that works along another axis of the same values, which fits when the two are equally long."""

from collections.abc import Iterator

import numpy as np

from parity.pairing.board import CHANNELS_FIRST
from parity.rules.fault import Cause, Fault


def wrong_axis(fault: Fault) -> Iterator[Cause]:
    for index in fault.region:
        step, binding = fault.plan.steps[index], fault.plan.pairing.bindings.get(index)
        if not binding or binding.port not in fault.plan.anchors:
            continue
        layout, op = fault.plan.anchors[binding.port].arrangement, fault.graph.ops[binding.sites[0].op]
        rank, axes = len(layout.axes), np.atleast_1d(step.settings.get("axis", -1))
        if rank != len(layout.torch_shape) or len(axes) > 1 or step.kind == "EinsumDense":
            continue
        ours = 1 if step.settings.get("data_format") == "channels_first" else int(axes[0]) % rank
        place = 1 if op.name.startswith((*CHANNELS_FIRST, "prelu")) else rank - 1
        if layout.axes[place] != ours and min(layout.keras_shape[ours], layout.keras_shape[layout.axes[place]]) > 1:
            source = layout.axes.index(ours)
            message = (
                f"Keras takes axis {ours} of this value for the channels, and PyTorch's {op.name} takes Keras's axis"
                f" {layout.axes[place]}"
            )
            fix = f"call it on x.movedim({source}, {place}), and move the axis back if the next layer needs it"
            yield fault.cause(
                "wrong-axis", message, fix, step=index, op=op, keras_value=ours, torch_value=layout.axes[place]
            )
