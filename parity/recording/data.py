"""The contents of a recording.

Everything here is NumPy arrays and JSON values, so one checking path serves a live
model, a worker process and a file. Tensors and weights are referred to by position.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

import numpy as np

from parity.program.calls import Program
from parity.program.division import Part, divide

if TYPE_CHECKING:
    from parity.recording.blueprint import Blueprint

Array = np.ndarray
AnyPass = TypeVar("AnyPass", bound="Pass")
# The first three are probes, named for the size of their values: about 1, near a norm's epsilon, and past any cap.
# "data" is the first batch of the user's rows, and "rows" are the later ones.
PassKind = Literal["middle", "small", "far", "data", "rows", "training"]
# What a further probe is for. All but the last have the middle probe's weights.
Variation = Literal["choices", "rows", "sizes", "state", "constants"]
FORMAT = 3
TRUNCATED = 0.87962566  # the deviation of a standard normal distribution that is cut off at 2


def is_text(array: Array) -> bool:
    """Text is an array of Python strings."""
    return array.dtype.kind == "O"


def as_text(array: Array) -> Array:
    """Python strings. Bytes that are no UTF-8, such as an encoded image's, survive the way there and back."""
    strings = [str(s.decode(errors="surrogateescape") if isinstance(s, bytes) else s) for s in array.flat]
    return np.array(strings, object).reshape(array.shape)


@dataclass
class Weight:
    layer: str  # "outer/inner" when nested
    name: str
    shape: list[int]
    dtype: str
    trainable: bool

    @property
    def path(self) -> str:
        return f"{self.layer}/{self.name}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Outline:
    """What is known about the Keras model before any pass is read."""

    name: str
    seed: int
    precision: str  # the coarsest floating-point type that it computes in
    weights: list[Weight]
    input_names: list[str]
    inputs_by_name: bool  # the inputs were given as a dict
    output_names: list[str]
    outputs_by_name: bool  # the model returns a dict
    rows: int
    made_up_inputs: bool
    format: int = FORMAT  # of the file that it comes from; in format 1 the programs are only summaries
    given_names: list[str] = field(default_factory=list)  # of the inputs, if the user named each one

    @property
    def rows_in_words(self) -> str:
        return f"{self.rows:,} {'made-up ' * self.made_up_inputs}{'row' if self.rows == 1 else 'rows'}"

    @property
    def size(self) -> int:
        """The number of values in all the weights."""
        return sum(weight.size for weight in self.weights)


@dataclass
class Draw:
    """How to make one probe weight again from the seed."""

    style: str  # "plain" (around zero) or "positive", then " spread" if the channels differ in size
    scale: float  # the standard deviation of plain values, or the mean of positive ones


@dataclass
class Sketch:
    """A large array in a few numbers: seeded samples, and projections that see every element."""

    samples: Array
    projections: Array


@dataclass
class Noise:
    """How to make one input of a probe again from the seed."""

    tensor: int
    size: float
    spread: bool


@dataclass
class Correction:
    """Keras's own values at some flat positions of a tensor, or at all of them."""

    tensor: int
    positions: Array | None
    values: Array


@dataclass
class Omitted:
    """What a file holds in place of the tensors of a pass that can be made again. Those are empty there."""

    tensors: list[int]  # those that their steps' translations compute
    samples: Array  # of Keras's values, a row for each of them
    tolerances: Array  # how far each may be from its samples
    corrections: list[Correction]  # for a pass with gradients
    noises: list[Noise]
    is_keras_2: bool


@dataclass
class Pass:
    """One call of the model. Without a program it holds only the inputs and outputs."""

    name: str  # for people to read
    kind: PassKind
    tensors: list[Array]
    inputs: list[int]  # positions among the tensors
    outputs: list[int]
    program: Program | None = None
    stored: list[int] = field(default_factory=list)  # for each tensor, the value of the program that it is
    seed: int = 0
    draws: list[Draw | None] = field(default_factory=list)  # by weight; None keeps the model's own
    weight_gradients: list[Sketch | None] = field(default_factory=list)
    input_gradients: list[Sketch | None] = field(default_factory=list)
    predicted: list[Array] = field(default_factory=list)  # the outputs of a second call, made without capture
    varies: Variation | None = None
    keeps_range: bool = False  # Keras rejected inputs of this probe's size, so they are like the user's
    omitted: Omitted | None = None  # only in a file: a check gets the pass with its tensors computed again
    drift: float = 0.0  # how far those are from Keras's at most, as a share of their size
    corrected: list[Array] = field(default_factory=list)  # the same, with Keras's values where a drift would matter

    def as_keras_ran(self: AnyPass) -> AnyPass:
        """The pass that Keras's gradients and loss belong to. If it was computed again, its steps are not exact."""
        return replace(self, tensors=self.corrected) if self.corrected else self

    def with_ends_only(self) -> Pass:
        """The same pass, whose inner tensors keep their shapes but take no memory."""
        ends = {*self.inputs, *self.outputs}
        blanks = [
            t if n in ends else np.broadcast_to(np.zeros((), t.dtype), t.shape) for n, t in enumerate(self.tensors)
        ]
        return replace(self, tensors=blanks, corrected=[], weight_gradients=[], input_gradients=[])

    @cached_property
    def parts(self) -> list[Part]:
        return divide(self.program, self.stored)[0] if self.program else []


@dataclass
class Update:
    """One optimizer step. The lists are by weight, at the positions that a sketch samples."""

    loss: float
    rate: float  # the learning rate
    boost: float  # the gradients were multiplied by this, to reach any clipping
    gradients: list[Array | None]  # without weight penalties
    weights: list[Array | None]  # after the step


@dataclass
class LossProbe:
    """The loss on made-up outputs and targets. The lists are by output, and None keeps what the model gave."""

    name: str  # for people to read
    outputs: list[Array | None]
    logits: list[Array | None]  # where the output is their softmax or sigmoid
    targets: list[Array]
    least_probability: float  # 1 if the outputs stand for none
    change: float  # from the loss on the real batch, so that penalties drop out
    output: int = 0  # the one that is made up, with its target


@dataclass
class Stage:
    """Optimizer steps on seeded weights and gradients. `stages.py` makes those, and says what each stage shows."""

    name: str
    weights: float | None  # the size that they are set to first; None carries on
    gradients: float  # their size
    steps: int  # 0 stands for the end of `fit()`
    changes: list[Array | None] = field(default_factory=list)  # by weight, at the positions that a sketch samples


@dataclass
class OptimizerProbe:
    precision: str
    weights: list[int]  # those that take part
    still: list[int]  # those of them that the loss does not move, and that get gradients of zero
    stages: list[Stage]


@dataclass
class Schedule:
    """One optimizer's learning rate at some steps, which include both sides of each jump."""

    name: str
    config: dict[str, Any]  # of a stock schedule
    weights: list[int]  # those that it applies to
    steps: list[int]
    rates: list[float]
    end: int | None  # the last step of a finite schedule


@dataclass
class Initial:
    """The distribution that a weight is first drawn from."""

    kind: Literal["constant", "uniform", "normal", "truncated", "orthogonal", "forget gate"]
    mean: float
    deviation: float
    gain: float = 1.0  # of an orthogonal matrix


@dataclass
class Training:
    forward: Pass  # in training mode, with the gradients of the loss without weight penalties
    targets: list[Array]  # empty for a model that trains without
    loss: float  # without weight penalties
    penalty: float
    updates: list[Update]
    settings: dict[str, Any]  # the loss, the optimizer, regularisers and constraints
    # Older files lack the rest.
    loss_probes: list[LossProbe] = field(default_factory=list)
    optimizer_probe: OptimizerProbe | None = None
    schedules: list[Schedule] = field(default_factory=list)
    initial: list[Initial | None] = field(default_factory=list)  # by weight
    target_names: list[str] = field(default_factory=list)  # if they were given as a dict
    draws: list[Array] = field(default_factory=list)  # of a random model: by output, a row of samples for each call


@dataclass(frozen=True)
class Leads:
    """What further probes should reach, to cross the constants in a program."""

    sizes: Sequence[float] = ()  # of each layer's output
    marks: Sequence[float] = ()  # values that an input should hold exactly
    length: int = 0  # that the free axes should pass


class Recording(Protocol):
    """The Keras side of a check, produced and read one pass at a time.

    `weights`, where given, stand in for the model's own during the call.
    A file has no model to put them in, and raises `CannotCheck`.
    """

    @property
    def outline(self) -> Outline: ...

    def weight(self, index: int) -> Array:
        """The model's own value of one weight. Callers do not write to it."""

    def probes(self, drawn: Sequence[int] = ()) -> Iterator[Pass]:
        """Passes on seeded weights. The first has gradients, and serves for pairing.

        Weights that a port may have as constants keep their values, unless their positions are in `drawn`.
        """

    def aimed(self, leads: Leads) -> Iterator[Pass]:
        """Further probes, for the port's constants. They come after `probes`. A file has none."""

    def runs(self, weights: Sequence[Array] | None = None) -> Iterator[Pass]:
        """Passes on the user's data: the first batch step by step, the rest end to end."""

    def training(self, weights: Sequence[Array] | None = None) -> Training | None:
        """A few steps of the compiled model, or None when it needs targets and was given none."""

    def blueprint(self) -> Blueprint:
        """What is needed to write the model in PyTorch."""
