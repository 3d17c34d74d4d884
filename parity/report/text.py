"""Reports as plain text, for a terminal, a log or an assertion."""

import re
from collections.abc import Iterator, Sequence
from textwrap import indent
from typing import Literal

from prettytable import PrettyTable

from parity.report import wording
from parity.report.data import Finding, Layer, ReportData
from parity.report.wording import printable, printable_lines

REPEATS_SHOWN = 5

Columns = dict[str, Literal["l", "c", "r"]]  # each title with its alignment

PAIR_COLUMNS: Columns = {
    "pair": "l",
    "keras params": "r",
    "torch params": "r",
    "largest error": "r",
    "x floor": "r",
    "verdict": "l",
}
LAYER_COLUMNS: Columns = {
    "keras layer": "l",
    "kind": "l",
    "torch module": "l",
    "keras": "r",
    "torch": "r",
    "error": "r",
    "x floor": "r",
    "": "l",
    "mapping": "l",
}


def render(reports: Sequence[ReportData]) -> str:
    """The evidence, a row per pair, and the findings. A single pair also gets its layer table."""
    single = len(reports) == 1
    blocks = ["\n".join(map(printable, wording.basis(reports)))]
    if single and reports[0].layers:
        blocks.append(_table(LAYER_COLUMNS, [_layer_row(layer) for layer in reports[0].layers]))
    blocks.append(_table(PAIR_COLUMNS, [pair_row(report) for report in reports]))
    for report in reports:
        if body := details(report):
            blocks.append(body if single else f"{printable(report.name)}\n{indent(body, '  ')}")
    if not single:
        blocks.append(wording.tally(reports))
    return _without_ci_commands("\n\n".join(filter(None, blocks)))


def headline(report: ReportData) -> str:
    """The first finding on one line."""
    first = report.findings[0]
    return printable(" at ".join(filter(None, [first.rule, wording.source(first) or wording.place(first)])))


def details(report: ReportData) -> str:
    """Why there is no verdict, or the findings, then what was waived and the notes."""
    blocks = [_labelled("could not check", report.reason)] if report.reason else []
    blocks += map(describe, wording.groups(report.findings))
    blocks.append("\n".join([*_asides("waived", report.waived), *_asides("note", report.notes)]))
    return _without_ci_commands("\n\n".join(filter(None, blocks)))


def describe(group: Sequence[Finding]) -> str:
    """One cause: where it first shows, what was measured, what is inferred, and what to change."""
    first, *repeats = group
    where = _where(first)
    lines = [printable_lines(first.measured)] if first.measured else []
    lines.append(_labelled("cause", first.message))
    if first.fix:
        lines.append(_labelled("fix (tried: the step then agrees)" if first.verified else "fix", first.fix))
    if repeats:
        lines.append(f"the same in {wording.plural(len(repeats), 'more place')}:")
        lines += [f"  {_where(repeat)}" for repeat in repeats[:REPEATS_SHOWN]]
        if len(repeats) > REPEATS_SHOWN:
            lines.append(f"  and {len(repeats) - REPEATS_SHOWN:,} more, listed by --html and --json")
    lines.append(f"see `parity explain {first.rule}`")
    return "\n".join([f"{first.rule}: at {where}" if where else f"{first.rule}:", indent("\n".join(lines), "  ")])


def pair_row(report: ReportData) -> list[str]:
    return [
        report.name,
        wording.parameters(report, "keras"),
        wording.parameters(report, "torch"),
        wording.error(report.error),
        wording.multiple(report.multiple),
        report.verdict,
    ]


def _layer_row(layer: Layer) -> list[str]:
    copies = (f"{keras} -> {torch}{f' ({how})' if how else ''}" for keras, torch, how in wording.mapping(layer))
    return [
        layer.keras_layer or "",
        layer.kind,
        wording.module(layer.torch_module),
        *(f"{count.total:,}" if count.total else "" for count in (layer.keras_parameters, layer.torch_parameters)),
        wording.error(layer.error),
        wording.multiple(layer.multiple),
        "" if layer.ok else "differs",
        ", ".join(copies),
    ]


def _asides(label: str, findings: Sequence[Finding]) -> Iterator[str]:
    for first, *repeats in wording.groups(findings):
        where = f" at {place}" if (place := printable(wording.place(first))) else ""
        more = f" and {len(repeats):,} more" if repeats else ""
        yield f"{label} {first.rule}{where}{more}:\n{indent(printable_lines(first.message), '  ')}"
        if first.fix:
            yield indent(_labelled("fix", first.fix), "  ")


def _where(finding: Finding) -> str:
    return printable(", ".join(filter(None, [wording.place(finding), wording.source(finding)])))


def _labelled(label: str, text: str) -> str:
    return f"{label}: " + printable_lines(text).replace("\n", "\n  ")


def _table(columns: Columns, rows: list[list[str]]) -> str:
    table = PrettyTable(list(columns), border=False, padding_width=0, right_padding_width=2)
    table.align.update(columns)
    table.add_rows([[printable(cell) for cell in row] for row in rows])
    return "\n".join(line.rstrip() for line in table.get_string().splitlines())


def _without_ci_commands(text: str) -> str:
    """Spell out the marks that a CI runner would take for a command in its log."""
    return re.sub(r"(?m)^( *)::", r"\1\\x3a:", text).replace("##[", r"#\x23[")
