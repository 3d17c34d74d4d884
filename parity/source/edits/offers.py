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
from parity.source.edits.proposals import Lead, offers
from parity.source.edits.text import Piece


class Port(Protocol):
    side: Side

    def lead(self, draft: Draft, plan: Plan) -> Lead: ...


def for_port(outcome: Outcome, port: Port) -> Checked:
    """A match against Keras needs nothing more, so no source is read for it."""
    report = replace(outcome.report, reference="keras" if port.side == "torch" else "torch")
    if (report.ok and port.side == "torch") or not isinstance(outcome.paired, tuple):
        return Checked(report)
    leads = _leads(outcome, outcome.paired[0], port)
    offered = offers({finding: leads[key] for finding in report.findings if (key := _key(finding)) in leads})

    def finished(finding: Finding) -> Finding:
        lead = leads.get(_key(finding), [Lead()])[0]
        if port.side == "keras":
            finding = replace(finding, fix=finding.fix if lead.fix is None else lead.fix, file=None, line=None)
            finding = replace(finding, verified=False)
        return _citing(finding, lead.cited)

    findings, by_finding, settings = [], {}, {}
    for drafted in report.findings:
        finding, its_offers = finished(drafted), offered.get(drafted, [])
        if sure := next((offer for offer in its_offers if offer.is_sure), None):
            finding = _citing(finding, sure.cited)
            finding = replace(finding, edit=diffs.as_edit(sure.patch)) if sure.is_agreed else finding
        findings.append(finding)
        by_finding[finding], settings[finding] = its_offers, leads.get(_key(drafted), [Lead()])[0].settings
    notes, waived = (tuple(map(finished, each)) for each in (report.notes, report.waived))
    return Checked(replace(report, findings=tuple(findings), notes=notes, waived=waived), by_finding, settings)


def _leads(outcome: Outcome, connection: Connection, port: Port) -> dict[object, list[Lead]]:
    """A failure here costs a finding its edit, and nothing else."""
    found: dict[object, list[Lead]] = defaultdict(list)
    for stage in outcome.drafted:
        for finding, draft in stage.named(connection.model):
            found[_key(finding)] += attempted(lambda *given: [port.lead(*given)], draft, stage.plan) or [Lead()]
    return found


def _key(finding: Finding) -> object:
    return finding.rule, finding.keras_layer, finding.torch_module, finding.message


def _citing(finding: Finding, piece: Piece | None) -> Finding:
    if piece is None:
        return finding
    name = getattr(piece.node, "func", None)  # in a chain of calls over several lines, that is the last
    return replace(finding, file=piece.source.file, line=name.end_lineno if name else piece.node.lineno)
