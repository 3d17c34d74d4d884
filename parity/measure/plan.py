"""What the replays of all passes share: the PyTorch segment behind each anchor, and the Keras steps it stands for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.matching.arrangement import Anchor
from parity.matching.binding import Pairing
from parity.measure.floor import Rounding
from parity.program.edits import Edit, edited
from parity.program.graph import Graph
from parity.recording.data import Outline
from parity.torch_side.evaluate import Segment


class Plan:
    """It is made once from the pass that was paired, and never changes. The tables are by anchored value."""

    def __init__(self, pairing: Pairing, run: SteppedPass, outline: Outline, epsilon: float) -> None:
        self.pairing, self.outline, self.epsilon = pairing, outline, epsilon
        self.run, self.steps, self.flow = run.without_values(), run.steps, run.flow
        self.anchors, graph = pairing.anchors, pairing.graph
        self.anchored = {anchor.tensor for anchor in self.anchors.values()}  # the Keras tensors that PyTorch has
        in_order = (value for op in graph.live_ops().values() for value in op.outputs if value in self.anchors)
        self.segments = {value: Segment.of(graph, [value], self.anchors) for value in in_order}
        self.rank = {value: rank for rank, value in enumerate(self.segments)}
        self.later: dict[int, list[int]] = defaultdict(list)  # the anchors whose segments start from this one
        for value, segment in self.segments.items():
            for start in segment.starts:
                self.later[start].append(value)
        self.regions = {value: self.region(self.anchors[value].tensor, s) for value, s in self.segments.items()}
        self.roundings = {value: self._rounding(region) for value, region in self.regions.items()}

    def after(self, edits: Sequence[Edit]) -> "Plan":
        """The plan for the graph with these further edits."""
        graph, every_edit = edited(self.pairing.graph, edits), [*self.pairing.edits, *edits]
        return Plan(replace(self.pairing, graph=graph, edits=every_edit), self.run, self.outline, self.epsilon)

    def at_other_sizes(self, graph: Graph, run: SteppedPass) -> "Plan":
        """The plan for a call in which both sides took the same steps as here."""

        def resized(anchor: Anchor, shape: tuple[int, ...]) -> Anchor:
            keras = run.tensors[anchor.tensor].shape
            return Anchor(anchor.tensor, replace(anchor.arrangement, keras_shape=keras, torch_shape=shape))

        anchors = {value: resized(anchor, graph.values[value].shape) for value, anchor in self.anchors.items()}
        borrowed = {
            name: resized(anchor, graph.values[graph.tensors[name]].shape)
            for name, anchor in self.pairing.borrowed.items()
        }
        pairing = replace(self.pairing, graph=graph, anchors=anchors, borrowed=borrowed)
        return Plan(pairing, run, self.outline, self.epsilon)

    def region(self, tensor: int, segment: Segment) -> list[int]:
        """The Keras steps that a segment has to match, to arrive at `tensor`."""
        step, starts = self.flow.producer.get(tensor), (self.anchors.get(start) for start in segment.starts)
        if step is None or any(anchor and anchor.tensor == tensor for anchor in starts):
            return []
        return sorted([*self.flow.upstream(self.steps[step].inputs, self.anchored), step])

    @cached_property
    def behind_weights(self) -> set[int]:
        """The anchors that a weighted layer comes before. The others only prepare the inputs."""
        reached: set[int] = set()
        for step in self.steps:
            if not reached.isdisjoint(step.inputs) or any(
                self.outline.weights[w].trainable for w in step.weights.values()
            ):
                reached.update(step.outputs)
        return {value for value in self.segments if self.anchors[value].tensor in reached}

    def fits(self, run: SteppedPass) -> bool:
        """Whether Keras took the same steps in another pass."""
        return list(map(_connections, run.steps)) == list(map(_connections, self.steps))

    def has_shapes_of(self, run: SteppedPass) -> bool:
        """Whether a pass that fits has the same shapes at the anchors. After `nonzero`, shapes follow the values."""
        compared = {*self.anchored, *self.run.outputs}
        return all(run.tensors[tensor].shape == self.run.tensors[tensor].shape for tensor in compared)

    def _rounding(self, region: list[int]) -> Rounding:
        steps = [self.steps[index] for index in region]
        longest = max(map(self._sum_length, steps), default=1)
        averaged = max((self._sum_length(step) for step in steps if step.averages), default=1)
        return Rounding(self.epsilon, any(step.is_curved for step in steps), longest, averaged)

    def _sum_length(self, step: Step) -> int:
        if not (step.inputs and step.outputs):
            return 1
        given, made = (self.run.tensors[tensors[0]].shape for tensors in (step.inputs, step.outputs))
        return step.sum_length(given, made, {role: self.outline.weights[w].shape for role, w in step.weights.items()})


def _connections(step: Step) -> tuple[str, list[int], list[int]]:
    return step.layer, step.inputs, step.outputs
