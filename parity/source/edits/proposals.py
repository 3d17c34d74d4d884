"""From the ways to make each change to the edits that are offered for a finding."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from parity.report.data import Finding
from parity.source.edits.text import NoEdit, Patch, Piece, overlap

_MOST_WAYS = 4  # that are offered for one change, since each may cost a check


@dataclass(frozen=True)
class Way:
    """One way to make a change. The two sets hold layers, by name, and runs of an operation, by position."""

    patch: Patch
    cited: Piece  # the code that a finding should point to
    wanted_by: frozenset[Hashable] = frozenset()  # those that the change is meant for
    reaches: frozenset[Hashable] = frozenset()  # all that this patch would change


def ways_from(*makers: Callable[[], Iterable[Way]]) -> list[Way]:
    """All the ways that each of these yields before it finds that the code does not suit it."""
    found = []
    for make in makers:
        with suppress(NoEdit):
            for way in make():
                found.append(way)
    return found


@dataclass(frozen=True)
class Proposal:
    changes: Sequence[Sequence[Way]]  # for each change that the fix needs, the ways to make it
    is_sure: bool  # the fix was tried, or is read from a setting


@dataclass(frozen=True)
class Remedy:
    """What a draft calls for in the port: the line to cite, and the changes to try."""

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


def offers(remedies: Mapping[Finding, Sequence[Remedy]]) -> dict[Finding, list[Offer]]:
    """For each finding, the edits that might mend it, the likeliest first."""
    wanted: dict[Patch, set[Hashable]] = defaultdict(set)
    for proposal in (proposal for each in remedies.values() for remedy in each for proposal in remedy.proposals):
        for way in (way for ways in proposal.changes for way in ways):
            wanted[way.patch] |= way.wanted_by
    found = {}
    for finding, (remedy, *_) in remedies.items():
        every = [offer for proposal in remedy.proposals for offer in _combined(proposal, wanted)]
        distinct: dict[Patch, Offer] = {}
        for offer in every:
            distinct.setdefault(offer.patch, offer)
        found[finding] = sorted(distinct.values(), key=lambda offer: not offer.is_agreed)
    return found


def _combined(proposal: Proposal, wanted: Mapping[Patch, set[Hashable]]) -> Iterator[Offer]:
    """The best way for each change, then the second best, and so on."""

    def is_agreed(way: Way) -> bool:
        return way.reaches <= wanted[way.patch]

    ranked = [sorted(ways, key=lambda way: not is_agreed(way)) for ways in proposal.changes]
    for rank in range(min(max(map(len, ranked)), _MOST_WAYS)):
        chosen = [ways[min(rank, len(ways) - 1)] for ways in ranked]
        patch = Patch().union(*(way.patch for way in chosen))
        if patch and not overlap(patch):
            yield Offer(patch, chosen[0].cited, proposal.is_sure, all(map(is_agreed, chosen)))
