"""One step that disagrees, with what a rule needs to try out a cause."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from parity.checks.floor import Distance, Rounding, judge
from parity.checks.replay import Replay
from parity.pairing.align import Anchor
from parity.pairing.flow import only_moves
from parity.recording.data import Array, Step
from parity.torch_side.evaluate import CannotRun, Segment
from parity.torch_side.graph import MOVES, Op, Place, leaves


@dataclass(frozen=True)
class Cause:
    """A finding before it is given names and a line. Its position is its step's, in data-flow order."""

    rule: str
    step: int | None
    place: Place | None
    message: str
    fix: str = ""
    verified: bool = False
    keras_value: object = None
    torch_value: object = None
    measured: str | None = None
    layer: str | None = None  # where there is no step to name it


class Fault:
    def __init__(
        self, replay: Replay, value: int, tensor: int, distance: Distance | None, keras: Callable[[int], Array]
    ) -> None:
        """PyTorch's `value` should equal Keras's `tensor`. Without a distance, even their shapes differ."""
        self.replay, self.value, self.distance = replay, value, distance
        self.tensor, self.keras_weight = tensor, keras
        self.plan, self.graph, self.tensors = replay.plan, replay.graph, replay.run.tensors
        self.segment = replay.segment(value)
        self.region = self.plan.region(tensor, self.segment)
        self.starts = [start for start in self.segment.starts if start in self.plan.anchors]
        self.starts = [start for start in self.starts if self.graph.values[start].floating]

    @property
    def anchor(self) -> Anchor:
        return self.plan.anchors[self.value]

    def steps(self, *kinds: str) -> Iterator[tuple[int, Step]]:
        """The Keras steps behind the value, of the kinds that contain one of these words."""
        for index in self.region:
            if any(kind in self.plan.steps[index].kind for kind in kinds):
                yield index, self.plan.steps[index]

    def ops(self, *names: str) -> Iterator[tuple[int, Op]]:
        """The PyTorch operations behind the value, whose names start with one of these."""
        return ((index, op) for index in self.segment.ops if (op := self.graph.ops[index]).name.startswith(names))

    def paired_op(self, step: int) -> tuple[int, Op] | None:
        binding = self.plan.pairing.bindings.get(step)
        return (binding.sites[0].op, self.graph.ops[binding.sites[0].op]) if binding else None

    @cached_property
    def step(self) -> int | None:
        """The first Keras step whose output PyTorch does not have."""
        flow, tensor = self.plan.flow, self.tensor
        working = [index for index in self.region if not only_moves(self.plan.steps[index])]
        return next(
            iter(working or self.region or [flow.producer[tensor]] if tensor in flow.producer else flow.users[tensor]),
            None,
        )

    @cached_property
    def place(self) -> Place:
        ops = [self.graph.ops[index] for index in self.segment.ops]
        working = [op for op in ops if op.name not in MOVES]
        before = [op for start in self.starts if (op := self.graph.producer(start))]
        return (working or before or ops)[0].place

    @cached_property
    def numbers(self) -> list[float]:
        """The constants in the PyTorch code."""
        arguments = [(op.args, op.kwargs) for _, op in self.ops("")]
        found = [float(n) for n in leaves(arguments, int | float) if not isinstance(n, bool)]  # type: ignore[arg-type]
        held = [self.graph.values[start] for start in self.segment.starts]
        found += [float(value.constant) for value in held if value.constant is not None and value.size == 1]
        return list(dict.fromkeys(found))[:16]

    @cached_property
    def result(self) -> Array:
        """What PyTorch computes, in Keras's layout."""
        return self.anchor.arrangement.to_keras(self.replay.attempt(self.value).exact)

    @property
    def expected(self) -> Array:
        return self.tensors[self.anchor.tensor]

    def compute(self, values: list[int], instead: Mapping[int, Array] | None = None) -> list[Array]:
        """Values inside the segment, with some starts replaced."""
        instead = instead or {}
        segment = Segment.of(self.graph, values, self.plan.anchors.keys() | instead.keys())
        return segment.forward(
            lambda start: instead[start] if start in instead else self.replay.given(start), precise=True
        )

    def mended(self, patches: Mapping[int, Op] | None = None, instead: Mapping[int, Array] | None = None) -> bool:
        """Whether the step agrees once these operations, or these values, are replaced."""
        instead = instead or {}
        if self.value in instead:
            return self.equal(self.expected, self.anchor.arrangement.to_keras(instead[self.value]))
        segment = Segment.of(self.graph, [self.value], self.plan.anchors.keys() | instead.keys()).patched(patches or {})
        try:
            return self.replay.attempt(self.value, segment, {v: (a, a) for v, a in instead.items()}).distance.agrees
        except (CannotRun, ValueError):  # the change does not fit the shapes
            return False

    def equal(self, first: Array, second: Array) -> bool:
        """Equality for a formula that was worked out in float64 from recorded values."""
        return first.shape == second.shape and judge(first, [], second, Rounding(4 * self.plan.epsilon, True)).agrees

    def cause(
        self, rule: str, message: str, fix: str = "", *, step: int | None = None, op: Op | None = None, **rest: Any
    ) -> Cause:
        step, place = self.step if step is None else step, self.place if op is None else op.place
        source = f"the {self.replay.run.name}" if self.replay.run.draws else "your data"
        measured = f"on {source}, {self.distance}" if self.distance else None
        return Cause(rule, step, place, message, fix, measured=measured, **rest)
