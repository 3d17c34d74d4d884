"""What the names in a file stand for, and how to write a framework's name there."""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Any

from parity.source.edits import layout
from parity.source.edits.text import COMPREHENSIONS, FUNCTIONS, NoEdit, Patch, Piece

# The names that the code of a fix may use: what each stands for, and its usual import.
MODULES = {
    "F": ("torch.nn.functional", "import torch.nn.functional as F"),
    "nn": ("torch.nn", "from torch import nn"),
    "torch": ("torch", "import torch"),
    "layers": ("keras.layers", "from {keras} import layers"),
    "keras": ("keras", "import {keras} as keras"),
    "parity": ("parity", "import parity.optim"),
    "math": ("math", "import math"),
}
_KERAS = re.compile(r"^(tensorflow\.keras|tf_keras|keras)\b")


@lru_cache(maxsize=256)
def own_nodes(scope: Any) -> list[Any]:
    """The nodes of a function or a module, without the insides of its functions and classes."""
    nodes, pending = [], list(ast.iter_child_nodes(scope))
    while pending:
        nodes.append(node := pending.pop())
        pending += () if isinstance(node, (*FUNCTIONS, ast.ClassDef)) else ast.iter_child_nodes(node)
    return sorted((node for node in nodes if hasattr(node, "lineno")), key=lambda node: (node.lineno, node.col_offset))


def bindings(piece: Piece, name: str) -> list[Piece]:
    """The targets, parameters, definitions and imports that bind a name, in the innermost scope that has any."""
    for scope in piece.ancestors():
        if isinstance(scope, COMPREHENSIONS):
            nodes = [node for loop in scope.generators for node in ast.walk(loop.target)]
        else:
            nodes = own_nodes(scope) if isinstance(scope, (*FUNCTIONS, ast.Module)) else []
        found = [piece.at(node) for node in nodes if _bound_by(node) == name]
        if found := [each for each in found if isinstance(scope, COMPREHENSIONS) or not each.inside(ast.comprehension)]:
            return found
    return []


def _bound_by(node: Any) -> str | None:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.alias(name, alias):
            return alias or name.partition(".")[0]
    return None


def _imported(alias: Piece) -> str:
    """The dotted name that an import binds."""
    if isinstance(alias.parent, ast.ImportFrom):
        return f"{'.' * alias.parent.level}{alias.parent.module or ''}.{alias.node.name}"
    return str(alias.node.name if alias.node.asname else _bound_by(alias.node))


def qualified(piece: Piece) -> str | None:
    """The full name of something imported, such as "torch.nn.ReLU". Every Keras is called "keras"."""
    if isinstance(piece.node, ast.Attribute):
        owner = qualified(piece.at(piece.node.value))
        return owner and _KERAS.sub("keras", f"{owner}.{piece.node.attr}")
    found = bindings(piece, piece.node.id) if isinstance(piece.node, ast.Name) else []
    is_imported = found and all(isinstance(each.node, ast.alias) for each in found)
    return _KERAS.sub("keras", _imported(found[-1])) if is_imported else None


def last_name(node: Any) -> str:
    """What a name, or a dotted name, ends in."""
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def spelled(piece: Piece, name: str) -> tuple[str, Patch]:
    """How to write a name such as "F.relu" at this place, and the import that this needs, if any."""
    short, dot, rest = name.partition(".")
    module, statement = MODULES[short]
    wanted, imports = f"{module}{dot}{rest}", list(_imports(piece))
    known = {_KERAS.sub("keras", _imported(each)): _bound_by(each.node) for each in imports}
    known |= {"keras": f"{known['tensorflow']}.keras"} if "tensorflow" in known and "keras" not in known else {}
    if prefixes := [prefix for prefix in known if f"{wanted}.".startswith(f"{prefix}.")]:
        prefix = max(prefixes, key=len)
        return f"{known[prefix]}{wanted.removeprefix(prefix)}", Patch()
    package = module.partition(".")[0]
    if bindings(piece, short):  # the usual name means something else here
        if short == package:
            raise NoEdit
        return spelled(piece, wanted)
    related = [each for each in imports if _KERAS.sub("keras", _imported(each)).partition(".")[0] == package]
    keras = next((match[0] for each in related if (match := _KERAS.match(_imported(each)))), "keras")
    statement = statement.format(keras=keras).replace("import keras as keras", "import keras")
    if imports:
        return name, Patch([layout.add_statement((related or imports)[-1].statement, statement, after=True)])
    return name, Patch([layout.add_statement(top_statement(piece), statement)])


def _imports(piece: Piece) -> Iterator[Piece]:
    """The imports whose names mean the same at this place, outermost first."""
    for scope in reversed([node for node in piece.ancestors() if isinstance(node, (*FUNCTIONS, ast.Module))]):
        for alias in (piece.at(node) for node in own_nodes(scope) if isinstance(node, ast.alias)):
            has_run = scope is not piece.scope or alias.node.lineno < piece.node.lineno
            meanings = bindings(piece, _bound_by(alias.node) or "")
            is_plain = alias.statement.parent is scope or not isinstance(alias.statement.parent, ast.If)
            if has_run and is_plain and alias in meanings and all(isinstance(m.node, ast.alias) for m in meanings):
                yield alias


def top_statement(piece: Piece) -> Piece:
    return piece.at([piece.node, *piece.ancestors()][-2])


def unused(piece: Piece, name: str) -> str:
    """A name like this one that hides nothing at this place."""
    names = (f"{name}{number if number > 1 else ''}" for number in count(1))
    return next(each for each in names if not bindings(piece, each))
