"""Find stretches of lines that occur several times, and make each occurrence a block of one new class.

A stretch has one of three *forms*. Those with branches come first, so that a residual block stays whole. Chains such as
convolution, norm and activation come next, and last those that take two tensors.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, pairwise, takewhile
from typing import Any

from parity.program.nodes import leaves
from parity.source.port.blocks import Block, Blocks, Method, calling, inputs_of
from parity.source.port.variants import MOST_OPTIONAL, aligned, fingerprint
from parity.translation.lines import Line, Member, Var

_LONGEST = 120  # lines in a stretch
_LEAST_SAVED = {"branches": 2, "chain": 5, "two inputs": 8}  # lines, for a new class to be worth reading
_MANY = 8  # so many chains are folded even where that loses some of the user's names


def fold(blocks: Blocks) -> None:
    """Add the new blocks, and put a call of each in the place of its lines."""
    numbers = count()
    for form in _LEAST_SAVED:
        while found := _best(form, list(_bodies(blocks))):
            kind = f"{_class_name(found[0].lines, form)} {next(numbers)}"
            for body in dict.fromkeys(stretch.body for stretch in found):
                own = [stretch for stretch in found if stretch.body is body]
                own += body.variants(own) if form == "branches" else []
                for stretch in sorted(own, key=lambda stretch: -stretch.start):
                    block = _block(stretch.lines, kind, body.block.config if body.block.origin == "custom" else {})
                    blocks[block.member] = replace(block, origin="chain") if form == "chain" else block
                    body.method.lines[stretch.start : stretch.end] = [calling(block.member, block.methods[0])]


def _bodies(blocks: Blocks) -> Iterator["_Body"]:
    def describe(member: Member) -> Hashable:
        if member not in blocks:
            return member.kind, member.constructor.template, member.hint
        block = blocks[member]
        return tuple(fingerprint(line, describe) for line in block.lines) if block.origin == "container" else block.kind

    return (_Body(block, method, describe, blocks) for block in list(blocks.values()) for method in block.methods)


class _Body:
    """The lines of one method, with what is needed to tell which stretches of them can stand alone."""

    def __init__(self, block: Block, method: Method, describe: Callable[[Member], Hashable], blocks: Blocks) -> None:
        self.blocks = blocks
        self.block, self.method, self.lines, self.describe = block, method, list(method.lines), describe
        self.prints = [hash(fingerprint(line, describe)) for line in self.lines]
        self.made_at = {x: (n, k) for n, line in enumerate(self.lines) for k, x in enumerate(line.targets)}
        self.last_use = {x: n for n, line in enumerate(self.lines) for x in line.uses}
        self.last_use |= dict.fromkeys(leaves(method.result, Var), len(self.lines))
        self.mentions = Counter(member for line in block.lines for member in line.members)
        self.mentions.update(each for each in method.parameters if isinstance(each, Member))

    def is_foldable(self, position: int) -> bool:
        """A layer that the user's class keeps under a name of its own stays there."""
        line = self.lines[position]
        is_named = any(member.is_attribute and "." not in member.name for member in line.members)
        return line.guard is None and line.kind == "value" and not is_named

    def variants(self, found: list["_Stretch"]) -> list["_Stretch"]:
        """The stretches that differ from these by a few optional lines."""
        taken, pattern, variants = {n for each in found for n in range(each.start, each.end)}, found[0], []
        lengths = range(len(pattern.lines) + MOST_OPTIONAL, max(len(pattern.lines) - MOST_OPTIONAL - 1, 1), -1)
        for stretch in (_Stretch(self, start, start + n) for start in range(len(self.lines)) for n in lengths):
            places = range(stretch.start, stretch.end)
            is_free = stretch.end <= len(self.lines) and taken.isdisjoint(places) and all(map(self.is_foldable, places))
            if is_free and stretch.stands_alone and stretch.is_variant_of(pattern):
                variants.append(stretch)
                taken.update(places)
        return variants


@dataclass(eq=False)
class _Stretch:
    body: _Body
    start: int
    end: int

    @cached_property
    def lines(self) -> list[Line]:
        return self.body.lines[self.start : self.end]

    @cached_property
    def inputs(self) -> list[Var]:
        return inputs_of(self.lines)

    @property
    def stands_alone(self) -> bool:
        """Whether it gives one result, and has its layers to itself."""
        *inner, last = (x for line in self.lines for x in line.targets)
        if any(self.body.last_use.get(x, -1) >= self.end for x in inner) or last.is_number or self.lines[-1].unpacks:
            return False
        mentions = Counter(member for line in self.lines for member in line.members)
        return bool(mentions) and all(self.body.mentions[member] == n for member, n in mentions.items())

    @cached_property
    def has_own_name(self) -> bool:
        """Whether the names of its layers start alike, and as no other layer's does."""
        prefix, others = _prefix(self.lines), self.body.lines[: self.start] + self.body.lines[self.end :]
        return bool(prefix) and not any(m.name.startswith(f"{prefix}_") for line in others for m in line.members)

    def is_variant_of(self, pattern: "_Stretch") -> bool:
        if len(self.inputs) != len(pattern.inputs) or (pattern.has_own_name and not self.has_own_name):
            return False
        large, small = (self, pattern) if len(self.lines) > len(pattern.lines) else (pattern, self)
        if 3 * (len(large.lines) - len(small.lines)) > len(large.lines) + 2:  # over about a third would be optional
            return False
        ends = list(
            zip([*large.inputs, *large.lines[-1].targets], [*small.inputs, *small.lines[-1].targets], strict=True)
        )
        alignment = aligned(large.lines, small.lines, ends, self.body.describe)
        if alignment is None:
            return False
        if large is pattern:  # one that lacks the first lines has to keep its branches
            return alignment[0] is not None or any(len(line.uses) > 1 for line in self.lines)
        # A layer before or after the block is no optional part of it.
        first, last = self.lines[0], self.lines[-1]
        is_branch = bool(first.uses) and sum(first.uses[0] in line.uses for line in self.lines) > 1
        return (alignment[-1] is not None or len(last.uses) > 1) and (alignment[0] is not None or is_branch)


def _best(form: str, bodies: list[_Body]) -> list[_Stretch]:
    """The occurrences of the stretch that saves the most lines. One that starts with weights wins a tie."""
    bodies = [body for body in bodies if body.block.origin != "chain"]
    best: list[_Stretch] = []
    most = (_LEAST_SAVED[form], False)
    for equal in _equal_stretches(bodies):
        length = equal[0].end - equal[0].start
        if _saved(len(equal), length) < most[0]:
            continue
        found = _apart([stretch for stretch in equal if stretch.stands_alone])
        found = [each for each in found if each.body.block.origin != "custom" or _has_neighbour(each, found)]
        times = _times(found, form)
        score = _saved(times, length), any(member.stored for member in equal[0].lines[0].members)
        is_better = score > most or (score == most and not best)
        if times > 1 and is_better and _form(found) == form and _is_natural(found, form):
            best, most = found, score
    return best


def _saved(times: int, length: int) -> int:
    """The lines are written once, and each occurrence leaves a call."""
    return (times - 1) * length - times


def _equal_stretches(bodies: list[_Body]) -> Iterator[list[_Stretch]]:
    """Sets of stretches that have the same lines wired alike. Each set grows by a line until it has come apart."""
    growing: list[list[tuple[_Body, int, dict[Any, int]]]] = [
        [(body, start, {}) for body in bodies for start in range(len(body.lines))]
    ]
    for length in range(1, _LONGEST):
        longer = defaultdict(list)
        for number, group in enumerate(growing):
            for body, start, outside in group:
                if (at := start + length - 1) < len(body.lines) and body.is_foldable(at):
                    places = [body.made_at.get(symbol, (-1, 0)) for symbol in body.lines[at].code.symbols]
                    wiring = tuple(
                        (at - n, k) if n >= start else outside.setdefault(symbol, len(outside))
                        for symbol, (n, k) in zip(body.lines[at].code.symbols, places, strict=True)
                    )
                    longer[number, body.prints[at], wiring].append((body, start, outside))
        growing = [group for group in longer.values() if len(group) > 1]
        for group in growing if length > 1 else ():
            yield [_Stretch(body, start, start + length) for body, start, _ in group]


def _apart(stretches: list[_Stretch]) -> list[_Stretch]:
    """The stretches without those that overlap an earlier one."""
    kept: list[_Stretch] = []
    for stretch in stretches:
        if not kept or kept[-1].body is not stretch.body or kept[-1].end <= stretch.start:
            kept.append(stretch)
    return kept


def _has_neighbour(stretch: _Stretch, others: list[_Stretch]) -> bool:
    """In the user's own code, only what a loop has repeated is folded."""
    return any(
        other.body is stretch.body and (other.start == stretch.end or other.end == stretch.start) for other in others
    )


def _times(found: list[_Stretch], form: str) -> int:
    """How often the stretch would be written out. The blocks of one class are written once."""
    by_class: dict[Hashable, int] = {}
    for body, times in Counter(stretch.body for stretch in found).items():
        key = body.block.kind, tuple(body.prints) if body.block.origin == "container" else None
        by_class[key] = max(by_class.get(key, 0), times)
    most = max(by_class.values(), default=0)
    return sum(by_class.values()) if form == "chain" and most > 2 else most


def _form(found: list[_Stretch]) -> str | None:
    lines = found[0].lines
    if all(line.is_link and line.uses == previous.targets for previous, line in pairwise(lines)) and lines[0].is_link:
        return "chain"
    # An input that all occurrences share, such as an encoder's output, does not count.
    inputs = zip(*(stretch.inputs for stretch in found if stretch.body is found[0].body), strict=True)
    varying = sum(len(set(each)) > 1 and each[0].is_floating for each in inputs)
    return "branches" if varying < 2 else "two inputs" if varying == 2 else None


def _is_natural(found: list[_Stretch], form: str) -> bool:
    """Whether a person would make this a block: it is not two like blocks, and it keeps the names of its layers."""
    if form != "chain":
        parts = [frozenset(_layer_kinds(part)) for part in _branching_parts(found[0].lines)]
        return len(set(parts)) == len(parts)
    has_blocks = any(member in found[0].body.blocks for line in found[0].lines for member in line.members)
    is_whole_body = any(len(stretch.lines) == len(stretch.body.lines) for stretch in found)
    keeps_names = all(stretch.has_own_name or not any(line.name for line in stretch.lines) for stretch in found)
    is_small = sum(bool(line.members) for line in found[0].lines) < 3
    starts_with_layer = any(member.stored for member in found[0].lines[0].members)
    return (
        starts_with_layer and not (has_blocks or is_whole_body) and (keeps_names or (len(found) >= _MANY and is_small))
    )


def _branching_parts(lines: Sequence[Line]) -> Iterator[list[Line]]:
    """The parts between the places where only one tensor is in use, if they have more than one line."""
    last_use = {x: n for n, line in enumerate(lines) for x in line.uses if x.is_floating}
    part, reach = [], next(iter(last_use.values()), 0)
    for n, line in enumerate(lines):
        part.append(line)
        if reach <= n:
            if len(part) > 1 and any(line.members for line in part):
                yield part
            part = []
        reach = max([reach, *(last_use.get(x, 0) for x in line.targets)])


def _layer_kinds(lines: Sequence[Line]) -> Iterator[str]:
    return (member.hint or member.name.partition(".")[0] for line in lines for member in line.members)


def _prefix(lines: Sequence[Line]) -> str:
    """What the user's names of these layers start with, up to an underscore."""
    names = list(dict.fromkeys(member.name for line in lines for member in line.members if member.name))
    if len(names) < 2 or any("." in name for name in names):
        return "".join(names[:1]) if len(names) == 1 and "." not in names[0] else ""
    columns = zip(*(name.split("_") for name in names), strict=False)
    return "_".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns))


def _class_name(lines: Sequence[Line], form: str) -> str:
    """A chain becomes a function, and so has a name in lower case."""
    hints, templates = list(_layer_kinds(lines)), [line.code.template for line in lines]
    if form == "chain" and "fc" in hints:
        return "dense_block"
    if form == "chain":
        return "conv_block" if any(re.search("conv|wise", hint) for hint in hints) else "block"
    if any("attention" in hint for hint in hints):
        return "TransformerBlock"
    if "_0 + _1" in templates:
        return "ResidualBlock"
    return "ConcatBlock" if any("torch.cat" in template for template in templates) else "Block"


def _block(lines: list[Line], kind: str, config: dict[str, Any]) -> Block:
    """What the layers' names have in common names the block, and the rest names them inside it."""
    prefix = _prefix(lines)
    members = list(dict.fromkeys(member for line in lines for member in line.members))
    name = prefix or next((member.name for member in members if "." not in member.name), "")
    lists = [member.name.partition(".")[0].removesuffix("s") if "." in member.name else "" for member in members]
    for n, (member, listed) in enumerate(zip(members, lists, strict=True)):
        number = lists[: n + 1].count(listed) if lists.count(listed) > 1 else ""
        rest = f"{listed}{number}" if listed else member.name[len(prefix) :].strip("_") if prefix else ""
        member.name, member.is_attribute = re.sub(r"^(\d+)_(.*)", r"\2\1", rest), False
    for line in lines:
        line.name = ""
    return Block(
        Member("block", name), kind, "repeat", [Method(list(inputs_of(lines)), lines, lines[-1].targets[0])], config
    )
