"""The phrases and numbers that every format shares, so that they all say the same thing."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from parity.report.data import Finding, Layer, ReportData

WHOSE = {"keras": "Keras's weights", "torch": "PyTorch's weights", "own": "each side's own weights"}


def printable(text: str) -> str:
    r"""Text on one line, with whatever a terminal would obey, or XML refuse, spelled out.

    >>> print(printable("a\x1b[2J\nb"))
    a\x1b[2J\nb
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """Like `printable`, for prose and code that may take several lines."""
    return "\n".join(map(printable, text.split("\n")))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def error(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1e}" if value else "0"


def multiple(value: float | None) -> str:
    if value is None:
        return ""
    if round(value, 1) < 100:
        return f"{value:.1f}"
    return f"{value:,.0f}" if value < 1e6 else f"{value:.1e}"


def parameters(report: ReportData, side: str) -> str:
    return "" if report.verdict == "error" else f"{report.parameters[side].total:,}"


def module(name: str | None) -> str:
    """PyTorch's name for the outermost module is empty."""
    return "(model)" if name == "" else name or ""


def mapping(layer: Layer) -> list[tuple[str, str, str]]:
    """Each Keras weight, its PyTorch tensor and how it is rearranged, without repeating the layer's own names."""
    return [
        (
            copy.keras_weight.removeprefix(f"{layer.keras_layer}/"),
            copy.torch_tensor.removeprefix(f"{layer.torch_module}."),
            "" if copy.how == "as is" else copy.how,
        )
        for copy in layer.mapping
    ]


def place(finding: Finding) -> str:
    """Where a finding is on both sides. Empty for a loss or an optimizer."""
    sides = (("keras", finding.keras_layer), ("torch", module(finding.torch_module)))
    return " <-> ".join(f'{side} "{name}"' for side, name in sides if name)


def relative(file: str, root: str = ".") -> str:
    """A path from `root` if it lies below it."""
    path, base = Path(os.path.realpath(file)), os.path.realpath(root)
    return path.relative_to(base).as_posix() if path.is_relative_to(base) else file


def source(finding: Finding) -> str:
    if finding.file is None:
        return ""
    return relative(finding.file) + (f":{finding.line}" if finding.line else "")


def groups(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Repeats of one cause together, in order of first appearance."""
    by_cause: dict[tuple[str, str, str, bool], list[Finding]] = {}
    for finding in findings:
        # The lines after the first show the code, which differs from layer to layer in its sizes.
        message, fix = (_without_place(text, finding) for text in (finding.message.partition("\n")[0], finding.fix))
        by_cause.setdefault((finding.rule, message, fix, finding.verified), []).append(finding)
    return list(by_cause.values())


def _without_place(text: str, finding: Finding) -> str:
    """A text without the names of the finding's own layer and module, as in `block1.bn.weight`."""
    for name in filter(None, (finding.torch_module, finding.keras_layer)):
        text = re.sub(rf"""(?<![\w.]){re.escape(name)}(?=[./][A-Za-z_]|["'])""", "", text)
    return text


def basis(reports: Sequence[ReportData]) -> list[str]:
    """The lines that open a report: what was checked, and from which recordings."""
    return list(filter(None, [evidence(reports), _recordings(reports)]))


def evidence(reports: Sequence[ReportData]) -> str:
    """Whose weights were checked, and on what."""
    checked = [report for report in reports if report.verdict != "error"]
    if not checked:
        return "Nothing could be checked."
    if len({report.evidence for report in checked}) == 1:
        return checked[0].evidence
    counts = Counter(report.weights for report in checked)
    whose = " and ".join(f"{plural(count, 'pair')} with {WHOSE[weights]}" for weights, count in counts.items())
    return f"Checked {whose}, each on its inputs and on seeded probes."


def _recordings(reports: Sequence[ReportData]) -> str:
    """Which recordings stood in for a Keras model. It is empty if none did."""
    used = [report for report in reports if report.recording]
    if len(reports) == 1:
        return f"Keras was not run: its side comes from the recording {used[0].recording}." if used else ""
    listed = ", ".join(f"{report.name} ({report.recording})" for report in used)
    return listed and f"Checked from a recording, without running Keras: {listed}."


def tally(reports: Sequence[ReportData]) -> str:
    counts = Counter[str](report.verdict for report in reports)
    labels = (("match", "matched"), ("mismatch", "mismatched"), ("error", "could not be checked"))
    return ", ".join(f"{counts[verdict]} {label}" for verdict, label in labels if counts[verdict])
