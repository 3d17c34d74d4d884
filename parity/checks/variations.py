"""Compare the probes that vary what Keras's model leaves free: ids and masks, sizes, and a second call.

The real module is called on one after another, and judged end to end. Only a probe that differs is paired
again and compared step by step, to find where.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from parity.checks.inference import Inference
from parity.checks.referee import Referee
from parity.errors import CannotCheck
from parity.layers.stepped import SteppedPass
from parity.matching.connect import paired_again, weights_of
from parity.measure import whole_call
from parity.measure.floor import Distance
from parity.measure.replay import Replay
from parity.recording.data import Array
from parity.rules import notes, variations
from parity.rules.draft import Draft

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
        """While a finding stands, every whole call differs, so nothing more can be learned from one."""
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

    def _end_to_end(self) -> None:
        second_calls = [run for run in self._runs if run.varies == "state"]
        others = [run for run in self._runs if run.varies != "state"]
        if second_calls:
            self._keras_state(second_calls[0])
            results = list(map(self._first_call, others))
        else:  # no call may depend on those before it
            results = self._referee(self._middle).predict_after([run.input_arrays for run in others or [self._middle]])
        has_fault = False
        for run, result in zip(others or [self._middle], results, strict=False):
            verdict = self._judge(run, result)
            # Under a floor that is too high, as at a tie, agreement proves nothing and the steps must decide.
            if isinstance(verdict, Distance) and verdict.agrees and (verdict.conclusive or run is self._middle):
                continue
            alone = self._first_call(run)
            if run is not self._middle and (_agrees(verdict) or not _agrees(self._judge(run, alone))):
                self._report(self._explain(run, alone))
                has_fault = True
            else:
                self._torch_state(verdict)
        if has_fault and not second_calls:  # that may be waived, so a second call is tried by itself
            (again,) = self._referee(self._middle).predict_after([self._middle.input_arrays])
            if not _agrees(verdict := self._judge(self._middle, again)):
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

        return whole_call.against_keras(plan, run.output_arrays, result, trace, may_overflow=True)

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
        try:
            again = Inference(paired_again(self._connection, run, self._pins), run, first.steps.waivers)
            again.whole_pass(run)
        except CannotCheck:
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

    def _report(self, drafts: list[Draft]) -> None:
        """A fault that several probes show is reported once."""
        known = {(draft.rule, draft.step) for draft in self._inference.drafts}
        self._inference.further_drafts += [draft for draft in drafts if (draft.rule, draft.step) not in known]


def _agrees(verdict: Verdict) -> bool:
    return isinstance(verdict, Distance) and verdict.agrees
