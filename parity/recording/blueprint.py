"""What is needed to write a model again in PyTorch, apart from the values of its weights.

One call of a model does not show all that it does. So a blueprint has a call in each mode, and each again at other
sizes. In these programs every layer's result is a value of its own, every argument after the first is passed by name,
and a layer that runs another over time holds one step of it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from parity.program.calls import Program
from parity.program.nodes import Span
from parity.recording.data import Initial, Schedule


@dataclass
class Calls:
    """The calls of a model in one mode. The second has other rows and free axes, where those can change."""

    given: Program
    resized: Program | None = None
    is_erratic: bool = False  # they also differ by what Python has drawn or counted


@dataclass
class Loss:
    """The loss of one output."""

    name: str  # of a stock class or function, or of the user's own
    config: dict[str, Any]
    weight: float
    target_rank: int | None = None  # if there are targets
    code: Calls | None = None  # the user's own loss, as a call on a target and an output


@dataclass
class Names:
    """The names that the user chose. Those that Keras made up are left out."""

    model: str = ""
    inputs: list[str] = field(default_factory=list)
    layers: dict[str, str] = field(default_factory=dict)  # by scope
    attributes: dict[str, str] = field(default_factory=dict)  # by scope: "norm", or "blocks.2" in a list
    weights: list[str] = field(default_factory=list)
    parameters: dict[str, str] = field(default_factory=dict)  # by scope, the first parameter of its `call`
    variables: dict[str, list[str]] = field(default_factory=dict)  # by `place`, what a result is assigned to


@dataclass
class Blueprint:
    inference: Calls
    training: Calls | None  # None if the model has no call in training mode
    names: Names
    is_keras_2: bool
    initial: list[Initial | None]  # by weight
    vocabularies: dict[str, dict[str, Any]]  # by scope: a lookup's "tokens" in order, and any "weights" for TF-IDF
    settings: dict[str, Any]  # regularisers and constraints, and a compiled model's optimizer
    losses: list[Loss | None] = field(default_factory=list)  # by output
    schedules: list[Schedule] = field(default_factory=list)
    target_names: list[str] = field(default_factory=list)  # by output, if the targets are a dict
    has_targets: bool = False
    has_own_step: bool = False
    lines: dict[str, str] = field(default_factory=dict)  # the user's source, by "file:line"; a file never holds it


def each_program(blueprint: Blueprint, change: Callable[[Program], Any]) -> Blueprint:
    """A copy in which every program has gone through `change`."""

    def changed(calls: Any) -> Any:
        return calls and replace(calls, given=change(calls.given), resized=calls.resized and change(calls.resized))

    losses = [loss and replace(loss, code=changed(loss.code)) for loss in blueprint.losses]
    return replace(
        blueprint, inference=changed(blueprint.inference), training=changed(blueprint.training), losses=losses
    )


def place(span: Span) -> str:
    return f"{span.file}:{span.line}:{span.column}:{span.end_line}:{span.end_column}"
