"""Dense layers and embeddings."""

import math
from typing import Any

import numpy as np

from parity.layers.dense import einsum_matrix
from parity.recording.data import Array
from parity.translation.code import Setting, Unwritable, filled
from parity.translation.layer import Layer
from parity.translation.lines import Stored, Var
from parity.translation.registry import writes
from parity.translation.reshaping import channels_first_order
from parity.translation.writer import Writer

_LINEAR = "nn.Linear(in_features, out_features, bias=True)"


@writes("Dense")
def dense(w: Writer, layer: Layer) -> Var:
    x, sizes = w.floating(layer.x), (*layer.shape("kernel"), layer.has("bias"))
    if x.has_channels_first and w.result.channels == 1 and x.rank in (4, 5) and not layer.is_fixed:
        return _pointwise(w, layer, x)
    x = x if x.layout[-1] == x.rank - 1 else w.plain(x)
    # After a `Flatten` or before a `Reshape`, the weights take PyTorch's order of the features.
    order = w.result.image and channels_first_order(w.result.image)
    rows, columns = (slice(None) if each is None else each for each in (x.order, order))
    stored = {
        "weight": layer.stored("kernel", lambda kernel: kernel[rows][:, columns].T),
        "bias": layer.stored("bias", lambda bias: bias[columns]),
    }
    return w.line(f"{layer.module('fc', filled(_LINEAR, *sizes), stored)}({x})", layout=x.layout, order=order)


def _pointwise(w: Writer, layer: Layer, x: Var) -> Var:
    """Between convolutions, a convolution with a window of one element saves two transposes."""
    rank = x.rank - 2
    signature = f"nn.Conv{rank}d(in_channels, out_channels, kernel_size, bias=True)"
    constructor = filled(signature, *layer.shape("kernel"), 1, layer.has("bias"))
    kernel = layer.stored("kernel", lambda kernel: kernel.T.reshape(*kernel.T.shape, *[1] * rank))
    return w.keeping(f"{layer.module('conv', constructor, {'weight': kernel, 'bias': layer.stored('bias')})}({x})", x)


@writes("EinsumDense")
def einsum_dense(w: Writer, layer: Layer) -> Var:
    """It is a `Linear` where its equation only takes the last axes and makes new ones, with a bias for each unit."""
    x, shape = w.plain(w.floating(layer.x)), layer.shape("kernel")
    operands, result = layer["equation"].split("->")
    data, kernel = operands.split(",")
    taken, made = ("".join(a for a in kernel if (a in result) == is_made) for is_made in (False, True))
    is_linear = kernel == taken + made and data.endswith(taken) and result == data.removesuffix(taken) + made
    units = shape[len(taken) :]
    bias = tuple(layer.shape("bias")) if layer.has("bias") else None
    if not (is_linear and taken and made and (bias is None or math.prod(bias) == math.prod(units))):
        shapes = f"{Setting('shape', tuple(shape))}, bias_shape={Setting('bias_shape', bias, None)}"
        constructor = f"EinsumLinear({layer['equation']}, {shapes})"
        module = layer.module("fc", constructor, {"weight": layer.stored("kernel"), "bias": layer.stored("bias")})
        return w.line(f"{module}({x})")
    matrix: Any = einsum_matrix("".join(filter(str.isalpha, data)), kernel, "".join(filter(str.isalpha, result)), shape)
    constructor = filled(_LINEAR, math.prod(shape[: len(taken)]), math.prod(units), layer.has("bias"))
    stored = {"weight": layer.stored("kernel", matrix), "bias": layer.stored("bias", np.ravel)}
    module = layer.module("fc", constructor, stored)
    if len(taken) > 1:
        x = w.line(f"{x}.flatten({-len(taken)})", x, f"nn.Flatten({-len(taken)})")
    y, sizes = w.line(f"{module}({x})"), tuple(w.sizes(units))
    return y if len(made) == 1 else w.line(f"{y}.unflatten(-1, {sizes})", None, f"nn.Unflatten(-1, {sizes})")


@writes("Embedding")
def embedding(w: Writer, layer: Layer) -> Var:
    """`padding_idx` is not `mask_zero`: it would stop the first row from training."""
    ids, constructor = w.ids(layer.x), filled("nn.Embedding(num_embeddings, embedding_dim)", *layer.shape("table"))
    module = layer.module("embedding", constructor, {"weight": layer.stored("table")})
    layer.mask = w.line(f"{ids} != 0", ids, dtype="bool", hint="mask")
    return w.line(f"{module}({ids})")


def projection(layer: Layer, role: str, inputs: int = 1) -> dict[str, Stored | None]:
    """One of attention's einsums as the tensors of a `Linear`. Its kernel starts with this many axes of the input."""
    if not layer.has(f"{role}_kernel"):
        raise Unwritable("with other weights than the stock layer has")

    def matrix(kernel: Array) -> Array:
        return kernel.reshape(math.prod(kernel.shape[:inputs]), -1).T

    return {"weight": layer.stored(f"{role}_kernel", matrix), "bias": layer.stored(f"{role}_bias", np.ravel)}
