"""Attention. Its inside is watched, so it is compared as its four projections and the code between them.

Keras takes (query, value, key), and True in a mask means attend. `nn.MultiheadAttention` takes
(query, key, value), and True means blocked. Keras's `key_dim` is the width of one head.
"""

from __future__ import annotations

from dataclasses import dataclass

from parity.layers.step import Step


@dataclass(frozen=True)
class Heads:
    count: int
    width: int


def heads_of(step: Step) -> Heads | None:
    """The heads of the attention layer that a step is part of, if it is part of one."""
    return Heads(step.settings["heads"], step.settings["key_dim"]) if "heads" in step.settings else None
