"""Compare the probes and the user's data in evaluation mode, one pass at a time."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from parity.checks import backward
from parity.checks.referee import Referee
from parity.checks.step_by_step import StepByStep
from parity.checks.waivers import Waivers
from parity.errors import CannotCheck, some
from parity.layers.stepped import SteppedPass
from parity.matching.connect import Connection, weights_of
from parity.matching.leftovers import MORE_ROWS, fed, starved
from parity.matching.links import KerasWeights
from parity.measure import whole_call
from parity.measure.evidence import Evidence
from parity.measure.floor import Distance, epsilon_of
from parity.measure.plan import Plan
from parity.measure.replay import Replay
from parity.measure.thresholds import Thresholds
from parity.program import thresholds
from parity.program.edits import edited
from parity.recording import seeded
from parity.recording.data import Array, Leads
from parity.report.data import Weights
from parity.rules import branches, gradients, notes, real_run, structure, unreached, variations, weights
from parity.rules.draft import Draft
from parity.rules.guard import attempted


class Inference:
    """The evaluation-mode half of a check. It is given each pass in turn, and gathers the drafts and the notes."""

    def __init__(self, connection: Connection, first: SteppedPass, waivers: Waivers) -> None:
        self.connection, outline = connection, connection.outline
        # PyTorch's half precision counts only beside Keras's. Alone it is a finding, and must not raise the floor.
        precisions = [outline.precision, connection.model.precision][: 1 + outline.precision.endswith("16")]
        self.steps = StepByStep(
            Plan(connection.pairing, first, outline, epsilon_of(*precisions)), connection.model, waivers
        )
        self.evidence = Evidence()
        self.unseen_caps: list[Draft] = []  # the port's own, which no pass reaches
        self.notes = [
            *self.steps.structure.notes,
            *notes.old_recording(outline),
            *notes.interface(connection, first),
            *notes.counts(connection, first),
        ]
        self.error: float | None = None  # of the outputs, on the user's weights and data
        self.first_outputs: list[Array] = []  # of the real call on the first probe
        self.has_standing_in_hooks = False  # whether only a real backward() gives Keras's gradients
        self.further_drafts = list(variations.input_order(connection))  # those that are about no single anchor
        self._end_to_end_drafts: list[Draft] = []  # the first whole call that differs from Keras's
        self._real_call_drafts: list[Draft] = []  # the first real call that differs from its trace
        self._unreached: list[tuple[int, Draft]] = []  # each counts only if no pass shows a fault at its anchor
        self._has_non_finite_outputs = False
        self._thresholds: Thresholds | None = None
        self._starved = starved(self.plan.pairing.graph)  # the tensors that no pass has given a row

    @property
    def plan(self) -> Plan:
        return self.steps.plan

    @property
    def drafts(self) -> list[Draft]:
        # Gradients are compared on the first probe, where a fault that a later one shows may have moved them.
        spoiled = gradients.spoiled_by(self.plan, self.steps.faulty_steps)
        is_explained = self.steps.open_drafts or self._real_call_drafts
        return [
            *self.steps.drafts,
            *(draft for value, draft in self._unreached if not self.steps.has_finding(value)),
            *(() if is_explained else self._end_to_end_drafts),
            *self._real_call_drafts,
            *(draft for draft in self.further_drafts if draft.rule != "gradient" or draft.step not in spoiled),
        ]

    @property
    def open_drafts(self) -> list[Draft]:
        """The drafts, without those that were waived and whose fix is now in the graph."""
        return [*self.steps.open_drafts, *self._real_call_drafts, *self.further_drafts]

    @property
    def is_real_call_comparable(self) -> bool:
        """Whether a real call should equal Keras's: no step differs, even if it is waived, and none is random."""
        return not (self.steps.drafts or self.steps.tables or self.plan.pairing.borrowed or self._real_call_drafts)

    def weakness(self) -> str | None:
        """Why agreement would prove nothing, or None if it would count as a match."""
        if self._has_non_finite_outputs:
            return "Keras's outputs on these inputs are NaN or infinite, which proves nothing"
        if not self.connection.pairing.map.links():
            return "the models have no weights in common, so there is nothing to prove equal"
        if self.evidence.is_constant:
            return "the output does not change with the inputs on any probe, so agreement proves nothing"
        if self._starved:
            return f"no row reaches {some(sorted(self._starved), 4)} in PyTorch on any pass: {MORE_ROWS}"
        if layer := self.steps.unproven():
            return (
                f"the layer {layer!r} could not be judged: its values are not finite, or rounding changes them too much"
            )
        return None

    def probe(self, probe: SteppedPass) -> None:
        """Compare a probe. The first also gets a whole call and the gradients."""
        is_first, keras = not self.evidence.probes, weights_of(probe, self.connection.recording)
        self.evidence.add(probe)
        referee = Referee(self.connection, probe.input_arrays, self.connection.in_torch(keras))
        replay = self._step_by_step(probe, keras, referee, always=is_first)
        if is_first or replay is None:
            self._whole_call(probe, referee)
        if is_first and replay:
            self._thresholds = Thresholds(replay)
            self._unreached = attempted(unreached.findings, replay, keras, self.steps.passes, self._thresholds.anchors)
            self._gradients(replay.as_keras_ran(), referee)
        if replay and self._thresholds:
            self._thresholds.note(replay)
        if probe.keeps_range:
            self.notes.append(notes.kept_range("Keras"))

    def aimed_probes(self) -> Iterator[SteppedPass]:
        """Ask for probes that cross the port's own constants, where those so far have not."""
        if not self._thresholds or (leads := self._thresholds.leads) == Leads():
            return
        probes = map(SteppedPass.of, self.connection.recording.aimed(leads))
        if (first := next(probes, None)) is not None:
            yield from (first, *probes)
        else:
            for lead in self._thresholds.out_of_reach:
                is_cap = thresholds.is_cap(self.plan.pairing.graph.ops[lead.op], lead.threshold)
                (self.unseen_caps if is_cap else self.notes).append(notes.not_crossed(self.plan, lead))

    def whole_pass(self, run: SteppedPass) -> None:
        """Compare the pass that was paired, step by step and as a whole, without its gradients."""
        keras = weights_of(run, self.connection.recording)
        referee = Referee(self.connection, run.input_arrays, self.connection.in_torch(keras))
        self._step_by_step(run, keras, referee, always=True)
        self._whole_call(run, referee)

    def own_data(self, whose: Weights, keras: KerasWeights, converted: Sequence[Array] | None) -> None:
        """Compare the user's rows. `converted` are Keras's weights when they come from PyTorch."""
        connection, model = self.connection, self.connection.model
        for index, weight in enumerate(connection.outline.weights):
            if not np.isfinite(keras(index)).all():
                raise CannotCheck(
                    f"the weight {weight.path} holds NaN or infinite values, and equal NaNs prove nothing"
                )
        wrong = list(weights.not_copied(connection)) if whose == "own" else []
        unsaved = list(weights.unsaved(connection)) if whose == "keras" else []
        copied = connection.in_torch(keras)
        # Where the weights or the structure differ, the steps are still compared on equal weights.
        is_alike = not wrong and all(structure.is_harmless(each, model) for each in connection.pairing.differences)

        # The steps are compared on `held`, and the whole call on `loaded`. They differ for a tensor that no state
        # dict holds, which loading Keras's weights would leave as it is.
        def held(name: str) -> Array:
            is_constant = name in connection.pairing.map.fills and not model.tensors[name].trainable
            return model.own(name) if whose != "keras" and (is_alike or is_constant) else copied(name)

        def loaded(name: str) -> Array:
            return model.own(name) if whose == "keras" and name in model.unsaved and not unsaved else held(name)

        for run in map(SteppedPass.of, connection.recording.runs(converted)):
            self._has_non_finite_outputs |= any(np.isnan(out).any() or np.isinf(out).all() for out in run.output_arrays)
            if self._step_by_step(run, keras, Referee(connection, run.input_arrays, held)):
                self.notes += notes.design(self.plan, run)
            self._whole_call(run, Referee(connection, run.input_arrays, loaded))
        self.further_drafts += wrong + unsaved
        self.error = None if wrong else self.error  # then it was measured on Keras's weights

    def hold_late_fixes(self) -> None:
        """Read the probes again that came before a fix was found, if they were too large to keep."""
        missed = max((cause.passes_missed for cause in self.steps.causes.values() if cause.fixes), default=0)
        if not missed or self.plan.pairing.graph.follows_data:
            return
        recording = self.connection.recording
        for probe in map(SteppedPass.of, islice(recording.probes(), missed)):
            if not probe.varies and self.plan.fits(probe):
                self.steps.hold_fixes_to(probe, self.connection.in_torch(weights_of(probe, recording)))

    def _step_by_step(
        self, run: SteppedPass, keras: KerasWeights, referee: Referee, *, always: bool = False
    ) -> Replay | None:
        """Replay a pass, if both sides took the branches that they were paired on."""
        fits, trace = self.plan.fits(run) and self.plan.has_shapes_of(run), None
        only = self._thresholds.anchors if run.varies == "constants" and self._thresholds else None
        if fits and self.plan.pairing.graph.follows_data:
            try:
                fits = referee.traced.graph.path() == self.connection.path
                trace = referee.traced.graph if fits else None
                if self._starved and only is None:
                    self._starved -= fed(referee.traced.graph)
            except CannotCheck:
                if run.kind not in ("small", "far"):
                    raise
                # The port checks its values, and has every right to. Its layers can still be given Keras's.
                only = self.plan.behind_weights.intersection(self.plan.segments if only is None else only)
                self.notes.append(notes.kept_range("PyTorch"))
        return self.steps.compare(run, keras, referee.weights, trace, only) if fits or always else None

    def _whole_call(self, run: SteppedPass, referee: Referee) -> None:
        """Compare the real model's outputs with Keras's, and with those of its trace."""
        real, is_clean = referee.predict(), not (self.steps.drafts or self.steps.tables or self.plan.pairing.borrowed)
        self.first_outputs = self.first_outputs or real
        distance = self._against_keras(run, referee, real, is_real=is_clean)
        if distance and not distance.agrees and not self._end_to_end_drafts:
            traced = referee.traced.graph if self.plan.pairing.graph.branches else self.plan.pairing.graph
            self._end_to_end_drafts = [branches.whole_call(self.plan, run, traced, distance)]
        # On the later rows, the trace is needed only to tell why a call is not Keras's.
        is_settled = run.kind == "rows" and is_clean and distance and distance.agrees
        if not (is_settled or self._real_call_drafts or (gap := referee.distance_to_trace(real)).agrees):
            model = self.connection.model
            self._real_call_drafts = [
                real_run.outputs(self.plan, model, gap, lambda: referee.distance_to_trace(referee.predict()).agrees)
            ]

    def _against_keras(
        self, run: SteppedPass, referee: Referee, real: list[Array], *, is_real: bool
    ) -> Distance | None:
        """The distance between the two sides' outputs, or None if they cannot be compared.

        Unless `is_real`, the trace stands in for the real call: only it has Keras's draws and the waived fixes.
        """
        pairing, feed = self.plan.pairing, self.connection.feed
        if not pairing.has_every_output:
            return None
        keras, is_users = run.predicted or run.output_arrays, not run.draws
        if is_users and not pairing.borrowed:
            self._note_error(whole_call.against_keras(self.plan, keras, real, None, may_overflow=False))
        if self.steps.open_drafts:
            return None

        def is_as_paired() -> bool:
            return referee.traced.graph.path() == self.connection.path

        @cache
        def replay() -> Replay:
            return Replay(self.plan, edited(referee.traced.graph, pairing.edits * is_as_paired()), run, referee.weights)

        def trace(**how: Any) -> list[Array]:
            return whole_call.replayed(replay(), feed, **how)

        if is_real:
            return whole_call.against_keras(self.plan, keras, real, trace, may_overflow=not is_users)
        if not is_as_paired() or (pairing.borrowed and not self.plan.fits(run)):
            return None
        distance = whole_call.against_keras(self.plan, run.output_arrays, trace(), trace, may_overflow=not is_users)
        if is_users and pairing.borrowed:
            self._note_error(distance)
        return distance

    def _note_error(self, distance: Distance) -> None:
        self.error = max(self.error or 0.0, distance.error)

    def _gradients(self, replay: Replay, referee: Referee) -> None:
        probe, plan, seeds = replay.run, self.plan, {}
        for position, index in plan.pairing.outputs.items():
            output, anchor = probe.output_arrays[position], plan.anchors.get(replay.graph.outputs[index])
            if anchor and output.dtype.kind == "f":
                seeds[index] = anchor.arrangement.to_torch(seeded.cotangent(output.shape, probe.seed, position))
        by_value = {replay.graph.outputs[index]: seed for index, seed in seeds.items()}
        self.further_drafts += [*gradients.frozen(plan, self.connection.model), *gradients.scaled_by_frequency(plan)]
        if not plan.pairing.has_every_output and self.steps.waivers.standing(self.steps.drafts):
            return  # no gradient flows into an output of another shape, so every weight would seem cut off
        found, real = (
            backward.step_by_step(replay, lambda _: by_value, self.steps.faulty_steps),
            backward.RealBackward(referee, replay, seeds),
        )
        self.has_standing_in_hooks = bool(found) and real.equals_keras()
        # Where Keras's mask reaches the end, its loss leaves the padding out, and the probe's gradient does not.
        is_masked = any(step.is_masked and probe.tensors[step.outputs[0]].ndim > 2 for step in probe.steps[-2:])
        named = {draft.step for draft in self.further_drafts if draft.rule == "gradient"}
        found = [draft for draft in found if draft.rule != "gradient" or draft.step not in named]
        for draft in () if self.has_standing_in_hooks else found:
            (self.notes if draft.rule == "padding-index" and is_masked else self.further_drafts).append(draft)
        drafts, remarks = real.compare()
        drafts = [draft for draft in drafts if not (self._real_call_drafts and draft.rule == "real-call")]
        self.further_drafts += self.steps.waivers.up_to_first_standing(drafts)
        self.notes += remarks
