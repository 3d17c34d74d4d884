"""What a binder proposes for one Keras step, and what the pairing ends with."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from parity.layers.stepped import SteppedPass
from parity.matching.align import Aligner
from parity.matching.arrangement import Anchor
from parity.matching.differences import StructureDifference
from parity.matching.links import Link, WeightMap
from parity.matching.sites import Site, Sites
from parity.program.edits import Edit
from parity.program.graph import Graph, Op
from parity.recording.data import Weight
from parity.torch_side.model import TensorInfo


@dataclass
class Binding:
    """One way to give a Keras step's weights, or its random draw, to PyTorch operations."""

    sites: list[Site]
    links: list[Link] = field(default_factory=list)
    data: int | None = None  # the value that should equal the step's input, if PyTorch has one
    output: int | None = None  # and the one that should equal its output
    differences: list[StructureDifference] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    fills: dict[str, float] = field(default_factory=dict)  # see `WeightMap.fills`
    borrowed: dict[str, Anchor] = field(default_factory=dict)  # stand-in tensors that hold Keras's random draws
    speculative: bool = False  # it is taken only if the values then agree
    is_guess: bool = False  # only what follows the step can show that its weights are in the right places


@dataclass
class Choice:
    """How one Keras step was paired. `scores.py` says what trouble and doubt are."""

    binding: Binding | None = None
    trouble: int = 0
    doubt: float = 0.0
    differences: list[StructureDifference] = field(default_factory=list)
    options: int = 0  # how many bindings were as likely
    taken: int = 0  # which of them this is


@dataclass(frozen=True)
class Scene:
    """What a binder may look at."""

    run: SteppedPass
    weights: list[Weight]
    tensors: dict[str, TensorInfo]
    sites: Sites
    aligner: Aligner
    map: WeightMap  # the links so far
    arrival: Callable[[int, int | None], Anchor | None]  # how a Keras tensor best lines up with a PyTorch value

    def shape(self, weight: int) -> tuple[int, ...]:
        return tuple(self.weights[weight].shape)

    def size(self, weight: int) -> int:
        return math.prod(self.weights[weight].shape)

    def op(self, site: Site) -> Op:
        return self.sites.graph.ops[site.op]


@dataclass(frozen=True)
class Pairing:
    graph: Graph  # with the edits made
    sites: Sites
    edits: list[Edit]
    map: WeightMap
    anchors: dict[int, Anchor]  # by PyTorch value
    bindings: dict[int, Binding]  # by Keras step
    differences: list[StructureDifference]
    borrowed: dict[str, Anchor]
    outputs: dict[int, int]  # for the position of each Keras output, that of the PyTorch one
    has_every_output: bool  # whether PyTorch returns each of Keras's outputs, in a shape that can be compared
    trouble: int
    differing: list[int]  # the PyTorch values at which the trouble shows
    unconfirmed: list[int]  # the Keras steps whose weights were placed by a guess that no result bears out

    def behind_trouble(self) -> tuple[list[int], list[int]]:
        """The operations that compute the differing values from the anchors before them, and what they start from."""
        return self.graph.between(self.differing, self.anchors)

    def op_of(self, step: int) -> Op | None:
        """The PyTorch operation that a Keras step is bound to."""
        return self.graph.ops[self.bindings[step].sites[0].op] if step in self.bindings else None
