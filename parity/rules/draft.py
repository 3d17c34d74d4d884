"""What a rule yields: a finding before it is given names and a source line."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from parity.program.graph import Op


@dataclass(frozen=True)
class Tried:
    """A fix that was applied, after which the results agreed. The report prints that same object."""

    fix: object

    def __str__(self) -> str:
        return str(self.fix)


@dataclass(frozen=True)
class Draft:
    rule: str
    message: str
    fix: object = ""  # advice in words, a fix that can be tried, or one that was
    keras: object = None  # the two values that differ, where the rule has them
    torch: object = None
    step: int | None = None  # where it is in Keras, which also gives its place in data-flow order
    op: Op | None = None  # and in PyTorch
    layer: str | None = None  # the Keras layer, where there is no step to name it
    measured: str | None = None
    is_shown: bool = False  # whether the cause is known to give PyTorch's numbers, though no fix was tried

    @property
    def is_tried(self) -> bool:
        return isinstance(self.fix, Tried)

    @property
    def bare_fix(self) -> object:
        """The fix itself, whether or not it was tried."""
        return self.fix.fix if isinstance(self.fix, Tried) else self.fix

    @property
    def is_certain(self) -> bool:
        return self.is_shown or self.is_tried


def tried(drafts: Sequence[Draft], agreed: bool) -> list[Draft]:
    """Mark the drafts' fixes as tried, if the results agreed when all of them were applied."""
    return [replace(d, fix=Tried(d.fix)) if agreed and not isinstance(d.fix, str) else d for d in drafts]
