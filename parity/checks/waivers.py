"""The findings that the user has chosen to accept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from parity.recording.data import Step
from parity.rules.fault import Cause


@dataclass(frozen=True)
class Waivers:
    """Each entry is "rule", or "rule:layer" for one Keras layer and the layers inside it."""

    entries: Sequence[str] = ()

    def matching(self, rule: str, layer: str | None) -> list[str]:
        parts = ((entry, *entry.partition(":")) for entry in self.entries)
        return [
            entry
            for entry, name, _, scope in parts
            if name == rule and (not scope or f"{layer}/".startswith(f"{scope}/"))
        ]

    def standing(self, causes: Iterable[Cause], steps: Sequence[Step]) -> list[Cause]:
        """The causes that no entry excuses."""
        return [c for c in causes if not self.matching(c.rule, c.layer if c.step is None else steps[c.step].layer)]
