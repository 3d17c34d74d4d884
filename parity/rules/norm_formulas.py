"""A norm that is written by hand, with another formula than Keras's."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity.layers.norms import BatchNorm, LayerNorm, Norm, RMSNorm
from parity.program.edits import Fix
from parity.program.graph import Graph
from parity.program.nodes import Ref, substitute
from parity.recording.data import Array
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.norms import LARGEST_EPSILON, other_epsilon

_ROWS = 64  # enough to tell one formula from another
_COMMON_EPSILONS = (0.0, 1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-3)


@dataclass(frozen=True)
class _Formula:
    """One way to normalise rows."""

    epsilon: float
    correction: int = 0  # the variance divides by the number of values less this
    outside: bool = False  # epsilon is added to the deviation, not to the variance
    centred: bool = True
    offset: float = 0.0  # added to the scale

    def apply(self, x: Array, weights: dict[str, Array]) -> Array:
        if "mean" in weights:
            x, variance = x - weights["mean"], weights["variance"]
        else:
            x = x - x.mean(-1, keepdims=True) * self.centred
            variance = (x * x).sum(-1, keepdims=True) / max(x.shape[-1] - self.correction, 1)
        deviation = np.sqrt(variance) + self.epsilon if self.outside else np.sqrt(variance + self.epsilon)
        return np.asarray(x / deviation * (weights.get("scale", 1.0) + self.offset) + weights.get("shift", 0.0))


@dataclass(frozen=True)
class _ChangeEpsilon(Fix):
    """Replace a number wherever these operations have it."""

    ops: tuple[int, ...]
    old: float
    new: float

    def apply(self, graph: Graph) -> None:
        for index in self.ops:
            op = graph.ops[index]
            args, kwargs = substitute((op.args, op.kwargs), float, lambda n: self.new if n == self.old else n)
            graph.ops[index] = replace(op, args=args, kwargs=kwargs)

    def __str__(self) -> str:
        return f"use eps={self.new!r}"


@dataclass(frozen=True)
class _DivideByCount(Fix):
    """Make these calls of `var` and `std` divide by n."""

    ops: tuple[int, ...]

    def apply(self, graph: Graph) -> None:
        for index in self.ops:
            op = graph.ops[index]
            kwargs = {key: value for key, value in op.kwargs.items() if key != "unbiased"} | {"correction": 0}
            kwargs |= {"keepdim": op.args[3]} if len(op.args) > 3 else {}  # the older form: (x, dim, unbiased, keepdim)
            dims = [arg for arg in op.args if not isinstance(arg, bool | Ref)]
            graph.ops[index] = replace(op, args=(*op.args[:1], *dims), kwargs=kwargs)

    def __str__(self) -> str:
        return "pass correction=0"


def hand_written(difference: StepDifference) -> Iterator[Draft]:
    """Find the formula that gives PyTorch's numbers, and name how it differs from Keras's."""
    for index, step in difference.steps(Norm):
        x = difference.tensors[step.inputs[0]].astype(np.float64)
        if not isinstance(step, LayerNorm | RMSNorm | BatchNorm) or step.epsilon is None:
            continue
        if difference.result.shape != x.shape or step.axes not in ((-1,), (x.ndim - 1,)):
            continue
        keras = _Formula(step.epsilon, centred=step.is_centred)
        weights = {role: difference.keras_weight(weight).astype(np.float64) for role, weight in step.weights.items()}
        rows, result = (array.reshape(-1, x.shape[-1])[:_ROWS] for array in (x, difference.result))
        errors = {
            f: np.nan_to_num(np.abs(f.apply(rows, weights) - result).max(), nan=np.inf)
            for f in _variants(difference, keras)
        }
        torch = min(errors, key=errors.__getitem__)
        if torch != keras and difference.equal(torch.apply(rows, weights), result):
            drafts = _drafts(difference, index, keras, torch)
            yield from difference.trying(*(replace(draft, is_shown=True) for draft in drafts))


def _variants(difference: StepDifference, keras: _Formula) -> Iterator[_Formula]:
    in_code = (number for number in difference.numbers if 0 < number < LARGEST_EPSILON)
    epsilons = dict.fromkeys([*in_code, keras.epsilon, *_COMMON_EPSILONS])
    options = itertools.product((0.0, 1.0), (keras.centred, not keras.centred), (0, 1), (False, True), epsilons)
    for offset, centred, correction, outside, epsilon in options:
        yield _Formula(epsilon, correction, outside, centred, offset)


def _drafts(difference: StepDifference, step: int, keras: _Formula, torch: _Formula) -> Iterator[Draft]:
    if torch.correction:
        calls = dict(difference.ops_named("var", "std"))
        message = "Keras divides the variance by n, and PyTorch by n-1, the unbiased default of var() and std()"
        op = next(iter(calls.values()), None)
        yield difference.draft("norm-variance", message, _DivideByCount(tuple(calls)), "n", "n-1", step=step, op=op)
    if torch.outside:
        message = "Keras adds epsilon to the variance, inside the square root, and PyTorch adds it outside"
        advice, forms = f"divide by torch.sqrt(variance + {keras.epsilon:g})", ("sqrt(v + eps)", "sqrt(v) + eps")
        yield difference.draft("norm-epsilon-placement", message, advice, *forms, step=step)
    elif torch.epsilon != keras.epsilon:
        having = (op for op in difference.ops.values() if torch.epsilon in [a for a in op.args if isinstance(a, float)])
        fix = _ChangeEpsilon(tuple(difference.ops), torch.epsilon, float(f"{keras.epsilon:g}"))
        yield other_epsilon(difference, keras.epsilon, torch.epsilon, fix, step, next(having, None))
    if torch.centred != keras.centred:
        sides = ("Keras", "PyTorch") if keras.centred else ("PyTorch", "Keras")
        message = f"{sides[0]} subtracts the mean, as a layer norm does, and {sides[1]} does not, as in an RMS norm"
        advice = "subtract the mean" if keras.centred else "do not subtract the mean"
        yield difference.draft("norm-formula", message, advice, step=step)
    if torch.offset:
        message = "PyTorch multiplies by 1 + weight, and Keras by the weight"
        yield difference.draft("norm-formula", message, "multiply by the weight", step=step)
