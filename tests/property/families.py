"""Whole models: the dense family, and the family of convolutional, recurrent and attention models."""

import math
import random
from functools import partial

from . import dense_layers as dense
from . import hidden_faults
from . import image_layers as image
from . import sequence_layers as sequence
from .activations import HIDDEN
from .blueprint import Blueprint, Fault


def _between(plan, low, high):
    """A whole number, uniform on a log scale."""
    return round(math.exp(plan.shape_rng.uniform(math.log(low), math.log(high))))


def _activation(plan):
    return plan.pick(*HIDDEN, "relu", "relu", "gelu", None)


def dense_family(seed):
    """Most models are small, to keep a study quick; one in 25 is deep, and one in 25 is wide."""
    plan = Blueprint(f"dense {seed}")
    deep, wide = seed % 25 == 7, seed % 25 == 19
    depth = plan.pick(12, 16, 20, 30, 30) if deep else plan.pick(1, 2, 2, 3, 3, 4, 5, 6)
    depth = min(depth, 3) if wide else depth

    def width():
        return plan.pick(256, 512, 784, 1024, 2048, 2048) if wide and plan.chance(0.7) else _between(plan, 3, 64)

    x = plan.start(*[plan.pick(2, 5)] * plan.chance(0.15), width())
    while (left := depth - 1 - depth_of(x)) > 0:
        block = plan.pick(_plain, _plain, _branches, *[_residual] * (left > 1))
        x = block(plan, x, width())
    return _finish(plan, x)


def depth_of(node, known=None):
    """The number of Dense layers on the longest path to this node."""
    known = {} if known is None else known
    if node not in known:
        known[node] = node.name.startswith("dense") + max((depth_of(s, known) for s in node.sources), default=0)
    return known[node]


def _finish(plan, x):
    head = plan.pick(None, None, "softmax", "sigmoid")
    x = dense.dense(plan, x, plan.pick(2, 3, 10) if head == "softmax" else plan.pick(1, 2, 10))
    dense.activate(plan, x, head, fusable=True, head=True)
    return plan


def _plain(plan, x, width):
    width, bias = plan.pick(width, width, x.width), plan.chance(0.85)
    if plan.chance(0.35):
        x = dense.activate(plan, dense.norm(plan, dense.dense(plan, x, width, bias=bias)), _activation(plan))
    else:
        x = dense.dense(plan, x, width, _activation(plan), bias=bias)
    return dense.dropout(plan, x) if plan.chance(0.15) else x


def _residual(plan, x, width):
    norm = plan.pick("before", "after", None)
    start = dense.norm(plan, x) if norm == "before" else x
    hidden = dense.dense(plan, start, width, plan.pick(*HIDDEN))
    first = next(node for node in reversed(plan.nodes) if node.name.startswith("dense"))
    last = dense.dense(plan, hidden, x.width)
    wider = {first.name: partial(first.port, units=width + 1), last.name: partial(last.port, inputs=width + 1)}
    plan.faults.append(Fault("width", "layer-width", wider))
    out = dense.shortcut(plan, x, last)
    return dense.norm(plan, out) if norm == "after" else dense.activate(plan, out, plan.pick(None, None, "relu"))


def _branches(plan, x, width):
    """Branches of equal shape, which only their activations or their place in the merge tell apart."""
    # Each product squares the values, so a third would overflow float32 on the largest inputs.
    how = plan.pick("add", "concatenate", *["multiply"] * (plan.counts["multiply"] < 2))
    count, alike = 2 if how == "multiply" else plan.pick(2, 2, 3), plan.chance(0.4)
    names = [_activation(plan)] * count if alike else plan.shape_rng.sample(HIDDEN, count)
    width = min(width, 2048 // count) if how == "concatenate" else width
    rng, seed, branches = plan.shape_rng, plan.shape_rng.random(), []
    for name in names:
        plan.shape_rng, first = random.Random(seed) if alike else rng, len(plan.nodes)
        dense.dense(plan, x, width, name)
        branches.append(plan.nodes[first:])
    plan.shape_rng, ends = rng, [branch[-1] for branch in branches]
    if how == "concatenate":
        return dense.concatenate(plan, ends, distinct=not alike)
    for mirrors in zip(*branches, strict=True) if alike else ():
        for node in mirrors:
            node.mirrors = list(mirrors)
    return dense.combine(plan, ends, how)


def layer_family(seed):
    plan = Blueprint(f"layers {seed}")
    return _finish(plan, (_convolutional, _convolutional, _recurrent, _attending)[seed % 4](plan))


def _convolutional(plan):
    rank = plan.pick(1, 2, 2, 2, 3)
    sizes = [plan.shape_rng.randint(5, (24, 12, 7)[rank - 1]) for _ in range(rank)]
    x = plan.start(*(sizes[:1] * rank if plan.chance(0.5) else sizes), plan.pick(1, 2, 3, 4))
    plan.channels_first = plan.style(True, True, False)
    x = x if plan.channels_first else image.move_channels(plan)
    for _ in range(plan.pick(1, 2, 2, 3)):
        x = _convolution_block(plan, x)
    if plan.chance(0.5):
        return image.global_pooling(plan, x)
    return image.flatten_into_dense(plan, x, _between(plan, 3, 16), _activation(plan))


def _convolution_block(plan, x):
    kinds = ["plain", "plain", "grouped", "residual"] + ["depthwise", "separable"] * (len(x.shape) < 4)
    kind, filters = plan.pick(*kinds, *["transposed"] * (math.prod(x.shape[:-1]) < 200)), plan.pick(2, 4, 4, 6, 8)
    if kind == "residual":
        return dense.shortcut(plan, x, image.convolution(plan, x, x.width, _activation(plan), keep_size=True))
    layer = image.transposed if kind == "transposed" else partial(image.convolution, kind=kind)
    if norm := plan.pick(None, None, dense.batch_norm, image.group_norm):
        x = dense.activate(plan, norm(plan, layer(plan, x, filters)), _activation(plan))
    else:
        x = layer(plan, x, filters, _activation(plan))
    return image.pooling(plan, x) if plan.chance(0.5) else x


def _sequence(plan, width):
    steps = plan.shape_rng.randint(3, 6)
    if plan.chance(0.6):
        return plan.start(steps, width)
    plan.vocabulary = plan.pick(5, 20, 100)
    return sequence.embedding(plan, plan.start(steps), width)


def _recurrent(plan):
    x = _sequence(plan, _between(plan, 2, 12))
    if plan.chance(0.3):
        x = sequence.recurrent(plan, x, _between(plan, 2, 16), sequences=True)
    return sequence.recurrent(plan, x, plan.pick(x.width, _between(plan, 2, 16)), sequences=plan.chance(0.25))


def _attending(plan):
    x = _sequence(plan, plan.pick(4, 8, 12, 16))
    for _ in range(plan.pick(1, 1, 1, 2)):
        if plan.chance(0.5):
            x = dense.shortcut(plan, x, sequence.attention(plan, dense.layer_norm(plan, x)))
        else:
            x = dense.layer_norm(plan, dense.shortcut(plan, x, sequence.attention(plan, x)))
        x = _residual(plan, x, 2 * x.width) if plan.chance(0.3) else x
    return image.global_pooling(plan, x, channels_first=False) if plan.chance(0.6) else x


def varied_family(seed):
    """The same models, often with free axes or one row, and with faults that the given batch hides."""
    plan = Blueprint(f"varied {seed}")
    _finish(plan, (_convolutional, _convolutional, _recurrent, _attending)[seed % 4](plan))
    plan.is_free = not plan.counts["flatten"] and plan.chance(0.7)
    plan.faults = [*plan.hidden, *hidden_faults.offered(plan)]
    return plan


FAMILIES = {"dense": dense_family, "layers": layer_family, "varied": varied_family}
