"""What the tracer knows about PyTorch's own operations: their arguments, and how fused ones come apart."""

import inspect
import math
import types
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parity.layers.dropout import Dropout
from parity.layers.embedding import Embedding
from parity.layers.norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from parity.layers.resizing import Resizing
from parity.program.graph import Op

_CONV = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0}
_POOL = {"input": None, "kernel_size": None, "stride": (), "padding": 0, "ceil_mode": False, "count_include_pad": True}
# Built-in functions have no signature to read.
BUILT_IN: dict[Any, dict[str, Any]] = {
    F.linear: {"input": None, "weight": None, "bias": None},
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _CONV | {"dilation": 1, "groups": 1}),
    **dict.fromkeys(
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
        _CONV | {"output_padding": 0, "groups": 1, "dilation": 1},
    ),
    F.prelu: {"input": None, "weight": None},
    **dict.fromkeys((F.avg_pool1d, F.avg_pool2d, F.avg_pool3d), _POOL),
}
_WRITTEN_IN_PYTHON = {
    getattr(F, name)
    for family in (LayerNorm, RMSNorm, BatchNorm, GroupNorm, Dropout, Embedding, Resizing)
    for name in family.operations
} | {F.max_pool1d, F.max_pool2d, F.max_pool3d, F.pad, F.local_response_norm}
_signature = cache(inspect.signature)


def named_arguments(call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Every argument of a stock operation by name, or None for another operation."""
    if call in BUILT_IN:
        names = [*BUILT_IN[call], "divisor_override"]
        return BUILT_IN[call] | dict(zip(names, args, strict=False)) | kwargs
    if call not in _WRITTEN_IN_PYTHON:
        return None
    if "max_pool" in call.__name__:
        return dict(zip(("input", "kernel_size"), args, strict=False)) | kwargs
    bound = _signature(call).bind(*args, **kwargs)
    bound.apply_defaults()
    named = dict(bound.arguments)
    if call is F.rms_norm and named["eps"] is None:  # it follows the dtype, and must not in the float64 run
        named["eps"] = torch.finfo(torch.promote_types(named["input"].dtype, torch.float32)).eps
    return named


def as_function(op: Op, name: str, arguments: dict[str, Any]) -> Op:
    """In place of an operation, a call of another function of `torch.nn.functional`."""
    return op.beside(name, (), arguments, op.outputs[:1], getattr(F, name))


def function(name: str, like: Op) -> Callable[..., Any]:
    """The function of this name that takes its arguments as the operation's does."""
    is_functional = getattr(F, like.kind, None) is like.call and hasattr(F, name)
    return getattr(F if is_functional else torch, name)


def recurrent(
    *, kind: str, input: Tensor, batch_sizes: Tensor | None, state: list[Tensor], weights: list[Tensor],
    has_biases: bool, bidirectional: bool, batch_first: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """One layer of `nn.LSTM`, `nn.GRU` or `nn.RNN`. cuDNN has a backward pass only in training mode."""
    if batch_sizes is None and (rows := input.shape[0 if batch_first else 1]) != state[0].shape[1]:
        # A fix has changed `batch_first`, and the module had made its first state for the other axis.
        state = [part.new_zeros(len(part), rows, part.shape[-1]) for part in state]
    common = (state if kind == "lstm" else state[0], weights, has_biases, 1, 0.0, True, bidirectional)
    call = getattr(torch, kind)
    return tuple(call(input, *common, batch_first) if batch_sizes is None else call(input, batch_sizes, *common))


def stacked_states(*states: Tensor) -> Tensor:
    """The last states of stacked recurrent layers, joined as the module returns them."""
    return torch.cat(states)


def _layer_by_layer(kind: str, record: Callable[..., Any], *args: Any) -> tuple[Tensor, ...]:
    """A stacked recurrent module as one operation for each layer, which is how Keras has it."""
    if isinstance(args[3], bool):
        sizes, (data, state, weights, has_biases, depth, dropout, training, bidirectional, batch_first) = None, args
    else:
        batch_first, (data, sizes, state, weights, has_biases, depth, dropout, training, bidirectional) = False, args
    states, each, directions = list(state) if kind == "lstm" else [state], len(weights) // depth, 1 + bidirectional
    finals = []
    for layer in range(depth):
        if layer and dropout:
            data = F.dropout(data, dropout, training)
        data, *final = record(
            recurrent,
            kind=kind,
            input=data,
            batch_sizes=sizes,
            state=[part[layer * directions : (layer + 1) * directions] for part in states],
            weights=list(weights[layer * each : (layer + 1) * each]),
            has_biases=has_biases,
            bidirectional=bidirectional,
            batch_first=batch_first,
        )
        finals.append(final)
    return data, *(record(stacked_states, *parts) for parts in zip(*finals, strict=True))


def _attention_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scores = query @ key.transpose(-2, -1) * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return F.dropout(scores.softmax(-1), dropout_p) @ value


# The same function, but blind to the tracer, which therefore sees the projections inside it.
_fused = F.multi_head_attention_forward
_open_attention = types.FunctionType(
    _fused.__code__, _fused.__globals__ | {"has_torch_function": lambda _: False}, argdefs=_fused.__defaults__
)


def in_parts(call: Any, args: tuple[Any, ...], kwargs: dict[str, Any], record: Any) -> Callable[[], Any] | None:
    """If a fused operation hides weights or dropout, return a function that does the same in visible parts."""
    if call is _fused:
        return lambda: _open_attention(*args, **kwargs)
    if call in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
        return lambda: _layer_by_layer(call.__name__, record, *args)
    if call is F.scaled_dot_product_attention and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
        return lambda: _attention_with_dropout(*args, **kwargs)
    return None


def masked(*, input: Tensor, keep: Tensor, p: float) -> Tensor:
    """Dropout with a given mask."""
    return input * keep * (1 / (1 - p) if p < 1 else 0.0)


# The pieces that a fused linear operation is rebuilt from.
linear = F.linear
transposed = torch.t


def rows(tensor: Tensor, which: Sequence[int]) -> Tensor:
    """These rows of a tensor, as a view where they are adjacent."""
    return tensor[_index(which)]


def join(parts: list[Tensor], order: Sequence[int]) -> Tensor:
    """The parts side by side, with their columns put in this order."""
    return torch.cat(parts, -1)[..., _index(order)]


def _index(positions: Sequence[int]) -> slice | list[int]:
    return slice(positions.start, positions.stop) if isinstance(positions, range) else list(positions)
