"""Attention with other heads, another scale or another mask."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.recording.data import Array, Step
from parity.rules.fault import Cause, Fault

_MOST_HEADS = 64


@dataclass(frozen=True)
class _Formula:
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


def _formulas(parts: list[Array]) -> Iterator[_Formula]:
    """Keras's two first."""
    heads, depth = parts[0].shape[2:]
    yield from (_Formula(heads, depth**-0.5, causal) for causal in (False, True))
    if parts[0].shape[1] == parts[1].shape[1]:
        yield _Formula(heads, depth**-0.5, causal=False, over_batch=True)
    if parts[1].shape == parts[2].shape:
        yield _Formula(heads, depth**-0.5, causal=False, swapped=True)
    for count in dict.fromkeys([heads, *range(1, _MOST_HEADS + 1)]):
        if not any(heads * part.shape[3] % count for part in parts):
            size = heads * depth / count
            scales = dict.fromkeys([size**-0.5, 1.0, (heads * depth) ** -0.5, 1 / size, size**0.5, count**-0.5])
            yield from (_Formula(count, *rest) for rest in itertools.product(scales, (False, True)))


def _projections(fault: Fault, step: Step) -> list[Array]:
    """Query, key and value, as (batch, time, heads, depth)."""
    made = ((tensor, fault.plan.flow.producer.get(tensor)) for tensor in step.inputs)
    return [
        fault.tensors[t] for t, index in made if index is not None and fault.plan.steps[index].kind == "EinsumDense"
    ]


def attention(fault: Fault) -> Iterator[Cause]:
    """Find the formula that gives each side's numbers."""
    for index, step in fault.steps("Ops"):
        parts = _projections(fault, step)
        is_plain = [part.shape[2:-1] for part in parts] == [(step.settings.get("heads"),)] * 3
        if not is_plain or fault.tensor not in step.outputs:
            continue
        expected, result = (array.reshape(*parts[0].shape[:2], -1) for array in (fault.expected, fault.result))
        ours = next((f for f in itertools.islice(_formulas(parts), 2) if fault.equal(expected, f.apply(parts))), None)
        theirs = next((f for f in _formulas(parts) if fault.equal(result, f.apply(parts))), None)
        op = next((op for _, op in fault.ops("scaled_dot", "softmax")), None)
        has_mask = any(fault.ops("masked_fill", "where", "baddbmm", "tri")) or (op is not None and len(op.inputs) > 3)
        if ours and ours.causal is False and not theirs and not has_mask:
            continue
        for rule, what, values, fix in _differences(ours, theirs, *parts[0].shape[2:]):
            message = f"Keras's attention {what.format(values[0])}, and PyTorch's {what.format(values[1])}"
            shown = {"keras_value": values[0], "torch_value": values[1]}
            yield fault.cause(rule, message, fix, step=index, op=op, verified=bool(ours and theirs), **shown)


def _differences(
    ours: _Formula | None, theirs: _Formula | None, heads: int, depth: int
) -> Iterator[tuple[str, str, tuple[object, object], str]]:
    if theirs and theirs.over_batch:
        yield "attention-batch-first", "runs over {}", ("the sequence", "the batch axis"), "pass batch_first=True"
    elif theirs and theirs.swapped:
        yield "wrong-input", "takes {}", ("(query, value, key)", "(query, key, value)"), "swap the key and the value"
    elif theirs and theirs.heads != heads:
        yield "attention-heads", "has {} heads", (heads, theirs.heads), f"use num_heads={heads}, each of size {depth}"
    elif theirs and theirs.scale != depth**-0.5:
        fix = f"divide the scores by math.sqrt({depth}), the square root of key_dim"
        yield "attention-scale", "scales the scores by {}", (f"{depth**-0.5:.4g}", f"{theirs.scale:.4g}"), fix
    if not (ours and theirs) or ours.causal != theirs.causal:
        masks = [None if side is None else "a causal mask" if side.causal else "no mask" for side in (ours, theirs)]
        fix = "use the same mask; True means attend in Keras, and blocked in nn.MultiheadAttention"
        yield "attention-mask", "has {}", (masks[0] or "a padding or other mask", masks[1] or "another mask"), fix
