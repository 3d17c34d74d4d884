"""Judge two models that cannot be paired, each on its own weights, by their outputs on the user's rows alone.

There are no probes, since the weights of a probe cannot be put into PyTorch. The report says so.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.checks import findings, table
from parity.checks.options import Options
from parity.checks.waivers import Waivers
from parity.errors import CannotCheck, CannotPair
from parity.layers.stepped import SteppedPass
from parity.matching.feeds import feeds
from parity.matching.outputs import output_layouts
from parity.measure.floor import LIMIT, Distance, Rounding, epsilon_of, judge
from parity.measure.whole_call import OTHER_SHAPES
from parity.recording.data import Array, Outline, Pass, Recording
from parity.report.report import Report
from parity.report.wording import WHOSE
from parity.rules import notes
from parity.rules.draft import Draft
from parity.torch_side import untraced
from parity.torch_side.feeding import Feed
from parity.torch_side.model import TorchModel


def is_enough(options: Options) -> bool:
    """Whether outputs alone can answer what was asked. Nothing else can be compared or waived without a pairing."""
    asks_more = options.torch_loss or options.torch_optimizer or options.torch_logits or options.parameters is not None
    return options.weights == "own" and not asks_more


def compare(recording: Recording, model: TorchModel, options: Options, obstacle: CannotPair) -> Report:
    outline, runs = recording.outline, recording.runs()
    first = SteppedPass.of(next(runs))
    _require_evidence(first, obstacle)
    distance, feed = _best_feed(first, outline, model)
    distances = [distance, *(_distance(run, outline, model, feed) for run in runs)]
    worst = max(distances, key=lambda each: each.multiple)
    if worst.agrees and not all(each.conclusive for each in distances):
        raise CannotCheck(f"{obstacle.cause}; and rounding changes the outputs too much to judge them end to end")
    message = f"the outputs differ on your data, and the place is not known: {obstacle.cause}"
    advice = "check the parts of the model one by one, and that every weight was copied"
    measured = str(worst) if math.isfinite(worst.multiple) else "an output has another shape, or is not finite"
    found = [] if worst.agrees else [Draft("end-to-end", message, advice, measured=measured)]
    limit = notes.not_compared(f"single layers, gradients, and any other weights or inputs, because {obstacle.cause}")
    stale = findings.waive([], Waivers(options.ignore))[2]
    return Report(
        name=options.name or outline.name,
        verdict="mismatch" if found else "match",
        weights="own",
        evidence=f"{WHOSE['own']} on {outline.rows_in_words}, and no probes: outputs only, end to end",
        parameters=table.parameters(outline, model),
        findings=tuple(findings.finished(found, [], model)),
        notes=(*findings.finished([limit], [], model), *stale),
        error=max(each.error for each in distances) if math.isfinite(worst.error) else None,
        limit=LIMIT,
    )


def _require_evidence(run: SteppedPass, obstacle: CannotPair) -> None:
    """Outputs that are random, the same for every row or not numbers would agree or differ for no reason."""
    outputs = run.predicted or run.output_arrays
    is_random = any(step.kind == "Noise" or step.has_hidden_draws or "keep" in step.settings for step in run.steps)
    varies = all(output.ndim and (output != output[:1]).any() for output in outputs)
    if is_random or not varies or not all(np.isfinite(output).all() for output in outputs):
        raise CannotCheck(
            f"{obstacle.cause}; and Keras's outputs are random, not finite or the same for every row,"
            " so they prove nothing end to end"
        )


def _best_feed(run: SteppedPass, outline: Outline, model: TorchModel) -> tuple[Distance, Feed]:
    tried, errors = [], []
    for feed in feeds(run, outline, model):
        try:
            tried.append((_distance(run, outline, model, feed), feed))
        except CannotCheck as error:
            errors.append(error)
    if not tried:
        raise errors[0]
    return min(tried, key=lambda entry: entry[0].multiple)


def _distance(run: Pass, outline: Outline, model: TorchModel, feed: Feed) -> Distance:
    """The floor comes from the same call in float64, or is the least possible if the model cannot run so."""
    inputs = [run.tensors[tensor] for tensor in run.inputs]
    keras = run.predicted or [run.tensors[tensor] for tensor in run.outputs]
    with untraced.holding(model, model.own):  # a call may write to a buffer
        real, names = untraced.predict_by_name(model, inputs, feed)
    exact = untraced.predict_in_float64(model, inputs, feed) or real
    by_name = set(outline.output_names) <= set(names)
    positions = [names.index(name) for name in outline.output_names] if by_name else range(len(keras))
    if len(real) < len(keras):
        return OTHER_SHAPES
    rounding = Rounding(
        epsilon_of(outline.precision), length=max((n for w in outline.weights for n in w.shape), default=1)
    )
    distances = [
        min(_in_each_layout(expected, real[at], exact[at], feed, rounding), key=lambda d: d.multiple)
        for expected, at in zip(keras, positions, strict=True)
    ]
    return replace(max(distances, key=lambda d: d.multiple), conclusive=all(d.conclusive for d in distances))


def _in_each_layout(keras: Array, real: Array, exact: Array, feed: Feed, rounding: Rounding) -> Iterator[Distance]:
    yield OTHER_SHAPES
    for layout in output_layouts(keras.shape, real.shape, may_move=bool(feed.moved) or keras.shape != real.shape):
        result = layout.to_keras(real)
        yield judge(keras, [layout.to_keras(exact)], result, rounding).over_whole_call()
