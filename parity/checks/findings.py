"""Turn drafts into a report's findings: give them names and source lines, put them in order, and apply the waivers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from parity.checks.waivers import Waivers
from parity.errors import CannotCheck
from parity.layers.step import Step
from parity.measure.plan import Plan
from parity.program.edits import InTurn
from parity.report.data import Finding
from parity.rules.difference import tried_fixes
from parity.rules.draft import Draft, Tried
from parity.rules.order import merge_moved_activations
from parity.torch_side.model import TorchModel


@dataclass(frozen=True)
class Drafted:
    """The drafts of one stage of a check, and the plan whose steps and operations they refer to."""

    drafts: Sequence[Draft]
    plan: Plan

    def named(self, model: TorchModel) -> Iterator[tuple[Finding, Draft]]:
        """Each draft with the finding that it becomes. One that stands for two has both their fixes."""
        steps = self.plan.steps
        merged = merge_moved_activations(self.drafts, steps)
        kept = set(map(id, merged))
        parts = sorted((draft for draft in self.drafts if id(draft) not in kept), key=lambda draft: draft.step or 0)
        both = {pair[0].step: tried_fixes(pair) for pair in zip(parts[::2], parts[1::2], strict=False)}
        for draft in merged:
            fixes = both.get(draft.step, []) if draft.rule == "layer-order" else []
            yield _finding(draft, steps, model), replace(draft, fix=Tried(InTurn(tuple(fixes)))) if fixes[1:] else draft


def finished(drafts: Sequence[Draft], steps: Sequence[Step], model: TorchModel) -> list[Finding]:
    """The findings in data-flow order, with those of the loss and the optimizer last, and each only once."""
    ordered = sorted(merge_moved_activations(drafts, steps), key=lambda d: math.inf if d.step is None else d.step)
    findings = (_finding(draft, steps, model) for draft in ordered)
    return list({(f.rule, f.keras_layer, f.torch_module, f.message): f for f in findings}.values())


def _finding(draft: Draft, steps: Sequence[Step], model: TorchModel) -> Finding:
    layer = draft.layer if draft.step is None else steps[draft.step].layer
    op, root = draft.op, type(model.module).__name__ if layer else None
    span = model.source_of(op) if op else None
    return Finding(
        rule=draft.rule,
        keras_layer=layer,
        torch_module=(op.scope or root) if op else None,
        message=draft.message,
        fix=str(draft.fix),
        verified=draft.is_tried,
        keras_value=None if draft.keras is None else str(draft.keras),
        torch_value=None if draft.torch is None else str(draft.torch),
        measured=draft.measured,
        file=span.file if span else None,
        line=span.line if span else None,
    )


def waive(found: list[Finding], waivers: Waivers) -> tuple[list[Finding], list[Finding], list[Finding]]:
    """The findings that stand, those that are waived, and a note for each waiver that matches nothing."""
    waived = [finding for finding in found if waivers.matching(finding.rule, finding.keras_layer)]
    used = {entry for finding in waived for entry in waivers.matching(finding.rule, finding.keras_layer)}
    stale = (entry for entry in waivers.entries if entry not in used)
    notes = [Finding("unused-waiver", None, None, f"the waiver {e!r} matches no finding", "remove it") for e in stale]
    return [finding for finding in found if finding not in waived], waived, notes


def of_unseen_caps(caps: Iterable[Finding], waivers: Waivers) -> Iterator[Finding]:
    """A cap that only the port has is a difference, unless no input can reach it. No stored pass tells which."""
    for cap in caps:
        if not waivers.matching(cap.rule, cap.keras_layer):
            place = f" ({cap.file}:{cap.line})" if cap.file else ""
            raise CannotCheck(
                f"{cap.message}. Keras has no such limit: remove it{place}, check against the Keras model, or waive"
                f" not-compared{f':{cap.keras_layer}' if cap.keras_layer else ''}"
            )
        yield cap


def of_hidden_layers(layers: Iterable[str], waivers: Waivers) -> Iterator[Finding]:
    """A waiver excuses only what it names, so a layer that it leaves uncompared needs a waiver of its own."""
    for layer in dict.fromkeys(layers):
        message = f"the layer {layer!r} cannot be compared apart from a waived one"
        if not waivers.matching("not-compared", layer):
            raise CannotCheck(f"{message}: mend that finding, or also waive not-compared:{layer}")
        yield Finding("not-compared", layer, None, message)
