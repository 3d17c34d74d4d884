"""Nest a flat list of lines into blocks: one for each model and custom layer, with a method for each kind of call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

from parity.program.nodes import leaves
from parity.source.port.names import BOUND, Namespace, identifier
from parity.translation.code import Code
from parity.translation.lines import Frame, Line, Member, Var

# The user's own class, a Sequential or functional model, or a stretch of lines that occurs several times, which is a
# "chain" if an `nn.Sequential` can do it.
Origin = Literal["custom", "container", "repeat", "chain"]


@dataclass(eq=False)
class Method:
    parameters: list[Var | Member]  # a member is passed where another block owns it
    lines: list[Line]
    result: Any  # variables, nested as they are returned
    names: dict[Any, str] = field(default_factory=dict)  # of the parameters, where the user gave them any


@dataclass(eq=False)
class Block:
    """One instance of a class that is still to be defined."""

    member: Member
    kind: str
    origin: Origin
    methods: list[Method] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def lines(self) -> list[Line]:
        return [line for method in self.methods for line in method.lines]

    @property
    def members(self) -> list[Member]:
        """Those that it owns, in the order of their first use."""
        passed = {each for method in self.methods for each in method.parameters}
        return list(dict.fromkeys(member for line in self.lines for member in line.members if member not in passed))


Blocks = dict[Member, Block]


def nested(lines: Sequence[Line], root: Frame, parameters: list[Var], result: Any) -> Blocks:
    """The blocks, with the model itself last."""
    for line in lines:
        line.frames = (root, *(frame for frame in line.frames if frame.member is not root.member))
    nesting = _Nesting(lines, list(leaves(result, Var)))
    body = _in_reading_order(nesting.lines(lines, 1), result) if root.is_container else nesting.lines(lines, 1)
    method = Method(list(parameters), body, result, {x.original: name for x, name in root.parameters.items()})
    return nesting.blocks | {root.member: Block(root.member, root.kind, _origin(root), [method], root.config)}


def inputs_of(lines: Iterable[Line]) -> list[Var]:
    """The variables that these lines read and do not assign."""
    made: set[Var] = set()
    found: dict[Var, None] = {}
    for line in lines:
        found.update(dict.fromkeys(x for x in line.uses if x not in made))
        made.update(line.targets)
    return list(found)


def calling(member: Member, method: Method, name: str = "") -> Line:
    """The line that calls a block's method, which has this name unless it is `forward`."""
    targets = list(leaves(method.result, Var))
    code = Code.of(f"{member}{name and f'.{name}'}({', '.join(map(repr, method.parameters))})")
    has_effect = not targets or any(line.kind == "effect" for line in method.lines)
    return Line(targets, code, name=member.name, kind="effect" if has_effect else "value", unpacks=len(targets) > 1)


def method_name(position: int) -> str:
    return f"forward_{position + 1}" if position else "forward"


class _Nesting:
    def __init__(self, lines: Sequence[Line], results: list[Var]) -> None:
        self.blocks: Blocks = {}
        self._position = {line: n for n, line in enumerate(lines)}
        self._last_use = {x: n for n, line in enumerate(lines) for x in line.uses} | dict.fromkeys(results, len(lines))
        # For each member, the blocks that every use of it is inside, outermost first. The last of them owns it.
        self._around: dict[Member, list[Member]] = {}
        for line in lines:
            path = [frame.member for frame in line.frames]
            for member, around in [*((m, path) for m in line.members), *((m, path[:n]) for n, m in enumerate(path))]:
                self._around[member] = [each for each in self._around.get(member, around) if each in around]

    def lines(self, lines: Sequence[Line], depth: int) -> list[Line]:
        """The lines of one call at this depth. Each call inside it becomes one line."""
        done: list[Line] = []
        for frame, group in groupby(lines, lambda line: line.frames[depth] if len(line.frames) > depth else None):
            own = list(group)
            done += own if frame is None else [self._call(frame, own, depth)]
        return _with_steps_bound(done)

    def _call(self, frame: Frame, lines: list[Line], depth: int) -> Line:
        """The line for a call. Its block gets a method for it, unless it has an equal one."""
        end, body = self._position[lines[-1]], self.lines(lines, depth + 1)
        names = {x.original: name for x, name in frame.parameters.items()}
        returned = [x.original for x in frame.results if isinstance(x, Var)]
        results = _ordered_as([x for line in body for x in line.targets if self._last_use.get(x, -1) > end], returned)
        passed = dict.fromkeys(m for line in body for m in line.members if self._around[m][-1] is not frame.member)
        body = _in_reading_order(body, results) if frame.is_container else body
        parameters: list[Var | Member] = [*_ordered_as(inputs_of(body), list(names)), *passed]
        method = Method(parameters, body, results[0] if len(results) == 1 else tuple(results), names)
        block = self.blocks.setdefault(frame.member, Block(frame.member, frame.kind, _origin(frame), [], frame.config))
        summaries, summary = list(map(_summary, block.methods)), _summary(method)
        turn = summaries.index(summary) if summary in summaries else len(summaries)
        if turn == len(summaries):
            block.methods.append(method)
        return replace(calling(frame.member, method, method_name(turn) if turn else ""), guard=frame.guard)


def _origin(frame: Frame) -> Origin:
    return "container" if frame.is_container else "custom"


def _ordered_as(variables: list[Var], order: list[Var]) -> list[Var]:
    """The variables in the order of another list, and then those that it lacks."""
    return sorted(variables, key=lambda x: order.index(x) if x in order else len(order))


def _summary(method: Method) -> list[Any]:
    """What two methods of one block have in common if they are the same."""
    numbers = {x: n for n, x in enumerate([*method.parameters, *(x for line in method.lines for x in line.targets)])}
    lines = [
        (line.code.template, line.code.settings, [numbers.get(s, s) for s in line.code.symbols])
        for line in method.lines
    ]
    return [lines, [numbers[x] for x in leaves(method.result, Var)], [line.guard for line in method.lines]]


def _with_steps_bound(lines: list[Line]) -> list[Line]:
    """Move what is computed for one step of a sequence into the loop over it."""
    bound: dict[Any, str] = {}
    done, names = [], Namespace(())
    for line in lines:
        if line.kind == "step":
            bound[line.targets[0]] = BOUND + names.add(identifier(line.targets[0].hint, "state"))
        elif bound.keys().isdisjoint(line.uses):
            done.append(line)
        elif line.kind == "loop":
            done.append(replace(line, code=Code.of(line.code.text(bound)), kind="value"))
            names = Namespace(())
        else:
            text = line.code.text(bound)
            bound |= {x: f"({text})[{n}]" if line.unpacks else text for n, x in enumerate(line.targets)}
    return done


def _in_reading_order(lines: list[Line], result: Any) -> list[Line]:
    """Keras runs a functional model's branches side by side. Here each is finished before the next begins."""
    if any(line.kind == "effect" or line.guard is not None for line in lines):
        return lines
    producer = {x: line for line in lines for x in line.targets}
    done: dict[Line, None] = {}
    stack = [(producer[x], False) for x in reversed(list(leaves(result, Var))) if x in producer]
    while stack:
        line, is_ready = stack.pop()
        if is_ready:
            done[line] = None
        elif line not in done:
            stack += [(line, True), *((producer[x], False) for x in reversed(line.uses) if x in producer)]
    return list(done)
