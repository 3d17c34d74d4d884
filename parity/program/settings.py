"""A step's kind and settings, from the call of a stock layer."""

from __future__ import annotations

from typing import Any

from parity.program.calls import Scope, StockCall
from parity.program.nodes import Ref, leaves
from parity.program.vocabulary import kernel_kind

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
        if kind == "Bidirectional":
            backward = config.get("backward_layer") or config["layer"]
            backward_kind, _ = _unwrapped(backward["class_name"], backward["config"])
            settings.update(merge_mode=config["merge_mode"], backward_kind=backward_kind)
        return inner, settings
    settings = {name: _word(value) for name, value in config.items() if value is not None}
    if kind == "RNN":
        cell, inner_settings = _unwrapped(config["cell"]["class_name"], config["cell"]["config"])
        return cell[: -len("Cell")], {**inner_settings, **settings}
    return kind, settings


def _word(value: Any) -> Any:
    """A function, a layer or an initialiser among the settings is known by its name."""
    if not isinstance(value, dict) or "class_name" not in value:
        return value
    return value["config"]["name"] if value["class_name"] == "function" else value["class_name"]
