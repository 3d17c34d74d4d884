"""One check, from a recording and a PyTorch model to a report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from parity.checks import copying, summary, training
from parity.checks.connect import Connection, Keras, connected
from parity.checks.floor import LIMIT
from parity.checks.options import Options
from parity.checks.passes import Passes
from parity.checks.waivers import Waivers
from parity.errors import CannotCheck
from parity.recording.data import Array, Pass, Recording
from parity.report.data import Finding, Report
from parity.report.wording import WHOSE
from parity.rules import notes
from parity.rules.fault import Cause
from parity.torch_side.evaluate import CannotRun
from parity.torch_side.judging import judging
from parity.torch_side.model import TorchModel

__all__ = ["Options", "Outcome", "compare"]


@dataclass
class Outcome:
    report: Report
    connection: Connection
    steps: Pass  # the pairing probe, without its values

    def torch_state(self) -> dict[str, Any]:
        """PyTorch's whole state dict, holding Keras's weights."""
        copying.require_whole(self.connection, self.steps, harmless=("extra-bias", "extra-scale"))
        return self.connection.model.state_with(self.connection.in_torch(self.connection.recording.weight))

    def keras_weights(self) -> list[Array]:
        copying.require_whole(self.connection, self.steps, harmless=("extra-bias", "extra-scale"))
        return copying.in_keras(self.connection)


def compare(
    recording: Recording, torch_model: Any, options: Options, progress: Callable[[str], None] = lambda _: None
) -> Outcome:
    model = TorchModel(torch_model)
    with judging(model.module):
        try:
            return _check(recording, model, options, progress)
        except CannotRun as error:
            raise CannotCheck(f"the PyTorch model could not be run again in parts: {error}") from error


def _check(recording: Recording, model: TorchModel, options: Options, progress: Callable[[str], None]) -> Outcome:
    progress("pairing")
    connection, probes = connected(recording, model, options)
    probe: Pass | None = next(probes)
    assert probe is not None
    passes = Passes(connection, probe, Waivers(options.ignore))
    while probe is not None:
        progress(probe.name)
        passes.probe(probe)
        del probe  # so that only one pass is in memory
        probe = next(probes, None)

    progress("your data")
    converted = connection.in_keras() if options.weights == "torch" else None
    keras: Keras = recording.weight if converted is None else converted.__getitem__
    passes.own_data(options.weights, keras, converted)

    if options.torch_loss is None and options.torch_optimizer is None:
        trained = training.Result(passes.plan.steps, notes=list(notes.training_settings(passes.plan)))
    elif not passes.forward.is_whole and passes.waivers.standing(passes.causes, passes.plan.steps):
        trained = training.Result(passes.plan.steps, notes=[notes.not_compared("training, because the layers differ")])
    else:
        progress("training")
        trained = training.compare(
            connection, passes.plan, recording.training(converted), keras, options, passes.causes
        )
    return Outcome(_report(passes, trained, options), connection, passes.first)


def _report(passes: Passes, trained: training.Result, options: Options) -> Report:
    connection, steps, counts = passes.connection, passes.plan.steps, summary.parameters(passes.connection)
    found = summary.findings(
        [*passes.causes, *_pinned_count(options.parameters, counts["keras"].total)], steps, connection
    )
    named = {(finding.rule, finding.keras_layer) for finding in found}
    found += [
        f for f in summary.findings(trained.causes, trained.steps, connection) if (f.rule, f.keras_layer) not in named
    ]
    if not summary.waive(found, passes.waivers)[0]:
        if weakness := passes.weakness() or trained.weakness:
            raise CannotCheck(weakness)
        found += _hidden([*passes.forward.hidden(), *trained.hidden], passes.waivers)
    standing, waived, stale = summary.waive(found, passes.waivers)
    noted = [*passes.forward.notes, *passes.notes]
    if not standing and passes.forward.causes:
        noted.append(
            notes.not_compared(
                "the waived steps and the gradients that pass through them; a whole call was held only to its own trace"
            )
        )
    elif connection.pairing.borrowed:
        noted.append(notes.not_compared("a real call with Keras's, as it is random; it was held only to its own trace"))
    remarks = summary.findings(noted, steps, connection) + summary.findings(trained.notes, trained.steps, connection)
    modules = {finding.keras_layer: finding.torch_module for finding in reversed(standing)}
    return Report(
        name=options.name or connection.outline.name,
        verdict="mismatch" if standing else "match",
        weights=options.weights,
        evidence=_evidence(passes, trained, options),
        parameters=counts,
        findings=tuple(standing),
        notes=(*remarks, *stale),
        waived=tuple(waived),
        layers=tuple(summary.layers(connection, passes.forward, modules)),
        error=passes.error,
        multiple=max(passes.forward.multiples.values(), default=None),
        limit=LIMIT,
        training=trained.curves,
    )


def _hidden(layers: list[str], waivers: Waivers) -> Iterator[Finding]:
    """A waiver excuses only what it names, so a layer that it leaves uncompared needs a waiver of its own."""
    for layer in dict.fromkeys(layers):
        message = f"the layer {layer!r} cannot be compared apart from a waived one"
        if not waivers.matching("not-compared", layer):
            raise CannotCheck(f"{message}: mend that finding, or also waive not-compared:{layer}")
        yield Finding("not-compared", layer, None, message)


def _pinned_count(pinned: int | None, count: int) -> Iterator[Cause]:
    if pinned not in (None, count):
        message = f"PARAMETERS is pinned at {pinned:,}, but the Keras model has {count:,}"
        yield Cause("parameter-count", None, None, message, "correct the model or PARAMETERS", False, count, pinned)


def _evidence(passes: Passes, trained: training.Result, options: Options) -> str:
    outline, curves = passes.connection.outline, trained.curves
    rows = f"{outline.rows:,} {'made-up ' * outline.made_up_inputs}{'row' if outline.rows == 1 else 'rows'}"
    stages = f"outputs, gradients and {len(curves.keras)} training steps" if curves else "outputs and gradients"
    return f"{WHOSE[options.weights]} on {rows}, and {passes.evidence.probes} seeded probes: {stages}"
