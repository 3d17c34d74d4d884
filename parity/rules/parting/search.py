"""Try changes until one makes the step agree, the likeliest and smallest first."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from parity.program.edits import EachTime
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft, tried
from parity.rules.parting import changes, fitting, naming
from parity.rules.parting.alignment import Alignment
from parity.rules.parting.changes import Change
from parity.rules.parting.transcription import transcriptions

_WORK = 3e8  # values that the trials of one step may compute
_OVERHEAD = 30_000  # what running any operation costs, in values
_TRIALS = 24, 400  # the least and the most, whatever the work
_LOOKED_AT_CLOSELY = 3  # parted operations, whose changes are first held to Keras's next value
_MOST_FAULTS = 3  # in one step


def mend(difference: StepDifference) -> list[Draft]:
    """A finding with a tried fix for each fault in the step, or nothing."""
    return tried(_search(Alignment(difference), _MOST_FAULTS), True)


def _search(alignment: Alignment, faults: int) -> list[Draft]:
    difference = alignment.difference
    work = sum(_OVERHEAD + alignment.graph.values[op.outputs[0]].size for op in difference.ops.values())
    budget = int(min(max(_WORK / work, _TRIALS[0]), _TRIALS[1]))
    suspects = _suspects(alignment)
    closest = [index for index in suspects if index in alignment.parted_ops][:_LOOKED_AT_CLOSELY]
    near = [each for index in closest for each in changes.of_operation(alignment, index)]
    is_promising = [bool(alignment.parted_nodes) and alignment.gives_keras_value(each.fix, each.value) for each in near]
    written = sorted(transcriptions(alignment), key=lambda pair: pair[0])
    likely = [
        *(each for each, promises in zip(near, is_promising, strict=True) if promises),
        *(each for each in near if each.kind == "extra" and each.op in alignment.parted_ops),
        *(each for size, each in written if size == 1 and each.kind != "code"),
    ]
    likely.sort(key=lambda each: each.value)  # a later change may only make up for the fault, as / does for a root
    rest = (each for index in suspects for each in changes.of_operation(alignment, index) if each not in likely)
    whole = (each for size, each in written if size > 1 or each.kind == "code")
    is_first = faults == _MOST_FAULTS  # behind another fault, only what the alignment points to is tried
    groups = (likely, rest, fitting.constants(alignment, suspects)) if is_first else (likely,)
    for change in _with_repeats(alignment, chain.from_iterable(islice(group, budget) for group in groups)):
        if difference.is_mended_by([change.fix]):
            return [naming.draft(alignment, change)]
    for change in _with_repeats(alignment, iter(likely[:_LOOKED_AT_CLOSELY] if faults > 1 else ())):
        if change.kind != "missing" and (later := _closer(alignment, change)) and (more := _search(later, faults - 1)):
            return [naming.draft(alignment, change), *more]
    for change in _with_repeats(alignment, islice(whole, budget)):
        if difference.is_mended_by([change.fix]):
            return [naming.draft(alignment, change)]
    return []


def _suspects(alignment: Alignment) -> list[int]:
    """The first parted operation, the moves that lead to it, the other parted ones, and the rest from the last back.

    A move is a suspect although its values are alike: it may have put them in the wrong order, or done nothing.
    """
    graph, parted, ops = alignment.graph, alignment.parted_ops, alignment.difference.ops
    moved = {value for op in ops.values() if not alignment.keeps_values(op) for value in op.outputs}
    given = [value for index in parted[:1] for value in graph.ops[index].inputs if value not in moved]
    moves = sorted(ops.keys() & graph.between(given, moved)[0], reverse=True)
    by_code: dict[int, int] = {}
    for index in (*parted[:1], *moves, *parted[1:], *sorted(ops, reverse=True)):
        by_code.setdefault(alignment.runs[index][0], index)
    return list(by_code.values())


def _with_repeats(alignment: Alignment, candidates: Iterator[Change]) -> Iterator[Change]:
    for change in candidates:
        fixes = changes.each_time(alignment, change)
        yield change if len(fixes) == 1 else replace(change, fix=EachTime(tuple(fixes)))


def _closer(alignment: Alignment, change: Change) -> Alignment | None:
    """The alignment after a change, if the two sides then part later."""
    if (difference := alignment.difference.after([change.fix])) is None:
        return None
    later = Alignment(difference)
    return later if len(later.parted_nodes) < len(alignment.parted_nodes) else None
