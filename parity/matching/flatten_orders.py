"""Work out which other orders the last axis of each Keras tensor may have in PyTorch.

Flattening an image gives height, width, channel in Keras, and channel, height, width in PyTorch. That order
carries on through layers that treat each feature by itself, and the next kernel must take its rows in it.
A `Reshape` from flat data to an image asks the same of the layer before it.
"""

import itertools
import math

import numpy as np

from parity.layers.moves import Flatten
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.matching import scores
from parity.matching.arrangement import squeezed
from parity.recording.data import Array

Orders = dict[int, list[Array]]  # by Keras tensor


def after_flattening(run: SteppedPass) -> Orders:
    """The orders that a flattening hands on to the tensors after it."""
    found: Orders = {}
    for step in _keeping_order(run):
        shape, shapes = run.tensors[step.outputs[0]].shape, [run.tensors[tensor].shape for tensor in step.inputs]
        shapes = [step.as_flattened(shapes[0])] if isinstance(step, Flatten) else shapes
        orders = _other_orders(shapes[0], shape) if len(shapes) == 1 else []
        for tensor, given in zip(step.inputs, shapes, strict=True):
            if given[-1:] == shape[-1:]:
                orders += found.get(tensor, [])
        is_joined = sum(given[-1] for given in shapes if given) == shape[-1]
        if not orders and is_joined and any(tensor in found for tensor in step.inputs):
            orders = _joined([found.get(tensor, []) for tensor in step.inputs], [given[-1] for given in shapes])
        if orders:
            found.setdefault(step.outputs[0], orders[: scores.FLATTEN_ORDERS])
    return found


def before_reshaping(run: SteppedPass) -> Orders:
    """The orders that a reshape to an image asks of the tensors before it."""
    found: Orders = {}
    for step in reversed(_keeping_order(run)):
        if len(step.inputs) == 1:
            given, shape = run.tensors[step.inputs[0]].shape, run.tensors[step.outputs[0]].shape
            if orders := found.get(step.outputs[0], []) if given == shape else _other_orders(shape, given)[:1]:
                found[step.inputs[0]] = orders
    return found


def _keeping_order(run: SteppedPass) -> list[Step]:
    single = (step for step in run.steps if len(step.outputs) == 1 and run.tensors[step.outputs[0]].ndim)
    return [step for step in single if not step.mixes_channels]


def _other_orders(split: tuple[int, ...], merged: tuple[int, ...]) -> list[Array]:
    """If the last axis of `merged` is several of `split`, the other orders that they could be flattened in."""
    kept = len(merged) - 1
    if kept < 1 or len(split) <= len(merged) or split[:kept] != merged[:kept] or math.prod(split[kept:]) != merged[-1]:
        return []
    grid = np.arange(merged[-1]).reshape(squeezed(split[kept:]))
    if grid.ndim < 2:
        return []
    usual = (grid.ndim - 1, *range(grid.ndim - 1))
    others = (axes for axes in itertools.permutations(range(grid.ndim)) if axes not in (usual, tuple(range(grid.ndim))))
    return [grid.transpose(axes).ravel() for axes in (usual, *others)][: scores.FLATTEN_ORDERS]


def _joined(orders: list[list[Array]], widths: list[int]) -> list[Array]:
    """The orders of a concatenation, in which each part has either its usual other order or Keras's."""
    starts = itertools.accumulate(widths, initial=0)
    parts = [
        [start + order for order in (*known[:1], np.arange(width))]
        for known, width, start in zip(orders, widths, starts, strict=False)
    ]
    return [np.concatenate(choice) for choice in itertools.islice(itertools.product(*parts), scores.FLATTEN_ORDERS)]
