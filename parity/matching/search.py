"""Pair every weighted Keras step in turn, and go back on ties.

Branches of equal shape agree step by step either way round. So when a later step finds nothing
that agrees, the latest such ties are tried the other way, and the pairing with least trouble stays.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from parity.matching import scores
from parity.matching.binding import Choice
from parity.matching.choose import Chooser


class Search:
    """`wrong_outputs` counts the outputs that differ once every step is paired."""

    def __init__(self, chooser: Chooser, wrong_outputs: Callable[[], int]) -> None:
        self._chooser, self._board, self._wrong_outputs = chooser, chooser.board, wrong_outputs
        self._end = len(chooser.indices)  # the position after the steps, where the outputs are compared
        self._choices: list[Choice] = []
        self._marks: list[int] = []  # the board before each choice
        self._picks: dict[int, int] = {}  # for some positions, which of the tied bindings to take
        self._budget = scores.STEPS_TAKEN_AGAIN + scores.STEPS_TAKEN_AGAIN_EACH * self._end
        self._most_operations = scores.OPERATIONS_RUN + scores.OPERATIONS_RUN_EACH * len(self._board.graph.ops)

    def run(self) -> list[Choice]:
        """Return a choice for each step, and a last one for the outputs. The board is left as they made it."""
        while len(self._choices) <= self._end:
            self._advance()
            if self._choices[-1].trouble:
                self._reconsider()
        return self._choices

    def _advance(self, earlier: Sequence[Choice] = ()) -> None:
        """Pair the next step. If it is one of the `earlier` choices, only the binding that it took is tried."""
        position = len(self._choices)
        self._marks.append(self._board.mark())
        if position < self._end:
            was_tie = position < len(earlier) and earlier[position].options > 1
            pick = earlier[position].taken if was_tie else self._picks.get(position)
            self._choices.append(self._chooser.choose(position, pick))
            return
        while sites := self._board.blocked():
            self._board.release(sites[0])
        self._choices.append(Choice(trouble=self._wrong_outputs()))

    def _reconsider(self) -> None:
        """Change earlier ties until the latest trouble is gone. Keep whatever costs least."""
        choices = self._choices
        original = best = self._picks
        least, best_choices = self._cost(), list(choices)
        mended = least - choices[-1].trouble + scores.NO_DOUBT
        for change in self._changes():
            if self._budget < 0 or self._board.operations_run > self._most_operations or least <= mended:
                break
            self._retake({position: pick for position, pick in original.items() if position < min(change)} | change)
            if self._cost() < least - scores.NO_DOUBT:
                best, least, best_choices = self._picks, self._cost(), list(choices)
        self._retake(best, best_choices)

    def _changes(self) -> Iterator[dict[int, int]]:
        """Other picks for one tie or two, and then for more of the latest ties, as a group of like weights needs."""
        choices, ties = self._choices, self._ties()
        singles = [{p: n} for p in ties for n in range(choices[p].options) if n != choices[p].taken]
        doubles = (a | b for a, b in itertools.combinations(singles, 2) if a.keys() != b.keys())
        few = itertools.islice(itertools.chain(singles, doubles), scores.RETRIES)
        # The last factor changes fastest, so the latest ties go through all their picks before an earlier one moves.
        guesses = [p for p in reversed(ties) if (binding := choices[p].binding) and binding.is_guess]
        picks = [[(choices[p].taken + n) % choices[p].options for n in range(choices[p].options)] for p in guesses]
        every = (dict(zip(guesses, way, strict=True)) for way in itertools.product(*picks))
        return itertools.chain(few, itertools.islice(every, 1, scores.RETRIES_OF_GUESSES if len(guesses) > 2 else 0))

    def _ties(self) -> list[int]:
        """The latest positions that had a choice, those that feed the failing step first."""
        last, indices = len(self._choices) - 1, self._chooser.indices
        ties = [position for position, choice in enumerate(self._choices) if choice.options > 1]
        ends = self._board.run.outputs if last == self._end else self._chooser.steps[last].outputs
        upstream = set(self._board.run.flow.upstream(ends)) if ties else set()
        return sorted(ties, key=lambda position: (indices[position] not in upstream, -position))[: scores.TIES]

    def _cost(self) -> float:
        return sum(choice.trouble + choice.doubt for choice in self._choices)

    def _retake(self, picks: dict[int, int], earlier: Sequence[Choice] = ()) -> None:
        """Go back to the first position whose pick changes, and pair the steps from there again."""
        count = len(self._choices)
        first = min((p for p in self._picks | picks if self._picks.get(p) != picks.get(p)), default=count)
        self._picks, self._budget = picks, self._budget - (count - first)
        if first < count:
            self._board.rewind(self._marks[first])
            del self._choices[first:], self._marks[first:]
        for _ in range(first, count):
            self._advance(earlier)
