"""Copy into a port the helpers and the imports that its code names."""

import ast
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any

from parity.translation.code import rewritten

_IMPORTS = {
    "json": "import json",
    "math": "import math",
    "string": "import string",
    "OrderedDict": "from collections import OrderedDict",
    "partial": "from functools import partial",
    "Path": "from pathlib import Path",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
}
_OWN = ("build", "RANK")  # the helpers' files have stand-ins for these


@cache
def _library() -> dict[str, ast.stmt]:
    """Each helper by name, in an order in which they can be defined."""
    found: dict[str, ast.stmt] = {}
    for file in sorted(files("parity.translation.helpers").iterdir(), key=lambda file: file.name):
        for node in ast.parse(file.read_text("utf-8")).body if file.name.endswith(".py") else ():
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", "")
            if name and name not in _OWN and (name.isupper() or not isinstance(node, ast.Assign)):
                for rank in (1, 2, 3) if "2d" in name else (2,):
                    found[name.replace("2d", f"{rank}d")] = _for_rank(_without_annotations(node), rank)
    return found


def _without_annotations(node: Any) -> Any:
    """The same node, changed in place."""
    for part in ast.walk(node):
        if isinstance(part, ast.arg):
            part.annotation = None
        elif isinstance(part, ast.FunctionDef):
            part.returns = None
        if isinstance(body := getattr(part, "body", None), list):
            kept = (each for each in body if not isinstance(each, ast.AnnAssign) or each.value)
            body[:] = [ast.Assign([s.target], s.value, lineno=0) if isinstance(s, ast.AnnAssign) else s for s in kept]  # type: ignore[arg-type]
    return node


def _for_rank(node: ast.stmt, rank: int) -> ast.stmt:
    tree = ast.parse(ast.unparse(node).replace("2d", f"{rank}d")).body[0]
    return rewritten(tree, lambda part: ast.Constant(rank) if getattr(part, "id", None) == "RANK" else None)


def names_in(trees: Iterable[ast.AST]) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _needed(names: Iterable[str]) -> set[str]:
    """The helpers among these names, and those that they need."""
    found: set[str] = set()
    new = _library().keys() & names
    while new:
        found |= new
        new = _library().keys() & names_in(_library()[name] for name in new) - found
    return found


def with_helpers(code: list[ast.stmt], defined: set[str]) -> list[ast.stmt]:
    """The imports, the helpers and then the code. `defined` are the names that the code has for its own."""
    wanted = _needed(names_in(code) - defined)
    body = [*(node for name, node in _library().items() if name in wanted), *code]
    imports = [ast.parse(line).body[0] for name, line in _IMPORTS.items() if name in names_in(body)]
    return imports + sorted(body, key=lambda node: not isinstance(node, ast.Assign))


def reserved(names: Iterable[str]) -> set[str]:
    """The global names that a file may need for code with these names in it."""
    return _needed(names) | _IMPORTS.keys()
