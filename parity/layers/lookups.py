"""Layers that turn codes or measurements into categories. PyTorch has none of them, so a port writes each by hand."""

from __future__ import annotations

from string import punctuation
from typing import ClassVar

from parity.layers.step import Step


class Categories(Step):
    """Its output is in range for the next table, whatever its input is."""

    kinds: ClassVar[tuple[str, ...]] = ("Hashing", "HashedCrossing", "Discretization")


class Lookup(Categories):
    kinds: ClassVar[tuple[str, ...]] = ("IntegerLookup", "StringLookup")


class Vectorization(Lookup):
    """It splits a text into tokens, and looks each one up."""

    kinds = ("TextVectorization",)

    def cleans(self, text: str) -> bool:
        """Whether its `standardize` changes the case of this text, or takes punctuation out of it."""
        how = str(self.settings.get("standardize"))
        return ("lower" in how and text != text.lower()) or ("strip" in how and not set(text).isdisjoint(punctuation))

    @property
    def separator(self) -> str | None:
        """What goes between two tokens in a text, or None if the layer splits in no known way."""
        return {"whitespace": " ", "character": ""}.get(self.settings.get("split", ""))


class Encoding(Step):
    """One-hot, multi-hot or counts."""

    kinds = ("CategoryEncoding",)

    @property
    def table_rows(self) -> int:
        return int(self.settings["num_tokens"])
