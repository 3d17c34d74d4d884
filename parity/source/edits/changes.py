"""What a fix does to a graph, in the forms that source code can take: another argument, function or result.

The fix is applied to a copy, and the two graphs are compared. So every kind of fix is covered, and none has to
know about source code.
"""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from parity.layers.moves import MOVES
from parity.program.edits import Expression, Fix, edited
from parity.program.graph import Graph, Op
from parity.program.nodes import Ref, leaves
from parity.rules.operations import TESTS, used_tensors
from parity.source.edits import templates
from parity.source.edits.text import NoEdit
from parity.source.edits.wiring import Path, Wiring, arguments
from parity.torch_side import signatures

ABSENT = object()  # an argument that is not given
OPERATORS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "pow": "{} ** {}", "matmul": "{} @ {}"},
    **{"rsub": "{1} - {0}", "rdiv": "{1} / {0}", "rpow": "{1} ** {0}", "neg": "-{}", "tap": "{}"},
    **{name: f"{{}} {symbol} {{}}" for name, symbol in TESTS.items()},
}


@dataclass(frozen=True)
class NewWeight:
    """A parameter that the port does not have yet."""


@dataclass(frozen=True)
class Argument:
    op: int
    path: Path
    old: Any
    new: Any  # a constant, an `Expression`, a `NewWeight` or `ABSENT`


@dataclass(frozen=True)
class Result:
    """An expression in the place of a value. Among its operands, that value stands for what was computed before."""

    value: int
    expression: Expression


@dataclass(frozen=True)
class Function:
    """Another function of the same arguments, and perhaps of some `added` ones."""

    op: int
    name: str
    call: Any
    added: Mapping[str, Any]
    whole: Result  # the same change, with every argument written out


Change = Argument | Function | Result


def bypass(value: int, source: int) -> Result:
    """The change that leaves a value's operation out, and hands an earlier value on in its place."""
    return Result(value, Expression(f"v{source}", {f"v{source}": source}))


def drops_weights(fix: Fix, graph: Graph) -> bool:
    """Whether a fix leaves a weight unused. Its step may then agree, and the models still differ."""
    return bool(used_tensors(graph) - used_tensors(edited(graph, [fix])))


def changes(fix: Fix, wiring: Wiring) -> list[Change]:
    try:
        after = edited(wiring.graph, [fix])
    except LookupError as error:  # it builds on another fix, and gets its turn when that one is made
        raise NoEdit from error
    return [part for change in _Comparison(wiring, after) for part in _simplified(change, wiring)]


class _Comparison:
    """The changes from a graph to its edited copy. In the code that it writes, `v7` stands for the value 7."""

    def __init__(self, wiring: Wiring, after: Graph) -> None:
        self._wiring, self._before, self._after = wiring, wiring.graph, after
        pairs = zip(self._before.ops, after.ops, strict=False)
        self._changed = [(index, old, new) for index, (old, new) in enumerate(pairs) if old is not new]
        # A value that is defined anew keeps its position, and what it was before gets another.
        outputs = (pair for _, old, new in self._changed for pair in zip(new.outputs, old.outputs, strict=False))
        self._former = {new: old for new, old in outputs if new != old}

    def __iter__(self) -> Iterator[Change]:
        for index, old, new in self._changed:
            if (old.kind, old.call, len(old.args)) != (new.kind, new.call, len(new.args)):
                whole = Result(old.outputs[0], self._expression(self._call(new)))
                added = {key: given for key, given in new.kwargs.items() if old.kwargs.get(key, ABSENT) != given}
                is_alike = new.call and new.args == old.args and not any(leaves(added, Ref))
                yield Function(index, new.kind, new.call, added, whole) if is_alike else whole
                continue
            before, after = arguments(old), arguments(new)
            for key in before | after:
                yield from self._arguments(index, (key,), before.get(key, ABSENT), after.get(key, ABSENT))
        for value in self._former.values():
            op = self._after.producer(value)
            assert op is not None
            yield Result(value, self._expression(self._call(op)))

    def _arguments(self, index: int, path: Path, old: Any, new: Any) -> Iterator[Argument]:
        is_for_each_axis = type(new) is int and isinstance(old, tuple) and old and old == (new,) * len(old)
        if old is new or (type(old) is type(new) and old == new) or is_for_each_axis:
            return
        if not any(leaves(new, Ref)):
            yield Argument(index, path, old, new)
        elif isinstance(new, list | tuple) and isinstance(old, list | tuple) and len(old) == len(new):
            for position, pair in enumerate(zip(old, new, strict=True)):
                yield from self._arguments(index, (*path, position), *pair)
        elif isinstance(new, Ref) and new.value >= len(self._before.values) and self._after.values[new.value].tensor:
            yield Argument(index, path, old, NewWeight())
        else:
            yield Argument(index, path, old, self._expression(self._code(new)))

    def _expression(self, code: str) -> Expression:
        tree = templates.parsed(code)
        used = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        operands = {name: int(name[1:]) for name in used if name[0] == "v" and name[1:].isdigit()}
        return Expression(_as_code(tree), operands)

    def _code(self, given: Any) -> str:
        if isinstance(given, list | tuple) and any(leaves(given, Ref)):
            return f"[{', '.join(map(self._code, given))}]"
        if not isinstance(given, Ref):
            return f"({templates.literal(given)})"
        value = self._former.get(given.value, given.value)
        if value < len(self._before.values):
            return f"v{value if given.value in self._former else self._wiring.plain(value)}"
        if (op := self._after.producer(value)) is None:
            constant = self._after.values[value].constant
            if constant is None or self._after.values[value].size != 1:
                raise NoEdit
            return f"({templates.literal(constant.item())})"
        return f"({self._call(op)})"

    def _call(self, op: Op) -> str:
        if op.kind == "code":
            return renamed(op.args[0], {name: self._code(given) for name, given in op.kwargs.items()})
        if op.kind == "getitem" and not any(leaves(op.args[1], Ref)):
            index = op.args[1] if isinstance(op.args[1], tuple) else [op.args[1]]
            return f"{self._code(op.args[0])}[{', '.join(map(templates.literal, index))}]"
        named = dict(op.kwargs)
        given = [self._code(each) for each in (*([named.pop("input")] if "input" in named else []), *op.args)]
        if op.kind in OPERATORS and not named:
            return OPERATORS[op.kind].format(*given)
        if (prefix := signatures.prefix(op.call)) is None:
            raise NoEdit
        owner = prefix or given.pop(0)
        return f"{owner}.{op.kind}({', '.join([*given, *(f'{k}={self._code(v)}' for k, v in named.items())])})"


def renamed(code: str, operands: Mapping[str, str]) -> str:
    """Code with other code in the place of some names."""

    class Renaming(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return templates.parsed(operands[node.id]) if node.id in operands else node

    return _as_code(Renaming().visit(templates.parsed(code)))


def _as_code(tree: ast.AST) -> str:
    """With double quotes, and without the parentheses that are not needed."""
    text = ast.unparse(tree)
    return text if '"' in text else text.replace("'", '"')


def _simplified(change: Change, wiring: Wiring) -> Iterator[Change]:
    """The same change, said so that it leaves no dead code behind and names no tap."""
    graph = wiring.graph
    if isinstance(change, Function):
        yield change
        return
    if isinstance(change, Result):
        index, plain = graph.values[change.value].op, wiring.plain(change.value)
        assert index is not None
        if plain == change.value and (later := _past_moves(change, wiring)):
            yield later
        elif plain == change.value:
            yield from _without_bypassed(change, wiring)
        else:
            expression = _with_operand(change.expression, change.value, plain)
            yield from _simplified(Argument(index, (0,), Ref(plain), expression), wiring)
        return
    op = graph.ops[change.op]
    if op.kind == "tap" and wiring.users(op.outputs[0]):
        for user, path in wiring.uses(op.outputs[0]):
            yield from _simplified(Argument(user, path, change.old, change.new), wiring)
    elif isinstance(change.new, Expression) and isinstance(change.old, Ref):
        old = wiring.plain(change.old.value)
        producer, used = graph.producer(old), set(change.new.operands.values())
        is_bypassed = producer and used and used <= set(wiring.data(producer)) and len(wiring.users(old)) == 1
        is_at_end = producer and (op.kind == "tap" or _past_moves(Result(old, change.new), wiring))
        yield from _simplified(Result(old, change.new), wiring) if is_bypassed or is_at_end else [change]
    else:
        yield change


def _past_moves(change: Result, wiring: Wiring) -> Result | None:
    """A stock module may end by rearranging a value. Code can only be put around what it returns."""
    value, made = change.value, wiring.graph.producer(change.value)
    if not (made and made.in_module) or set(change.expression.operands.values()) != {value}:
        return None
    while len(users := wiring.users(value)) == 1:
        op = wiring.graph.ops[users[0]]
        if op.kind == "tap" or op.kind not in MOVES or not op.in_module or op.scope != made.scope:
            break
        value = op.outputs[0]
    return None if value == change.value else Result(value, _with_operand(change.expression, change.value, value))


def _without_bypassed(change: Result, wiring: Wiring) -> list[Change]:
    """If the expression skips some operations, remove those, and start from the last one's result."""
    op, starts = wiring.graph.producer(change.value), set(change.expression.operands.values())
    if op is None or len(starts) != 1 or change.value in starts or len(data := wiring.data(op)) != 1:
        return [change]
    removals, value = list[Change](), data[0]
    while value not in starts:
        before = wiring.graph.producer(value)
        if before is None or len(sources := wiring.data(before)) != 1 or len(wiring.users(value)) != 1:
            return [change]
        removals.append(bypass(value, sources[0]))
        value = sources[0]
    return [Result(change.value, _with_operand(change.expression, value, data[0])), *removals]


def _with_operand(expression: Expression, old: int, new: int) -> Expression:
    return Expression(expression.code, {k: new if value == old else value for k, value in expression.operands.items()})
