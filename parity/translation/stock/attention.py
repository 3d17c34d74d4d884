"""Attention. Keras takes (query, value, key), and True in its masks means attend."""

import math
from typing import Any

import numpy as np

from parity.recording.data import Array
from parity.translation.code import Setting, Unwritable, filled
from parity.translation.layer import Layer
from parity.translation.lines import Stored, Var, plain
from parity.translation.registry import writes
from parity.translation.stock.dense import projection
from parity.translation.writer import Writer

_INPUTS = ("query", "key", "value")
_STOCK = "nn.MultiheadAttention(embed_dim, num_heads, dropout=0.0, bias=True)"
_OWN = (
    "MultiHeadAttention(embed_dim, num_heads, head_dim, value_dim=None, out_dim=None, kdim=None, vdim=None,"
    " kv_heads=None, dropout=0.0, bias=True)"
)


@writes("MultiHeadAttention GroupedQueryAttention GroupQueryAttention")
def multi_head(w: Writer, layer: Layer) -> Any:
    """`nn.MultiheadAttention` serves where all widths are equal and nothing but the future is masked."""
    has_key = layer.kwargs.get("key") is not None
    given = layer.x, layer.kwargs["key" if has_key else "value"], layer.kwargs["value"]
    query, key, value = (_as_sequences(w, layer, w.plain(w.floating(x))) for x in given)
    rate = layer["dropout"] if layer.mode is None else 0.0
    if layer["use_gate"] or (layer.mode and layer["dropout"]) or len(layer.shape("output_kernel")) != 3:
        raise Unwritable("with these settings")
    mask, wants_weights = _mask(w, layer, query, key), bool(layer.kwargs.get("return_attention_scores"))
    (dim, heads, width), (vdim, kv_heads, value_width) = layer.shape("query_kernel"), layer.shape("value_kernel")
    kdim, out_dim, has_bias = layer.shape("key_kernel")[0], layer.shape("output_kernel")[-1], layer.has("query_bias")
    is_causal = bool(layer.kwargs.get("use_causal_mask"))
    is_square = {heads * width, kv_heads * value_width, kdim, vdim, out_dim} == {dim} and heads == kv_heads
    if is_square and mask is None and query.rank == 3 and not (wants_weights and rate):
        constructor = filled(_STOCK, dim, heads, rate, has_bias, more=", batch_first=True")
        module = layer.module("attention", constructor, _packed(layer))
        options = f", attn_mask=later_positions({query}, {key})" * is_causal
        options += ", average_attn_weights=False" if wants_weights else ", need_weights=False"
    else:
        sizes = (value_width, width), (out_dim, dim), (kdim, dim), (vdim, dim), (kv_heads, heads)
        unusual = (None if size == usual else size for size, usual in sizes)
        constructor = filled(_OWN, dim, heads, width, *unusual, rate, has_bias)
        stored = {f"{role}.{name}": each for role in _INPUTS for name, each in projection(layer, role).items()}
        stored |= {f"output.{name}": each for name, each in projection(layer, "output", 2).items()}
        module = layer.module("attention", constructor, stored)
        if is_causal:
            code = f"~later_positions({query}, {key})" + (f" & {mask}" if mask else "")
            mask = w.line(code, mask or query, hint="mask")
        # Keras's own softmax gives zeros for a row that may attend to nothing. Its fused kernel gives the mean.
        gives_zeros = mask and not w.is_keras_2 and (layer["dropout"] or wants_weights or w.out.rank != 3)
        options = (f", {mask}" if mask else "") + ", zero_masked=True" * bool(gives_zeros)
    result, weights = w.several(
        f"{module}({query}, {key}, {value}{options})",
        [query.like(shape=(*query.shape[:-1], out_dim)), w.result.values[wants_weights]],
    )
    weights.hint = "weights"
    result = _restored(w, layer, result, layer.x)
    return [result, weights] if wants_weights else result


def _attended(layer: Layer, rank: int) -> list[int]:
    return sorted(int(axis) % rank for axis in np.atleast_1d(layer["attention_axes"] or range(1, rank - 1)))


def _as_sequences(w: Writer, layer: Layer, x: Var) -> Var:
    """Bring the axes that attend into one, just before the features."""
    axes = _attended(layer, x.rank)
    if x.rank == 3:
        return x
    if len(axes) == 1:
        return w.arranged(x, (*(axis for axis in range(x.rank - 1) if axis not in axes), *axes, x.rank - 1))
    needs_each_axis = layer.kwargs.get("return_attention_scores") or layer.kwargs.get("attention_mask") is not None
    if needs_each_axis or axes != list(range(axes[0], x.rank - 1)):
        raise Unwritable("over these axes")
    shape = (*x.shape[: axes[0]], math.prod(x.shape[axes[0] : -1]), x.shape[-1])
    free = (*x.free[: axes[0]], any(x.free[axes[0] : -1]), False)
    return w.shared(f"{x}.flatten({axes[0]}, -2)", x, shape=shape, free=free, layout=plain(len(shape)))


def _restored(w: Writer, layer: Layer, result: Var, query: Var) -> Var:
    """Take the axes apart again that `_as_sequences` has joined."""
    if result.rank == query.rank:
        return result
    first = _attended(layer, query.rank)[0]
    return w.line(f"{result}.unflatten({first}, {w.plain(query)}.shape[{first}:-1])")


def _mask(w: Writer, layer: Layer, query: Var, key: Var) -> Var | None:
    """All of a call's masks as one that broadcasts to (rows, heads, queries, keys). The causal one is left out."""
    masks = {name: layer.kwargs.get(f"{name}_mask") for name in _INPUTS}
    if layer.kind == "MultiHeadAttention" or not masks["query"]:  # that layer ignores its argument `query_mask`
        masks["query"] = next(iter(layer.kwargs["masks"]), None)
    terms = [
        f"{w.flags(mask)}[:, None, {':, None' if name == 'query' else 'None'}]"
        for name, mask in masks.items()
        if mask is not None
    ]
    if (given := layer.kwargs.get("attention_mask")) is not None:
        given = w.plain(w.flags(given))
        terms.append(f"{given}.unsqueeze(-3)" if 2 < given.rank <= query.rank else f"{given}")
    if layer["sliding_window"]:
        terms.append(f"near_positions({query}, {key}, {Setting('window', layer['sliding_window'])})")
    return w.shared(" & ".join(dict.fromkeys(terms)), query, dtype="bool", hint="mask") if terms else None


def _packed(layer: Layer) -> dict[str, Stored | None]:
    """The weights of `nn.MultiheadAttention`, which has the three input projections in one tensor."""

    def packed(name: str) -> Stored | None:
        parts = [projection(layer, role)[name] for role in _INPUTS]
        makers = [part.make for part in parts if part]

        def make(*weights: Array) -> Array:
            return np.concatenate([make(weight) for make, weight in zip(makers, weights, strict=True)])

        return Stored(tuple(part.weights[0] for part in parts if part), make) if makers else None

    output = {f"out_proj.{name}": each for name, each in projection(layer, "output", 2).items()}
    return {"in_proj_weight": packed("weight"), "in_proj_bias": packed("bias"), **output}


@writes("Attention AdditiveAttention")
def single_head(w: Writer, layer: Layer) -> Any:
    query, value, key = (w.plain(w.floating(x)) for x in [*layer.x, layer.x[1]][:3])
    query_mask, value_mask = [*(layer.kwargs.get("mask") or ()), None, None][:2]
    like = query.like(shape=(*query.shape[:-1], key.shape[-2]), free=(*query.free[:-1], key.free[-2]))
    scale = layer.has("scale") and layer.parameter("scale", _initial_scale(layer))
    if layer.kind == "Attention" and layer["score_mode"] in (None, "dot"):
        code = f"{query} @ {key}.mT" + (f" * {scale}" if scale else "")
    else:
        total = f"{query}.unsqueeze(-2) + {key}.unsqueeze(-3)"
        if layer.kind == "AdditiveAttention":
            code = f"({f'{scale} * ' if scale else ''}torch.tanh({total})).sum(-1)"
        else:
            weight = layer.parameter("concat_score_weight", "torch.ones(())")
            code = f"{weight} * torch.tanh({f'{scale} * ({total})' if scale else total}).sum(-1)"
    scores = w.line(code, like, hint="scores")
    blocked = [f"~{w.flags(value_mask)}.unsqueeze(-2)"] if value_mask else []
    blocked += [f"later_positions({query}, {key})"] * bool(layer.kwargs.get("use_causal_mask") or layer["causal"])
    if blocked:
        scores = w.line(f"{scores}.masked_fill({' | '.join(blocked)}, -1e9)", like, hint="scores")
    weights = w.line(f"{scores}.softmax(dim=-1)", like, hint="weights")
    if layer["dropout"] and layer.mode is not False:
        constructor = f"nn.Dropout({Setting('dropout', layer['dropout'])})"
        weights = w.line(f"{layer.random_module('dropout', constructor)}({weights})", like, hint="weights")
    result = w.line(f"{weights} @ {value}")
    result = w.line(f"{result} * {w.flags(query_mask)}.unsqueeze(-1)") if query_mask else result
    return [result, weights] if layer.kwargs.get("return_attention_scores") else result


def _initial_scale(layer: Layer) -> str:
    """`AdditiveAttention` has a scale for each feature, which it draws as Glorot does."""
    if layer.kind == "Attention":
        return "torch.ones(())"
    (size,) = layer.shape("scale")
    limit = Setting("limit", round(math.sqrt(3 / size), 4))
    return f"torch.empty({Setting('size', size)}).uniform_(-{limit}, {limit})"
