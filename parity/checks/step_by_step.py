"""Compare the passes of one pairing step by step, and gather the worst distance and the findings at each step.

A waived finding must hide nothing else. So where its fix was tried, the fix stays in the graph, and the pass
is compared again. All later stages then work on the mended graph.
"""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import replace

from parity.checks.causes import Cause
from parity.checks.structure import Structure
from parity.checks.waivers import Waivers
from parity.errors import CannotCheck
from parity.layers.moves import MOVES
from parity.layers.stepped import SteppedPass
from parity.matching.links import KerasWeights
from parity.measure import tables
from parity.measure.distances import Measured, measure
from parity.measure.floor import Distance
from parity.measure.passes import Passes, Seen
from parity.measure.plan import Plan
from parity.measure.replay import Replay
from parity.program.edits import Fix, edited
from parity.program.graph import Graph
from parity.rules import diagnosis, outputs
from parity.rules.difference import StepDifference, tried_fixes
from parity.rules.draft import Draft, tried
from parity.torch_side.evaluate import CannotRun
from parity.torch_side.model import TorchModel, TorchWeights

_MOST_MENDS = 4  # for one anchor


class StepByStep:
    def __init__(self, plan: Plan, model: TorchModel, waivers: Waivers) -> None:
        self.tables = list(tables.shared(plan, model))  # those of Keras's that stand in for PyTorch's
        plan = plan.after(self.tables) if self.tables else plan
        self.plan, self.waivers = plan, replace(waivers, steps=plan.steps)
        self.structure = Structure.of(plan, model)
        self.passes = Passes(plan)
        self.worst: dict[int, Distance] = {}  # by Keras step, from the pass with the highest multiple of the floor
        self.causes: dict[int, Cause] = {}  # by anchor
        self._excused = self.structure.excused(plan)
        self._first: Measured | None = None
        self._judged: set[int] = set()  # the anchors that some pass has compared conclusively
        # What the shapes and the settings show at the other anchors that differ. A missing output i is under ~i.
        self._unjudged: dict[int, list[Draft]] = {}
        self._mended: list[Draft] = []
        self._mends = Counter[int]()

    @property
    def drafts(self) -> list[Draft]:
        failing = {draft.step for draft in self._anchor_drafts}
        # The fix of a structural difference loses its "tried" mark if any pass still differs at that step.
        made_up_for = [replace(d, fix=str(d.fix)) if d.step in failing else d for d in self.structure.made_up_for]
        found = [*made_up_for, *self.structure.breaking, *self._mended, *self._anchor_drafts]
        first = min((draft.step or 0 for draft in self.waivers.standing(found)), default=len(self.plan.steps))
        following = self.waivers.up_to_first_standing(self.structure.following)
        return found + [draft for draft in following if self.waivers.excuse(draft) or (draft.step or 0) < first]

    @property
    def open_drafts(self) -> list[Draft]:
        """The findings that still make the graph differ from Keras, or that the user has yet to mend."""
        structure = self.structure
        return [
            *self.waivers.standing(structure.made_up_for),
            *structure.breaking,
            *structure.following,
            *self._anchor_drafts,
        ]

    @property
    def faulty_steps(self) -> set[int]:
        """The Keras steps that may be wrong in PyTorch."""
        behind = {index for value in self._found for index in self.plan.regions.get(value, ())}
        return behind | {draft.step for draft in self.open_drafts if draft.step is not None}

    @property
    def _found(self) -> dict[int, list[Draft]]:
        return {**self._unjudged, **{value: cause.drafts for value, cause in self.causes.items()}}

    @property
    def _anchor_drafts(self) -> list[Draft]:
        """One line of a layer's code that runs several times, as in a loop, has one finding."""
        found: dict[object, Draft] = {}
        for draft in (draft for drafts in self._found.values() for draft in drafts):
            layer = None if draft.step is None else self.plan.steps[draft.step].layer
            place = (draft.op.span, draft.op.scope) if draft.op and draft.op.span else id(draft)
            found.setdefault((draft.rule, layer, place, str(draft.fix)), draft)
        return list(found.values())

    def has_finding(self, value: int) -> bool:
        return value in self._found or self._mends[value] > 0

    def all_fixes(self) -> list[Fix]:
        """The fixes that make every step agree, or nothing if some finding has none."""
        causes = self.causes.values()
        is_complete = all(cause.fixes and not cause.witness.made for cause in causes) and self.structure.is_whole
        return (
            [fix for cause in causes for fix in cause.fixes] if is_complete and not any(self._unjudged.values()) else []
        )

    def unproven(self) -> str | None:
        """A layer that no pass could judge, because its rounding floor was too high or its values were not numbers."""
        known = self._judged | self._excused | self._found.keys() | (self._first.copies if self._first else set())
        regions = sorted(region for value, region in self.plan.regions.items() if region and value not in known)
        return self.plan.steps[regions[0][-1]].layer if regions else None

    def hidden(self) -> list[str]:
        """The layers that have no finding, but could only be compared together with one that has."""
        plan = self.plan
        named = {plan.steps[draft.step].layer for draft in self.drafts if draft.step is not None}
        unsure = {value for value, drafts in self._found.items() if not any(draft.is_certain for draft in drafts)}
        steps = (plan.steps[index] for value in self._excused | unsure for index in plan.regions.get(value, ()))
        return list(dict.fromkeys(step.layer for step in steps if step.layer not in named and not step.only_moves))

    def compare(
        self,
        run: SteppedPass,
        keras: KerasWeights,
        weights: TorchWeights,
        trace: Graph | None = None,
        only: Container[int] | None = None,
    ) -> Replay:
        """Compare one pass, or `only` some anchors, on the paired graph or on a `trace` that took the same path."""
        while True:
            graph = self.plan.pairing.graph if trace is None else edited(trace, self.plan.pairing.edits)
            replay = Replay(self.plan, graph, run, weights)
            measured = self._measure(replay, only)
            judged = (measured.distances.keys() | (self._first or measured).copies) - measured.passed_over
            judged |= set(graph.outputs) - self.plan.anchors.keys() if only is None else set()
            seen = Seen(replay, judged, trace, self.plan)
            self._diagnose(seen, measured, keras)
            if not self._mend(replay):
                break
        self.passes.add(seen)
        if self._first is None:
            self._first = measured
            self.structure.made_up_for = [self._tried(replay, draft) for draft in self.structure.made_up_for]
        self._compare_outputs(replay, keras)
        return replace(replay, passed_over=frozenset(measured.passed_over))

    def _measure(self, replay: Replay, only: Container[int] | None) -> Measured:
        """On the user's data the floor is always measured, as the report shows it."""
        known = self._found.keys() | self._excused
        try:
            measured = measure(replay, self._first, measured=replay.run.kind == "data", known=known, only=only)
        except CannotRun as error:
            raise CannotCheck(f"a PyTorch step could not be run again on Keras's values: {error}") from error
        self._judged |= measured.passed_over | {v for v, distance in measured.distances.items() if distance.conclusive}
        return measured

    def _diagnose(self, seen: Seen, measured: Measured, keras: KerasWeights) -> None:
        anchors, replay = self.plan.anchors, seen.replay
        differences = {
            value: StepDifference(replay, value, anchors[value].tensor, distance, keras, self.passes)
            for value, distance in measured.distances.items()
            if not distance.agrees
        }
        self._hold_to(seen, differences)
        wrong = {difference.tensor for difference in differences.values()}
        for value, distance in measured.distances.items():
            step = self.plan.flow.producer.get(anchors[value].tensor)
            if value in differences:
                if not self._explain(differences[value], wrong):
                    continue
                step = self.causes[value].drafts[0].step
            if step is not None:
                self.worst[step] = max(distance, self.worst.get(step, distance), key=lambda each: each.multiple)

    def _hold_to(self, seen: Seen, differences: Mapping[int, StepDifference]) -> None:
        for value, cause in self.causes.items():
            if value in seen.anchors:
                cause.hold_to(seen, None if cause.witness.made else differences.get(value))
        # What was found behind a fix goes with that fix.
        standing = [fix for cause in self.causes.values() for fix in cause.fixes]
        self.causes = {v: c for v, c in self.causes.items() if all(fix in standing for fix in c.witness.made)}

    def _explain(self, difference: StepDifference, wrong: set[int]) -> bool:
        """Look for the cause at an anchor. Returns False if it differs only because of another finding."""
        value, own = difference.value, None
        if cause := self.causes.get(value):
            if not cause.witness.made:
                cause.look_again(difference)
            return True
        if value not in self._excused and not any(cause.takes_in(difference) for cause in self.causes.values()):
            fixes = self._fixes_within(difference)
            own = difference.after(fixes) if fixes else None if self._is_repeat(difference, wrong) else difference
        if own is not None:
            self._unjudged.pop(value, None)
            self.causes[value] = Cause(own)
        elif value not in self._unjudged:
            self._unjudged[value] = diagnosis.geometry(difference)
        return own is not None

    def _fixes_within(self, difference: StepDifference) -> list[Fix]:
        """The fixes of the known faults in code that this anchor is computed with too, if each has one there."""
        segments, ops = self.plan.segments, difference.ops
        causes = [cause for v, cause in self.causes.items() if v in segments and ops.keys() & segments[v].ops]
        for cause in causes:
            fixed = difference.graph if cause.witness.made else edited(difference.graph, cause.fixes)
            if all(fixed.ops[index] is op for index, op in ops.items()):
                return []
        return [fix for cause in causes for fix in cause.fixes]

    def hold_fixes_to(self, run: SteppedPass, weights: TorchWeights, trace: Graph | None = None) -> None:
        """Try the fixes on a pass that is not compared itself. A `trace` took the same path as the paired call."""
        graph = self.plan.pairing.graph
        seen = Seen(Replay(self.plan, graph, run, weights), {*self.plan.segments, *graph.outputs}, trace)
        self._hold_to(seen, {})
        self.passes.add(seen)

    def _is_repeat(self, difference: StepDifference, wrong: set[int]) -> bool:
        """Whether an anchor differs only because another does.

        Keras's tensor replaces a wrong value only where that is compared, so its other users still get the wrong one.
        """
        plan = self.plan
        if self._unjudged.get(difference.value):  # its settings show a fault of its own
            return True
        others = wrong - {plan.anchors[start].tensor for start in difference.starts} - {difference.tensor}
        if any(others.intersection(plan.steps[index].inputs) for index in difference.region):
            return True
        for value in (value for value, drafts in self._found.items() if drafts and value in plan.segments):
            segment = plan.segments[value]
            code = {index for index in segment.ops if difference.graph.ops[index].kind not in MOVES}
            is_same_comparison = (
                plan.anchors[value].tensor == difference.tensor and segment.starts == difference.segment.starts
            )
            if is_same_comparison or (code and code <= difference.ops.keys()):
                return True
        return False

    def _mend(self, replay: Replay) -> bool:
        """Put the tried fixes of waived findings into the graph. Returns whether there were any."""
        fixes: list[Fix] = []
        for value, drafts in self._found.items():
            own, cause = tried_fixes(drafts), self.causes.get(value)
            is_waived = drafts and len(own) == len(drafts) and not self.waivers.standing(drafts)
            if (
                is_waived
                and value in self.plan.segments
                and self._mends[value] < _MOST_MENDS
                and not (cause and cause.witness.made)
            ):
                self._mends[value] += 1
                try:
                    replay.after(own).attempt(value)
                except CannotRun:  # the fix changes a size that the rest of the port was written for
                    continue
                fixes += own
                self._mended += drafts
                self.causes.pop(value, None)
                self._unjudged.pop(value, None)
        if fixes:  # the anchors that were looked at behind these faults are looked at again
            self.plan = self.passes.plan = self.plan.after(fixes)
            self.causes = {value: cause for value, cause in self.causes.items() if not cause.witness.made}
            self._unjudged = {v: drafts for v, drafts in self._unjudged.items() if drafts or v in self._excused}
        return bool(fixes)

    def _tried(self, replay: Replay, draft: Draft) -> Draft:
        """Try the fix of a difference in structure on the anchors that its operation leads to."""
        if not isinstance(draft.fix, Fix) or draft.op is None:
            return draft
        result, fixed = draft.op.outputs[0], replay.after([draft.fix])
        values = [v for v, segment in self.plan.segments.items() if fixed.graph.values[result].op in segment.ops]
        return tried([draft], bool(values) and all(map(fixed.agrees, values)))[0]

    def _compare_outputs(self, replay: Replay, keras: KerasWeights) -> None:
        for position, tensor in enumerate(replay.run.outputs):
            index = self.plan.pairing.outputs.get(position)
            if index is None:
                self._unjudged[~position] = [outputs.missing(replay, tensor)]
            elif (value := replay.graph.outputs[index]) not in self.plan.anchors and value not in self._found:
                difference = StepDifference(replay, value, tensor, None, keras, self.passes)
                is_reported = self.structure.steps.intersection(difference.region)
                self._unjudged[value] = diagnosis.geometry(difference)
                if not (self._unjudged[value] or is_reported):
                    self.causes[value] = Cause(outputs.as_if_anchored(difference), outputs.other_shape)
