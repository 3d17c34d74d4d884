"""Compare the probes that vary what Keras's model leaves free: ids and masks, sizes, and a second call.

The real module is called on one after another, and judged end to end. Only a probe that differs is paired
again and compared step by step, to find where.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import starmap, zip_longest
from typing import Any

import numpy as np

from parity.checks.inference import Inference
from parity.checks.referee import Referee
from parity.errors import CannotCheck
from parity.layers.stepped import SteppedPass
from parity.matching.connect import paired_again, weights_of
from parity.measure import whole_call
from parity.measure.floor import Distance
from parity.measure.replay import Replay
from parity.program.edits import edited
from parity.program.graph import Graph
from parity.recording.data import Array
from parity.rules import notes, variations
from parity.rules.draft import Draft
from parity.torch_side.evaluate import CannotRun

Result = list[Array] | CannotCheck  # the outputs of a real call, or why there are none
Verdict = Distance | CannotCheck


class Variations:
    """The findings and the notes go to `inference`."""

    def __init__(self, inference: Inference, middle: SteppedPass, pins: Mapping[str, str]) -> None:
        self._inference, self._pins, self._runs = inference, pins, list[SteppedPass]()
        self._middle = SteppedPass.of(middle.with_ends_only())
        self._connection = connection = inference.connection
        self._weights = connection.in_torch(weights_of(self._middle, connection.recording))

    def add(self, run: SteppedPass) -> None:
        self._runs.append(run)

    def compare(self) -> None:
        """While a finding stands, every whole call differs, and only `hold_fixes` can learn more."""
        inference = self._inference
        if inference.steps.waivers.standing(inference.drafts) or not inference.plan.pairing.has_every_output:
            return
        inference.evidence.probes += len(self._runs)
        if inference.is_real_call_comparable:
            self._end_to_end()
            return
        for run in self._runs:  # only a replay has Keras's random draws, and the waived fixes
            if run.varies == "state" or run.program is None:
                inference.notes.append(notes.not_compared(f"the {run.name}, as whole calls are bound to differ"))
            else:
                self._report(self._explain(run, self._first_call(run)))

    def hold_fixes(self) -> None:
        """Try the fixes at the other sizes, and look for the faults that the findings would hide there."""
        inference, steps = self._inference, self._inference.steps
        for run in self._runs:
            if run.varies == "state" or run.program is None or not any(cause.fixes for cause in steps.causes.values()):
                continue
            try:
                trace = self._referee(run).traced.graph
            except CannotCheck as error:
                if steps.all_fixes() and not any(map(variations.may_change_sizes, steps.drafts)):
                    self._report(self._explain(run, error))
                continue
            if inference.plan.fits(run) and trace.path() == self._connection.path:
                steps.hold_fixes_to(run, self._weights, trace)
                self._look_behind_fixes(run, trace)
            else:
                self._hold_to_new_diagnosis(run)

    def _look_behind_fixes(self, run: SteppedPass, trace: Graph) -> None:
        """If a whole call still differs with every fix made, this probe shows a further fault."""
        plan, steps, feed = self._inference.plan, self._inference.steps, self._connection.feed
        if not (fixes := steps.all_fixes()) or plan.pairing.borrowed or not plan.pairing.has_every_output:
            return
        replay = Replay(plan, edited(trace, [*plan.pairing.edits, *fixes]), run, self._weights)
        mended = partial(whole_call.replayed, replay, feed)
        with suppress(CannotRun):
            if not whole_call.against_keras(
                plan, run.predicted or run.output_arrays, mended(), mended, may_overflow=True
            ).agrees:
                known = steps.faulty_steps
                self._report([draft for draft in self._explain(run, self._first_call(run)) if draft.step not in known])

    def _hold_to_new_diagnosis(self, run: SteppedPass) -> None:
        """A loop of another length has other operations. A fix with a number must then be found there again."""
        causes = self._inference.steps.causes.values()
        doubtful = [cause for cause in causes if cause.fixes and any(map(variations.may_hold_size, cause.drafts))]
        again = self._compared_again(run) if doubtful and run.varies != "choices" else None
        for cause in doubtful if again and again.drafts else ():
            assert again is not None
            if not {str(draft.fix) for draft in cause.drafts} <= {str(draft.fix) for draft in again.drafts}:
                cause.holds_at_one_size(str(run.varies))

    def _end_to_end(self) -> None:
        others = [run for run in self._runs if run.varies != "state"]
        if second_call := next((run for run in self._runs if run.varies == "state"), None):
            self._keras_state(second_call)
            results = list(map(self._first_call, others))
        else:  # no call may depend on those before it, the first of which has the same shapes and other values
            first = [
                a[::-1] / 2 if a.dtype.kind == "f" else a[::-1] for a in map(np.atleast_1d, self._middle.input_arrays)
            ]
            batches = [run.input_arrays for run in (self._middle, *others)]
            again, *results = Referee(self._connection, first, self._weights).predict_after(batches)
            is_as_before = isinstance(again, list) and all(
                starmap(np.array_equal, zip_longest(again, self._inference.first_outputs))
            )
            if not (is_as_before or _agrees(verdict := self._judge(self._middle, again))):
                self._torch_state(verdict)
        for run, result in zip(others, results, strict=True):
            verdict = self._judge(run, result)
            # Under a floor that is too high, as at a tie, agreement proves nothing and the steps must decide.
            if isinstance(verdict, Distance) and verdict.agrees and verdict.conclusive:
                continue
            alone = self._first_call(run)
            if _agrees(verdict) or not _agrees(self._judge(run, alone)):
                self._report(self._explain(run, alone))
            else:
                self._torch_state(verdict)

    def _keras_state(self, run: SteppedPass) -> None:
        (result,) = self._referee(self._middle).predict_after([run.input_arrays])
        if not _agrees(verdict := self._judge(run, result)):
            self._report([variations.state_in_keras(self._inference.plan, verdict)])

    def _torch_state(self, verdict: Verdict) -> None:
        stored = self._referee(self._middle).stored_by_call()
        self._report([variations.state_in_torch(self._inference.plan, verdict, stored)])

    def _referee(self, run: SteppedPass) -> Referee:
        return Referee(self._connection, run.input_arrays, self._weights)

    def _first_call(self, run: SteppedPass) -> Result:
        try:
            return self._referee(run).predict()
        except CannotCheck as error:
            return error

    def _judge(self, run: SteppedPass, result: Result) -> Verdict:
        if isinstance(result, CannotCheck):
            return result
        plan, referee = self._inference.plan, self._referee(run)
        if whole_call.other_shapes(plan, run.output_arrays, result):
            return whole_call.OTHER_SHAPES

        def trace(**how: Any) -> list[Array]:
            replay = Replay(plan, referee.traced.graph, run, self._weights)
            return whole_call.replayed(replay, self._connection.feed, **how)

        return whole_call.against_keras(plan, run.predicted or run.output_arrays, result, trace, may_overflow=True)

    def _explain(self, run: SteppedPass, result: Result) -> list[Draft]:
        inference, plan = self._inference, self._inference.plan
        if isinstance(result, CannotCheck):
            is_other_size = run.input_arrays[0].shape != self._middle.input_arrays[0].shape
            if run.varies == "choices" and (variations.is_guard(result) or (is_other_size and self._has_fixed_rows())):
                inference.notes.append(notes.not_compared(f"the {run.name}, which PyTorch rejects"))
                return []
            return [variations.refused(plan, self._connection.model, run, result)]
        shapes, found = whole_call.other_shapes(plan, run.output_arrays, result), self._step_by_step(run)
        causes = [draft for draft in found if draft.rule not in ("unexplained", "end-to-end", "output-shape")]
        if shapes:
            return causes or [variations.other_shape(plan, run, *shapes)]
        if found or not inference.is_real_call_comparable or _agrees(verdict := self._judge(run, result)):
            return found
        return [variations.whole_call(plan, run, verdict)]

    def _has_fixed_rows(self) -> bool:
        return any(isinstance(self._first_call(run), CannotCheck) for run in self._runs if run.varies == "rows")

    def _step_by_step(self, run: SteppedPass) -> list[Draft]:
        """The findings of a whole comparison on this probe alone, at the steps of the probe that was first paired."""
        if run.program is None:
            return []
        first = self._inference
        if (again := self._compared_again(run)) is None:
            if not first.is_real_call_comparable:
                first.notes.append(notes.not_compared(f"the {run.name}, which could not be paired"))
            return []
        layers = [step.layer for step in first.plan.steps]
        is_alike = layers == [step.layer for step in run.steps]

        def moved(draft: Draft) -> Draft:
            draft = draft if run.varies == "choices" else variations.for_any_size(draft, run)
            if is_alike or draft.step is None:
                return draft
            layer = run.steps[draft.step].layer
            return replace(draft, step=layers.index(layer) if layer in layers else None, layer=layer)

        return list(map(moved, again.drafts))

    def _compared_again(self, run: SteppedPass) -> Inference | None:
        try:
            again = Inference(paired_again(self._connection, run, self._pins), run, self._inference.steps.waivers)
            again.whole_pass(run)
        except CannotCheck:
            return None
        return again

    def _report(self, drafts: list[Draft]) -> None:
        """A fault that several probes show is reported once."""
        known = {(draft.rule, draft.step) for draft in self._inference.drafts}
        self._inference.further_drafts += [draft for draft in drafts if (draft.rule, draft.step) not in known]


def _agrees(verdict: Verdict) -> bool:
    return isinstance(verdict, Distance) and verdict.agrees
