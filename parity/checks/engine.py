"""One check, from a recording and a PyTorch model to a report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from parity.checks import copying, end_to_end, findings, table, training
from parity.checks.inference import Inference
from parity.checks.options import Options
from parity.checks.training import Trained
from parity.checks.variations import Variations
from parity.checks.waivers import Waivers
from parity.errors import CannotCheck, CannotPair
from parity.layers.stepped import SteppedPass
from parity.matching.connect import Connection, connect
from parity.measure.floor import LIMIT
from parity.recording.data import Array, Recording
from parity.report.report import Report
from parity.report.wording import WHOSE
from parity.rules import notes
from parity.rules.draft import Draft
from parity.torch_side.evaluate import CannotRun
from parity.torch_side.judging import judging
from parity.torch_side.model import TorchModel
from parity.torch_side.state import attributes_kept


@dataclass(frozen=True)
class Outcome:
    """A report, and what is needed to convert the weights after a match."""

    report: Report
    paired: tuple[Connection, SteppedPass] | CannotPair  # with the probe that was paired, without its values
    drafted: Sequence[findings.Drafted] = ()  # what its findings and notes were made from

    def torch_state(self) -> dict[str, Any]:
        """PyTorch's whole state dict, holding Keras's weights."""
        connection = self._whole()
        return connection.model.state_with(connection.in_torch(connection.recording.weight))

    def keras_weights(self) -> list[Array]:
        return copying.in_keras(self._whole())

    def _whole(self) -> Connection:
        if isinstance(self.paired, CannotPair):
            raise self.paired
        copying.require_whole(*self.paired, is_waived=True)
        return self.paired[0]


def compare(
    recording: Recording, torch_model: Any, options: Options, progress: Callable[[str], None] = lambda _: None
) -> Outcome:
    model = TorchModel(torch_model, options.torch_inputs)
    with judging(model.module), attributes_kept(model.module):  # a replay may draw from a generator of the model's
        try:
            return _check(recording, model, options, progress)
        except CannotPair as obstacle:
            if model.is_lazy or not end_to_end.is_enough(options):
                raise
            return Outcome(end_to_end.compare(recording, model, options, obstacle), obstacle)
        except CannotRun as error:
            raise CannotCheck(f"the PyTorch model could not be run again in parts: {error}") from error


def _check(recording: Recording, model: TorchModel, options: Options, progress: Callable[[str], None]) -> Outcome:
    progress("pairing")
    connection, probes = connect(recording, model, options.weights, options.mapping or {}, logits=options.torch_logits)
    probe: SteppedPass | None = next(probes)
    assert probe is not None
    inference = Inference(connection, probe, Waivers(options.ignore))
    varied = Variations(inference, probe, options.mapping or {})
    probes = chain(probes, inference.aimed_probes())  # these are chosen once the others have been compared
    while probe is not None:
        progress(probe.name)
        (varied.add if probe.varies not in (None, "constants") else inference.probe)(probe)
        del probe  # so that only one pass is in memory
        probe = next(probes, None)
    varied.compare()

    progress("your data")
    converted = connection.in_keras() if options.weights == "torch" else None
    keras = recording.weight if converted is None else converted.__getitem__
    inference.own_data(options.weights, keras, converted)
    inference.hold_late_fixes()
    varied.hold_fixes()

    if options.torch_loss is None and options.torch_optimizer is None:
        trained = Trained(inference.plan.steps, notes=list(notes.training_settings(inference.plan)))
    elif not inference.steps.structure.is_whole and inference.steps.waivers.standing(inference.drafts):
        trained = Trained(inference.plan.steps, notes=[notes.not_compared("training, because the layers differ")])
    else:
        progress("training")
        trained = training.compare(inference, recording.training(converted), keras, options)
    drafted = [
        findings.Drafted([*inference.drafts, *inference.notes], inference.plan),
        findings.Drafted([*trained.drafts, *trained.notes], trained.plan or inference.plan),
    ]
    return Outcome(_report(inference, trained, options), (connection, inference.plan.run), drafted)


def _report(inference: Inference, trained: Trained, options: Options) -> Report:
    connection, steps, waivers = inference.connection, inference.plan.steps, inference.steps.waivers
    model = connection.model
    counts = table.parameters(connection.outline, model, connection.pairing.map)
    found = findings.finished([*inference.drafts, *_pinned_count(options, counts["keras"].total)], steps, model)
    named = {(finding.rule, finding.keras_layer) for finding in found}
    said = {(finding.torch_module, finding.message) for finding in found}
    later = findings.finished(trained.drafts, trained.steps, model)
    found += [f for f in later if (f.rule, f.keras_layer) not in named and (f.torch_module, f.message) not in said]
    remarks = list(inference.notes)
    if not findings.waive(found, waivers)[0]:
        if weakness := inference.weakness() or trained.weakness:
            raise CannotCheck(weakness)
        found += findings.of_hidden_layers([*inference.steps.hidden(), *trained.hidden], waivers)
        found += findings.of_unseen_caps(findings.finished(inference.unseen_caps, steps, model), waivers)
        remarks += _limits_of_match(inference)
    standing, waived, stale = findings.waive(found, waivers)
    failing = {finding.keras_layer: finding.torch_module for finding in reversed(standing)}
    return Report(
        name=options.name or connection.outline.name,
        verdict="mismatch" if standing else "match",
        weights=options.weights,
        evidence=_evidence(inference, trained, options),
        parameters=counts,
        findings=tuple(standing),
        notes=(
            *findings.finished(remarks, steps, model),
            *findings.finished(trained.notes, trained.steps, model),
            *stale,
        ),
        waived=tuple(waived),
        layers=tuple(table.layers(connection, inference.steps, failing)),
        error=inference.error,
        multiple=max((distance.multiple for distance in inference.steps.worst.values()), default=None),
        limit=LIMIT,
        training=trained.curves,
    )


def _pinned_count(options: Options, count: int) -> Iterator[Draft]:
    if options.parameters not in (None, count):
        message = f"PARAMETERS is pinned at {options.parameters:,}, but the Keras model has {count:,}"
        yield Draft("parameter-count", message, "correct the model or PARAMETERS", count, options.parameters)


def _limits_of_match(inference: Inference) -> Iterator[Draft]:
    """Notes for a match in which the real model was compared only with its own trace, and not with Keras."""
    if inference.steps.open_drafts:
        yield notes.not_compared(
            "the waived steps and the gradients that pass through them; a real call was held only to its own trace"
        )
    elif inference.steps.drafts:
        yield notes.not_compared(
            "a real call with Keras's; it was held to its own trace, which matches once the waived fixes are in it"
        )
    elif inference.steps.tables:
        yield notes.not_compared(
            "a real call with Keras's, as a computed table differs by its own rounding; it was held to its own trace,"
            " which matches on Keras's table"
        )
    elif inference.plan.pairing.borrowed:
        yield notes.not_compared(
            "the outputs of the real models, since they are random; each step was compared on Keras's draws"
        )


def _evidence(inference: Inference, trained: Trained, options: Options) -> str:
    outline, curves = inference.connection.outline, trained.curves
    stages = f"outputs, gradients and {len(curves.keras)} training steps" if curves else "outputs and gradients"
    return (
        f"{WHOSE[options.weights]} on {outline.rows_in_words}, and {inference.evidence.probes} seeded probes: {stages}"
    )
