"""Compare the probes that vary what Keras's model leaves free: ids and masks, sizes, and a second call.

The real module is called on one after another, and judged end to end. Only a probe that differs is paired
again and compared step by step, to find where.
"""

from collections.abc import Mapping
from dataclasses import replace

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
from parity.rules.windows import Pad

Result = list[Array] | CannotCheck  # the outputs of a real call, or why there are none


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
        # Where Keras keeps no state, no call may depend on those before it. The first batch comes again at the end.
        turns = second_calls or [*others, self._middle]
        results = self._referee(self._middle).predict_after([run.input_arrays for run in turns])
        is_spoiled = False  # a call that raises may leave anything behind
        for run, result in zip(turns, results, strict=True):
            if (verdict := self._judge(run, result)) is None:
                continue
            alone = result if second_calls else self._first_call(run)
            if not second_calls and run is not self._middle and self._judge(run, alone) is not None:
                self._report(self._explain(run, alone))
            elif not is_spoiled:
                self._report([variations.state(self._inference.plan, verdict, in_keras=bool(second_calls))])
            is_spoiled |= isinstance(result, CannotCheck)
        for run in others if second_calls else ():
            if self._judge(run, result := self._first_call(run)) is not None:
                self._report(self._explain(run, result))

    def _referee(self, run: SteppedPass) -> Referee:
        return Referee(self._connection, run.input_arrays, self._weights)

    def _first_call(self, run: SteppedPass) -> Result:
        try:
            return self._referee(run).predict()
        except CannotCheck as error:
            return error

    def _judge(self, run: SteppedPass, result: Result) -> Distance | CannotCheck | None:
        """What is wrong with a real call, or None if it gives Keras's outputs."""
        if isinstance(result, CannotCheck):
            return result
        plan, referee = self._inference.plan, self._referee(run)
        if whole_call.other_shapes(plan, run.output_arrays, result):
            return whole_call.OTHER_SHAPES

        def trace(**how: object) -> list[Array]:
            replay = Replay(plan, referee.traced.graph, run, self._weights)
            return whole_call.replayed(replay, self._connection.feed, **how)  # type: ignore[arg-type]

        distance = whole_call.against_keras(plan, run.output_arrays, result, trace, may_overflow=True)
        return None if distance.agrees else distance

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
        if found or not inference.is_real_call_comparable or not isinstance(gap := self._judge(run, result), Distance):
            return found
        return [variations.whole_call(plan, run, gap)]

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
            # A fix that was tried at one other size may well be wrong at the first.
            is_general = run.varies == "choices" or isinstance(getattr(draft.fix, "fix", None), Pad)
            draft = draft if is_general else replace(draft, fix=str(draft.fix))
            if is_alike or draft.step is None:
                return draft
            layer = run.steps[draft.step].layer
            return replace(draft, step=layers.index(layer) if layer in layers else None, layer=layer)

        return list(map(moved, again.drafts))

    def _report(self, drafts: list[Draft]) -> None:
        """A fault that several probes show is reported once."""
        known = {(draft.rule, draft.step) for draft in self._inference.drafts}
        self._inference.further_drafts += [draft for draft in drafts if (draft.rule, draft.step) not in known]
