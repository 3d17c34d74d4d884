"""The two pieces of code side by side, with a mark where they part. Values that are alike have the same name."""

from collections.abc import Callable
from itertools import count, zip_longest
from typing import Any

from parity.program.nodes import Node, Ref
from parity.program.spelling import shortest
from parity.rules.parting.alignment import Alignment

_BEFORE, _AFTER = 2, 3  # lines around the mark
_WIDTH = 56  # of one column, so that both fit into 120 characters
_UNSAID = ("_stacklevel", "inplace", "dtype", "device", "weight", "bias", "running_mean", "running_var")


def side_by_side(alignment: Alignment, marked: int | None) -> str:
    """Lines to add to a message. `marked` is PyTorch's operation, or None where PyTorch lacks one."""
    graph, keras = alignment.graph, alignment.keras
    ops = sorted(index for index, op in alignment.difference.ops.items() if op.kind != "tap" or index == marked)
    names: dict[tuple[str, int], str] = {}
    namesakes = _namesakes(alignment)
    letters = (chr(ord("a") + n % 26) * (1 + n // 26) for n in count())

    def in_keras(value: int) -> str:
        return names.get(("keras", value)) or names.setdefault(("keras", value), next(letters))

    def in_torch(value: int) -> str:
        if (op := graph.producer(value)) and op.kind == "tap" and value not in alignment.difference.segment.starts:
            return in_torch(op.inputs[0])
        if value in namesakes:
            return in_keras(namesakes[value])
        if tensor := graph.values[value].tensor:
            return tensor.rpartition(".")[2]
        return names.get(("torch", value)) or names.setdefault(("torch", value), next(letters))

    at_keras = alignment.parted_places[0] if alignment.parted_places else len(keras.nodes)
    next_op = alignment.first_op if marked is None else marked
    at_torch = ops.index(next_op) if next_op in ops else len(ops)
    before = min(_BEFORE, max(at_keras, at_torch))
    left = _column(keras.nodes, at_keras, before, in_keras, is_marked=True)
    right = _column([graph.ops[index] for index in ops], at_torch, before, in_torch, is_marked=marked is not None)
    width = max(map(len, ["  Keras", *left]))
    rows = zip_longest(["  Keras", *left], ["  PyTorch", *right], fillvalue="")
    return "".join(f"\n{first:{width}}   {second}".rstrip() for first, second in rows)


def _namesakes(alignment: Alignment) -> dict[int, int]:
    """For each PyTorch value, a Keras value that is like it and that no earlier one has taken."""
    found: dict[int, int] = {}
    for value in sorted(alignment.alike):
        if free := set(alignment.alike[value]) - set(found.values()):
            found[value] = min(free)
    return found


def _column(nodes: list[Any], at: int, before: int, name: Callable[[int], str], *, is_marked: bool) -> list[str]:
    """The marks of both columns are on one row."""
    earlier = [f"  {_line(node, name)}" for node in nodes[max(at - before, 0) : at]]
    is_there = is_marked and at < len(nodes)
    marked = f"> {_line(nodes[at], name) if is_there else '(nothing)'}"
    later = [f"  {_line(node, name)}" for node in nodes[at + is_there :][:_AFTER]]
    return [*[""] * (before - len(earlier)), *earlier, marked, *later]


def _line(node: Node, name: Callable[[int], str]) -> str:
    def text(item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(text, item))}]"
        if isinstance(item, slice):
            bounds = ("" if bound is None else text(bound) for bound in (item.start, item.stop, item.step))
            return ":".join(bounds).removesuffix(":")
        return name(item.value) if isinstance(item, Ref) else "..." if item is ... else repr(shortest(item))

    if node.kind == "code":  # an earlier finding's fix
        return f"{name(node.outputs[0])} = (as mended)"
    said = {
        key: item for key, item in node.kwargs.items() if item is not None and item is not False and key not in _UNSAID
    }
    arguments = [*map(text, node.args), *(f"{key}=" * (key != "input") + text(item) for key, item in said.items())]
    line = f"{name(node.outputs[0])} = {'the next layer' if node.kind == 'tap' else node.kind}({', '.join(arguments)})"
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 4]}...)"
