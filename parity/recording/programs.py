"""A program as JSON values, and back. Reading one looks nothing up by name but the classes listed here.

An argument that JSON has no form for is an object with one key: `{"ref": 3}`, `{"tuple": [1, 2]}`.

>>> encode_argument((Ref(3), slice(None, 2)))
{'tuple': [{'ref': 3}, {'slice': [None, 2, None]}]}
"""

from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields
from functools import cache
from typing import Any, NamedTuple, get_type_hints

import msgspec

from parity.program.calls import Call, Composite, Opaque, Program, Scope, StockCall, Summary
from parity.program.nodes import Node, Ref, leaves

_CLASSES = {"operation": Node, "composite": Composite, "stock": StockCall, "scope": Scope, "summary": Summary}
_NAMES = {cls: name for name, cls in _CLASSES.items()}
_hints = cache(get_type_hints)


class _Form(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def encode_program(program: Program, store: Callable[[Any], Any]) -> dict[str, Any]:
    """`store` turns each array into a reference."""
    tree = {name: value for name, value in vars(program).items() if name != "nodes"}
    return {**msgspec.to_builtins(tree, enc_hook=store), "nodes": list(map(_encode_node, program.nodes))}


def decode_program(tree: Any, resolve: Callable[[Any], Any]) -> Program:
    """Raises `ValueError` if it is not one. `resolve` turns references into arrays."""
    try:
        rest = {**tree, "nodes": [], "constants": resolve(tree.get("constants", {}))}
        program = msgspec.convert(rest, Program, str_keys=True)
        program.nodes = list(map(_decode_node, tree["nodes"]))
    except (msgspec.ValidationError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"a program is not valid ({error})") from error
    return program


def mentioned_values(program: Program) -> Iterator[int]:
    yield from (*program.inputs, *program.outputs, *program.weights, *program.constants)
    for node in program.all_nodes():
        yield from (*node.inputs, *node.outputs)
        if isinstance(node, Call):
            yield from (ref.value for ref in leaves(node.result, Ref))
            yield from (*node.masks, *node.result_masks, *node.result_masks.values())
        if isinstance(node, StockCall):
            yield from (value for value in (node.before_activation, node.keep) if value is not None)


def _encode_node(node: Node) -> dict[str, Any]:
    """A field that has its default is left out."""
    tree: dict[str, Any] = {"class": _NAMES[type(node)]}
    for field in fields(node):
        value = getattr(node, field.name)
        if value != (field.default if field.default_factory is MISSING else field.default_factory()):
            tree[field.name] = _FORMS[field.name].encode(value) if field.name in _FORMS else msgspec.to_builtins(value)
    return tree


def _decode_node(tree: Any) -> Node:
    """A field that this release does not know is ignored."""
    cls = _CLASSES[tree["class"]]
    found = {}
    for name in (field.name for field in fields(cls) if field.name in tree):
        if name in _FORMS:
            found[name] = _FORMS[name].decode(tree[name])
        else:
            found[name] = msgspec.convert(tree[name], _hints(cls)[name], str_keys=True)
    return cls(**found)


def _decode_scope(tree: Any) -> Scope:
    if not isinstance(scope := _decode_node(tree), Scope):
        raise TypeError("an activation is not a scope")
    return scope


def encode_argument(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(encode_argument, item))
    if isinstance(item, tuple):
        return {"tuple": encode_argument(list(item))}
    if isinstance(item, dict):
        return {"dict": _each(encode_argument, item)}
    if isinstance(item, slice):
        return {"slice": encode_argument([item.start, item.stop, item.step])}
    if isinstance(item, Ref):
        return {"ref": item.value}
    if isinstance(item, Opaque):
        return {"opaque": item.name}
    if isinstance(item, complex):
        return {"complex": [item.real, item.imag]}
    return {"ellipsis": None} if item is Ellipsis else item


def decode_argument(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(decode_argument, item))
    if not isinstance(item, dict):
        return item
    if len(item) != 1:
        raise TypeError("an argument has no single form")
    ((form, content),) = item.items()
    return _READERS[form](content)


def _each(change: Callable[[Any], Any], items: dict[str, Any]) -> dict[str, Any]:
    return {key: change(item) for key, item in items.items()}


_READERS: dict[str, Callable[[Any], Any]] = {
    "tuple": lambda items: tuple(map(decode_argument, items)),
    "dict": lambda items: _each(decode_argument, items),
    "slice": lambda items: slice(*map(decode_argument, items)),
    "ref": lambda value: Ref(msgspec.convert(value, int)),
    "opaque": lambda name: Opaque(str(name)),
    "complex": lambda parts: complex(*msgspec.convert(parts, tuple[float, float])),
    "ellipsis": lambda _: Ellipsis,
}
# The fields of a node that hold arguments or other nodes.
_FORMS = {
    "args": _Form(lambda args: encode_argument(list(args)), _READERS["tuple"]),
    "kwargs": _Form(lambda kwargs: _each(encode_argument, kwargs), _READERS["dict"]),
    "result": _Form(encode_argument, decode_argument),
    "body": _Form(lambda nodes: list(map(_encode_node, nodes)), lambda trees: list(map(_decode_node, trees))),
    "activation": _Form(_encode_node, _decode_scope),
}
