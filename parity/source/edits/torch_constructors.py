"""The call that built each module of a PyTorch port."""

import ast
from collections import defaultdict
from dataclasses import replace
from typing import Any

from parity.program.nodes import Span
from parity.program.origins import Made
from parity.source.edits import reading
from parity.source.edits.text import FUNCTIONS, Files, Piece, first_line
from parity.torch_side import origins, signatures


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def below(name: str, outer: str) -> str | None:
    """The rest of a module's name after that of another, or None if it is not inside that one."""
    return name[len(outer) :].lstrip(".") if not outer or f"{name}.".startswith(f"{outer}.") else None


def definition(function: Any, files: Files) -> Piece | None:
    """Where one of the user's functions is written."""
    code = getattr(function, "__code__", None)
    if code is None or (source := files.get(code.co_filename)) is None:
        return None
    for node in (node for node in source.parents if isinstance(node, FUNCTIONS)):
        parameters = tuple(each.arg for each in (*node.args.posonlyargs, *node.args.args))
        if first_line(node) == code.co_firstlineno and parameters == code.co_varnames[: code.co_argcount]:
            return source.piece(node)
    return None


class Constructors:
    """`given` is the expression that the user passed as the model, where nobody saw the model being built."""

    def __init__(self, model: Any, files: Files, given: Piece | None) -> None:
        self.files, self._given = files, given
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.made: dict[str, Made] = {name: origins.made(module) for name, module in self.modules.items()}
        self._read_the_rest()
        self.turns = reading.turns(self.made)
        self._calls: dict[str, Piece | None] = {}

    def call(self, name: str) -> Piece | None:
        if name not in self._calls:
            module, calls = self.modules[name], self.made[name].calls
            if signatures.stock_class(module) is None and not origins.is_stock(module):
                calls = self._outside_init(calls)
            piece = self.files.find(calls)
            self._calls[name] = replace(piece, turn=self.turns[name]) if piece and piece.is_call else None
        return self._calls[name]

    def builder(self, name: str) -> str:
        """The module whose constructor has this one's settings. A Transformer layer builds its own norms."""
        while name and signatures.stock_class(self.modules[parent := parent_of(name)]):
            if self.call(name) not in (None, self.call(parent)):
                break
            name = parent
        return name

    def alike(self, name: str) -> list[str]:
        """The modules that the same line builds."""
        call, kind = self.call(name), self.made[name].kind
        return [other for other, made in self.made.items() if made.kind == kind and self.call(other) == call]

    def _outside_init(self, calls: tuple[Span, ...]) -> tuple[Span, ...]:
        """The calls without those of `super().__init__`, which are not where the user's class was built."""
        while (piece := self.files.find(calls)) and piece.is_call and piece.text.partition("(")[0] == "super":
            calls = calls[1:]
        return calls

    def _read_the_rest(self) -> None:
        """Find the constructors in the source of the class that owns each module, from the outside in."""
        groups = defaultdict(list)
        for name, module in self.modules.items():
            parent = self.modules[parent_of(name)]
            is_part = name and origins.is_stock(parent) and signatures.stock_class(parent)
            if not (self.made[name].calls or is_part):
                groups[(*self._holder(name), type(module))].append(name)
        for (owner, attribute, cls), members in groups.items():
            calls = reading.constructors(self._roots(owner, attribute), cls.__name__)
            for order, (name, call) in enumerate(zip(members, reading.paired(calls, len(members)), strict=False)):
                # A subclass's own constructor need not take the stock one's arguments.
                parameters = () if self._inits(name) else self.made[name].parameters
                self.made[name] = replace(self.made[name], calls=call.calls, parameters=parameters, order=order)

    def _holder(self, name: str) -> tuple[str | None, str]:
        """The nearest module around this one that the user's own constructor fills, and the attribute that it uses."""
        while name:
            name, _, attribute = name.rpartition(".")
            if self._inits(name):
                return name, attribute if self._mentions(name, attribute) else ""
        return None, ""

    def _inits(self, name: str) -> list[Piece]:
        functions = (vars(cls).get("__init__") for cls in type(self.modules[name]).__mro__)
        found = filter(None, (definition(function, self.files) for function in functions))
        return [replace(init, calls=(init.span, *self.made[name].calls)) for init in found]

    def _mentions(self, owner: str, attribute: str) -> list[Piece]:
        nodes = ((init, node) for init in self._inits(owner) for node in ast.walk(init.node))
        named = ((init, node) for init, node in nodes if isinstance(node, ast.Attribute) and node.attr == attribute)
        return sorted((init.at(n) for init, n in named if ast.unparse(n.value) == "self"), key=lambda p: p.start)

    def _roots(self, owner: str | None, attribute: str) -> list[Piece]:
        if owner is None:
            return [self._given] if self._given else []
        mentions = self._mentions(owner, attribute)
        return [value for mention in mentions for value in reading.given_to(mention)] or self._inits(owner)
