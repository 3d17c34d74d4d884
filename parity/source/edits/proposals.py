"""From the ways to make each change to the edits that are offered for a finding."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from parity.report.data import Finding
from parity.source.edits.settings import Option
from parity.source.edits.text import Patch, Piece, overlap

_MOST_WAYS = 4


@dataclass(frozen=True)
class Proposal:
    changes: Sequence[Sequence[Option]]  # for each change that the fix needs, the ways to make it
    is_sure: bool  # the fix was tried, or is read from a setting


@dataclass(frozen=True)
class Lead:
    """What one side makes of a draft."""

    cited: Piece | None = None
    proposals: Sequence[Proposal] = ()
    fix: str | None = None  # the fix in words, where the draft's own is for the other side
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by Keras layer, if that is all of it


@dataclass(frozen=True)
class Offer:
    patch: Patch
    cited: Piece
    is_sure: bool
    is_agreed: bool  # every layer or operation that it changes has a finding that asks for just this


def offers(leads: Mapping[Finding, Sequence[Lead]]) -> dict[Finding, list[Offer]]:
    """For each finding, the edits that might mend it, the likeliest first."""
    wanted: dict[Patch, set[Hashable]] = defaultdict(set)
    for proposal in (proposal for each in leads.values() for lead in each for proposal in lead.proposals):
        for option in (option for ways in proposal.changes for option in ways):
            wanted[option.patch] |= option.wanted_by
    found = {}
    for finding, (lead, *_) in leads.items():
        every = [offer for proposal in lead.proposals for offer in _combined(proposal, wanted)]
        distinct = {offer.patch: offer for offer in reversed(every)}
        found[finding] = sorted(
            (offer for offer in every if distinct[offer.patch] is offer), key=lambda offer: not offer.is_agreed
        )
    return found


def _combined(proposal: Proposal, wanted: Mapping[Patch, set[Hashable]]) -> Iterator[Offer]:
    """The best way for each change, then the second best, and so on."""

    def is_agreed(option: Option) -> bool:
        return option.reaches <= wanted[option.patch]

    ranked = [sorted(ways, key=lambda option: not is_agreed(option)) for ways in proposal.changes]
    for rank in range(min(max(map(len, ranked)), _MOST_WAYS)):
        chosen = [ways[min(rank, len(ways) - 1)] for ways in ranked]
        patch = Patch().union(*(option.patch for option in chosen))
        if patch and not overlap(patch):
            yield Offer(patch, chosen[0].cited, proposal.is_sure, all(map(is_agreed, chosen)))
