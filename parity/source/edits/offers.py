"""Finish a check's report for the side that is the port: each finding's line, its fix and its edit."""

from collections import defaultdict
from dataclasses import replace
from typing import Protocol

from parity.checks.engine import Outcome
from parity.matching.connect import Connection
from parity.measure.plan import Plan
from parity.report.data import Finding, Side
from parity.rules.draft import Draft
from parity.rules.guard import attempted
from parity.source.edits import diffs
from parity.source.edits.checked import Checked
from parity.source.edits.proposals import Remedy, offers
from parity.source.edits.text import Piece


class Port(Protocol):
    side: Side

    def remedy(self, draft: Draft, plan: Plan) -> Remedy: ...


def for_port(outcome: Outcome, port: Port) -> Checked:
    """The report with the port's lines and edits. A PyTorch port that matches needs none, so its source is not read."""
    report = replace(outcome.report, reference="keras" if port.side == "torch" else "torch")
    if (report.ok and port.side == "torch") or not isinstance(outcome.paired, tuple):
        return Checked(report)
    remedies = _remedies(outcome, outcome.paired[0], port)
    offered = offers({finding: remedies[key] for finding in report.findings if (key := _key(finding)) in remedies})

    def remedy_of(finding: Finding) -> Remedy:
        return remedies.get(_key(finding), [Remedy()])[0]

    def finished(finding: Finding) -> Finding:
        remedy = remedy_of(finding)
        if port.side == "keras":  # the rule's line and its tried fix are for PyTorch
            fix = finding.fix if remedy.fix is None else remedy.fix
            finding = replace(finding, fix=fix, file=None, line=None, verified=False)
        return _citing(finding, remedy.cited)

    findings, by_finding, settings = [], {}, {}
    for drafted in report.findings:
        finding, its_offers = finished(drafted), offered.get(drafted, [])
        if sure := next((offer for offer in its_offers if offer.is_sure), None):
            finding = _citing(finding, sure.cited)
            finding = replace(finding, edit=diffs.as_edit(sure.patch)) if sure.is_agreed else finding
        findings.append(finding)
        by_finding[finding], settings[finding] = its_offers, remedy_of(drafted).settings
    notes, waived = (tuple(map(finished, each)) for each in (report.notes, report.waived))
    return Checked(replace(report, findings=tuple(findings), notes=notes, waived=waived), by_finding, settings)


def _remedies(outcome: Outcome, connection: Connection, port: Port) -> dict[object, list[Remedy]]:
    """A failure here costs a finding its edit, and nothing else."""
    found: dict[object, list[Remedy]] = defaultdict(list)
    for stage in outcome.drafted:
        for finding, draft in stage.named(connection.model):
            found[_key(finding)] += attempted(lambda *given: [port.remedy(*given)], draft, stage.plan) or [Remedy()]
    return found


def _key(finding: Finding) -> object:
    """What tells one finding from another in a report."""
    return finding.rule, finding.keras_layer, finding.torch_module, finding.message


def _citing(finding: Finding, piece: Piece | None) -> Finding:
    if piece is None:
        return finding
    name = getattr(piece.node, "func", None)  # in a chain of calls over several lines, that is the last
    return replace(finding, file=piece.source.file, line=name.end_lineno if name else piece.node.lineno)
