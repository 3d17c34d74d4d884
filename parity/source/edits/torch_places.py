"""The expressions of a PyTorch port that stand for the operations and the values of its graph.

A place is an operation and a depth among its open calls. At depth 0 it is the expression that ran the operation, and
further out it is the call of the function or the module that this is in.
"""

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from parity.program.graph import Op
from parity.program.nodes import Ref
from parity.source.edits import flow, layout, names, templates
from parity.source.edits.proposals import Way
from parity.source.edits.settings import Readers, holds
from parity.source.edits.text import NoEdit, Patch, Piece
from parity.source.edits.torch_constructors import Constructors, below
from parity.source.edits.wiring import Path, Wiring, arguments, paths
from parity.torch_side import signatures

RECURRENT_MODULES = ("LSTM", "GRU", "RNN")
_SEVERAL_RESULTS = ("MultiheadAttention", *RECURRENT_MODULES)


@dataclass(frozen=True)
class Place:
    piece: Piece
    op: int
    depth: int = 0


class Places:
    def __init__(self, wiring: Wiring, constructors: Constructors) -> None:
        self.wiring, self.constructors, self.graph, self.ops = wiring, constructors, wiring.graph, wiring.graph.ops
        self.readers = Readers(self._every_argument)

    def piece(self, index: int, depth: int = 0) -> Piece | None:
        op, constructors = self.ops[index], self.constructors
        if depth >= len(op.calls):
            return None
        # What a module's `forward` reads from `self` was given to its constructor, so those calls follow.
        owner, spans = op.calls[depth].owner, [call.span for call in op.calls[depth:]]
        piece = constructors.files.find((*spans, *constructors.made[owner].calls))
        if piece is None or templates.is_target(piece):
            return None
        return replace(piece, turn=constructors.turns[owner])

    def in_module(self, index: int) -> bool:
        """Whether a stock module ran it, so that its settings are that module's arguments."""
        op, piece = self.ops[index], self.piece(index)
        is_inherited = bool(piece and ast.unparse(getattr(piece.node, "func", piece.node)) == "super().forward")
        return (op.in_module or is_inherited) and bool(signatures.stock_class(self.constructors.modules[op.scope]))

    def argument(self, index: int, path: Path) -> Piece | None:
        """Where an argument is written in the expression that ran an operation. None if it is left out there."""
        piece, (key, *within) = self.piece(index), path
        if piece is None:
            raise NoEdit
        found = self._of_module(index, piece, path) if self.in_module(index) else self._of_raw(index, piece, key)
        for position in within if found else ():
            listed = flow.origin(found) if found else piece
            elements = getattr(listed.node, "elts", ())
            if len(elements) != len(arguments(self.ops[index])[key]):
                raise NoEdit
            found = listed.at(elements[position])
        return found

    def parameters(self, index: int) -> tuple[str, ...]:
        """The names of an operation's parameters. The pairing has turned each dropout into a mask or a tap."""
        op = self.ops[index]
        return signatures.parameters(signatures.function("dropout") if op.kind in ("masked", "tap") else op.call)

    @staticmethod
    def is_method(call: Piece) -> bool:
        owner = getattr(call.node.func, "value", None)
        return bool(owner and ast.unparse(owner) != "self" and not names.qualified(call.at(owner)))

    def _of_module(self, index: int, call: Piece, path: Path) -> Piece | None:
        op = self.ops[index]
        given = dict(paths(op)).get(path)
        source = None if given is None else self.graph.values[self.wiring.plain(given)].op
        is_first = given is not None and self.graph.values[given].varies and not self._shares_call(index, 0, source)
        if not (is_first and call.is_call) or (len(call.node.args) > 1 and op.kind == "linear"):
            raise NoEdit
        return layout.positional(call, 0)

    def _of_raw(self, index: int, piece: Piece, key: Any) -> Piece | None:
        node, parameters = piece.node, self.parameters(index)
        position = key if isinstance(key, int) else parameters.index(key) if key in parameters else None
        if isinstance(node, ast.Call):
            if (is_method := self.is_method(piece)) and position == 0:
                return piece.at(piece.node.func.value)
            found = None if position is None else layout.positional(piece, position - is_method)
            name = parameters[key] if isinstance(key, int) and key < len(parameters) else key
            return found or layout.argument(piece, name, ())
        parts = self._parts(index, piece)
        if position is None or position >= len(parts):
            raise NoEdit
        return piece.at(parts[position])

    def _parts(self, index: int, piece: Piece) -> list[Any]:
        """The operands of an operator, in the order in which the operation has them."""
        match piece.node:
            case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
                return [right, left] if self._is_reflected(index, piece.at(left), piece.at(right)) else [left, right]
            case ast.AugAssign(first, _, second) | ast.Subscript(first, second):
                return [first, second]
            case ast.UnaryOp(_, only) | ast.Attribute(only):
                return [only]
        return []

    def _is_reflected(self, index: int, left: Piece, right: Piece) -> bool:
        """Whether the tensor is written on the right. A trace has the same operation for `2 * x` and `x * 2`."""
        op = self.ops[index]
        if op.kind in ("rsub", "rdiv", "rpow") or len(op.args) < 2 or isinstance(op.args[1], Ref):
            return op.kind.startswith("r") and op.kind != "remainder"
        if holds(left, op.args[1]) != holds(right, op.args[1]):
            return holds(left, op.args[1])
        return _looks_like_tensor(right) > _looks_like_tensor(left)

    # Values.

    def placeholder(self, value: int) -> Piece | None:
        """The constructor of an `nn.Identity` that a value goes through."""
        name = self.graph.placeholders.get(value)
        return self.constructors.call(name) if name else None

    def results(self, value: int) -> Iterator[Place]:
        """The expression that computes a value, and then each call that returns it."""
        index = self.graph.values[value].op
        if index is None:
            return
        op, users = self.ops[index], self.wiring.users(value)
        for depth in range(len(op.calls)):
            is_whole_call = depth or self.in_module(index)
            if is_whole_call and any(self._shares_call(index, depth, user) for user in users):
                return
            piece = self.piece(index, depth)
            returns_several = is_whole_call and self.constructors.made[op.scope].kind in _SEVERAL_RESULTS
            if piece and depth == 0 and (len(op.outputs) > 1 or returns_several):
                piece = _part_of(piece, op.outputs.index(value))
            if piece is None:
                return
            yield Place(piece, index, depth)
            if not flow.is_returned(piece):
                return

    def operands(self, index: int, path: Path, *, alone: bool = True) -> Iterator[Place]:
        """Where an operand is written, and then the argument of each call that hands it down.

        With `alone`, this stops at a call in which another operation takes the value too.
        """
        value, depth = self.wiring.plain(dict(paths(self.ops[index]))[path]), 0
        try:
            piece = self.argument(index, path)
        except NoEdit:
            return
        while piece:
            yield Place(piece, index, depth)
            depth += 1
            bound = names.bindings(piece, piece.node.id) if isinstance(piece.node, ast.Name) else []
            is_given = bound and isinstance(bound[0].node, ast.arg) and not flow.is_rebound(piece, 0, piece.start)
            if not is_given or depth == len(self.ops[index].calls):
                return
            others = [self.graph.values[value].op, *(self.wiring.users(value) if alone else ())]
            is_shared = any(other != index and self._shares_call(index, depth, other) for other in others)
            piece = None if is_shared else flow.passed(bound[0])

    def takers(self, value: int, *, alone: bool = True) -> Iterator[Place]:
        """Each place where a value is written as an operand."""
        for user, path in self.wiring.uses(value):
            yield from self.operands(user, path, alone=alone)

    def written(self, value: int, at: Piece, whole: Piece) -> tuple[Piece | str, Patch]:
        """How to refer to a value at a part of an expression, and the edit that names it if it has no name there."""
        made = [place.piece for place in self.results(value)]
        taken = [place.piece for place in self.takers(value, alone=False)]
        near = [each for each in (*made, *taken) if each.source is at.source and each.scope is at.scope]
        beside = (each for each in near if whole.contains(each) and not each.contains(at))
        if inner := next((each for each in near if at.contains(each)), None) or next(beside, None):
            return inner, Patch()
        named = [each for each in (*map(flow.target_of, near), *near) if each and templates.is_name(each.node)]
        for each in named:
            time = each.statement.end if templates.is_target(each) else each.start
            is_too_late = templates.is_target(each) and time > at.start
            if not (is_too_late or flow.is_rebound(each, *sorted([time, at.start]))):
                return each.text, Patch()
        name = names.unused(at, "shortcut")
        for each in (each for each in (*named, *near) if each.end <= at.start):
            if not templates.is_name(each.node):
                return name, templates.rewritten(each, f"({name} := x)", {"x": each})
            copy = layout.add_statement(each.statement, f"{name} = {each.text}", after=templates.is_target(each))
            return name, Patch([copy])
        raise NoEdit

    def _shares_call(self, index: int, depth: int, other: int | None) -> bool:
        """Whether another operation ran inside the same call."""
        outer = self.ops[index].calls[depth:]
        return other is not None and self.ops[other].calls[-len(outer) :] == outer

    # Who else an edit would change.

    def at_place(self, place: Place, patch: Patch) -> Way:
        """An edit of code changes every run of that code."""

        def role(op: Op) -> object:
            calls = op.calls[: place.depth + 1]
            return [call.span for call in calls], calls and below(op.scope, calls[-1].module or op.scope)

        op = self.ops[place.op]
        alike = (index for index in self._by_kind[op.kind] if role(self.ops[index]) == role(op))
        return Way(patch, place.piece, frozenset([place.op]), frozenset(alike))

    def at_constructor(self, name: str, index: int, patch: Patch = Patch()) -> Way:  # noqa: B008
        """An edit of a constructor changes what every module that it builds does in the same role."""
        op, call, modules = self.ops[index], self.constructors.call(name), self.constructors.alike(name)
        if call is None:
            raise NoEdit
        is_layer = signatures.stock_class(self.constructors.modules[name])

        def is_alike(other: Op) -> bool:
            rests = {below(other.scope, module) for module in modules} - {None}
            return bool(rests) if is_layer else below(op.scope, name) in rests and other.span == op.span

        alike = frozenset(each for each in self._by_kind[op.kind] if is_alike(self.ops[each]))
        return Way(patch, call, frozenset([index, name]), alike)

    @cached_property
    def _by_kind(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = defaultdict(list)
        for index, op in enumerate(self.ops):
            found[op.kind] += [index] if op.calls or op.in_module else []
        return found

    def _every_argument(self) -> Iterator[tuple[Hashable, Piece]]:
        for name, module in self.constructors.modules.items():
            call = self.constructors.call(name)
            if call and signatures.stock_class(module) and self.constructors.builder(name) == name:
                yield from ((name, call.at(item)) for item in layout.items(call.node))
        for index, op in enumerate(self.ops):
            if self.in_module(index) or (call := self.piece(index)) is None:
                continue
            if call.is_call and not self.is_method(call):
                yield index, call.callee
            for key, given in arguments(op).items():
                try:
                    piece = None if isinstance(given, Ref) else self.argument(index, (key,))
                except NoEdit:
                    continue
                yield from [(index, piece)] if piece else []


def _looks_like_tensor(piece: Piece) -> int:
    """0 for what is made of constants, attributes and sizes, 2 for the result of another call, and 1 if unsure."""
    match flow.origin(piece).node if not isinstance(piece.node, ast.Name) else piece.node:
        case ast.BinOp(left, _, right):
            return max(_looks_like_tensor(piece.at(left)), _looks_like_tensor(piece.at(right)))
        case ast.UnaryOp(_, only):
            return _looks_like_tensor(piece.at(only))
        case ast.Call(function):
            is_number = names.last_name(function) in ("size", "len", "float", "int", "numel", "item")
            return 0 if is_number or (names.qualified(piece.at(function)) or "").startswith(("math.", "numpy.")) else 2
        case ast.Subscript(owner):
            return 0 if names.last_name(owner) == "shape" else 1
        case ast.Name():
            source = flow.origin(piece)
            return 1 if isinstance(source.node, ast.Name) else _looks_like_tensor(source)
    return 0


def _part_of(piece: Piece, position: int) -> Piece | None:
    """The expression or the target that takes one of several results."""
    match piece.parent:
        case ast.Subscript(_, ast.Constant(index)) if index == position:
            return piece.at(piece.parent)
        case ast.Assign([ast.Tuple(targets)]) if position < len(targets):
            return piece.at(targets[position])
    return None
