"""Turn causes and distances into a report: names, lines, waivers, counts and the table of layers."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from parity.checks.connect import Connection
from parity.checks.forward import Forward
from parity.checks.waivers import Waivers
from parity.recording.data import Step
from parity.report.data import Copy, Count, Finding, Layer
from parity.rules.fault import Cause
from parity.torch_side.graph import Place


def findings(causes: Iterable[Cause], steps: Sequence[Step], connection: Connection) -> list[Finding]:
    """In data-flow order, with those of the loss and the optimizer last."""
    ordered = sorted(_reordered(list(causes), steps), key=lambda cause: math.inf if cause.step is None else cause.step)
    return list({_identity(finding): finding for finding in (_finding(c, steps, connection) for c in ordered)}.values())


def _identity(finding: Finding) -> tuple[object, ...]:
    return finding.rule, finding.keras_layer, finding.torch_module, finding.message


def _reordered(causes: list[Cause], steps: Sequence[Step]) -> Iterator[Cause]:
    """An activation that is missing on one side of a layer and extra on the other is in the wrong place."""
    moved = sorted(
        (c for c in causes if c.rule in ("missing-activation", "extra-activation") and c.step is not None),
        key=lambda c: c.step or 0,
    )
    for first, second in itertools.pairwise(moved):
        between = [step for step in steps[(first.step or 0) + 1 : (second.step or 0) + 1] if step.weights]
        swapped = (str(first.keras_value), str(first.torch_value)) == (str(second.torch_value), str(second.keras_value))
        if swapped and len(between) == 1 and "Normalization" in between[0].kind and first in causes:
            name = first.keras_value if first.rule == "missing-activation" else first.torch_value
            orders = [f"{name}, then the norm", f"the norm, then {name}"][
                :: 1 if first.rule == "missing-activation" else -1
            ]
            message = f"the layers are in another order: Keras applies {orders[0]}, and PyTorch {orders[1]}"
            causes = [cause for cause in causes if cause not in (first, second)]
            yield replace(
                first,
                rule="layer-order",
                message=message,
                fix=f"apply {orders[0]}",
                keras_value=orders[0],
                torch_value=orders[1],
            )
    yield from causes


def _finding(cause: Cause, steps: Sequence[Step], connection: Connection) -> Finding:
    place = connection.model.locate(cause.place) if cause.place else Place()
    layer = cause.layer if cause.step is None else steps[cause.step].layer
    in_root = type(connection.model.module).__name__ if cause.place and layer else None
    return Finding(
        rule=cause.rule,
        keras_layer=layer,
        torch_module=place.module or in_root,
        message=cause.message,
        fix=cause.fix,
        verified=cause.verified,
        keras_value=None if cause.keras_value is None else str(cause.keras_value),
        torch_value=None if cause.torch_value is None else str(cause.torch_value),
        measured=cause.measured,
        file=place.file,
        line=place.line,
    )


def waive(found: list[Finding], waivers: Waivers) -> tuple[list[Finding], list[Finding], list[Finding]]:
    """The findings that stand, those that are waived, and a note for each waiver that matches nothing."""
    waived = [finding for finding in found if waivers.matching(finding.rule, finding.keras_layer)]
    used = {entry for finding in waived for entry in waivers.matching(finding.rule, finding.keras_layer)}
    stale = [entry for entry in waivers.entries if entry not in used]
    notes = [
        Finding("unused-waiver", None, None, f"the waiver {waiver!r} matches no finding", "remove it")
        for waiver in stale
    ]
    return [finding for finding in found if finding not in waived], waived, notes


def _count(items: Iterable[tuple[int, bool]]) -> Count:
    items = list(items)
    return Count(
        sum(size for size, trainable in items if trainable), sum(size for size, trainable in items if not trainable)
    )


def parameters(connection: Connection) -> dict[str, Count]:
    """A PyTorch buffer counts where it holds a Keras weight, as running statistics do."""
    tensors, weights = connection.model.tensors.items(), connection.pairing.map
    return {
        "keras": _count((math.prod(weight.shape), weight.trainable) for weight in connection.outline.weights),
        "torch": _count(
            (math.prod(i.shape), i.trainable) for name, i in tensors if i.is_parameter or weights.has_tensor(name)
        ),
    }


def layers(connection: Connection, forward: Forward, failing: Mapping[str | None, str | None]) -> Iterator[Layer]:
    """`failing` has the layers with findings, and the module that each finding names."""
    plan, pairing, tensors = forward.plan, connection.pairing, connection.model.tensors
    steps: dict[str, list[int]] = {}
    for index, step in enumerate(plan.steps):
        steps.setdefault(step.layer, []).append(index)
    modules = {
        anchor.tensor: op.place.module
        for value, anchor in reversed(pairing.anchors.items())
        if (op := pairing.graph.producer(value)) and op.name != "port"
    }
    owned: dict[str, list[int]] = {}
    for index, weight in enumerate(connection.outline.weights):
        owned.setdefault(weight.layer, []).append(index)
    for layer, indices in steps.items():
        first, weights = plan.steps[indices[0]], [connection.outline.weights[index] for index in owned.get(layer, ())]
        links = [
            k
            for index in owned.get(layer, ())
            for k in pairing.map.by_weight.get(index, ())
            if k.slot.tensor in tensors
        ]
        sites = [site for index in indices if index in pairing.bindings for site in pairing.bindings[index].sites]
        pieces = {
            (k.slot.tensor, k.start): (k.slot.size, tensors[k.slot.tensor].trainable) for k in links if k.sign > 0
        }
        unpaired = {name for site in sites for name in site.tensors if not pairing.map.has_tensor(name)}
        pieces |= {
            (name, 0): (math.prod(tensors[name].shape), tensors[name].trainable)
            for name in unpaired
            if tensors[name].is_parameter
        }
        names = [pairing.graph.ops[site.op].place.module for site in sites] or [
            modules.get(t, "") for t in first.outputs
        ]
        yield Layer(
            keras_layer=layer,
            kind="Attention"
            if "heads" in first.settings
            else next((plan.steps[i].settings["class"] for i in indices if plan.steps[i].kind == "Custom"), first.kind),
            torch_module=", ".join(dict.fromkeys(filter(None, names)))
            or (type(connection.model.module).__name__ if sites else failing.get(layer)),
            keras_parameters=_count((math.prod(weight.shape), weight.trainable) for weight in weights),
            torch_parameters=_count(pieces.values()),
            mapping=tuple(Copy(connection.outline.weights[k.weight].name, k.slot.tensor, k.how) for k in links),
            error=max((forward.errors[index] for index in indices if index in forward.errors), default=None),
            multiple=max((forward.multiples[index] for index in indices if index in forward.multiples), default=None),
            ok=layer not in failing,
        )
    for problem in pairing.problems:
        if problem.rule == "extra-layer" and problem.site:
            op, extra = pairing.graph.ops[problem.site.op], (tensors[name] for name in problem.facts["tensors"])
            yield Layer(
                None,
                op.name,
                op.place.module,
                Count(),
                _count((math.prod(i.shape), i.trainable) for i in extra),
                ok=False,
            )
