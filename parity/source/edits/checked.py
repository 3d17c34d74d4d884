"""The results of one check and of the whole loop. They are apart from the loop so that they are quick to import."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from parity.report.data import Finding
from parity.report.report import Report

if TYPE_CHECKING:
    from parity.source.edits.proposals import Offer


@dataclass(frozen=True)
class Checked:
    report: Report
    offers: Mapping[Finding, Sequence[Offer]] = field(default_factory=dict)
    settings: Mapping[Finding, Mapping[str, Mapping[str, Any]]] = field(default_factory=dict)  # see `Remedy`
    files: frozenset[str] = frozenset()  # those that the check ran, by real path


@dataclass(frozen=True)
class Mended:
    before: list[Report]  # one for each pair
    after: list[Report]
    files: dict[str, tuple[bytes, bytes]]  # for each that has changed, what it held and what it should hold

    @property
    def count(self) -> int:
        """How many findings have gone."""
        return sum(len(old.findings) - len(new.findings) for old, new in zip(self.before, self.after, strict=True))
