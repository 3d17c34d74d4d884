"""Put modules that run one after another into an `nn.Sequential`, or into a list that a loop goes through."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from itertools import pairwise

from parity.program.nodes import leaves
from parity.source.port.blocks import Block, Method
from parity.source.port.names import ATTRIBUTES, Namespace, snake_case, stem
from parity.translation.code import Code
from parity.translation.lines import Line, Member, Stored, Var


def stored_under(members: dict[Member, str]) -> dict[str, Stored]:
    """The weights of these members, by their keys in a module that holds each under its name."""
    return {
        f"{name}.{key}".rstrip("."): each for member, name in members.items() for key, each in member.stored.items()
    }


def is_chain(block: Block) -> bool:
    """Whether an `nn.Sequential` does what the block does."""
    (method, *others), lines = block.methods, block.lines
    members = [member for line in lines for member in line.members]
    ends = [method.parameters, *(line.targets for line in lines)]
    is_linked = all(line.is_link and line.uses == before for line, before in zip(lines, ends, strict=False))
    return (
        is_linked and not others and bool(lines) and [method.result] == ends[-1] and len(set(members)) == len(members)
    )


def chained(lines: Sequence[Line], *, even_one: bool = True) -> Member:
    """One module for these links. Its parts have names if the user gave any.

    Without `even_one`, a single module gets no `nn.Sequential` around it.
    """
    parts = [part for line in lines for part in _modules(line)]
    for part in parts:  # the padding that a layer needs does not take its name
        if not part.stored and any(other.stored and other.name == part.name for other in parts):
            part.name = ""
    is_container = parts[0].constructor.template.startswith("nn.Sequential(") and not parts[0].name
    if len(parts) == 1 and (is_container or not even_one):
        return parts[0]
    if not any(part.name for part in parts):
        return _container(parts, "nn.Sequential({})")
    names = Namespace(ATTRIBUTES).of_members(parts)
    pairs = ", ".join(f"{name}={part.constructor.text()}" for part, name in names.items())
    return Member("layers", constructor=Code.of(f"nn.Sequential(OrderedDict({pairs}))"), stored=stored_under(names))


def _modules(line: Line) -> list[Member]:
    """The modules that do what a link does. The first has its name."""
    if not line.modules:
        return line.members
    return [Member(_hint(code), "" if n else line.name, constructor=code) for n, code in enumerate(line.modules)]


def _hint(constructor: Code) -> str:
    """Such as "max_pool" for `nn.MaxPool2d(2)`."""
    hint = re.sub(r"\dd$", "", snake_case(re.sub(r"^nn\.|\(.*", "", constructor.template)))
    return hint.replace("re_lu", "relu").replace("si_lu", "silu").replace("zero_", "")


def _container(parts: Sequence[Member], form: str) -> Member:
    constructor = Code.of(form.format(", ".join(part.constructor.text() for part in parts)))
    return Member(
        "layers", constructor=constructor, stored=stored_under({part: str(n) for n, part in enumerate(parts)})
    )


def join_runs(block: Block, blocks: Container[Member]) -> None:
    """Make one member of each run of like blocks, or of the layers in one of the user's lists."""
    mentions = Counter(member for line in block.lines for member in line.members)
    for method in block.methods:
        reads = Counter([x for line in method.lines for x in line.uses] + list(leaves(method.result, Var)))

        def may_join(line: Line, method: Method = method) -> bool:
            member = line.callee
            is_call = member and line.kind == "value" and re.fullmatch(r"_0\((_\d+(, )?)+\)", line.code.template)
            if not (member and is_call and len(line.targets) == 1 and mentions[member] == 1 and line.guard is None):
                return False
            is_listed = re.search(r"\.\d+$", member.name) is not None
            return member not in method.parameters and (is_listed or (member in blocks and not member.is_attribute))

        runs = [[line] for line in method.lines[:1]]
        for before, line in pairwise(method.lines):
            is_next = may_join(before) and may_join(line) and _follows(before, line) and reads[before.targets[0]] == 1
            if is_next:
                runs[-1].append(line)
            else:
                runs.append([line])
        method.lines = [run[0] if len(run) == 1 else _joined(run) for run in runs]


def _follows(before: Line, line: Line) -> bool:
    """Whether a line calls a like module on the result of the one before, with the same other arguments."""
    a, b = before.members[0], line.members[0]
    is_alike = stem(a.name) == stem(b.name) and (a.hint == b.hint or "." in a.name)
    arguments = (*before.targets, *before.code.symbols[2:])
    return is_alike and line.code.template == before.code.template and line.code.symbols[1:] == arguments


def _joined(run: list[Line]) -> Line:
    parts, (first, *side) = [line.members[0] for line in run], run[0].code.symbols[1:]
    is_link = run[0].code.template == "_0(_1)"
    member = _container(parts, "nn.Sequential({})" if is_link else "nn.ModuleList([{}])")
    name = stem(parts[0].name)
    needs_plural = re.search("[a-rt-z]$", name) and "." not in parts[0].name  # a list of the user's has its name
    member.hint, member.name = "blocks", f"{name}s" if needs_plural else name
    code = Code(run[0].code.template, (member, first, *side))
    return Line(run[-1].targets, code, name=member.name, kind="value" if is_link else "repeat")
