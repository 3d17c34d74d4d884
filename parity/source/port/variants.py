"""Find whether one stretch of lines is another with a few optional lines added, such as a shortcut's projection."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from parity.translation.lines import Line, Member, Var

MOST_OPTIONAL = 5
Alignment = list[Line | None]  # for each line of the larger stretch, its counterpart
Describe = Callable[[Member], Hashable]


def fingerprint(line: Line, describe: Describe) -> Hashable:
    """What a line does, whatever its operands and its settings are."""
    templates = tuple(code.template for code in (line.code, *line.modules))
    return templates, tuple(map(describe, line.members)), len(line.targets), line.guard, line.kind


def handed_on(line: Line, lines: Sequence[Line]) -> Var | None:
    """What stands for a line's result where the line is left out, or None if it cannot be."""
    if line.is_link:
        return line.uses[0]
    if line.code.template == "_0 + _1" and len(line.uses) == 2:
        made = [x for each in lines for x in each.targets if x in line.uses]
        return made[-1] if len(made) == 1 else None
    return None


def aligned(
    large: Sequence[Line], small: Sequence[Line], ends: Sequence[tuple[Any, Any]], describe: Describe
) -> Alignment | None:
    """None if they differ by more than optional lines. `ends` pairs the parameters and the results of the two."""
    spare = len(large) - len(small)
    if not 0 <= spare <= MOST_OPTIONAL:
        return None
    prints = [[fingerprint(line, describe) for line in lines] for lines in (large, small)]
    made = {x for line in large for x in line.targets}

    def search(at: int, other: int, paired: dict[Any, Any]) -> Alignment | None:
        """Align what is left from these positions on. `paired` maps the larger one's symbols to the smaller's."""
        found: Alignment = []
        while at < len(large):
            line = large[at]
            may_skip = at - other < spare and (source := handed_on(line, large)) in paired
            if may_skip and (rest := search(at + 1, other, {**paired, line.targets[0]: paired[source]})) is not None:
                return [*found, None, *rest]
            if other == len(small) or prints[0][at] != prints[1][other]:
                return None
            symbols = zip(line.code.symbols, small[other].code.symbols, strict=True)
            if any(paired.setdefault(a, b) is not b for a, b in symbols):
                return None
            paired.update(zip(line.targets, small[other].targets, strict=True))
            found.append(small[other])
            at, other = at + 1, other + 1
        members = [b for a, b in paired.items() if isinstance(a, Member)]
        is_whole = other == len(small) and len(set(members)) == len(members)
        return found if is_whole and all(paired.get(a) is b for a, b in ends) else None

    return search(0, 0, {a: b for a, b in ends if a not in made})
