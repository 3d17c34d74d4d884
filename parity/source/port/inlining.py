"""Join short lines into expressions, as a person would write `F.relu(self.bn(self.conv(x)))`."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from parity.source.port.names import BOUND
from parity.translation.code import Code
from parity.translation.lines import Line, Member, Var

_WIDEST = 72  # characters of an expression, so that its statement fits on a line
_LIGHT = re.compile("bn|norm|dropout|prelu|shortcut|pad|noise")  # layers that go on the line of the one before


def inlined(lines: list[Line], attributes: Mapping[Member, str]) -> list[Line]:
    """Put a line that is read once into the line that reads it, while that stays short. The last line returns."""
    reads = Counter(x for line in lines for x in _reads(line))
    done: dict[Any, Line] = {}
    movable: dict[Var, Line] = {}

    def width(code: Code) -> int:
        text = code.source(lambda s: f"self.{attributes[s]}" if s in attributes else s.name or s.hint or "x")
        return len(text.replace(BOUND, ""))

    for position, line in enumerate(lines):
        is_heavy = _is_heavy(line)
        branches = _branches(line, {x: movable[x] for x in line.uses if x in movable and reads[x] == 1})
        for x in [x for x in line.uses if x in movable and x not in branches]:
            source = movable[x]
            is_trivial = _is_trivial(source, reads[x])
            keeps_name = x.name and not (line is lines[-1] and line.code.template == "_0")
            stays = keeps_name or reads[x] > 1 or not _may_enter(source, line) or (is_heavy and _is_heavy(source))
            if stays and not is_trivial:
                continue
            code = Code.of(line.code.text({x: source.code.text()}))
            if is_trivial or _is_choice(source, line) or width(code) <= _WIDEST or line.code.template == "_0":
                line = replace(line, code=code)
                done.pop(x, None)
        if line.kind == "effect":  # it may change what the lines before it have read
            movable = {x: source for x, source in movable.items() if _is_trivial(source, reads[x])}
        done[line.targets[0] if line.targets else position] = line
        if line.kind == "value" and len(line.targets) == 1 and not line.unpacks:
            movable[line.targets[0]] = line
    return list(done.values())


def _branches(line: Line, sources: Mapping[Var, Line]) -> list[Var]:
    """The operands that come from layers side by side. Each keeps a statement, so that they look alike."""
    heavy = [x for x, source in sources.items() if not x.name and _is_heavy(source)]
    if len(heavy) < 2 or (line.callee is None and len(line.uses) == 2):
        return []
    if line.callee is None:
        for n, x in enumerate(heavy):
            x.hint = x.hint or f"branch{n + 1}"
    return heavy


def _reads(line: Line) -> list[Var]:
    """Its variables, each as often as the code mentions it."""
    symbols = (line.code.symbols[int(n)] for n in re.findall(r"\b_(\d+)\b", line.code.template))
    return [symbol for symbol in symbols if isinstance(symbol, Var)]


def _is_trivial(line: Line, reads: int) -> bool:
    """A weight or a size is read again wherever it is needed."""
    is_weight = not line.uses and re.fullmatch(r"_0(\.\w+)?", line.code.template)
    is_size = re.fullmatch(r"_0\.shape\[-?\d\]", line.code.template) and reads == 1
    return bool(is_weight or (is_size and not line.targets[0].name))


def _may_enter(source: Line, line: Line) -> bool:
    """Whether the two run in the same mode, and neither becomes an `if` or a `for` statement."""
    is_branch = " if self." in source.code.template and line.code.template != "_0"
    return (source.guard == line.guard or _is_choice(source, line)) and not is_branch and line.kind != "repeat"


def _is_choice(source: Line, line: Line) -> bool:
    """Whether the source runs in one mode, and the line chooses by the mode."""
    return " if self.training else " in line.code.template and source.guard is not None


def _is_heavy(line: Line) -> bool:
    """A layer that does real work does not go into the call of another."""
    return any(member.stored and member.kind == "module" and not _LIGHT.search(member.hint) for member in line.members)
