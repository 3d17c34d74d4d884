"""Pooling of another kind or geometry."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.layers import family_of_operation
from parity.layers.pooling import GlobalPooling, WindowPooling
from parity.program.edits import Expression, Fix, SetArguments
from parity.program.graph import Graph
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.windows import Pad, WindowPair
from parity.torch_side import stock

_UNSEEN = ", value=-torch.inf"  # the argument of `F.pad` for padding that no maximum takes


@dataclass(frozen=True)
class _UseFunction(Fix):
    """Pool with another function over the same window."""

    op: int
    name: str
    arguments: dict[str, object]

    def apply(self, graph: Graph) -> None:
        op = graph.ops[self.op]
        kept = {key: op.kwargs[key] for key in ("input", "kernel_size", "stride", "padding") if key in op.kwargs}
        graph.ops[self.op] = stock.as_function(op, self.name, kept | self.arguments)

    def __str__(self) -> str:
        return f"use F.{self.name}" + "".join(f" with {name}={value}" for name, value in self.arguments.items())


def window(difference: StepDifference) -> Iterator[Draft]:
    for index, step, position, op in difference.in_order(WindowPooling):
        if (found := step.torch_window(op)) is None:
            continue
        pair = WindowPair(difference, index, step, position, op, found)
        drafts = [
            *_other_statistic(pair, step),
            *pair.other_setting("pooling-window", "kernel_size", step.window.size, found.size),
            *pair.other_setting("stride", "stride", step.window.stride, found.stride),
        ]
        # A maximum must not see the padding of "same". It does see the zeros of a padding layer.
        fill = _UNSEEN if step.takes_maximum and not pair.zero_padding else ""
        if drafts := drafts or pair.other_padding(fill, by_itself=not pair.zero_padding) or _other_edges(pair, step):
            yield from pair.trying(drafts, op.outputs[0])
            return


def _other_statistic(pair: WindowPair, step: WindowPooling) -> list[Draft]:
    family = family_of_operation(pair.op.kind)
    assert issubclass(family, WindowPooling)
    if family is type(step):
        return []
    is_padded_average = step.averages and np.any(pair.step_pads)
    fix = _UseFunction(pair.position, step.operation, {"count_include_pad": False} if is_padded_average else {})
    keras, torch = step.statistic, family.statistic
    return [pair.draft("pooling-type", _other_type(keras, torch), fix, keras, torch)]


def _other_type(keras: str, torch: str) -> str:
    return f"Keras pools by taking the {keras}, and PyTorch takes the {torch}"


def _other_edges(pair: WindowPair, step: WindowPooling) -> list[Draft]:
    """The amounts of padding are equal, but the two sides treat it differently."""
    own = pair.window.torch_pads(pair.op)
    fix: Fix
    if pair.op.kwargs.get("ceil_mode"):
        keras, torch = "drops a window that does not fit", "keeps it"
        fix = SetArguments(pair.position, {"ceil_mode": False})
    elif pair.zero_padding and np.any(pair.zero_padding.pads) and np.any(own):
        keras, torch = "pools the zeros of its padding layer", "leaves padding out"
        fix = Pad(pair.position, pair.source, pair.keras_pads, replaces=pair.pad is not None)
    elif not np.any(pair.step_pads) or pair.pad_arguments["value"] == -np.inf:
        return []
    elif step.averages and (pair.step_pads != own or pair.op.kwargs["count_include_pad"]):
        keras, torch = "leaves padding out of a window", "counts it as zeros"
        fix = SetArguments(pair.position, {"count_include_pad": False})
    elif pair.step_pads != own:
        keras, torch = "leaves padding out of a window", "counts it as zeros"
        fix = Pad(pair.position, pair.source, pair.keras_pads, _UNSEEN, replaces=True, formulas=pair.formulas)
    else:
        return []
    return [pair.draft("pooling-padding", f"at the edges Keras {keras}, and PyTorch {torch}", fix, keras, torch)]


def over_all_positions(difference: StepDifference) -> Iterator[Draft]:
    """Find what PyTorch takes of Keras's input to a global pooling: the same, the same unmasked, or something else."""
    values = difference.graph.values
    for index, step in difference.steps(GlobalPooling):
        given, size = difference.tensors[step.inputs[0]].astype(np.float64), difference.tensors[step.outputs[0]].size
        given = given.reshape(len(given), -1, given.shape[-1])
        formulas = {
            "average": given.mean(1),
            "maximum": given.max(1),
            "sum": given.sum(1),
            "average over the channels": given.mean(2),
            "maximum over the channels": given.max(2),
            "first position": given[:, 0],
            "last position": given[:, -1],
        }
        has_mask = any(values[start].varies and not values[start].floating for start in difference.segment.starts)
        pooled = [op.outputs[0] for op in difference.ops.values() if values[op.outputs[0]].size == size]
        for value, result in zip(pooled, difference.compute(pooled), strict=True):
            fitting = (
                name for name, a in formulas.items() if a.size == size and difference.equal(a, result.reshape(a.shape))
            )
            torch, where = next(fitting, None), {"step": index, "op": difference.graph.producer(value)}
            if torch == step.statistic and step.is_masked:
                message = "Keras leaves masked positions out of the average, and PyTorch averages over the padding too"
                fix = "use (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)"
                yield difference.draft("mask", message, fix, "masked", "not masked", **where)
            elif has_mask and not step.is_masked:
                message = "no mask reaches this layer in Keras, so it pools over the padding too; PyTorch applies one"
                fix = "pool without the mask, or pass mask= to the Keras layer"
                yield difference.draft("mask", message, fix, "not masked", "masked", **where)
            elif torch not in (None, step.statistic):
                message, repooled = _other_type(step.statistic, str(torch)), _repooled(difference, step, value)
                yield from difference.trying(
                    difference.draft("pooling-type", message, repooled, step.statistic, torch, **where)
                )
            else:
                continue
            return


def _repooled(difference: StepDifference, step: GlobalPooling, value: int) -> object:
    """The fix that computes a value by Keras's pooling, over the axes where PyTorch has the positions."""
    for start in difference.starts:
        anchor = difference.plan.anchors[start]
        axes, shape = anchor.arrangement.axes, anchor.arrangement.torch_shape
        if anchor.tensor == step.inputs[0] and len(axes) == len(shape):
            channels = 1 if step.has_channels_first else len(axes) - 1
            dims = tuple(place for place, axis in enumerate(axes) if axis not in (0, channels))
            kept = ", keepdim=True" * (len(difference.graph.values[value].shape) == len(shape))
            return difference.replacing(value, Expression(f"x.{step.method}(dim={dims}{kept})", {"x": start}))
    return f"use x.{step.method} over the positions"
