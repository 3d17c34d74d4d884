"""Compare the probes and the user's data in evaluation mode, one pass at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from parity.checks import free_run
from parity.checks.connect import Connection, Keras, inputs_of, weights_of
from parity.checks.evidence import Evidence
from parity.checks.floor import Distance
from parity.checks.forward import Forward
from parity.checks.replay import Plan, Replay
from parity.errors import CannotCheck
from parity.recording import seeded
from parity.recording.data import Array, Pass
from parity.report.data import Weights
from parity.rules import gradients, notes, structure, weights
from parity.rules.fault import Cause


class Passes:
    def __init__(self, connection: Connection, first: Pass) -> None:
        self.connection, outline = connection, connection.outline
        # PyTorch's half precision counts only beside Keras's. Alone it is a finding, and must not raise the floor.
        both = {outline.precision, connection.model.precision}
        precision = "bfloat16" if "bfloat16" in both and outline.precision.endswith("16") else outline.precision
        self.plan = Plan(connection.pairing, first, outline, precision)
        self.forward = Forward(self.plan, first, outline, connection.model)
        self.evidence = Evidence()
        self.notes = [*notes.interface(connection, first), *notes.counts(connection, first)]
        self.error: float | None = None  # of the outputs, on the user's weights and data
        self._causes: list[Cause] = []
        self._apart: tuple[str, Distance] | None = None  # the first whole call that disagrees
        self._has_no_numbers = False

    @property
    def causes(self) -> list[Cause]:
        found = self.forward.causes
        if self._apart and not found:
            message = f"no single step differs, but the outputs of a whole call do, on {self._apart[0]}"
            fix = "look for code that depends on the values or the batch size"
            found = [Cause("end-to-end", len(self.plan.steps) - 1, None, message, fix, measured=str(self._apart[1]))]
        return [*found, *self._causes]

    def weakness(self) -> str | None:
        """Why agreement would prove nothing."""
        if self._has_no_numbers:
            return "Keras's outputs on these inputs are NaN or infinite, which proves nothing"
        if not any(self.connection.pairing.map.by_weight.values()):
            return "the models have no weights in common, so there is nothing to prove equal"
        if self.evidence.is_constant:
            return "the output does not change with the inputs on any probe, so agreement proves nothing"
        if self.forward.is_whole and (layer := self.forward.unproven()):
            return (
                f"the layer {layer!r} could not be judged: its values are not finite, or rounding changes them too much"
            )
        return None

    def probe(self, probe: Pass) -> None:
        self.evidence.add(probe)
        keras, is_first = weights_of(probe, self.connection.recording), probe.steps is self.plan.steps
        replay = self._compare(probe, keras, self.connection.in_torch(keras), whole_call=is_first)
        if replay and is_first:
            self._gradients(replay)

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
        torch = model.own if whose != "keras" and is_alike else connection.in_torch(keras)
        for run in connection.recording.runs(converted):
            outputs = [run.tensors[tensor] for tensor in run.outputs]
            self._has_no_numbers |= any(np.isnan(output).any() or np.isinf(output).all() for output in outputs)
            self._compare(run, keras, torch, whole_call=True)
            self.notes += notes.design(self.plan, run) if self.plan.fits(run) else ()
        self._causes += wrong
        self.error = None if wrong else self.error  # then it was measured on Keras's weights

    def _compare(self, run: Pass, keras: Keras, torch: Callable[[str], Array], *, whole_call: bool) -> Replay | None:
        """Replay a pass if both sides took their usual branches, and compare a real call end to end."""
        connection, pairing, is_own = self.connection, self.connection.pairing, not run.draws
        fits, call, replay = self.plan.fits(run), None, None
        if whole_call or pairing.graph.follows_data or not fits:
            call = connection.model.call(inputs_of(run), connection.feed, torch)
            fits &= connection.edited(call.graph)
        if fits or run.steps is self.plan.steps:
            graph = call.graph if call and fits and pairing.graph.follows_data else pairing.graph
            replay = Replay(self.plan, graph, run, torch)
            self.forward.compare(replay, keras, own=is_own)
        is_faulty = bool(self.forward.causes)
        if call and pairing.has_every_output(run) and (fits or not pairing.borrowed) and (is_own or not is_faulty):
            outputs = None if pairing.borrowed else call.outputs  # the real call drew other random numbers
            distance = free_run.compare(
                self.plan, call.graph, connection.feed, outputs, run, torch, careful=not is_faulty
            )
            self.error = max(self.error or 0.0, distance.error) if is_own else self.error
            if not distance.agrees:
                self._apart = self._apart or ("your data" if is_own else f"the {run.name}", distance)
        return replay

    def _gradients(self, replay: Replay) -> None:
        probe, anchors, outline = replay.run, self.plan.anchors, self.connection.outline
        cotangents = {}
        for ours, theirs in self.plan.pairing.outputs.items():
            output, value = probe.tensors[probe.outputs[ours]], replay.graph.outputs[theirs]
            if value in anchors and output.dtype.kind == "f":
                cotangents[value] = anchors[value].arrangement.to_torch(
                    seeded.cotangent(output.shape, probe.seed, ours)
                )
        # Where Keras's mask reaches the end, its loss leaves the padding out, and the probe's gradient does not.
        is_masked = any(s.settings.get("masked") and probe.tensors[s.outputs[0]].ndim > 2 for s in probe.steps[-2:])
        self._causes += gradients.frozen(replay, outline, self.connection.model)
        for cause in gradients.causes(replay, outline, lambda _: cotangents, self.forward.faulty_steps):
            (self.notes if cause.rule == "padding-index" and is_masked else self._causes).append(cause)
