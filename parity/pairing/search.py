"""Pair every weighted Keras step in turn, and go back on ties.

Branches of equal shape agree step by step either way round. So when a later step finds nothing
that agrees, the latest such ties are tried the other way, and the pairing with least trouble stays.
"""

import itertools
from collections.abc import Callable

from parity.pairing.binding import Choice
from parity.pairing.choose import Chooser

_TIES_TRIED = 8
_TRIALS = 48  # for one failure


class Search:
    def __init__(self, chooser: Chooser, wrong_outputs: Callable[[], int]) -> None:
        self._chooser, self._board, self._wrong_outputs = chooser, chooser.board, wrong_outputs
        self._end = len(chooser.units)  # the position after the steps, where the outputs are compared
        self._choices: list[Choice] = []
        self._marks: list[int] = []  # the board before each choice
        self._picks: dict[int, int] = {}
        self._budget = 2000 + 8 * self._end  # steps that may be taken again

    def run(self) -> list[Choice]:
        while len(self._choices) <= self._end:
            self._advance()
            if self._choices[-1].trouble:
                self._reconsider()
        return self._choices

    def _advance(self) -> None:
        position = len(self._choices)
        self._marks.append(self._board.mark())
        if position < self._end:
            self._choices.append(self._chooser.choose(position, self._picks.get(position)))
            return
        while sites := self._board.blocked():
            self._board.release(sites[0])
        self._choices.append(Choice(trouble=self._wrong_outputs()))

    def _reconsider(self) -> None:
        choices = self._choices
        singles = [{p: n} for p in self._ties() for n in range(choices[p].options) if n != choices[p].taken]
        doubles = (a | b for a, b in itertools.combinations(singles, 2) if a.keys() != b.keys())
        original = best = self._picks
        least = self._cost()
        mended = least - choices[-1].trouble + 1e-6
        for change in itertools.islice(itertools.chain(singles, doubles), _TRIALS):
            if self._budget < 0 or least <= mended:
                break
            self._retake({position: pick for position, pick in original.items() if position < min(change)} | change)
            if self._cost() < least - 1e-6:
                best, least = self._picks, self._cost()
        self._retake(best)

    def _ties(self) -> list[int]:
        """The latest positions that had a choice, those that feed the failing step first."""
        last, units = len(self._choices) - 1, self._chooser.units
        ties = [position for position, choice in enumerate(self._choices) if choice.options > 1]
        ends = self._board.run.outputs if last == self._end else self._chooser.steps[last].outputs
        upstream = set(self._chooser.flow.upstream(ends)) if ties else set()
        return sorted(ties, key=lambda position: (units[position] not in upstream, -position))[:_TIES_TRIED]

    def _cost(self) -> float:
        return sum(choice.trouble + choice.doubt for choice in self._choices)

    def _retake(self, picks: dict[int, int]) -> None:
        count = len(self._choices)
        first = min((p for p in self._picks | picks if self._picks.get(p) != picks.get(p)), default=count)
        self._picks, self._budget = picks, self._budget - (count - first)
        if first < count:
            self._board.rewind(self._marks[first])
            del self._choices[first:], self._marks[first:]
        for _ in range(first, count):
            self._advance()
