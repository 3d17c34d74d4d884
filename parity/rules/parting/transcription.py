"""Write Keras's parted operations as PyTorch code, and put that in the place of a PyTorch value.

One operation in the place of the value that it starts from is an operation that PyTorch lacks. One in the place of
a parted value is another operation. Several are a new piece of code.
"""

import ast
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from parity.layers.moves import MOVES
from parity.matching import scores
from parity.matching.align import distance
from parity.matching.arrangement import channels_at
from parity.program.edits import Expression, Redefine, Rewire
from parity.program.nodes import Node, Ref
from parity.program.spelling import spell
from parity.recording.data import Array
from parity.rules.parting.alignment import Alignment
from parity.rules.parting.changes import Change, Kind
from parity.rules.places import name_of_value

_NAMES = "xyzuvw"
_MOST_NODES = 12  # longer code is no fix that anyone would paste
_MOST_PLACES = 6
_MOST_AXES = 5


@dataclass
class _Code:
    """Code in the making. The axes are those of its first operand: Keras's, in PyTorch's order."""

    operands: dict[int, str] = field(default_factory=dict)  # the name of each PyTorch value
    axes: tuple[int, ...] = ()
    nodes: list[Node] = field(default_factory=list)

    def axis(self, keras: int) -> int:
        is_moved = list(self.axes) != sorted(self.axes)
        return self.axes.index(keras % len(self.axes)) if is_moved else keras


def transcriptions(alignment: Alignment) -> Iterator[tuple[int, Change]]:
    """Each change comes with the number of operations that it writes."""
    holders = _holders(alignment)
    for node in alignment.parted_nodes[:_MOST_NODES]:
        seen = set()
        for choice in (-1, 0):  # a value may be there in several layouts: as it was last moved, and as it was made
            code = _Code()
            text = _written(alignment, node, {value: found[choice] for value, found in holders.items()}, code)
            if text and code.operands and (key := (text, *code.operands)) not in seen:
                seen.add(key)
                expression = Expression(_tidied(text), {name: value for value, name in code.operands.items()})
                yield from ((len(code.nodes), change) for change in _placed(alignment, expression, node, code))


def _holders(alignment: Alignment) -> dict[int, list[tuple[int, tuple[int, ...]]]]:
    """For each Keras value, the PyTorch values that equal it in some order of its axes, with that order."""
    difference, graph, found = alignment.difference, alignment.graph, dict[int, list[tuple[int, tuple[int, ...]]]]()
    read = {value for node in alignment.parted_nodes for value in node.inputs}
    stored = difference.replay.run.stored
    pairs: list[tuple[int, int, Array | None]]
    pairs = [(keras, value, alignment.values[value]) for value, twins in alignment.twins.items() for keras in twins]
    pairs += [
        (stored[a.tensor], v, None)
        for v, a in difference.plan.anchors.items()
        if v not in alignment.values and v < difference.value
    ]
    for keras, value, array in sorted(pairs, key=lambda pair: pair[1]):
        if keras not in read or ((op := graph.producer(value)) and op.kind == "tap"):
            continue
        wanted, held = alignment.keras.values[keras], difference.replay.given(value) if array is None else array
        if (axes := _axes(wanted, held)) is not None:
            found.setdefault(keras, []).append((value, axes))
    return found


def _axes(keras: Array, torch: Array) -> tuple[int, ...] | None:
    """The order of Keras's axes in which the two are equal. Where some have length one, the usual orders come first."""
    if keras.ndim != torch.ndim or keras.ndim > _MOST_AXES or torch.dtype.kind not in "biuf":
        return None
    rank = keras.ndim
    for axes in (tuple(range(rank)), channels_at(1, rank), *itertools.permutations(range(rank))):
        if (moved := keras.transpose(axes)).shape == torch.shape and distance(
            *np.nan_to_num([moved, torch])
        ) < scores.SAME:
            return axes
    return None


def _written(
    alignment: Alignment, node: Node, holders: dict[int, tuple[int, tuple[int, ...]]], code: _Code
) -> str | None:
    def operand(ref: Ref) -> str | None:
        if ref.value in holders and len(code.operands) < len(_NAMES):
            value, axes = holders[ref.value]
            code.axes = code.axes or axes
            return code.operands.setdefault(value, _NAMES[len(code.operands)])
        source = next((each for each in alignment.parted_nodes if each.outputs == [ref.value]), None)
        return _written(alignment, source, holders, code) if source else None

    code.nodes.append(node)
    if len(code.nodes) > _MOST_NODES:
        return None
    names = {value: operand(Ref(value)) for value in node.inputs}  # first, since they settle the axes
    return spell(node, lambda ref: names[ref.value], code.axis)


def _tidied(code: str) -> str:
    """Without the brackets that change nothing.

    >>> _tidied("((x) * (0.5)) + (-1.0)")
    'x * 0.5 - 1.0'
    """
    return re.sub(r" \+ -(?=\d)", " - ", ast.unparse(ast.parse(code))).replace(", keepdim=False", "")


def _placed(alignment: Alignment, expression: Expression, node: Node, code: _Code) -> Iterator[Change]:
    difference, graph, operands = alignment.difference, alignment.graph, expression.operands
    made = alignment.keras.values.get(node.outputs[0])

    def fits(value: int) -> bool:
        return made is None or graph.values[value].size == made.size

    def wording(verb: str, own: list[int]) -> str:
        """`own` are the values that the code at this place has at hand."""
        names = {value: f"its operand {place}" for place, value in enumerate(own, 1)}
        meanings = [f"{n} is {names.get(v) or name_of_value(difference.plan, graph, v)}" for n, v in operands.items()]
        is_plain = list(operands.values()) == own[:1]
        return f"{verb} {{}}" + f", where {' and '.join(meanings)}".replace("{", "{{").replace("}", "}}") * (
            not is_plain
        )

    for value in operands.values() if len(operands) == 1 else filter(fits, operands.values()):
        readers = [index for index, op in difference.ops.items() if value in op.inputs]
        users = [index for index in readers if max(operands.values()) < graph.ops[index].outputs[0]]
        # First for all that read the value, and then for one at a time.
        for group in dict.fromkeys([tuple(users), *((user,) for user in users)]) if users else ():
            is_whole = (
                len(group) == len(readers)
                and value == max(operands.values())
                and value not in difference.segment.starts
            )
            text = wording("add", [value] * (len(operands) == 1))
            fix = Redefine(value, expression, text) if is_whole else Rewire(value, group, expression, text)
            at = _line_for(alignment, node, value, group[0])
            yield Change("missing", fix, at, graph.ops[group[0]].outputs[0], expression.code, "nothing")
    ends = (index for index in alignment.parted_ops if fits(graph.ops[index].outputs[0]))
    for index in [index for index in ends if alignment.is_users(graph.ops[index])][:_MOST_PLACES]:
        op = graph.ops[index]
        replaced = [graph.ops[n].kind for n in sorted(graph.between(op.outputs[:1], alignment.twins)[0])]
        replaced = [kind for kind in replaced if kind not in MOVES] or [op.kind]
        if max(operands.values()) < op.outputs[0]:
            fix = Redefine(op.outputs[0], expression, wording("use", op.inputs))
            kind: Kind = "function" if len(replaced) == len(code.nodes) == 1 else "code"
            yield Change(kind, fix, index, op.outputs[0], expression.code, ", ".join(replaced))


def _line_for(alignment: Alignment, node: Node, value: int, user: int) -> int:
    """The operation at whose line a missing one belongs: that before it, unless Keras has it with the next."""
    before, nodes = alignment.graph.values[value].op, alignment.keras.nodes

    def is_beside(others: list[Node]) -> bool:
        return any(node.span and other.span and other.span.line == node.span.line for other in others)

    is_with_next = is_beside([each for each in nodes if node.outputs[0] in each.inputs])
    is_with_last = is_beside([each for each in nodes if set(each.outputs) & set(node.inputs)])
    return user if before is None or (is_with_next and not is_with_last) else before
