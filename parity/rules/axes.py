"""A layer that works along another axis of the same values, which fits when the two are equally long."""

from collections.abc import Iterator

from parity.layers.activation import PReLU
from parity.layers.step import Step
from parity.matching.layouts import takes_channels_first
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft


def wrong_axis(difference: StepDifference) -> Iterator[Draft]:
    for index, step, _, op in difference.paired(Step):
        data = difference.plan.pairing.bindings[index].data
        if data is None or data not in difference.plan.anchors or step.channel_axis is None:
            continue
        layout = difference.plan.anchors[data].arrangement
        if (rank := len(layout.axes)) != len(layout.torch_shape):
            continue
        place = 1 if takes_channels_first(op) or op.kind in PReLU.operations else rank - 1
        keras, torch = step.channel_axis % rank, layout.axes[place]  # both as axes of Keras's tensor
        if keras != torch and min(layout.keras_shape[keras], layout.keras_shape[torch]) > 1:
            message = (
                f"Keras takes axis {keras} of this value for the channels, and PyTorch's {op.kind} takes Keras's axis"
                f" {torch}"
            )
            moved = f"x.movedim({layout.axes.index(keras)}, {place})"
            fix = f"call it on {moved}, and move the axis back if the next layer needs it"
            yield difference.draft("wrong-axis", message, fix, keras, torch, step=index, op=op)
