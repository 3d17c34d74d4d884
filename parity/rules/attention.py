"""Attention with other heads, another scale or another mask."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.layers.attention import Heads, heads_of
from parity.layers.code import Code
from parity.layers.dense import EinsumDense
from parity.layers.step import Step
from parity.recording.data import Array
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.parting.alignment import Alignment

_MOST_HEADS = 64  # every number of heads up to this one is tried


@dataclass(frozen=True)
class _Formula:
    """One way to compute attention from the projected query, key and value."""

    heads: int
    scale: float
    causal: bool
    over_batch: bool = False
    swapped: bool = False  # the key and the value

    def apply(self, parts: list[Array]) -> Array:
        parts = [part.swapaxes(0, 1) for part in parts] if self.over_batch else parts
        parts = [parts[0], parts[2], parts[1]] if self.swapped else parts
        query, key, value = (p.reshape(*p.shape[:2], self.heads, -1).swapaxes(1, 2).astype(np.float64) for p in parts)
        scores = query @ key.swapaxes(2, 3) * self.scale
        scores = np.where((np.tri(scores.shape[-2], scores.shape[-1]) > 0) | (not self.causal), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        result = (weights / weights.sum(-1, keepdims=True) @ value).swapaxes(1, 2).reshape(*parts[0].shape[:2], -1)
        return np.asarray(result.swapaxes(0, 1) if self.over_batch else result)


def attention(difference: StepDifference) -> Iterator[Draft]:
    """Find the formula that gives each side's numbers, and name how the two differ."""
    for index, step in difference.steps(Code):
        parts, heads = _projections(difference, step), heads_of(step)
        is_plain = heads and [part.shape[2:-1] for part in parts] == [(heads.count,)] * 3
        if not (heads and is_plain and difference.tensor in step.outputs):
            continue
        expected, result = (a.reshape(*parts[0].shape[:2], -1) for a in (difference.expected, difference.result))
        keras = next((f for f in _keras_formulas(heads) if difference.equal(expected, f.apply(parts))), None)
        guesses = _formulas(heads, parts, difference.numbers)
        torch = next((f for f in guesses if difference.equal(result, f.apply(parts))), None)
        op = next((op for _, op in difference.ops_named("scaled_dot", "softmax")), None)
        has_mask = difference.ops_named("masked_fill", "where", "baddbmm", "tri") or (op and len(op.inputs) > 3)
        if not torch and ((keras and not has_mask) or _parts_before_mask(difference)):
            continue
        for rule, what, values, fix in _differences(keras, torch, heads):
            message = f"Keras's attention {what.format(values[0])}, and PyTorch's {what.format(values[1])}"
            yield difference.draft(rule, message, fix, *values, step=index, op=op, is_shown=bool(keras and torch))


def _parts_before_mask(difference: StepDifference) -> bool:
    """Whether hand-written scores differ before any mask is applied."""
    first = None if difference.ops_named("scaled_dot", "baddbmm") else Alignment(difference).first_node
    return first is not None and first.kind in ("einsum", "multiply")


def _projections(difference: StepDifference, step: Step) -> list[Array]:
    """The query, the key and the value, as (batch, time, heads, width)."""
    plan = difference.plan
    made = (tensor for tensor in step.inputs if tensor in plan.flow.producer)
    return [difference.tensors[t] for t in made if isinstance(plan.steps[plan.flow.producer[t]], EinsumDense)]


def _keras_formulas(heads: Heads) -> list[_Formula]:
    return [_Formula(heads.count, heads.width**-0.5, causal) for causal in (False, True)]


def _formulas(heads: Heads, parts: list[Array], numbers: list[float]) -> Iterator[_Formula]:
    """Keras's formulas, and then those of the usual mistakes."""
    yield from _keras_formulas(heads)
    if parts[0].shape[1] == parts[1].shape[1]:
        yield _Formula(heads.count, heads.width**-0.5, causal=False, over_batch=True)
    if parts[1].shape == parts[2].shape:
        yield _Formula(heads.count, heads.width**-0.5, causal=False, swapped=True)
    written = (scale for number in numbers if number > 0 for scale in (number, 1 / number))
    yield from (_Formula(heads.count, *rest) for rest in itertools.product(written, (False, True)))
    total = heads.count * heads.width
    for count in dict.fromkeys([heads.count, *range(1, _MOST_HEADS + 1)]):
        if not any(heads.count * part.shape[3] % count for part in parts):
            width = total / count
            scales = dict.fromkeys([width**-0.5, 1.0, total**-0.5, 1 / width, width**0.5, count**-0.5])
            yield from (_Formula(count, *rest) for rest in itertools.product(scales, (False, True)))


def _differences(
    keras: _Formula | None, torch: _Formula | None, heads: Heads
) -> Iterator[tuple[str, str, tuple[object, object], str]]:
    """Each rule, with the words for a side's value, the two values and the advice."""
    count, width = heads.count, heads.width
    if torch and torch.over_batch:
        yield "attention-batch-first", "runs over {}", ("the sequence", "the batch axis"), "pass batch_first=True"
    elif torch and torch.swapped:
        yield "wrong-input", "takes {}", ("(query, value, key)", "(query, key, value)"), "swap the key and the value"
    elif torch and torch.heads != count:
        yield "attention-heads", "has {} heads", (count, torch.heads), f"use num_heads={count}, each of size {width}"
    elif torch and torch.scale != width**-0.5:
        fix = f"divide the scores by math.sqrt({width}), the square root of key_dim"
        yield "attention-scale", "scales the scores by {}", (f"{width**-0.5:.4g}", f"{torch.scale:.4g}"), fix
    if not (keras and torch) or keras.causal != torch.causal:
        masks = [None if side is None else "a causal mask" if side.causal else "no mask" for side in (keras, torch)]
        fix = "use the same mask; True means attend in Keras, and blocked in nn.MultiheadAttention"
        yield "attention-mask", "has {}", (masks[0] or "a padding or other mask", masks[1] or "another mask"), fix
