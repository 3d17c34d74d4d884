"""A random model as a list of nodes. Each has a Keras layer, a PyTorch port, and ways to get that port wrong."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn


@dataclass
class Port:
    """One layer in PyTorch. `arrange` turns the Keras layer's weights into entries of the module's state dict."""

    call: Callable
    module: nn.Module | None = None
    arrange: Callable = lambda *weights: {}
    after: Callable | None = None  # its activation, which is declared too if it is a module


@dataclass
class Fault:
    kind: str
    rule: str
    ports: dict[str, Callable[[], Port]]  # what stands in for these nodes' ports; the first is the layer at fault
    between: bool = False  # it sits after that layer, so a layer that takes its output is as good a place
    gradient_only: bool = False

    @property
    def layer(self):
        return next(iter(self.ports))


@dataclass(eq=False)
class Node:
    name: str
    shape: tuple[int, ...]  # as Keras has it, without the batch
    sources: tuple["Node", ...] = ()
    layer: Callable | None = None  # name -> Keras layer
    port: Callable[..., Port] | None = None  # without arguments, the right one
    apply: Callable = lambda layer, x: layer(x)
    activated: bool = False
    writable: bool = False  # backward does not need this output, so an in-place operation may follow
    mirrors: list["Node"] = field(default_factory=list)  # the same layer in interchangeable branches

    @property
    def width(self):
        return self.shape[-1]


class Blueprint:
    def __init__(self, seed):
        # Two streams, so that a branch can be repeated in Keras and still be written another way in PyTorch.
        self.shape_rng, self.style_rng = random.Random(f"{seed} shape"), random.Random(f"{seed} style")
        self.nodes, self.faults, self.counts = [], [], Counter()
        self.hidden = []  # the faults that one size or one batch size hides
        self.is_free = False  # Keras leaves the spatial axes free
        self.rows = None  # of the batch, once it is drawn
        self.input = None
        self.vocabulary = None  # set where the input holds ids
        self.channels_first = False  # the PyTorch model takes its input so

    def start(self, *shape):
        self.input = Node("input", shape)
        return self.input

    def add(self, kind, shape, sources, layer, port, **rest):
        self.counts[kind] += 1
        self.nodes.append(Node(f"{kind}_{self.counts[kind]}", tuple(shape), tuple(sources), layer, port, **rest))
        return self.nodes[-1]

    def fault(self, node, kind, rule, /, **changes):
        """Offer a fault: the node's port, built with these arguments."""
        self.faults.append(Fault(kind, rule, {node.name: lambda: node.port(**changes)}))

    def hide(self, node, kind, rule, /, **changes):
        self.hidden.append(Fault(kind, rule, {node.name: lambda: node.port(**changes)}))

    def pick(self, *options):
        return self.shape_rng.choice(options)

    def chance(self, probability):
        return self.shape_rng.random() < probability

    def style(self, *options):
        return self.style_rng.choice(options)

    def users(self, node):
        return [other for other in self.nodes if node in other.sources]
