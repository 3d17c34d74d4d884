"""Layers that merge several inputs, and their masks."""

from functools import reduce
from string import ascii_lowercase
from typing import Any

import numpy as np

from parity.translation.broadcasting import aligned
from parity.translation.code import Unwritable
from parity.translation.layer import Layer
from parity.translation.lines import Var, plain
from parity.translation.registry import writes
from parity.translation.writer import Writer

_OPERATORS = {"Add": " + ", "Average": " + ", "Subtract": " - ", "Multiply": " * "}


@writes("Add Average Subtract Multiply Maximum Minimum", channels="same")
def elementwise(w: Writer, layer: Layer) -> Var:
    parts, masks = [_widened(w, w.floating(x)) for x in layer.x], layer.kwargs["masks"]
    if all(mask is not None for mask in masks) and len(masks) == len(parts):
        layer.mask = _merged_mask(w, masks, "&" if w.is_keras_2 else "|")
    elif any(masks) and w.is_keras_2:
        layer.mask = _merged_mask(w, list(filter(None, masks)), "&")
    is_masked = any(masks) and not w.is_keras_2
    if is_masked and layer.kind == "Multiply":  # a masked factor counts as one
        parts = [
            x if m is None else w.line(f"torch.where({m}.unsqueeze(-1), {w.plain(x)}, 1.0)")
            for x, m in zip(parts, masks, strict=True)
        ]
    if is_masked and layer.kind in ("Maximum", "Minimum") and len(set(masks)) > 1:
        raise Unwritable("with different masks")
    parts, layout = aligned(w, parts)
    if layer.kind in _OPERATORS:
        code = _OPERATORS[layer.kind].join(map(repr, parts))
    else:
        function = "torch.maximum" if layer.kind == "Maximum" else "torch.minimum"
        code = reduce(lambda a, b: f"{function}({a}, {b})", map(repr, parts))
    result = w.line(f"({code}) / {len(parts)}" if layer.kind == "Average" else code, layout=layout)
    is_zeroed = is_masked and layer.kind == "Multiply" and layer.mask
    return w.line(f"{w.plain(result)} * {layer.mask}.unsqueeze(-1)") if is_zeroed else result


def _widened(w: Writer, x: Var) -> Var:
    """Keras adds the axes that an input lacks after its rows, where NumPy adds them in front."""
    missing = w.out.rank - x.rank
    if not missing:
        return x
    shape, free = ((each[0], *[unit] * missing, *each[1:]) for each, unit in ((x.shape, 1), (x.free, False)))
    if x.rank == 2 and w.wished[1] != 1:
        return w.line(f"{x}[:, :{', None' * missing}]", x, shape=shape, free=free, layout=w.wished)
    return w.line(f"{w.plain(x)}[:{', None' * missing}]", x, shape=shape, free=free, layout=plain(len(shape)))


def _merged_mask(w: Writer, masks: list[Var], operator: str) -> Var:
    first, *others = dict.fromkeys(masks)
    return w.line(f" {operator} ".join(map(repr, [first, *others])), first, hint="mask") if others else first


@writes("Concatenate", channels="same")
def concatenate(w: Writer, layer: Layer) -> Var:
    parts, masks, axis = list(map(w.floating, layer.x)), layer.kwargs["masks"], layer["axis"] % w.out.rank
    if any(masks) and len(w.result.values) > 1:
        like = w.result.values[1]
        whole = [
            m or w.line(f"torch.ones_like({w.plain(x)}[..., 0], dtype=torch.bool)", like)
            for x, m in zip(parts, masks, strict=True)
        ]
        if axis == w.out.rank - 1:
            layer.mask = _merged_mask(w, whole, "&" if w.is_keras_2 else "|")
        else:
            layer.mask = w.line(f"torch.cat({whole}, dim={axis})", like, hint="mask")
    return joined(w, parts, layer["axis"])


def joined(w: Writer, operands: list[Any], axis: int) -> Var:
    """A concatenation. Features that are not in Keras's order stay so."""
    parts, layout = aligned(w, operands, as_tensors=True)
    if len(parts) == 1:
        return parts[0]
    order = None
    if any(x.order is not None for x in parts):
        orders = [np.arange(x.shape[-1]) if x.order is None else x.order for x in parts]
        order = np.concatenate([each + sum(map(len, orders[:n])) for n, each in enumerate(orders)])
    return w.line(f"torch.cat({parts}, dim={parts[0].dim(axis)})", layout=layout, order=order)


@writes("Dot")
def dot(w: Writer, layer: Layer) -> Var:
    parts = [w.plain(w.floating(x)) for x in layer.x]
    axes = [axis % x.rank for axis, x in zip(np.broadcast_to(layer["axes"], 2).tolist(), parts, strict=True)]
    if layer["normalize"]:
        floor = 1e-6 if w.is_keras_2 else 1e-7  # under the norm; Keras 2 has the square of it under the sum of squares
        parts = [w.line(f"F.normalize({x}, dim={axis}, eps={floor})", x) for x, axis in zip(parts, axes, strict=True)]
    a, b = parts
    if a.rank == b.rank == 2:
        return w.line(f"({a} * {b}).sum(1, keepdim=True)")
    if a.rank == b.rank == 3:
        return w.line(f"{a}{'.mT' * (axes[0] == 1)} @ {b}{'.mT' * (axes[1] == 2)}")
    letters = iter(ascii_lowercase[2:])
    terms = [
        "".join("b" if n == 0 else "a" if n == axis else next(letters) for n in range(x.rank))
        for x, axis in zip(parts, axes, strict=True)
    ]
    result = "b" + "".join(term[1:] for term in terms).replace("a", "")
    return w.line(f"torch.einsum('{terms[0]},{terms[1]}->{result}', {a}, {b})")
