"""Read the names that the user gave to layers, weights and variables, from the model and from its source."""

from __future__ import annotations

import ast
import inspect
import linecache
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from parity.keras_side.capture import spans
from parity.keras_side.inputs import declared
from parity.keras_side.layers import Index
from parity.program.nodes import Span
from parity.recording.blueprint import Names, place

_MADE_UP = re.compile(r"(input_layer|keras_tensor|input|functional|model|sequential|variable)(_\d+)?|.*_input", re.I)


def of_model(index: Index, layers: dict[str, Any]) -> Names:
    """`layers` are by scope."""
    attributes = dict(_attributes(index.layers))
    weights = zip(index.variables, index.weights)
    return Names(
        model=_chosen(index.model),
        inputs=["" if _MADE_UP.fullmatch(name) else name for name in declared(index.model)],
        layers={
            scope: _without(name, f"{index.model.name}_") for scope, layer in layers.items() if (name := _chosen(layer))
        },
        attributes={scope: attributes[id(layer)] for scope, layer in layers.items() if id(layer) in attributes},
        weights=[attributes.get(id(v)) or ("" if _MADE_UP.fullmatch(w.name) else w.name) for v, w in weights],
        parameters={scope: _first_parameter(code) for scope, layer in layers.items() if (code := _own_code(layer))},
        variables=dict(pair for file, lines in source_files(index).items() for pair in _variables(file, lines)),
    )


def source_files(index: Index) -> dict[str, list[str]]:
    """The lines of each file that defines one of the model's layers, by the name that spans use."""
    functions = [*map(_own_code, index.layers), *(getattr(layer, "activation", None) for layer in index.layers)]
    paths = {spans.definition(f).file: f.__code__.co_filename for f in functions if f and spans.is_users(f)}
    for path in paths.values():
        linecache.checkcache(path)
    return {file: linecache.getlines(path) for file, path in paths.items()}


def _without(name: str, prefix: str) -> str:
    return name[len(prefix) :] if name.startswith(prefix) and name[len(prefix) :][:1].isalpha() else name


def _own_code(layer: Any) -> Any:
    code = inspect.unwrap(vars(layer).get("function") or type(layer).call)
    return code if spans.is_users(code) else None


def _first_parameter(function: Any) -> str:
    return next((name for name in inspect.signature(function).parameters if name != "self"), "")


def _chosen(layer: Any) -> str:
    """Keras makes a name from the class and a count of all that the process has built, which is of no use."""
    stem = re.sub(r"^(forward|backward)_|_\d+$", "", layer.name).replace("_", "").lower()
    is_made_up = stem == type(layer).__name__.replace("_", "").lower() or type(layer).__name__.endswith("OpLambda")
    return "" if is_made_up or _MADE_UP.fullmatch(layer.name) else str(layer.name)


def _attributes(layers: Iterable[Any]) -> Iterator[tuple[int, str]]:
    """The attributes in which the user's classes keep things, by the id of each thing. The first owner counts."""
    for layer in reversed(list(layers)):
        is_users = any(spans.is_users(inspect.unwrap(getattr(type(layer), name))) for name in ("__init__", "build"))
        for name, held in reversed(list(vars(layer).items())) if is_users else ():
            if not name.startswith("_") or not hasattr(held, "__len__"):
                yield from _named(held, name.lstrip("_"))


def _named(held: Any, name: str) -> Iterator[tuple[int, str]]:
    if isinstance(held, (list, tuple, dict)):
        for key, item in held.items() if isinstance(held, dict) else enumerate(held):
            yield from _named(item, f"{name}.{key}")
    else:
        yield id(held), name


def _variables(file: str, lines: list[str]) -> Iterator[tuple[str, list[str]]]:
    with suppress(SyntaxError, ValueError):  # the file has changed since it was imported
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.Assign):
                yield from _assigned(file, node.targets[0], node.value)
            elif isinstance(node, ast.AugAssign):
                yield from _assigned(file, node.target, node)


def _assigned(file: str, target: ast.expr, value: Any) -> Iterator[tuple[str, list[str]]]:
    targets = target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target]
    if isinstance(value, ast.Tuple) and len(value.elts) == len(targets) > 1:
        for one, part in zip(targets, value.elts):
            yield from _assigned(file, one, part)
    elif all(isinstance(one, ast.Name) for one in targets):
        span = Span(file, value.lineno, value.end_lineno, value.col_offset, value.end_col_offset)
        yield place(span), [one.id for one in targets if isinstance(one, ast.Name)]


def initializers_in_source(layer: Any) -> Iterator[tuple[Any, ast.expr | None]]:
    """Each weight that a custom layer assigns from `add_weight`, with the `initializer` argument as it is written."""
    for cls in type(layer).__mro__:
        for method in (inspect.unwrap(vars(cls)[name]) for name in ("__init__", "build") if name in vars(cls)):
            if spans.is_users(method):
                yield from _added_weights(layer, method)


def _added_weights(layer: Any, method: Any) -> Iterator[tuple[Any, ast.expr | None]]:
    with suppress(OSError, SyntaxError):  # it was typed at a prompt
        for node in ast.walk(ast.parse("if True:\n" + inspect.getsource(method))):
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
                call, weight = node.value, vars(layer).get(getattr(node.targets[0], "attr", None))
                if weight is not None and getattr(call.func, "attr", None) == "add_weight":
                    by_position = (
                        call.args[1] if len(call.args) > 1 and not isinstance(call.args[1], ast.Tuple) else None
                    )
                    yield weight, next((k.value for k in call.keywords if k.arg == "initializer"), by_position)
