"""Try changes until one makes the step agree, the likeliest and smallest first."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from parity.program.edits import EachTime
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft, tried
from parity.rules.parting import candidates, fitting, naming
from parity.rules.parting.alignment import Alignment
from parity.rules.parting.candidates import Candidate
from parity.rules.parting.transcription import transcriptions

_WORK = 3e8  # values that one round of trials may compute
_OVERHEAD = 30_000  # what running any operation costs, in values
_FEWEST_TRIALS, _MOST_TRIALS = 24, 400  # in one round, whatever the work
_FIRST = 3  # how many of the first parted operations, or of their changes, get a closer look
_MOST_FAULTS = 3  # in one step


def mend(difference: StepDifference) -> list[Draft]:
    """A finding with a tried fix for each fault in the step, or nothing."""
    search = _Search(Alignment(difference))
    found = (
        search.first_that_works(search.likely())
        or search.first_that_works(search.others())
        or search.first_that_works(fitting.constants(search.alignment, search.suspects))
        or search.first_that_works(search.one_for_several)
        or search.one_after_another(_MOST_FAULTS)
        or search.first_that_works(search.new_code)
    )
    return tried(found, True)


class _Search:
    def __init__(self, alignment: Alignment) -> None:
        self.alignment, self.suspects = alignment, _suspects(alignment)
        parted = [index for index in self.suspects if index in alignment.parted_ops]
        self._near = [each for index in parted[:_FIRST] for each in candidates.of_operation(alignment, index)]
        self._promising = [each for each in self._near if alignment.gives_keras_value(each.fix, each.value)]
        written = sorted(transcriptions(alignment), key=lambda pair: pair[0])
        self._one_operation = [each for size, each in written if size == 1 and each.kind != "code"]
        self.one_for_several = [each for size, each in written if size == 1 and each.kind == "code"]
        self.new_code = [each for size, each in written if size > 1]

    def likely(self) -> list[Candidate]:
        """The changes near the parting, in the order of the code, since a later one may only make up for the fault."""
        removals = (each for each in self._near if each.kind == "extra")
        return sorted([*self._promising, *removals, *self._one_operation], key=lambda each: each.value)

    def others(self) -> Iterator[Candidate]:
        """All other changes. A value that PyTorch never reads was probably meant to be read, so those come first."""
        alignment, likely = self.alignment, self.likely()
        yield from (each for index in self.suspects for each in candidates.unread_operands(alignment, index))
        yield from (each for i in self.suspects for each in candidates.of_operation(alignment, i) if each not in likely)

    def first_that_works(self, in_order: Iterable[Candidate]) -> list[Draft]:
        difference, values = self.alignment.difference, self.alignment.graph.values
        work = sum(_OVERHEAD + values[op.outputs[0]].size for op in difference.ops.values())
        trials = int(min(max(_WORK / work, _FEWEST_TRIALS), _MOST_TRIALS))
        for candidate in map(self._each_time, islice(in_order, trials)):
            if difference.is_mended_by([candidate.fix]):
                return [naming.draft(self.alignment, candidate)]
        return []

    def one_after_another(self, faults: int) -> list[Draft]:
        """Mend a fault after which the two sides part later, and look for the next."""
        alignment, ops = self.alignment, self.alignment.graph.ops
        in_place = (each for each in self.likely() if each.kind != "missing" and each.reads <= set(ops[each.op].inputs))
        for candidate in map(self._each_time, islice(in_place, _FIRST)):
            left = alignment.difference.after([candidate.fix])
            if left and len((later := Alignment(left)).parted_nodes) < len(alignment.parted_nodes):
                search = _Search(later)
                found = search.first_that_works(search.likely())
                if found := found or (search.one_after_another(faults - 1) if faults > 2 else []):
                    return [naming.draft(alignment, candidate), *found]
        return []

    def _each_time(self, candidate: Candidate) -> Candidate:
        fixes = candidates.each_time(self.alignment, candidate)
        return candidate if len(fixes) == 1 else replace(candidate, fix=EachTime(tuple(fixes)))


def _suspects(alignment: Alignment) -> list[int]:
    """The first parted operation, the moves that lead to it, the other parted ones, and the rest from the last back.

    A move is a suspect although its values are alike: it may have put them in the wrong order, or done nothing.
    """
    graph, parted, ops = alignment.graph, alignment.parted_ops, alignment.difference.ops
    computed = {value for op in ops.values() if not alignment.keeps_values(op) for value in op.outputs}
    given = [value for index in parted[:1] for value in graph.ops[index].inputs if value not in computed]
    moves = sorted(ops.keys() & graph.between(given, computed)[0], reverse=True)
    by_code: dict[int, int] = {}
    for index in (*parted[:1], *moves, *parted[1:], *sorted(ops, reverse=True)):
        by_code.setdefault(alignment.runs[index][0], index)
    return list(by_code.values())
