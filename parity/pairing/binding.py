"""What a layout proposes, and what the pairing ends with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from parity.pairing.align import Aligner, Anchor
from parity.pairing.edits import Edit
from parity.pairing.links import Link, WeightMap
from parity.pairing.sites import Site, Sites
from parity.recording.data import Array, Pass, Weight
from parity.torch_side.graph import Graph
from parity.torch_side.model import TensorInfo


@dataclass
class Problem:
    """A difference in structure, seen before any value is judged."""

    rule: str
    step: int | None = None
    site: Site | None = None
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass
class Binding:
    """One way to give a Keras step's weights to PyTorch operations."""

    sites: list[Site]
    links: list[Link] = field(default_factory=list)
    port: int | None = None  # the values that should equal the step's input and output
    output: int | None = None
    problems: list[Problem] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    fills: dict[str, float] = field(default_factory=dict)
    borrowed: dict[str, Anchor] = field(default_factory=dict)  # random draws that come from the Keras pass
    speculative: bool = False  # taken only if the values then agree


@dataclass
class Choice:
    """How one Keras step was paired."""

    binding: Binding | None = None
    trouble: int = 0
    doubt: float = 0.0  # decides between pairings of equal trouble
    problems: list[Problem] = field(default_factory=list)
    options: int = 0  # bindings that were as likely
    taken: int = 0  # which of them


@dataclass
class Scene:
    """What a layout may look at."""

    run: Pass
    weights: list[Weight]
    tensors: dict[str, TensorInfo]
    sites: Sites
    aligner: Aligner
    map: WeightMap
    values: dict[int, Array]
    arrival: Callable[[int, int | None], Anchor | None]  # how a Keras tensor best lines up with a value


@dataclass
class Pairing:
    graph: Graph
    map: WeightMap
    anchors: dict[int, Anchor]
    bindings: dict[int, Binding]  # by step
    problems: list[Problem]
    edits: list[Edit]
    borrowed: dict[str, Anchor]
    outputs: dict[int, int]  # for each Keras output, the PyTorch one
    trouble: int  # how badly it went, to choose between ways of feeding the inputs

    def has_every_output(self, run: Pass) -> bool:
        """Whether PyTorch returns each of Keras's outputs, in a shape that can be compared."""
        values = [self.graph.outputs[index] for index in self.outputs.values()]
        return len(values) == len(run.outputs) and all(value in self.anchors for value in values)
