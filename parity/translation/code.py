"""A piece of PyTorch code, with its variables and its settings kept apart from its text.

Code is written as an f-string. A symbol formats as a token and a setting as a marker, and `Code.of` takes both out
again. Two pieces of code with the same template then do the same thing to other operands and with other settings.

>>> x = Symbol()
>>> code = Code.of(f"{x}.sum(1) * {Setting('scale', 0.5)}")
>>> code.template, code.symbols == (x,), code.settings[0].value
('_0.sum(1) * _s0', True, 0.5)
"""

import ast
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from parity.program.nodes import substitute

_MOST_CHARACTERS = 12  # a float that needs more is probably the result of a formula
_NUMBERS = count()
_SYMBOLS: WeakValueDictionary[str, "Symbol"] = WeakValueDictionary()


class Unwritable(Exception):
    """This layer or operation has no translation. The message, if any, says which use of it."""


class Symbol:
    """Something that code refers to, and that gets its name last."""

    def __repr__(self) -> str:
        if "_token" not in vars(self):
            self._token = f"_symbol{next(_NUMBERS)}"
            _SYMBOLS[self._token] = self
        return self._token


class Text(str):
    """A string from the model. It formats as a literal, so that it can never become code."""

    def __new__(cls, text: str) -> "Text":
        return super().__new__(cls, str.__str__(text))

    def __str__(self) -> str:
        return repr(self)

    def __format__(self, spec: str) -> str:
        return repr(self)


def quoted(structure: Any) -> Any:
    """Nested arguments, with each string made a `Text`."""
    return substitute(structure, str, Text)


@dataclass(frozen=True)
class Setting:
    """A constant that may differ between two blocks of one class, and is then a parameter of that class."""

    meaning: str  # such as "stride"; the parameter is named after it
    value: Any
    default: Any = ...  # as a keyword, it is left out where it has this value

    def __repr__(self) -> str:
        if isinstance(self.value, float) and not math.isfinite(self.value):
            return f"({self.value})"
        default = "..." if self.default is ... else repr(self.default)
        return f"_setting({self.meaning!r}, {self.value!r}, {default})"

    @property
    def is_default(self) -> bool:
        return self.value == self.default and isinstance(self.value, bool) == isinstance(self.default, bool)


def arguments(parameters: str, *values: Any) -> str:
    """One setting for each of these parameters. Equal sizes along all axes are written once.

    >>> arguments("size, stride=1", [3, 3], (2, 1))
    "_setting('size', 3, ...), stride=_setting('stride', (2, 1), 1)"
    """
    call, values = parsed(f"f({parameters})"), tuple(map(_compact, values))
    written = [str(Setting(name.id, value)) for name, value in zip(call.args, values, strict=False)]
    for keyword, value in zip(call.keywords, values[len(call.args) :], strict=True):
        written.append(f"{keyword.arg}={Setting(keyword.arg, value, ast.literal_eval(keyword.value))}")
    return ", ".join(written)


def filled(signature: str, *values: Any, more: str = "") -> str:
    """A call with those arguments, and then `more`, which starts with its comma."""
    name, _, parameters = signature.removesuffix(")").partition("(")
    return f"{name}({arguments(parameters, *values)}{more})"


def _compact(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value[0] if len(set(value)) == 1 else tuple(value)
    return value


def commas(items: Iterable[Any]) -> str:
    return ", ".join(map(format, items))


def key_of(key: Any) -> str:
    """What goes between the brackets of a subscript."""
    if isinstance(key, tuple):
        return ", ".join(map(key_of, key)) or "()"
    if isinstance(key, slice):
        bounds = ["" if bound is None else format(bound) for bound in (key.start, key.stop, key.step)]
        return ":".join(bounds if bounds[2] else bounds[:2])
    return "..." if key is Ellipsis else format(key)


def rounded_to(digits: int, number: float) -> float:
    """
    >>> rounded_to(3, 0.012345)
    0.0123
    """
    return float(f"{number:.{digits}g}")


def from_float32(number: float) -> float:
    """The number with the fewest digits that is the same in float32, which is what the user wrote.

    >>> from_float32(0.10000000149011612)
    0.1
    """
    return float(str(np.float32(number)))


@dataclass(frozen=True)
class Code:
    """In the template, `_0` stands for the first symbol and `_s0` for the first setting."""

    template: str
    symbols: tuple[Any, ...] = ()
    settings: tuple[Setting, ...] = ()

    @classmethod
    def of(cls, text: str) -> "Code":
        symbols: dict[Symbol, int] = {}
        settings: list[Setting] = []

        def taken_out(node: ast.AST) -> ast.AST | None:
            if isinstance(node, ast.Name | ast.arg) and (name := name_in(node)) in _SYMBOLS:
                return type(node)(f"_{symbols.setdefault(_SYMBOLS[name], len(symbols))}")
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "_setting":
                settings.append(Setting(*map(ast.literal_eval, node.args)))
                return ast.Name(f"_s{len(settings) - 1}")
            return None

        return cls(ast.unparse(rewritten(parsed(text), taken_out)), tuple(symbols), tuple(settings))

    def source(self, name_of: Callable[[Any], str] = repr, expressions: Sequence[str | None] = ()) -> str:
        """The code with these names for its symbols. A setting is its value, unless it has an expression."""
        given = {f"_s{n}": text for n, text in enumerate(expressions) if text}
        constants = {f"_s{n}": setting for n, setting in enumerate(self.settings) if f"_s{n}" not in given}
        defaults = {name for name, setting in constants.items() if setting.is_default}
        given |= {f"_{n}": name_of(symbol) for n, symbol in enumerate(self.symbols)}

        def put_in(node: ast.AST) -> ast.AST | None:
            if isinstance(node, ast.Call):
                node.keywords = [each for each in node.keywords if name_in(each.value) not in defaults]
            name = name_in(node)
            if name in constants:
                return literal(constants[name].value)
            return parsed(given[name]) if name in given else None

        return ast.unparse(rewritten(parsed(self.template), put_in))

    def text(self, replaced: Mapping[Any, str] | None = None) -> str:
        """The text that `Code.of` takes, with other text for any of the symbols."""
        names = replaced or {}
        return self.source(lambda symbol: names.get(symbol, repr(symbol)), list(map(repr, self.settings)))


def parsed(text: str) -> Any:
    return ast.parse(text, mode="eval").body


def name_in(node: ast.AST) -> str:
    """The name of a variable or of a lambda's parameter. Empty for any other node."""
    return node.id if isinstance(node, ast.Name) else node.arg if isinstance(node, ast.arg) else ""


def rewritten(tree: Any, change: Callable[[ast.AST], ast.AST | None]) -> Any:
    """The tree with each outermost node replaced for which `change` returns another."""

    class Rewriter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return change(node) or self.generic_visit(node)

    return Rewriter().visit(tree)


def literal(value: Any) -> ast.expr:
    """A constant as a person would write it.

    >>> ast.unparse(literal(1 / 255)), ast.unparse(literal((0.5, -2)))
    ('1 / 255', '(0.5, -2)')
    """
    if not (isinstance(value, float) and len(repr(value)) > _MOST_CHARACTERS and 1e-6 < value < 1e6):
        return parsed(repr(value))
    inverse, square, inverse_square = (rounded_to(5, number) for number in (1 / value, value**2, value**-2))
    forms = {
        f"{value:.9g}": rounded_to(9, value),
        f"1 / {inverse:g}": 1 / inverse,
        f"{square:g} ** 0.5": square**0.5,
        f"{inverse_square:g} ** -0.5": inverse_square**-0.5,
        "math.pi": math.pi,
        "math.tau": math.tau,
    }
    exact = (text for text, number in forms.items() if math.isclose(number, value, rel_tol=1e-15))
    return parsed(next(exact, repr(value)))
