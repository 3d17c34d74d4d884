"""One anchor at which the two sides differ, with what a rule needs to look at it and to try a fix."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np

from parity.layers.code import RawCode
from parity.layers.moves import MOVES
from parity.layers.step import Step
from parity.matching import scores
from parity.matching.align import distance as relative_distance
from parity.matching.arrangement import Anchor
from parity.matching.links import KerasWeights
from parity.measure.floor import Distance, equals_formula
from parity.measure.passes import Passes, refutes
from parity.measure.replay import Replay
from parity.program.edits import Expression, Fix, Redefine, Rewire
from parity.program.graph import Op
from parity.program.nodes import Node, leaves
from parity.recording.data import Array
from parity.rules.draft import Draft, tried
from parity.rules.operations import is_of
from parity.torch_side.evaluate import CannotRun, Segment

Family = TypeVar("Family", bound=Step)

# A rule tries each start and each constant, so these bound its time on a long stretch of code.
MOST_STARTS = 4
_MOST_NUMBERS = 16


class StepDifference:
    """PyTorch's `value` should equal Keras's `tensor`. Without a `distance`, even their shapes differ.

    The value is computed by a `segment` of operations from its `starts`, and the tensor by a `region` of steps.
    A fix must also work on the other `passes`. Those for earlier faults in the step are already `made` in `replay`.
    """

    def __init__(
        self, replay: Replay, value: int, tensor: int, distance: Distance | None, keras: KerasWeights, passes: Passes,
        made: Sequence[Fix] = (),
    ) -> None:  # fmt: skip
        self.passes, self.made = passes, made
        self.replay, self.value, self.tensor, self.distance, self.keras_weight = replay, value, tensor, distance, keras
        self.plan, self.graph, self.tensors = replay.plan, replay.graph, replay.run.tensors
        self.segment = replay.segment(value)
        self.region = self.plan.region(tensor, self.segment)
        self.ops = {index: self.graph.ops[index] for index in self.segment.ops}
        anchored = (start for start in self.segment.starts if start in self.plan.anchors)
        self.starts = [start for start in anchored if self.graph.values[start].floating]

    # What the two sides run.

    def steps(self, family: type[Family]) -> list[tuple[int, Family]]:
        """The Keras steps of one family, each with its position."""
        return [(index, step) for index in self.region if isinstance(step := self.plan.steps[index], family)]

    def ops_of(self, family: type[Step]) -> list[tuple[int, Op]]:
        """The PyTorch operations of one family, each with its position."""
        return [(index, op) for index, op in self.ops.items() if is_of(op, family)]

    def ops_named(self, *kinds: str) -> list[tuple[int, Op]]:
        """The raw PyTorch operations whose names start with one of these, each with its position."""
        return [(index, op) for index, op in self.ops.items() if op.kind.startswith(kinds)]

    def nodes_named(self, *words: str) -> list[tuple[int, Node]]:
        """The raw Keras operations whose names hold one of these, each with the position of its step."""
        nodes = ((index, node) for index, step in self.steps(RawCode) for node in step.nodes)
        return [(index, node) for index, node in nodes if any(word in node.kind for word in words)]

    def in_order(self, family: type[Family]) -> Iterator[tuple[int, Family, int, Op]]:
        """Like `paired`, for layers without weights. If one side has more of them, which is which is not known."""
        steps, ops, plan = self.steps(family), self.ops_of(family), self.plan
        if len(ops) > len(steps):  # the others may lead to another anchor, whose value was not put in here
            earlier = (s for value, s in plan.segments.items() if plan.anchors[value].tensor != self.tensor)
            shared = {index for segment in earlier for index in segment.ops}
            ops = [(index, op) for index, op in ops if index not in shared]
        for (index, step), (position, op) in zip(steps, ops, strict=True) if len(steps) == len(ops) else ():
            yield index, step, position, op

    def paired(self, family: type[Family]) -> Iterator[tuple[int, Family, int, Op]]:
        """(step position, step, operation position, operation) for each bound step of one family."""
        for index, step in self.steps(family):
            if binding := self.plan.pairing.bindings.get(index):
                yield index, step, binding.sites[0].op, self.graph.ops[binding.sites[0].op]

    @cached_property
    def step(self) -> int | None:
        """The first Keras step whose output PyTorch does not have."""
        flow, working = self.plan.flow, [index for index in self.region if not self.plan.steps[index].only_moves]
        if self.tensor not in flow.producer:  # it is an input
            return next(iter(flow.users[self.tensor]), None)
        return (working or self.region or [flow.producer[self.tensor]])[0]

    @cached_property
    def op(self) -> Op:
        """The first PyTorch operation that computes anything here, or else the one that made a start."""
        working = [op for op in self.ops.values() if op.kind not in MOVES]
        return (working or list(filter(None, map(self.graph.producer, self.starts))) or list(self.ops.values()))[0]

    @cached_property
    def numbers(self) -> list[float]:
        """The constants in the PyTorch code."""
        arguments = [(op.args, op.kwargs) for op in self.ops.values()]
        found = [float(n) for n in leaves(arguments, (int, float)) if not isinstance(n, bool)]
        held = [self.graph.values[start] for start in self.segment.starts]
        found += [float(value.constant) for value in held if value.constant is not None and value.size == 1]
        return list(dict.fromkeys(found))[:_MOST_NUMBERS]

    # What they compute.

    @property
    def anchor(self) -> Anchor:
        return self.plan.anchors[self.value]

    @property
    def expected(self) -> Array:
        return self.tensors[self.tensor]

    @cached_property
    def result(self) -> Array:
        """What PyTorch computes, in Keras's layout."""
        return self.anchor.arrangement.to_keras(self.replay.attempt(self.value).exact)

    @cached_property
    def is_rearranged(self) -> bool:
        """Whether PyTorch has Keras's values, only in other places."""
        is_apart = self.distance is not None and not self.equal(self.expected, self.result)
        return is_apart and self.equal(np.sort(self.expected, axis=None), np.sort(self.result, axis=None))

    def compute(self, values: list[int], instead: Mapping[int, Array] | None = None) -> list[Array]:
        """Values inside the segment, in float64, with some starts replaced."""
        given = dict(instead or {})
        segment = Segment.of(self.graph, values, self.plan.anchors.keys() | given.keys())
        return segment.forward(lambda start: given[start] if start in given else self.replay.given(start), precise=True)

    def value_of(self, value: int) -> Array:
        """One value inside the segment, or a start."""
        return self.replay.given(value) if value in self.plan.anchors else self.compute([value])[0]

    def equal(self, recorded: Array, formula: Array) -> bool:
        return equals_formula(recorded, formula, self.plan.epsilon)

    # Fixes and findings.

    def replacing(self, value: int, expression: Expression, wording: str = "use {}") -> Fix:
        """The fix that puts an expression in the place of one of the segment's values, or of a start."""
        if value not in self.segment.starts:
            return Redefine(value, expression, wording)
        return Rewire(value, tuple(index for index, op in self.ops.items() if value in op.inputs), expression, wording)

    def after(self, fixes: Sequence[Fix]) -> "StepDifference | None":
        """What is left of the difference once these fixes are made, if anything is and the step still runs."""
        replay = self.replay.after(fixes)
        try:
            distance = replay.attempt(self.value).distance
        except CannotRun:
            return None
        made = [*self.made, *fixes]
        left = StepDifference(replay, self.value, self.tensor, distance, self.keras_weight, self.passes, made)
        return None if distance.agrees else left

    def trying(self, *drafts: Draft) -> list[Draft]:
        """Apply the drafts' fixes together, and mark them as tried if the step then agrees.

        Fixes that work on this pass and not on another only seemed to be right, and their drafts are dropped.
        """
        fixes = fixes_of(drafts)
        works_here = bool(fixes) and self._agrees_after(fixes)
        return [] if works_here and self._is_refuted(fixes) else tried(drafts, works_here)

    def is_mended_by(self, fixes: Sequence[Fix]) -> bool:
        """Whether these fixes make the step agree on every pass so far."""
        return self._agrees_after(fixes) and not self._is_refuted(fixes)

    def _agrees_after(self, fixes: Sequence[Fix]) -> bool:
        """One plain run rules most fixes out, among them any that would only raise the floor."""
        if self.distance is None:
            return False
        replay = self.replay.after(fixes)
        try:
            (result,) = replay.segment(self.value).forward(replay.given)
        except CannotRun:
            return False
        layout = self.anchor.arrangement
        is_in_shape = math.prod(layout.torch_shape) == self.expected.size
        if result.shape != (layout.torch_shape if is_in_shape else tuple(np.take(layout.keras_shape, layout.axes))):
            return False
        known = np.isfinite(self.expected)
        gap = relative_distance(layout.to_keras(result)[known], self.expected[known]) if known.any() else 0
        return gap < scores.SAME_IN_HALF_PRECISION and replay.agrees(self.value)

    def _is_refuted(self, fixes: Sequence[Fix]) -> bool:
        others = (replay for replay in self.passes.judging(self.value) if replay.run is not self.replay.run)
        return any(refutes(replay, self.value, [*self.made, *fixes]) for replay in others)

    def mended_by(self, draft: Draft) -> list[Draft]:
        """The draft if its fix works, and otherwise nothing."""
        return [found for found in self.trying(draft) if found.is_tried]

    def first_that_mends(self, drafts: Iterable[Draft]) -> list[Draft]:
        """The first of these drafts whose fix works, or nothing. The later ones are not tried."""
        return next(filter(None, map(self.mended_by, drafts)), [])

    def draft(
        self, rule: str, message: str, fix: object = "", keras: object = None, torch: object = None, **rest: Any
    ) -> Draft:
        """A finding here. It is at `self.step` and `self.op`, unless `rest` has others."""
        source = "your data" if self.replay.run.kind in ("data", "training") else f"the {self.replay.run.name}"
        measured = f"on {source}, {self.distance}" if self.distance else None
        draft = Draft(rule, message, fix, keras, torch, self.step, self.op, measured=measured)
        return replace(draft, **{key: value for key, value in rest.items() if value is not None})


def tried_in_turn(guesses: Callable[[StepDifference], Iterable[Draft]]) -> Callable[[StepDifference], list[Draft]]:
    """Make a rule from a function that yields guesses. The rule gives the first one whose fix works."""
    return wraps(guesses)(lambda difference: difference.first_that_mends(guesses(difference)))


def fixes_of(drafts: Sequence[Draft]) -> list[Fix]:
    return [draft.fix for draft in drafts if isinstance(draft.fix, Fix)]


def tried_fixes(drafts: Sequence[Draft]) -> list[Fix]:
    return [draft.bare_fix for draft in drafts if draft.is_tried and isinstance(draft.bare_fix, Fix)]
