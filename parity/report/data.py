"""The result of checking one pair. Every output format renders this one object."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Verdict = Literal["match", "mismatch", "error"]
Weights = Literal["keras", "torch", "own"]
Side = Literal["keras", "torch"]


def reference_side(reference: str | None, weights: Weights) -> Side:
    """The side that is right. Unless the user says, it is the one whose weights are used, or else Keras."""
    if reference not in (None, "keras", "torch"):
        raise ValueError(f'reference must be "keras" or "torch", not {reference!r}')
    return "torch" if (reference or weights) == "torch" else "keras"


@dataclass(frozen=True)
class TextSpan:
    """Lines count from 1, and columns count characters from 0. The end is not included."""

    line: int
    column: int
    end_line: int
    end_column: int


@dataclass(frozen=True)
class SourceEdit:
    """A fix as a change to the user's file: `text` takes the place of the span."""

    file: str
    span: TextSpan
    text: str
    diff: str  # the same change, as the lines that go and come


@dataclass(frozen=True)
class Finding:
    """One difference. Notes and waived findings have the same fields."""

    rule: str
    keras_layer: str | None
    torch_module: str | None
    message: str
    fix: str = ""
    verified: bool = False  # the fix was tried, and the step then agreed
    keras_value: str | None = None
    torch_value: str | None = None
    measured: str | None = None  # the numbers, kept apart from the inferred cause
    file: str | None = None  # the source of the port, which is the side that is not the reference
    line: int | None = None
    edit: SourceEdit | None = None


@dataclass(frozen=True)
class Count:
    trainable: int = 0
    non_trainable: int = 0

    @property
    def total(self) -> int:
        return self.trainable + self.non_trainable


@dataclass(frozen=True)
class Copy:
    """One line of the mapping."""

    keras_weight: str
    torch_tensor: str
    how: str  # "as is", "transposed", ...


@dataclass(frozen=True)
class Layer:
    """One Keras layer beside its PyTorch counterpart. Either side may be missing."""

    keras_layer: str | None
    kind: str
    torch_module: str | None
    keras_parameters: Count = Count()
    torch_parameters: Count = Count()
    mapping: tuple[Copy, ...] = ()
    error: float | None = None  # largest absolute error; None if the layer's output was not compared alone
    multiple: float | None = None  # worst multiple of the rounding floor, over all passes
    ok: bool = True


@dataclass(frozen=True)
class Curves:
    """The loss at each training step."""

    keras: tuple[float, ...]
    torch: tuple[float, ...]


@dataclass(frozen=True)
class ReportData:
    name: str
    verdict: Verdict
    weights: Weights = "keras"
    evidence: str = ""  # whose weights were checked, and on what
    parameters: dict[str, Count] = field(default_factory=lambda: {"keras": Count(), "torch": Count()})
    findings: tuple[Finding, ...] = ()  # in data-flow order
    notes: tuple[Finding, ...] = ()
    waived: tuple[Finding, ...] = ()
    layers: tuple[Layer, ...] = ()
    error: float | None = None  # largest absolute error of the outputs, on the user's weights and data
    multiple: float | None = None  # worst multiple of the floor, over all steps and passes
    limit: float | None = None  # the multiple above which a step disagrees
    training: Curves | None = None
    reason: str | None = None  # why the verdict is "error"
    # The file that stood in for the Keras model. `==` ignores it, so a file's report equals the live model's.
    recording: str | None = field(default=None, compare=False)
    reference: Side = "keras"  # the side that is right; fixes are for the other one

    @property
    def ok(self) -> bool:
        return self.verdict == "match"

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON values."""
        return asdict(self, dict_factory=lambda items: {k: list(v) if isinstance(v, tuple) else v for k, v in items})
