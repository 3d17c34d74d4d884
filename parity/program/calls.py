"""A whole call of a Keras model: the program, and the nodes that stand for layers.

A program is a tree. A `Scope` holds the nodes that ran inside it, so a reader can take it as a whole or go into it.
Nodes are in the order in which they ran. `vocabulary.py` names the raw operations.

>>> from parity.program.nodes import Ref
>>> block = Scope("Block", (Ref(0),), {}, [1], body=[Node("exp", (Ref(0),), {}, [1])])
>>> [node.kind for node in Program("model", "Block", nodes=[block]).all_nodes()]
['Block', 'exp']
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.program.nodes import Node, Span, Value

NUMBERS = ("python_int", "python_float", "python_bool")  # the dtypes of values, such as sizes, that are no tensors


@dataclass(frozen=True)
class Opaque:
    """An argument that a program cannot hold, such as an object of the user's. Only its class is known."""

    name: str


@dataclass
class Call(Node):
    """One call of a layer. Its arguments are those that the caller wrote.

    Keras also passes masks that are attached to tensors. Those that came in are among `inputs`, and those that
    the layer made are among `outputs`.
    """

    config: dict[str, Any] = field(default_factory=dict)  # the constructor's settings, as JSON values
    weights: dict[str, int] = field(default_factory=dict)  # positions among the model's weights, by role or name
    result: Any = None  # what the layer returned, with a `Ref` for each tensor
    masks: dict[int, int] = field(default_factory=dict)  # the mask of each operand that has one
    result_masks: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.inputs = list(dict.fromkeys([*self.inputs, *self.masks.values()]))


@dataclass
class Scope(Call):
    """A call whose inside was watched: a model, a custom layer, a `Lambda`, or a stock layer made of parts.

    `kind` is the name of its class. It is "Operation" for raw code between the layers of a functional model,
    and "Function" for an activation.
    """

    body: list[Node] = field(default_factory=list)
    stock: str | None = None  # the stock layer that it is, or is derived from
    custom: bool = False  # it runs code that is not Keras's own, so `config` does not say all that it does
    inline: bool = False  # it counts as part of the code around it, as a layer that is made during the call does
    definition: Span | None = None  # where its code starts


@dataclass
class StockCall(Call):
    """A call of a stock layer, which its class and its settings describe in full."""

    before_activation: int | None = None  # the value that goes into a fused activation
    activation: Scope | None = None  # the activation's code, unless it is one that Keras knows by name
    keep: int | None = None  # the value that says which elements a dropout kept
    keep_shape: list[int] | None = None  # the shape that was drawn, before it was broadcast
    random: bool = False  # it drew random numbers that were not recorded
    subclass: str | None = None  # the user's class, if it derives from the stock one; it may override a helper method


@dataclass
class Composite(Node):
    """A raw operation in which a weight meets data or numbers are drawn, with the kernels that show where."""

    body: list[Node] = field(default_factory=list)


@dataclass
class Summary(Call):
    """A step from a recording in format 1, which kept a few settings, and no constants or call arguments."""


@dataclass
class Program:
    """One call of a model. Shapes are those of that call, but the nodes compute each size that they need."""

    name: str
    kind: str  # the model's class
    values: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    weights: dict[int, int] = field(default_factory=dict)  # for each value that is a weight, its position in the model
    constants: dict[int, np.ndarray] = field(default_factory=dict)  # by value
    free_axes: list[list[int]] | None = None  # by input, or None if the model does not declare its inputs

    def all_nodes(self) -> Iterator[Node]:
        """Every node, each before those inside it."""
        return descend(self.nodes)

    @property
    def effects(self) -> list[Node]:
        """The added losses and the assignments. They are results too, though no output depends on them."""
        return [node for node in self.all_nodes() if node.kind in ("add_loss", "assign", "assign_add", "assign_sub")]


def descend(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, (Scope, Composite)):
            yield from descend(node.body)
        elif isinstance(node, StockCall) and node.activation:
            yield from descend([node.activation])
