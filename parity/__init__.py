"""Prove that a Keras model and its PyTorch twin agree, or find where they differ, why, and what to change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity.api import assert_parity, check, copy_weights, port, record
    from parity.errors import CannotCheck
    from parity.matching.registry import register_layout
    from parity.report.data import Finding
    from parity.report.report import Report

__all__ = [
    "CannotCheck",
    "Finding",
    "Report",
    "assert_parity",
    "check",
    "copy_weights",
    "port",
    "record",
    "register_layout",
]

_HOMES = {
    "CannotCheck": "errors",
    "Finding": "report.data",
    "Report": "report.report",
    "register_layout": "matching.registry",
}


def __getattr__(name: str) -> Any:
    """Names load on first use, because pytest imports this package whether or not it is wanted."""
    if name == "optim":  # the fixes that a report prints name it so
        return import_module("parity.optim")
    if name not in __all__:
        raise AttributeError(f"module 'parity' has no attribute {name!r}")
    return getattr(import_module(f"parity.{_HOMES.get(name, 'api')}"), name)
