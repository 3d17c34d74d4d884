"""Reports on GitHub Actions: annotations at the port's source, and a job summary."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from html import escape

from parity.errors import CannotCheck
from parity.report import text, wording
from parity.report.data import ReportData
from parity.report.diffs import diffs
from parity.report.wording import printable, printable_lines


def publish(reports: Sequence[ReportData]) -> None:
    """Annotate the run and add to its summary. Does nothing off GitHub Actions."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    # The runner reads commands from both streams, and standard output may be carrying JSON.
    for command in annotations(reports, os.environ.get("GITHUB_WORKSPACE", ".")):
        print(command, file=sys.stderr)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(summary(reports))
        except OSError as error:
            raise CannotCheck(f"cannot write the job summary to {path}: {error.strerror}") from error


def annotations(reports: Sequence[ReportData], workspace: str) -> Iterator[str]:
    """One command for each cause and source line, since GitHub shows only a step's first ten."""
    for report in reports:
        if report.reason:
            yield _error(printable_lines(report.reason), title=f"parity {report.name}: could not check")
        for group in wording.groups(report.findings):
            for file, line in dict.fromkeys((finding.file, finding.line) for finding in group):
                here = [finding for finding in group if (finding.file, finding.line) == (file, line)]
                yield _error(
                    "\n\n".join([text.describe(here), *diffs(here)]),
                    file=file and wording.relative(file, workspace),
                    line=line,
                    title=f"parity {report.name}: {group[0].rule}",
                )


def summary(reports: Sequence[ReportData]) -> str:
    """Markdown. Users' text goes only in an HTML block or a code fence, where Markdown is not interpreted."""
    rows = [_row("th", list(text.PAIR_COLUMNS)), *(_row("td", text.pair_row(report)) for report in reports)]
    blocks = [
        f"### parity: {wording.tally(reports)}",
        *(f"<p>{escape(printable(line))}</p>" for line in wording.basis(reports)),
        "\n".join(["<table>", *rows, "</table>"]),
    ]
    for report in reports:
        if details := text.details(report):
            title = f"<summary>{escape(printable(report.name))}: {report.verdict}</summary>"
            blocks += [f"<details{'' if report.ok else ' open'}>{title}", _fenced(details)]
            blocks += [*(_fenced(diff, "diff") for diff in diffs(report.findings)), "</details>"]
    return "\n\n".join(blocks) + "\n\n"


def _fenced(code: str, language: str = "") -> str:
    fence = "`" * (3 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}{language}\n{code}\n{fence}"


def _row(tag: str, cells: Sequence[str]) -> str:
    sides = ("left" if side == "l" else "right" for side in text.PAIR_COLUMNS.values())
    pairs = zip(sides, cells, strict=True)
    row = "".join(f'<{tag} align="{side}">{escape(printable(cell))}</{tag}>' for side, cell in pairs)
    return f"<tr>{row}</tr>"


def _error(message: str, **properties: str | int | None) -> str:
    settings = ",".join(
        f"{key}={_quote(printable(str(value))).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
        if value
    )
    return f"::error {settings}::{_quote(message)}"


def _quote(value: str) -> str:
    return value.replace("%", "%25").replace("\n", "%0A")
