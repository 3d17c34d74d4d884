"""Layers that merge several inputs."""

from __future__ import annotations

from parity.layers.step import Step


class Concatenation(Step):
    kinds = ("Concatenate",)
    operations = ("cat", "concat", "concatenate", "stack", "hstack")


class Average(Step):
    kinds = ("Average",)

    @property
    def averages(self) -> bool:
        return True
