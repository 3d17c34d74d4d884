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
from parity.program.spelling import shortest, spell
from parity.recording.data import Array
from parity.rules.parting.alignment import Alignment
from parity.rules.parting.candidates import Candidate, Kind
from parity.rules.places import escaped, name_of_value

_NAMES = "xyzuvw"
_MOST_NODES = 12  # longer code is no fix that anyone would paste
_MOST_CHANNELS = 16  # nor is a longer list of numbers
_MOST_PLACES = 6  # parted values in whose place one piece of code is tried
_MOST_AXES = 5  # every order of the axes is tried, which is 120 orders for five


@dataclass
class _Code:
    """Code in the making. The axes are those of its first operand: Keras's, in PyTorch's order."""

    operands: dict[int, str] = field(default_factory=dict)  # the name of each PyTorch value
    axes: tuple[int, ...] = ()
    nodes: list[Node] = field(default_factory=list)

    def axis(self, keras: int) -> int:
        is_moved = list(self.axes) != sorted(self.axes)
        return self.axes.index(keras % len(self.axes)) if is_moved else keras


def transcriptions(alignment: Alignment) -> Iterator[tuple[int, Candidate]]:
    """Each change comes with the number of operations that it writes."""
    holders = _holders(alignment)
    reorderings = [node for node in alignment.keras.nodes if node.kind in ("flip", "roll")]  # their values stay alike
    for node in (*alignment.parted_nodes[:_MOST_NODES], *reorderings[:_MOST_NODES]):
        seen = set()
        for choice in (-1, 0):  # a value may be there in several layouts: as it was last moved, and as it was made
            code = _Code()
            text = _written(alignment, node, {value: found[choice] for value, found in holders.items()}, code)
            if text and code.operands and (key := (text, *code.operands)) not in seen:
                seen.add(key)
                expression = Expression(tidied(text), {name: value for value, name in code.operands.items()})
                size = len(code.nodes)
                found = (*_added(alignment, expression, node), *_instead(alignment, expression, node, size))
                yield from ((size, candidate) for candidate in found)


def _holders(alignment: Alignment) -> dict[int, list[tuple[int, tuple[int, ...]]]]:
    """For each Keras value, the PyTorch values that equal it in some order of its axes, with that order."""
    difference, graph, found = alignment.difference, alignment.graph, dict[int, list[tuple[int, tuple[int, ...]]]]()
    read = {value for node in alignment.keras.nodes for value in node.inputs}
    stored = difference.replay.run.stored
    pairs: list[tuple[int, int, Array | None]]
    pairs = [(keras, value, alignment.values[value]) for value, alike in alignment.alike.items() for keras in alike]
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
        moved = keras.transpose(axes)
        if moved.shape == torch.shape and distance(*np.nan_to_num([moved, torch])) < scores.SAME:
            return axes
    return None


def _written(
    alignment: Alignment, node: Node, holders: dict[int, tuple[int, tuple[int, ...]]], code: _Code
) -> str | None:
    """A node as PyTorch code. An operand that no PyTorch value holds is written out too."""

    def operand(ref: Ref) -> str | None:
        if ref.value in holders and len(code.operands) < len(_NAMES):
            value, axes = holders[ref.value]
            code.axes = code.axes or axes
            return code.operands.setdefault(value, _NAMES[len(code.operands)])
        source = next((each for each in alignment.keras.nodes if each.outputs == [ref.value]), None)
        return _written(alignment, source, holders, code) if source else None

    code.nodes.append(node)
    if len(code.nodes) > _MOST_NODES:
        return None
    tables = {value: table for value in node.inputs if (table := alignment.keras.constant(value)) is not None}
    names = {value: operand(Ref(value)) for value in node.inputs}  # first, since they settle the axes
    names |= {value: _vector(table, code) for value, table in tables.items() if not names[value]}
    return spell(node, lambda ref: names[ref.value], code.axis)


def _vector(numbers: Array, code: _Code) -> str | None:
    """A constant with one number for each channel, on the device of the first operand."""
    is_vector = numbers.shape[-1:] == (numbers.size,) and numbers.dtype.kind == "f" and np.isfinite(numbers).all()
    if not (is_vector and numbers.size <= _MOST_CHANNELS and code.axes):
        return None
    later_axes = len(code.axes) - 1 - code.axes.index(len(code.axes) - 1)
    listed = f"{_NAMES[0]}.new_tensor({[shortest(number) for number in numbers.ravel().tolist()]})"
    return listed + f".view(-1{', 1' * later_axes})" * bool(later_axes)


def tidied(code: str) -> str:
    """Without the brackets that change nothing.

    >>> tidied("((x) * (0.5)) + (-1.0)")
    'x * 0.5 - 1.0'
    """
    return re.sub(r" \+ -(?=\d)", " - ", ast.unparse(ast.parse(code))).replace(", keepdim=False", "")


def _added(alignment: Alignment, expression: Expression, node: Node) -> Iterator[Candidate]:
    """The code in the place of one of its own operands: first for all that read this, and then for one at a time."""
    difference, ops, operands = alignment.difference, alignment.graph.ops, list(expression.operands.values())
    for value in (value for value in operands if len(operands) == 1 or _fits(alignment, value, node)):
        readers = tuple(index for index, op in difference.ops.items() if value in op.inputs)
        users = tuple(index for index in readers if max(operands) < ops[index].outputs[0])
        wording = _wording(alignment, "add", expression, operands if len(operands) == 1 else [])
        for group in dict.fromkeys([users, *((user,) for user in users)]) if users else ():
            is_whole = group == readers and value == max(operands) and value not in difference.segment.starts
            fix = Redefine(value, expression, wording) if is_whole else Rewire(value, group, expression, wording)
            at = _line_for(alignment, node, value, group[0])
            yield Candidate("missing", fix, at, ops[group[0]].outputs[0], expression.code, "nothing")


def _instead(alignment: Alignment, expression: Expression, node: Node, size: int) -> Iterator[Candidate]:
    """The code, which has `size` operations, in the place of a parted value."""
    graph, last = alignment.graph, max(expression.operands.values())
    places = ((index, graph.ops[index]) for index in alignment.parted_ops if alignment.is_editable(graph.ops[index]))
    fitting = ((index, op) for index, op in places if last < op.outputs[0] and _fits(alignment, op.outputs[0], node))
    for index, op in itertools.islice(fitting, _MOST_PLACES):
        kinds = (graph.ops[each].kind for each in sorted(graph.between(op.outputs[:1], alignment.alike)[0]))
        replaced = [kind for kind in kinds if kind not in MOVES] or [op.kind]
        fix = Redefine(op.outputs[0], expression, _wording(alignment, "use", expression, op.inputs))
        kind: Kind = "function" if len(replaced) == size == 1 else "code"
        yield Candidate(kind, fix, index, op.outputs[0], expression.code, ", ".join(replaced))


def _fits(alignment: Alignment, value: int, node: Node) -> bool:
    made = alignment.keras.values.get(node.outputs[0])
    return made is None or alignment.graph.values[value].size == made.size


def _wording(alignment: Alignment, verb: str, expression: Expression, own: list[int]) -> str:
    """Say what the names in the code stand for. `own` are the operands that the code at that place has now."""
    if list(expression.operands.values()) == own[:1]:
        return f"{verb} {{}}"
    names = {value: f"its operand {place}" for place, value in enumerate(own, 1)}
    meanings = " and ".join(
        f"{name} is {names.get(value) or name_of_value(alignment.difference.plan, alignment.graph, value)}"
        for name, value in expression.operands.items()
    )
    return f"{verb} {{}}, where " + escaped(meanings)


def _line_for(alignment: Alignment, node: Node, value: int, user: int) -> int:
    """The operation at whose line a missing one belongs: that before it, unless Keras has it with the next."""
    before, nodes = alignment.graph.values[value].op, alignment.keras.nodes

    def is_beside(others: list[Node]) -> bool:
        return any(node.span and other.span and other.span.line == node.span.line for other in others)

    is_with_next = is_beside([each for each in nodes if node.outputs[0] in each.inputs])
    is_with_last = is_beside([each for each in nodes if set(each.outputs) & set(node.inputs)])
    return user if before is None or (is_with_next and not is_with_last) else before
