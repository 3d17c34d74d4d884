"""What the user asked of a check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parity.report.data import Weights


@dataclass(frozen=True)
class Options:
    weights: Weights = "keras"
    torch_loss: Callable[[Any, Any], Any] | None = None
    torch_optimizer: Callable[[Any], Any] | None = None
    torch_logits: bool = False
    mapping: Mapping[str, str] | None = None
    ignore: Sequence[str] = ()
    torch_inputs: Callable[[Any], Any] | None = None
    name: str | None = None
    parameters: int | None = None  # the count that a twin pins

    def __post_init__(self) -> None:
        if self.weights not in ("keras", "torch", "own"):
            raise ValueError(f'weights must be "keras", "torch" or "own", not {self.weights!r}')
