"""The differences in structure that pairing can show, before any value is judged."""

from dataclasses import dataclass
from typing import ClassVar

from parity.matching.edits import Supply
from parity.matching.links import Link, Slot
from parity.matching.sites import Site


@dataclass(frozen=True, kw_only=True)
class StructureDifference:
    step: int | None = None  # in Keras
    site: Site | None = None  # in PyTorch

    is_comparable: ClassVar[bool] = False  # whether the step's values can still be compared
    allows_copy: ClassVar[bool] = False  # whether every weight still has a place on the other side


class MissingLayer(StructureDifference):
    """Nothing in PyTorch can take the step's weights."""


@dataclass(frozen=True, kw_only=True)
class ExtraLayer(StructureDifference):
    """No Keras step has weights for these tensors."""

    tensors: tuple[str, ...]


class OtherSize(StructureDifference):
    """The layer in the step's place has weights of another shape."""


class OtherType(StructureDifference):
    """The norm in the step's place is of another kind."""


@dataclass(frozen=True, kw_only=True)
class OtherOrder(StructureDifference):
    """PyTorch runs the step's counterpart before that of an earlier step."""

    overtaken: int

    allows_copy = True


@dataclass(frozen=True, kw_only=True)
class TiedWeights(StructureDifference):
    """One side uses the same weights twice, and the other has a second set."""

    in_keras: bool


class OneDirection(StructureDifference):
    """Keras's recurrent layer is bidirectional, and PyTorch's is not."""


@dataclass(frozen=True, kw_only=True)
class MissingOperand(StructureDifference):
    """PyTorch lacks a bias or a scale. Where the operation takes one, it is supplied, so that the rest is compared."""

    what: str
    weight: int
    supply: Supply | None = None

    @property
    def is_comparable(self) -> bool:  # type: ignore[override]
        return self.supply is not None


@dataclass(frozen=True, kw_only=True)
class ExtraOperand(StructureDifference):
    """Only PyTorch has this bias or scale. It is compared at the value where it has no effect."""

    what: str
    slots: tuple[Slot, ...]

    is_comparable = True

    @property
    def neutral(self) -> float:
        return 1.0 if self.what == "scale" else 0.0


class Harmless(StructureDifference):
    """A difference that changes no result."""

    is_comparable = allows_copy = True


class FoldedBias(Harmless):
    """Only one side has a bias, and the other has it in the mean of the batch norm that follows."""


@dataclass(frozen=True, kw_only=True)
class MergedBias(StructureDifference):
    """PyTorch holds only the sum of a Keras bias and another weight. That is exact until the two are trained."""

    link: Link
    is_trained: bool

    is_comparable = allows_copy = True


class ConstantWeight(Harmless):
    """Keras does not train the step's weights, and PyTorch may have them as constants."""


class MissingDraw(StructureDifference):
    """Only Keras draws random numbers here."""

    allows_copy = True


@dataclass(frozen=True, kw_only=True)
class ExtraDraw(StructureDifference):
    """Only PyTorch draws random numbers here. A dropout is left out of the comparison, and noise cannot be."""

    is_dropout: bool

    allows_copy = True

    @property
    def is_comparable(self) -> bool:  # type: ignore[override]
        return self.is_dropout


@dataclass(frozen=True, kw_only=True)
class OtherDropoutRate(StructureDifference):
    rate: float  # PyTorch's

    is_comparable = allows_copy = True


@dataclass(frozen=True, kw_only=True)
class OtherDropoutShape(StructureDifference):
    """One side drops single values, and the other whole channels."""

    operation: str
    drops_channels: bool  # in PyTorch

    is_comparable = allows_copy = True
