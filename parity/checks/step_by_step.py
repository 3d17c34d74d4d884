"""Compare the passes of one pairing step by step, and gather the worst distance and the findings at each step.

A waived finding must hide nothing else. So where its fix was tried, the fix stays in the graph, and the pass
is compared again. All later stages then work on the mended graph.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from parity.checks.structure import Structure
from parity.checks.waivers import Waivers
from parity.errors import CannotCheck
from parity.layers.moves import MOVES
from parity.layers.stepped import SteppedPass
from parity.matching.links import KerasWeights
from parity.measure import tables
from parity.measure.distances import Measured, measure
from parity.measure.plan import Plan
from parity.measure.replay import Replay
from parity.program.edits import Fix, edited
from parity.program.graph import Graph
from parity.rules import diagnosis, outputs
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft, Tried, tried
from parity.torch_side.evaluate import CannotRun
from parity.torch_side.model import TorchModel, TorchWeights

_MOST_MENDS = 4  # for one anchor


class StepByStep:
    def __init__(self, plan: Plan, model: TorchModel, waivers: Waivers) -> None:
        self.tables = list(tables.shared(plan, model))  # those of Keras's that stand in for PyTorch's
        plan = plan.after(self.tables) if self.tables else plan
        self.plan, self.waivers = plan, replace(waivers, steps=plan.steps)
        self.structure = Structure.of(plan, model)
        self.multiples: dict[int, float] = {}  # the worst over all passes, by Keras step
        self.errors: dict[int, float] = {}  # the largest on the user's data
        self._excused = self.structure.excused(plan)
        self._first: Measured | None = None
        self._judged: set[int] = set()  # the anchors that some pass has compared conclusively
        self._found: dict[int, list[Draft]] = {}  # by anchor; Keras output i that PyTorch lacks is under ~i
        self._witnesses: dict[int, StepDifference] = {}  # by anchor, the first pass on which it differed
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
    def _anchor_drafts(self) -> list[Draft]:
        return [draft for drafts in self._found.values() for draft in drafts]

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
            self._diagnose(replay, measured, keras)
            if not self._mend(replay):
                break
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

    def _diagnose(self, replay: Replay, measured: Measured, keras: KerasWeights) -> None:
        anchors = self.plan.anchors
        wrong = {anchors[value].tensor for value, distance in measured.distances.items() if not distance.agrees}
        for value, distance in measured.distances.items():
            step = self.plan.flow.producer.get(anchors[value].tensor)
            if distance.agrees and value in self._witnesses:
                self._hold_to(StepDifference(replay, value, anchors[value].tensor, distance, keras))
            elif not distance.agrees:
                difference = StepDifference(replay, value, anchors[value].tensor, distance, keras)
                if value in self._excused or self._is_repeat(difference, wrong):
                    if value not in self._found:
                        self._found[value] = diagnosis.geometry(difference)
                    continue
                self._explain(difference)
                step = self._found[value][0].step if self._found[value] else step
            if step is not None:
                self.multiples[step] = max(self.multiples.get(step, 0.0), distance.multiple)
                if replay.run.kind == "data":
                    self.errors[step] = max(self.errors.get(step, 0.0), distance.error)

    def _explain(self, difference: StepDifference) -> None:
        """Diagnose an anchor. A fix has to work on every pass on which the anchor differs.

        Without that, "remove the clamp" would pass for a wrong bound, since one pass need not reach the right one.
        """
        value = difference.value
        if value not in self._found:
            self._found[value], self._witnesses[value] = diagnosis.diagnose(difference), difference
            return
        known, witness = self._found[value], self._witnesses.get(value)
        is_unexplained = any(draft.rule == "unexplained" for draft in known)
        if witness is None or not (is_unexplained or (witness.is_mended(known) and not difference.is_mended(known))):
            return
        # Near zero all activations look alike, so the small probe cannot name one that the others could not.
        drafts = [] if is_unexplained and difference.replay.run.kind == "small" else diagnosis.diagnose(difference)
        if witness.is_mended(drafts) or any(draft.is_shown for draft in drafts):
            self._found[value] = drafts
        elif not is_unexplained:
            self._found[value] = [diagnosis.unexplained(witness)]

    def _hold_to(self, agreeing: StepDifference) -> None:
        """Drop a fix that breaks a pass on which the anchor agreed without it."""
        known, witness = self._found.get(agreeing.value, []), self._witnesses[agreeing.value]
        if witness.is_mended(known) and not agreeing.is_mended(known):
            self._found[agreeing.value] = [diagnosis.unexplained(witness)]

    def _is_repeat(self, difference: StepDifference, wrong: set[int]) -> bool:
        """Whether an anchor differs only because another does.

        Keras's tensor replaces a wrong value only where that is compared, so its other users still get the wrong one.
        """
        plan = self.plan
        if self._found.get(difference.value):
            return False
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
        for value, drafts in list(self._found.items()):
            tried_fixes = [d.fix.fix for d in drafts if isinstance(d.fix, Tried) and isinstance(d.fix.fix, Fix)]
            is_waived = drafts and len(tried_fixes) == len(drafts) and not self.waivers.standing(drafts)
            if is_waived and value in self.plan.segments and self._mends[value] < _MOST_MENDS:
                self._mends[value] += 1
                try:
                    replay.after(tried_fixes).attempt(value)
                except CannotRun:  # the fix changes a size that the rest of the port was written for
                    continue
                fixes += tried_fixes
                self._mended += self._found.pop(value)
        if fixes:
            self.plan = self.plan.after(fixes)
            self._found = {value: drafts for value, drafts in self._found.items() if drafts or value in self._excused}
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
                self._found[~position] = [outputs.missing(replay, tensor)]
            elif (value := replay.graph.outputs[index]) not in self.plan.anchors and value not in self._found:
                difference = StepDifference(replay, value, tensor, None, keras)
                is_reported = self.structure.steps.intersection(difference.region)
                self._found[value] = diagnosis.geometry(difference) or (
                    [] if is_reported else [outputs.other_shape(difference)]
                )
