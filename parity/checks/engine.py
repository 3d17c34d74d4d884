"""One check, from a recording and a PyTorch model to a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.checks import free_run, summary, training
from parity.checks.connect import Connection, Keras, connect, inputs_of, weights_of
from parity.checks.evidence import Evidence
from parity.checks.floor import LIMIT, Distance
from parity.checks.forward import Forward
from parity.checks.options import Options
from parity.checks.replay import Plan, Replay
from parity.errors import CannotCheck
from parity.recording import seeded
from parity.recording.data import Array, Pass, Recording
from parity.report.data import Curves, Finding, Report
from parity.rules import gradients, notes, weights
from parity.rules.fault import Cause
from parity.torch_side.evaluate import CannotRun
from parity.torch_side.model import TorchModel, judging

__all__ = ["Options", "Outcome", "compare"]

_WHOSE = {"keras": "Keras's weights", "torch": "PyTorch's weights", "own": "each side's own weights"}


@dataclass
class Outcome:
    report: Report
    connection: Connection

    def torch_state(self) -> dict[str, Any]:
        """PyTorch's whole state dict, holding Keras's weights."""
        return self.connection.model.state_with(self.connection.in_torch(self.connection.recording.weight))

    def keras_weights(self) -> list[Array]:
        return self.connection.in_keras()


def compare(
    recording: Recording, torch_model: Any, options: Options, progress: Callable[[str], None] = lambda _: None
) -> Outcome:
    model = TorchModel(torch_model)
    with judging(model, recording.outline.seed):
        try:
            return _Check(recording, options, progress).run(model)
        except CannotRun as error:
            raise CannotCheck(f"the PyTorch model could not be run again in parts: {error}") from error


class _Check:
    def __init__(self, recording: Recording, options: Options, progress: Callable[[str], None]) -> None:
        self._recording, self._outline, self._options, self._progress = recording, recording.outline, options, progress
        self._causes: list[Cause] = []
        self._notes: list[Cause] = []
        self._free_runs: list[tuple[str, Distance]] = []
        self._evidence = Evidence()
        self._doubt: str | None = None  # why agreement would prove nothing

    def run(self, model: TorchModel) -> Outcome:
        probes = self._recording.probes()
        self._first_probe(next(probes), model)
        for probe in probes:
            self._probe(probe)
            del probe  # so that only one pass is in memory
        converted = self._connection.in_keras() if self._options.weights == "torch" else None
        keras: Keras = self._recording.weight if converted is None else converted.__getitem__
        self._own_data(keras, converted)
        trained = self._training(keras, converted)
        return Outcome(self._report(*trained), self._connection)

    def _first_probe(self, probe: Pass, model: TorchModel) -> None:
        self._progress("pairing")
        self._connection = connection = connect(self._recording, model, probe, self._options)
        precision = min(
            self._outline.precision, connection.model.precision, key=lambda name: (not name.endswith("16"), name)
        )
        self._plan = Plan(
            connection.pairing, probe, self._outline, precision if self._outline.precision.endswith("16") else "float32"
        )
        self._forward = Forward(self._plan, probe, self._outline, connection.model)
        self._notes += [*notes.interface(connection, probe), *notes.counts(connection, probe)]
        replay = self._probe(probe, real_call=True)
        assert replay is not None
        self._progress("gradients")
        self._causes += gradients.frozen(replay, self._outline, connection.model)
        cotangents = {
            value: self._plan.anchors[value].arrangement.to_torch(seeded.cotangent(tensor.shape, probe.seed, ours))
            for ours, theirs in connection.pairing.outputs.items()
            if (value := replay.graph.outputs[theirs]) in self._plan.anchors
            and (tensor := probe.tensors[probe.outputs[ours]]).dtype.kind == "f"
        }
        # Where Keras's mask reaches the end, its loss leaves the padding out, and the probe's gradient does not.
        is_masked = any(
            step.settings.get("masked") and probe.tensors[step.outputs[0]].ndim > 2 for step in probe.steps[-2:]
        )
        for cause in gradients.causes(replay, self._outline, lambda _: cotangents, self._forward.faulty_steps):
            (self._notes if cause.rule == "padding-index" and is_masked else self._causes).append(cause)

    def _probe(self, probe: Pass, *, real_call: bool = False) -> Replay | None:
        self._evidence.add(probe)
        keras = weights_of(probe, self._recording)
        return self._pass(probe, keras, self._connection.in_torch(keras), real_call=real_call)

    def _pass(
        self, run: Pass, keras: Keras, torch: Callable[[str], Array], *, real_call: bool, own: bool = False
    ) -> Replay | None:
        """Replay a pass if both sides took their usual branches, and compare a real call end to end."""
        self._progress(run.name if not own else "your data")
        connection, graph, replay = self._connection, self._connection.pairing.graph, None
        fits, call = self._plan.fits(run), None
        if real_call or graph.follows_data or not fits:
            call = connection.model.call(inputs_of(run), connection.feed, torch)
            fits &= connection.edited(call.graph)
            graph = call.graph if graph.follows_data else graph
        if fits or run.steps is self._plan.steps:
            replay = Replay(self._plan, graph if fits else connection.pairing.graph, run, torch)
            self._forward.compare(replay, keras, own=own)
        draws = bool(connection.pairing.borrowed)
        is_comparable = len(connection.pairing.outputs) == len(run.outputs) and all(
            connection.pairing.graph.outputs[i] in self._plan.anchors for i in connection.pairing.outputs.values()
        )
        if call and is_comparable and (fits or not draws) and (own or not self._forward.causes):
            careful = not self._forward.causes
            distance = free_run.compare(
                self._plan, call.graph, connection.feed, None if draws else call.outputs, run, torch, careful=careful
            )
            self._free_runs.append((run.name if run.draws else "your data", distance))
        return replay

    def _own_data(self, keras: Keras, converted: Sequence[Array] | None) -> None:
        connection, whose = self._connection, self._options.weights
        for index, weight in enumerate(self._outline.weights):
            if not np.isfinite(keras(index)).all():
                raise CannotCheck(
                    f"the weight {weight.path} holds NaN or infinite values, and equal NaNs prove nothing"
                )
        wrong = list(weights.causes(connection)) if whose == "own" else []
        copied = connection.in_torch(keras)
        # Where the weights or the structure differ, the steps are still compared on equal weights.
        is_own = (
            whose != "keras"
            and not wrong
            and not [p for p in connection.pairing.problems if p.rule not in ("folded-bias", "constant-weight")]
        )
        for run in self._recording.runs(converted):
            if any(
                np.isnan(output).any() or not np.isfinite(output).any()
                for output in (run.tensors[t] for t in run.outputs)
            ):
                self._doubt = "Keras's outputs on these inputs are NaN or infinite, which proves nothing"
            self._pass(run, keras, connection.model.own if is_own else copied, real_call=True, own=True)
            self._notes += notes.design(self._plan, run) if self._plan.fits(run) else ()
        if wrong:
            self._free_runs.clear()  # they ran on Keras's weights
        self._causes += wrong

    def _training(
        self, keras: Keras, converted: Sequence[Array] | None
    ) -> tuple[list[Finding], list[Finding], Curves | None]:
        options = self._options
        if options.torch_loss is None and options.torch_optimizer is None:
            self._notes += notes.training_settings(self._plan)
            return [], [], None
        if not self._forward.is_whole:
            self._notes.append(
                Cause("not-compared", None, None, "training was not compared, because the layers differ")
            )
            return [], [], None
        self._progress("training")
        recorded = self._recording.training(converted)
        if recorded is None or options.torch_loss is None or options.torch_optimizer is None:
            raise CannotCheck("the training check needs all of targets, torch_loss and torch_optimizer")
        known = [*self._forward.causes, *self._causes]
        result = training.compare(self._connection, self._plan, recorded, keras, options, known)
        found, noted = (
            summary.findings(c, recorded.forward.steps, self._connection) for c in (result.causes, result.notes)
        )
        return found, noted, result.curves

    def _weakness(self) -> str | None:
        if not any(self._connection.pairing.map.has_weight(index) for index in range(len(self._outline.weights))):
            return "the models have no weights in common, so there is nothing to prove equal"
        if self._evidence.is_constant:
            return "the output does not change with the inputs on any probe, so agreement proves nothing"
        if layer := self._forward.unproven():
            return (
                f"the layer {layer!r} could not be judged: its values are not finite, or rounding alone changes them"
                " too much"
            )
        return self._doubt

    def _report(self, trained: list[Finding], training_notes: list[Finding], curves: Curves | None) -> Report:
        connection, options, steps = self._connection, self._options, self._plan.steps
        causes = [*self._forward.causes, *self._causes]
        name, apart = next(((n, d) for n, d in self._free_runs if not d.agrees), ("", None))
        if apart and not self._forward.causes:
            message = (
                f"no single step differs, but the outputs of a whole call do, on {name}: the model may take other"
                " branches there"
            )
            causes.append(
                Cause(
                    "end-to-end",
                    len(steps) - 1,
                    None,
                    message,
                    "look for code that depends on the values or the batch size",
                    measured=str(apart),
                )
            )
        counts = summary.parameters(connection)
        if options.parameters not in (None, counts["keras"].total):
            message = (
                f"PARAMETERS is pinned at {options.parameters:,}, but the Keras model has {counts['keras'].total:,}"
            )
            causes.append(
                Cause(
                    "parameter-count",
                    None,
                    None,
                    message,
                    "correct the model or PARAMETERS",
                    False,
                    counts["keras"].total,
                    options.parameters,
                )
            )
        found = summary.findings(causes, steps, connection)
        found += [f for f in trained if (f.rule, f.keras_layer) not in {(g.rule, g.keras_layer) for g in found}]
        standing, waived, stale = summary.waive(found, options.ignore)
        if not standing and (weakness := self._weakness()) and (self._forward.is_whole or self._doubt):
            raise CannotCheck(weakness)
        if not standing and self._forward.causes:
            self._notes.append(
                Cause(
                    "not-compared",
                    None,
                    None,
                    "the waived steps, the gradients that pass through them, and whole calls were not compared",
                )
            )
        rows = (
            f"{self._outline.rows:,}"
            f" {'made-up ' if self._outline.made_up_inputs else ''}row{'s' * (self._outline.rows != 1)}"
        )
        stages = (
            "outputs and gradients" if curves is None else f"outputs, gradients and {len(curves.keras)} training steps"
        )
        return Report(
            name=options.name or self._outline.name,
            verdict="mismatch" if standing else "match",
            weights=options.weights,
            evidence=f"{_WHOSE[options.weights]} on {rows}, and {self._evidence.probes} seeded probes: {stages}",
            parameters=counts,
            findings=tuple(standing),
            notes=(*summary.findings([*self._forward.notes, *self._notes], steps, connection), *training_notes, *stale),
            waived=tuple(waived),
            layers=tuple(
                summary.layers(connection, self._forward, {f.keras_layer: f.torch_module for f in reversed(standing)})
            ),
            error=max((distance.error for name, distance in self._free_runs if name == "your data"), default=None),
            multiple=max(self._forward.multiples.values(), default=None),
            limit=LIMIT,
            training=curves,
        )
