"""Find the blocks that one class can serve, and which of their lines stand for each other.

The first block of a group is its *pattern*. It has every line that any of the others has.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any

from parity.program.nodes import leaves
from parity.source.port import containers
from parity.source.port.blocks import Block
from parity.source.port.variants import Alignment, aligned
from parity.translation.code import Code
from parity.translation.lines import Line, Member, Var

Row = tuple[
    Any, ...
]  # a line of the pattern, and then its counterpart in each other block, or None where that lacks it


def groups(blocks: list[Block]) -> list[list[Block]]:
    found: list[list[Block]] = []
    for block in sorted(blocks, key=lambda block: -len(block.lines)):
        if group := next((group for group in found if _alignment(group[0], block) is not None), None):
            group.append(block)
        else:
            found.append([block])
    return found


def rows_of(group: list[Block]) -> list[Row]:
    """Each chain of optional layers first becomes one module in the blocks, so that one flag can leave it out."""
    pattern, rows = group[0], list[Row]()
    for absences, run in groupby(zip(*(_alignment(pattern, block) or () for block in group), strict=True), _absences):
        if not absences:
            rows += run
            continue
        for chain in _chains(list(run)):
            rows.append(tuple(_as_module(lines, pattern) if lines[0] else None for lines in zip(*chain, strict=True)))
    if len(pattern.methods) == 1:
        for block, lines in zip(group, zip(*rows, strict=True), strict=False):
            block.methods[0].lines = [line for line in lines if line]
    return rows


def _describe(member: Member) -> Hashable:
    return member.kind, member.constructor.template


def _alignment(pattern: Block, block: Block) -> Alignment | None:
    if len(pattern.methods) != len(block.methods):
        return None
    found: Alignment = []
    for large, small in zip(pattern.methods, block.methods, strict=True):
        ends = [[*method.parameters, *leaves(method.result, Var)] for method in (large, small)]
        if len(large.parameters) != len(small.parameters) or len(ends[0]) != len(ends[1]):
            return None
        alignment = aligned(large.lines, small.lines, list(zip(*ends, strict=True)), _describe)
        if alignment is None or (None in alignment and not _may_lack(pattern, alignment)):
            return None
        found += alignment
    return found


def _may_lack(pattern: Block, alignment: Alignment) -> bool:
    """Whether the layers that a block lacks are used nowhere else."""
    if len(pattern.methods) > 1:
        return False
    optional = [m for line, other in zip(pattern.lines, alignment, strict=True) if other is None for m in line.members]
    mentions = [member for line in pattern.lines for member in line.members]
    return all(mentions.count(member) == 1 and member in pattern.members for member in optional)


def _absences(row: Row) -> tuple[bool, ...]:
    """For an optional layer, whether each block lacks it. Empty for any other line."""
    return tuple(line is None for line in row) if None in row and row[0].is_link else ()


def _chains(rows: list[Row]) -> Iterator[list[Row]]:
    """The runs in which each line reads what the one before it gives."""
    chain = rows[:1]
    for row in rows[1:]:
        if row[0].uses != chain[-1][0].targets:
            yield chain
            chain = []
        chain.append(row)
    yield chain


def _as_module(lines: Sequence[Line], pattern: Block) -> Line:
    """One line for a chain. It is called the shortcut if it leads from an input to a sum."""
    is_added = any(line.code.template == "_0 + _1" and lines[-1].targets[0] in line.uses for line in pattern.lines)
    if len(lines) > 1 and not any(member.is_attribute for line in lines for member in line.members):
        for line in lines:
            line.name = ""
            for member in line.members:
                member.name = ""
    member = containers.chained(lines, even_one=False)
    if is_added and lines[0].uses[0] in pattern.methods[0].parameters and not member.is_attribute:
        member.hint, member.name = "shortcut", ""
    return Line(lines[-1].targets, Code.of(f"{member}({lines[0].uses[0]})"))
