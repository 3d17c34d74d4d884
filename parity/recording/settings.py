"""Pick a step's kind and settings out of a layer's whole configuration."""

from __future__ import annotations

from typing import Any

from parity.program.calls import Scope, StockCall
from parity.program.nodes import Ref, leaves
from parity.program.vocabulary import kernel_kind

_COMPARED = set(
    """activation recurrent_activation epsilon momentum axis groups rate equation strides padding dilation_rate
    kernel_size pool_size data_format negative_slope alpha max_value threshold return_sequences go_backwards
    reset_after dropout recurrent_dropout mask_zero mask_value merge_mode rms_scaling interpolation scale offset
    approximate units trainable""".split()
)
ATTENTION = ("MultiHeadAttention", "GroupedQueryAttention", "GroupQueryAttention")


def step_settings(call: StockCall, operands: list[int]) -> tuple[str, dict[str, Any]]:
    """The kind and the settings of a stock layer's step, with what is known only from this call of it."""
    kind, settings = _unwrapped(call.kind, call.config)
    if call.masks.keys() & operands[:1] or any(leaves(call.kwargs.get("mask"), Ref)):
        settings["masked"] = True
    if call.random:
        settings["random"] = True
    if call.keep is not None:
        settings.update(keep=call.keep, shape=call.keep_shape)
    return kind, settings


def attention_settings(scope: Scope) -> dict[str, Any]:
    """The heads and their size, which every step inside an attention layer is given."""
    if scope.stock not in ATTENTION:
        return {}
    config = scope.config
    return {
        "heads": config.get("num_query_heads") or config["num_heads"],
        "key_dim": config.get("head_dim") or config["key_dim"],
    }


def _unwrapped(kind: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A wrapper is compared as the layer that it wraps, and an `RNN` as the layer that its cell belongs to."""
    if kind == "TensorFlowOpLayer":
        return "Ops", {"ops": [kernel_kind(config["node_def"]["op"])]}
    if kind in ("TimeDistributed", "Bidirectional"):
        inner, settings = _unwrapped(config["layer"]["class_name"], config["layer"]["config"])
        return inner, {**settings, "merge_mode": config["merge_mode"]} if kind == "Bidirectional" else settings
    settings = {name: _word(value) for name, value in config.items() if name in _COMPARED and value is not None}
    if kind == "Embedding":
        settings["rows"] = config["input_dim"]
    if kind == "RNN":
        cell, inner_settings = _unwrapped(config["cell"]["class_name"], config["cell"]["config"])
        return cell[: -len("Cell")], {**inner_settings, **settings}
    return kind, settings


def _word(value: Any) -> Any:
    """A function or a layer that serves as an activation is known by its name."""
    if not isinstance(value, dict):
        return value
    return value["config"]["name"] if value.get("class_name") == "function" else value.get("class_name")
