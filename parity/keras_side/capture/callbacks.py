"""Record the operations that call the user's functions back, in forms that a port can be written from.

A check follows what ran. A port must also hold for other data, so it needs both branches of a `cond`, one step in place
of all the steps of a loop, and the gradient that `tf.custom_gradient` declares. These nodes are added:

    choose        (condition, a, b)
    loop_row      (sequence): any one of its rows
    loop_carry    (first, position): what the step before has handed on
    loop_map      (result, rows, sequences): the results of all the steps, stacked
    loop_scan     (carries, results, rows, sequences, carried, firsts, reverse=...): the last carries, and those stacks
    with_slope    (y, x, slope): the values of y, whose gradient reaches x times the slope
    refuse        (*operands, why=...): something that no port can be written from
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import tensorflow as tf

from parity.keras_side.capture.builder import Builder, tensors_in
from parity.keras_side.capture.sizes import untraced
from parity.program.calls import descend
from parity.program.nodes import Node

_EFFECTS = ("assign", "assign_add", "assign_sub", "add_loss", "loop_row")


def cond(builder: Builder, call: Any, pred: Any, true_fn: Any, false_fn: Any) -> Any:
    if not builder.varies(pred):
        return call()
    with builder.paused():
        is_true = bool(pred)
    start, results, nodes = len(builder.body), {}, {}
    for side, branch in ((True, true_fn), (False, false_fn)):  # in one order, so that any two calls can be compared
        before = len(builder.body)
        # The other branch is the user's code on data that the condition keeps from it.
        with suppress(*([] if side == is_true else [Exception])):
            results[side] = branch()
        nodes[side] = builder.body[before:]
    values = [tf.nest.flatten(results.get(side)) for side in (True, False)]
    is_alike = len(values[0]) == len(values[1]) and all(x is not None for each in values for x in each)
    if not is_alike or _has_effects(builder.body[start:]):
        builder.body[start:] = nodes[is_true]
        builder.assume(pred, is_true, "value")
        return results[is_true]
    chosen = [_node(builder, "choose", (pred, a, b), a if is_true else b) for a, b in zip(*values)]
    return tf.nest.pack_sequence_as(results[is_true], chosen)


def mapped(builder: Builder, call: Any, function: Any, sequences: Any) -> Any:
    with builder.paused():
        result = call()
    with _one_step(builder):
        rows = _rows(builder, sequences)
        each = tf.nest.flatten(function(rows))
    loop = tf.nest.flatten(rows), tf.nest.flatten(sequences)
    stacks = [_node(builder, "loop_map", (y, *loop), stack) for y, stack in zip(each, tf.nest.flatten(result))]
    return tf.nest.pack_sequence_as(result, stacks)


def scanned(builder: Builder, call: Any, function: Any, first: Any, sequences: Any, reverse: bool, gives: str) -> Any:
    """`gives` is "both" where the function returns a carry and a result, and else "stack" or "last" of the carries."""
    if first is None or sequences is None:
        return call()
    with builder.paused():
        result = call()
    with _one_step(builder):
        rows, firsts = _rows(builder, sequences), tf.nest.flatten(first)
        carried = [_node(builder, "loop_carry", (x, n + 1), x) for n, x in enumerate(firsts)]
        returned = function(tf.nest.pack_sequence_as(first, carried), rows)
    carries, each = map(tensors_in, returned if gives == "both" else (returned, returned if gives == "stack" else []))
    last, stacks = result if gives == "both" else (carries, result) if gives == "stack" else (result, [])
    with builder.paused():
        outputs = [tf.identity(x) for x in [*tf.nest.flatten(last), *tf.nest.flatten(stacks)[: len(each)]]]
    args = carries, each, tf.nest.flatten(rows), tf.nest.flatten(sequences), carried, firsts
    builder.add("loop_scan", builder.argument(args), {"reverse": reverse}, list(map(builder.result, outputs)))
    last = tf.nest.pack_sequence_as(last, outputs[: len(carries)])
    stacks = tf.nest.pack_sequence_as(stacks, outputs[len(carries) :]) if each else stacks
    return (last, stacks) if gives == "both" else stacks if gives == "stack" else last


def custom_gradient(builder: Builder, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """A gradient that scales each element is recorded as that scale. `call` is TensorFlow's own wrapper."""
    if function.__qualname__.startswith("recompute_grad."):  # its gradient is the usual one
        return call(function, args, kwargs)
    result, gradient = function(*args, **kwargs)
    operands = tf.nest.flatten(args)
    with builder.paused():
        is_written = _scales_each_element(gradient, result, operands)
    if not is_written:
        why = {"why": "a custom gradient that does not only scale each element"}
        return tf.nest.map_structure(lambda y: _node(builder, "refuse", (y,), y, **why), result)
    slopes = zip(operands, tf.nest.flatten(gradient(tf.ones_like(result))))
    result = tf.stop_gradient(result)
    for x, slope in slopes:
        result = result if slope is None else _node(builder, "with_slope", (result, x, slope), result)
    return result


def _scales_each_element(gradient: Any, result: Any, operands: list[Any]) -> bool:
    """Tried on gradients from very small to very large, so that clipping shows."""
    try:
        slopes, rng = tf.nest.flatten(gradient(tf.ones_like(result))), np.random.default_rng(0)
        for scale in (1e-8, 1.0, 1e8):
            probe = tf.constant(scale * rng.normal(size=result.shape), result.dtype)
            for x, slope, found in zip(operands, slopes, tf.nest.flatten(gradient(probe))):
                if slope is not None and not (
                    x.shape == result.shape and np.allclose(found, probe * slope, rtol=1e-4, atol=1e-6 * scale)
                ):
                    return False
    except Exception:  # it is the user's code, which may want several gradients, or variables
        return False
    return len(slopes) == len(operands)


def _node(builder: Builder, kind: str, args: Any, value: Any, **kwargs: Any) -> Any:
    """Add a node, and return a copy of `value` that stands for its result."""
    with builder.paused():
        result = tf.identity(untraced(value))
    builder.add(kind, builder.argument(args), kwargs, [builder.result(result)])
    return result


def _rows(builder: Builder, sequences: Any) -> Any:
    def row(sequence: Any) -> Any:
        with builder.paused():
            first = tf.convert_to_tensor(sequence)[0]
        return _node(builder, "loop_row", (sequence,), first)

    return tf.nest.map_structure(row, sequences)


@contextmanager
def _one_step(builder: Builder) -> Iterator[None]:
    """A step is written as one expression, which holds neither an effect, nor a draw that is used twice, nor a loop."""
    start = len(builder.body)
    yield
    nodes = builder.body[start:]
    nodes = nodes[next((n for n, node in enumerate(nodes) if node.kind != "loop_row"), len(nodes)) :]
    if _has_effects(nodes) or any("random." in node.kind for node in descend(nodes)):
        builder.add("refuse", (), {"why": "a loop whose step draws numbers, changes state, branches or loops"}, [])


def _has_effects(nodes: list[Node]) -> bool:
    return any(
        node.kind in _EFFECTS
        or (node.kind == "assume" and node.kwargs["by"] == "value")
        or (node.kind == "BatchNormalization" and node.kwargs.get("training"))
        for node in descend(nodes)
    )


# By function, how to record it. Each is given the builder, the real call, and the function's own arguments.
RECORDERS: dict[str, Callable[..., Any]] = {
    "cond": cond,
    "tf.cond": lambda builder, call, pred, true_fn, false_fn, **_: cond(builder, call, pred, true_fn, false_fn),
    "map": lambda builder, call, f, xs: mapped(builder, call, f, xs),
    "vectorized_map": lambda builder, call, f, xs: mapped(builder, call, f, xs),
    "tf.map_fn": lambda builder, call, f, xs, **_: mapped(builder, call, f, xs),
    "tf.vectorized_map": lambda builder, call, f, xs, **_: mapped(builder, call, f, xs),
    "scan": lambda builder, call, f, init, xs, reverse, **_: scanned(builder, call, f, init, xs, reverse, "both"),
    "tf.scan": lambda builder, call, f, xs, initializer, reverse, **_: scanned(
        builder, call, f, initializer, xs, reverse, "stack"
    ),
    "tf.foldl": lambda builder, call, f, xs, initializer, **_: scanned(
        builder, call, f, initializer, xs, False, "last"
    ),
    "tf.foldr": lambda builder, call, f, xs, initializer, **_: scanned(builder, call, f, initializer, xs, True, "last"),
}
