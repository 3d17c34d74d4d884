"""Compare the probes and the user's data in evaluation mode, one pass at a time."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from parity.checks import free_run, real_gradients
from parity.checks.connect import Connection, Keras, inputs_of, weights_of
from parity.checks.evidence import Evidence
from parity.checks.floor import Distance
from parity.checks.forward import Forward
from parity.checks.referee import Referee
from parity.checks.replay import Plan, Replay
from parity.checks.waivers import Waivers
from parity.errors import CannotCheck
from parity.recording import seeded
from parity.recording.data import Array, Pass
from parity.report.data import Weights
from parity.rules import gradients, notes, real_run, structure, weights
from parity.rules.fault import Cause
from parity.torch_side.graph import Graph


class Passes:
    def __init__(self, connection: Connection, first: Pass, waivers: Waivers) -> None:
        self.first, self.waivers = Pass(first.name, [], [], [], first.steps), waivers
        self.connection, outline = connection, connection.outline
        # PyTorch's half precision counts only beside Keras's. Alone it is a finding, and must not raise the floor.
        both = {outline.precision, connection.model.precision}
        precision = "bfloat16" if "bfloat16" in both and outline.precision.endswith("16") else outline.precision
        self.plan = Plan(connection.pairing, first, outline, precision)
        self.forward = Forward(self.plan, first, outline, connection.model, waivers)
        self.evidence = Evidence()
        self.notes = [*notes.interface(connection, first), *notes.counts(connection, first)]
        self.error: float | None = None  # of the outputs, on the user's weights and data
        self._causes: list[Cause] = []
        self._apart: tuple[str, Distance] | None = None  # the first whole call that disagrees
        self._unreal: list[Cause] = []  # the first real call that differs from its trace
        self._has_no_numbers = False

    @property
    def causes(self) -> list[Cause]:
        found = self.forward.causes
        if self._apart and not found and not self._unreal:
            message = f"no single step differs, but the outputs of a whole call do, on {self._apart[0]}"
            fix = "look for code that depends on the values or the batch size"
            found = [Cause("end-to-end", len(self.plan.steps) - 1, None, message, fix, measured=str(self._apart[1]))]
        return [*found, *self._unreal, *self._causes]

    def weakness(self) -> str | None:
        """Why agreement would prove nothing."""
        if self._has_no_numbers:
            return "Keras's outputs on these inputs are NaN or infinite, which proves nothing"
        if not any(self.connection.pairing.map.by_weight.values()):
            return "the models have no weights in common, so there is nothing to prove equal"
        if self.evidence.is_constant:
            return "the output does not change with the inputs on any probe, so agreement proves nothing"
        if layer := self.forward.unproven():
            return (
                f"the layer {layer!r} could not be judged: its values are not finite, or rounding changes them too much"
            )
        return None

    def probe(self, probe: Pass) -> None:
        self.evidence.add(probe)
        keras, is_first = weights_of(probe, self.connection.recording), probe.steps is self.plan.steps
        referee = Referee(self.connection, inputs_of(probe), self.connection.in_torch(keras))
        replay = self._step_by_step(probe, keras, referee)
        if is_first or replay is None:
            self._whole_call(probe, referee)
        if replay and is_first:
            self._gradients(replay, referee)

    def own_data(self, whose: Weights, keras: Keras, converted: Sequence[Array] | None) -> None:
        connection, model = self.connection, self.connection.model
        for index, weight in enumerate(connection.outline.weights):
            if not np.isfinite(keras(index)).all():
                raise CannotCheck(
                    f"the weight {weight.path} holds NaN or infinite values, and equal NaNs prove nothing"
                )
        wrong = list(weights.causes(connection)) if whose == "own" else []
        # Where the weights or the structure differ, the steps are still compared on equal weights.
        is_alike = not wrong and all(structure.is_note(problem, model) for problem in connection.pairing.problems)
        unsaved = list(real_run.unsaved(connection)) if whose == "keras" else []
        copied = connection.in_torch(keras)

        def torch(name: str) -> Array:
            is_constant = name in connection.pairing.map.fills and not model.tensors[name].trainable
            return model.own(name) if whose != "keras" and (is_alike or is_constant) else copied(name)

        def loaded(name: str) -> Array:
            return model.own(name) if name in model.unsaved and whose == "keras" and not unsaved else torch(name)

        for run in connection.recording.runs(converted):
            outputs = [run.tensors[tensor] for tensor in run.outputs]
            self._has_no_numbers |= any(np.isnan(output).any() or np.isinf(output).all() for output in outputs)
            self._step_by_step(run, keras, Referee(connection, inputs_of(run), torch))
            self._whole_call(run, Referee(connection, inputs_of(run), loaded))
            self.notes += notes.design(self.plan, run) if self.plan.fits(run) else ()
        self._causes += wrong + unsaved
        self.error = None if wrong else self.error  # then it was measured on Keras's weights

    def _step_by_step(self, run: Pass, keras: Keras, referee: Referee) -> Replay | None:
        """Replay a pass, if both sides took the branches that they were paired on."""
        graph, is_first = self.connection.pairing.graph, run.steps is self.plan.steps
        fits = self.plan.fits(run)
        if fits and graph.follows_data:
            traced = referee.traced.graph.copy()
            fits = self.connection.edited(traced)
            graph = traced if fits else graph
        if not (fits or is_first):
            return None
        replay = Replay(self.plan, graph, run, referee.weights)
        self.forward.compare(replay, keras, own=not run.draws)
        return replay

    def _whole_call(self, run: Pass, referee: Referee) -> None:
        """Compare the real model's outputs with Keras's, and failing that with those of its trace."""
        connection, pairing, is_own = self.connection, self.connection.pairing, not run.draws
        is_faulty, real = bool(self.forward.causes), referee.predict()

        @cache
        def traced() -> tuple[Graph, bool]:
            graph = referee.traced.graph.copy()
            return graph, connection.edited(graph)

        # The real call draws other random numbers than Keras did. Only the trace can be given Keras's.
        is_random, agrees = bool(pairing.borrowed), False
        if pairing.has_every_output(run) and (not is_random or (self.plan.fits(run) and traced()[1])):
            outputs, graph = None if is_random else real, lambda: traced()[0]
            distance = free_run.against_keras(
                self.plan, run, outputs, graph, connection.feed, referee.weights, careful=not is_faulty
            )
            self.error, agrees = max(self.error or 0.0, distance.error) if is_own else self.error, distance.agrees
            if not agrees:
                self._apart = self._apart or ("your data" if is_own else f"the {run.name}", distance)
        if self._unreal or (agrees and not is_random):
            return
        if not (distance := referee.gap_to_trace(real, self.plan.epsilon)).agrees:
            self._unreal = [real_run.outputs(referee, self.first, distance, self.plan.epsilon)]

    def _gradients(self, replay: Replay, referee: Referee) -> None:
        probe, anchors, outline = replay.run, self.plan.anchors, self.connection.outline
        seeds = {}
        for ours, theirs in self.plan.pairing.outputs.items():
            output, value = probe.tensors[probe.outputs[ours]], replay.graph.outputs[theirs]
            if value in anchors and output.dtype.kind == "f":
                seeds[theirs] = anchors[value].arrangement.to_torch(seeded.cotangent(output.shape, probe.seed, ours))
        cotangents = {replay.graph.outputs[theirs]: seed for theirs, seed in seeds.items()}
        # Where Keras's mask reaches the end, its loss leaves the padding out, and the probe's gradient does not.
        is_masked = any(s.settings.get("masked") and probe.tensors[s.outputs[0]].ndim > 2 for s in probe.steps[-2:])
        self._causes += gradients.frozen(replay, outline, self.connection.model)
        found = list(gradients.causes(replay, outline, lambda _: cotangents, self.forward.faulty_steps))
        if found and real_gradients.equal_keras(referee, replay, seeds):
            found = []
        for cause in found:
            (self.notes if cause.rule == "padding-index" and is_masked else self._causes).append(cause)
        causes, remarks = real_gradients.compare(referee, replay, seeds)
        self._causes += [cause for cause in causes if cause.rule != "real-call" or not self._unreal]
        self.notes += remarks
