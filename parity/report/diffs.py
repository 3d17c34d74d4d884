"""The edits of some findings, as the diffs that a person reads."""

from collections.abc import Iterable

from parity.report.data import Finding
from parity.report.wording import printable, printable_lines, relative


def diffs(findings: Iterable[Finding]) -> list[str]:
    """One for each file. An edit that several findings share is shown once."""
    by_file: dict[str, dict[str, None]] = {}
    for edit in filter(None, (finding.edit for finding in findings)):
        by_file.setdefault(edit.file, {})[printable_lines(edit.diff.expandtabs(4))] = None
    return ["\n".join([printable(relative(file)), *hunks]) for file, hunks in by_file.items()]
