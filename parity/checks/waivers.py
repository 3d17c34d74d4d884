"""The findings that the user has chosen to accept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from parity.layers.step import Step
from parity.rules.draft import Draft


@dataclass(frozen=True)
class Waivers:
    """Each entry is "rule", or "rule:layer" for one Keras layer and the layers inside it."""

    entries: Sequence[str] = ()
    steps: Sequence[Step] = ()  # those that drafts refer to

    def matching(self, rule: str, layer: str | None) -> list[str]:
        """The entries that excuse a finding."""
        parts = ((entry, *entry.partition(":")) for entry in self.entries)
        return [
            entry
            for entry, name, _, scope in parts
            if name == rule and (not scope or f"{layer}/".startswith(f"{scope}/"))
        ]

    def excuse(self, draft: Draft) -> bool:
        return bool(self.matching(draft.rule, draft.layer if draft.step is None else self.steps[draft.step].layer))

    def standing(self, drafts: Iterable[Draft]) -> list[Draft]:
        return [draft for draft in drafts if not self.excuse(draft)]

    def up_to_first_standing(self, drafts: Iterable[Draft]) -> list[Draft]:
        """For drafts that may each follow from the one before: a standing one hides the rest, and a waived one none."""
        shown = []
        for draft in drafts:
            shown.append(draft)
            if not self.excuse(draft):
                break
        return shown
