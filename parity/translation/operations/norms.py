"""Normalisation, as functions."""

import math
from typing import Any

from parity.translation.broadcasting import aligned, with_axes_after
from parity.translation.code import Setting, Unwritable, from_float32, rounded_to
from parity.translation.lines import Var, is_channels_first
from parity.translation.registry import writes
from parity.translation.writer import Writer, listed


@writes("normalize tf.nn.l2_normalize tf.math.l2_normalize tf.linalg.l2_normalize", channels="same")
def normalize(
    w: Writer, kind: str, x: Any, axis: Any = None, order: int = 2, epsilon: Any = None, dim: Any = None
) -> Var:
    """TensorFlow's epsilon is a floor under the sum of squares, and PyTorch's and Keras's one under the norm."""
    x, axis = w.floating(x), w.static(dim if axis is None else axis)
    floor = rounded_to(12, math.sqrt(epsilon)) if kind != "normalize" else epsilon or 1e-7
    options = f", p={int(order)}" * (order != 2) + f", dim={x.dims(range(x.rank) if axis is None else axis)}"
    return w.keeping(f"F.normalize({x}{options}, eps={Setting('eps', floor, 1e-12)})", x)


@writes("layer_normalization rms_normalization")
def layer_norm(
    w: Writer, kind: str, x: Any, gamma: Any = None, beta: Any = None, scale: Any = None, axis: Any = -1,
    epsilon: Any = None, rms_scaling: bool = False,
) -> Var:  # fmt: skip
    x = w.plain(w.floating(x))
    axes = sorted(n % x.rank for n in listed(axis))
    if rms_scaling or axes != list(range(axes[0], x.rank)):
        raise Unwritable("with these arguments")
    weights = [gamma, beta] if kind == "layer_normalization" else [scale]
    operands = ", ".join("None" if weight is None else repr(w.plain(weight)) for weight in weights)
    function = "F.layer_norm" if kind == "layer_normalization" else "F.rms_norm"
    return w.line(f"{function}({x}, {x}.shape[{axes[0] - x.rank}:], {operands}, eps={Setting('eps', epsilon or 1e-7)})")


@writes("batch_normalization")
def batch_norm(
    w: Writer, kind: str, x: Any, mean: Any, variance: Any, axis: int, offset: Any = None, scale: Any = None,
    epsilon: Any = 1e-3,
) -> Var:  # fmt: skip
    after = w.out.rank - 1 - axis % w.out.rank
    if after:
        mean, variance, offset, scale = (
            None if values is None else with_axes_after(w, values, after) for values in (mean, variance, offset, scale)
        )
    return given_statistics(w, kind, x, mean, variance, offset, scale, epsilon)


@writes("tf.nn.batch_normalization", channels="same")
def given_statistics(
    w: Writer, kind: str, x: Any, mean: Any, variance: Any, offset: Any, scale: Any, epsilon: Any
) -> Var:
    extras = {sign: operand for sign, operand in (("*", scale), ("+", offset)) if operand is not None}
    (x, mean, variance, *rest), layout = aligned(w, [x, mean, variance, *extras.values()], as_tensors=True)
    tail = "".join(f" {sign} {operand}" for sign, operand in zip(extras, rest, strict=True))
    return w.line(f"({x} - {mean}) * torch.rsqrt({variance} + {w.operand(epsilon, 'eps')}){tail}", layout=layout)


@writes("kernel.fusedbatchnormv3", channels="same")
def fused_batch_norm(
    w: Writer, kind: str, x: Any, scale: Any, offset: Any, mean: Any, variance: Any, epsilon: float, data_format: str,
    is_training: bool, **_: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """Its other results are the statistics, and then what only its gradient reads."""
    if is_training:
        raise Unwritable("in training")
    axis, epsilon = 1 if is_channels_first(data_format) else -1, from_float32(epsilon)
    return batch_norm(w, kind, x, mean, variance, axis, offset, scale, epsilon), mean, variance, mean, variance, None
