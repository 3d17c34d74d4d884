"""Edit the constructors of a PyTorch port: set an argument, use another module, or add one to a sequence."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from parity.program.edits import Expression
from parity.program.nodes import Ref
from parity.rules.operations import runs_in
from parity.source.edits import flow, layout, names, sequences, settings, templates
from parity.source.edits.changes import ABSENT, Argument, NewWeight, renamed
from parity.source.edits.proposals import Way, ways_from
from parity.source.edits.settings import UNKNOWN, Setting
from parity.source.edits.text import NoEdit, Patch, Piece
from parity.source.edits.torch_constructors import parent_of
from parity.source.edits.torch_places import Places
from parity.torch_side import signatures

_BUILDERS = ("Sequential", "__init__")  # these take a sequence's modules as arguments, the latter in a subclass
# The constructors' names for an operation's arguments, where they have others.
_SYNONYMS = {
    "eps": ("layer_norm_eps",),
    "p": ("dropout",),
    "dropout_p": ("dropout",),
    "pad": ("padding",),
    "mode": ("padding_mode",),
    "num_heads": ("nhead",),
    "weight": ("affine", "elementwise_affine"),
}


def set_argument(places: Places, change: Argument) -> Iterator[Way]:
    op, constructors = places.ops[change.op], places.constructors
    name = constructors.builder(op.scope)
    base, made = places.at_constructor(name, change.op), constructors.made[name]
    key, old, new = change.path[0], change.old, change.new
    if made.kind == "UpsamplingBilinear2d" and key == "align_corners":  # it always aligns them
        function = templates.rewritten(base.cited.callee, "nn.Upsample")
        yield replace(base, patch=function | {layout.add_keyword(base.cited, "mode", '"bilinear"')})
        return
    if isinstance(key, int):  # a module passes its settings in the order in which it takes them
        key = next(iter(made.parameters[key - 1 : key]), "") if name == op.scope else ""
    parameter = next((each for each in (key, *_SYNONYMS.get(key, ())) if each in made.parameters), None)
    if op.kind == "pad" and "padding_mode" in made.parameters and (key, new) in (("mode", "constant"), ("value", 0)):
        parameter, old, new = "padding_mode", UNKNOWN, "zeros"
    if isinstance(new, NewWeight) or isinstance(old, Ref):
        old, new = UNKNOWN, isinstance(new, NewWeight)
        affine = next((each for each in _SYNONYMS["weight"] if each in made.parameters), "")
        parameter = affine if new and not getattr(constructors.modules[name], affine, True) else parameter
    if parameter is None:
        raise NoEdit
    if new is ABSENT or (new is None and layout.argument(base.cited, parameter, ())):
        yield replace(base, patch=layout.remove_keyword(base.cited, parameter))
        return
    if isinstance(new, list):
        new = tuple(new)
    for way in settings.in_call(base.cited, made.parameters, Setting(parameter, new, old), places.readers, base):
        # A literal reaches modules, and each of those may run more than once.
        runs = (run for run in base.reaches if isinstance(run, int))
        reached = (run for run in runs if constructors.builder(places.ops[run].scope) in way.reaches)
        yield replace(way, reaches=way.reaches.union(reached))


def use_class(places: Places, index: int, name: str, added: Mapping[str, Any] | None = None) -> Iterator[Way]:
    """Build another class with the same arguments."""
    base = places.at_constructor(places.ops[index].scope, index)
    function = flow.origin(base.cited.callee)
    keywords = (layout.add_keyword(base.cited, key, templates.literal(new)) for key, new in (added or {}).items())
    yield replace(base, patch=templates.rewritten(function, f"nn.{name}").union(keywords))


def use_instead(places: Places, index: int, expression: Expression) -> Iterator[Way]:
    """Build a module that computes this from the operation's input, in the place of the one that ran it."""
    op, constructors = places.ops[index], places.constructors
    if not _is_all_of_its_module(places, index) or list(expression.operands.values()) != places.wiring.data(op):
        raise NoEdit
    base = places.at_constructor(op.scope, index)
    call, parent = base.cited, constructors.modules[parent_of(op.scope)]
    if expression.code in expression.operands:
        if op.scope and signatures.is_sequence(parent):
            yield from ways_from(lambda: _taken_out(base))
        yield replace(base, patch=templates.rewritten(call, "nn.Identity()"))
        return
    code, definition = _as_module(expression, call, len(places.graph.values[op.outputs[0]].shape))
    if (given := flow.origin(call.callee)).node is not call.node.func and code.endswith("()"):
        # The class came as an argument, as in `Block(activation=nn.ReLU)`.
        patch = templates.rewritten(given, code.removesuffix("()")) | definition
        yield Way(patch, call, base.wanted_by, _built_from(places, given))
    new, given_now = templates.parsed(code), layout.items(call.node)
    if len(new.args) == len(given_now) == 1 and not (new.keywords or definition):  # the argument may be right already
        is_right = isinstance(new.args[0], ast.Constant) and settings.holds(call.at(given_now[0]), new.args[0].value)
        yield from use_class(places, index, new.func.attr) if is_right else ()
    yield replace(base, patch=templates.rewritten(call, code) | definition)


def fill_placeholder(places: Places, value: int, expression: Expression) -> Iterator[Way]:
    """Build a module that computes this in the place of an `nn.Identity` that the value goes through."""
    if set(expression.operands.values()) == {value} and (call := places.placeholder(value)):
        code, definition = _as_module(expression, call, len(places.graph.values[value].shape))
        name = places.graph.placeholders[value]
        alike = frozenset(places.constructors.alike(name))
        yield Way(templates.rewritten(call, code) | definition, call, frozenset([name]), alike)


def add_beside(places: Places, index: int, value: int, expression: Expression, *, after: bool) -> Iterator[Way]:
    """Put a module before or after the one that runs an operation, or one around that, in a sequence."""
    constructors, name, graph = places.constructors, places.ops[index].scope, places.graph
    if set(expression.operands.values()) != {value} or not graph.values[value].varies:
        return
    # The module must be one that the value leaves, or one that it enters for this operation alone.
    users = [places.ops[user] for user in places.wiring.users(value) if user != index]
    others = [*users, None if after else graph.producer(value)]
    while not any(op and op.kind != "tap" and runs_in(op, name) for op in others):
        is_listed = name and signatures.is_sequence(constructors.modules[parent_of(name)])
        if (call := constructors.call(name)) and (is_listed or not name):
            code, definition = _as_module(expression, call, len(graph.values[value].shape))
            patch = sequences.put_beside(call, code, after=after, builders=_BUILDERS) if name else None
            if patch is None and (name or signatures.stock_class(constructors.modules[name])):
                patch = sequences.in_new_sequence(call, code, "nn.Sequential({})", after=after)
            yield from [places.at_constructor(name, index, patch | definition)] if patch else []
        if not name:
            return
        name = parent_of(name)


def freeze(places: Places, tensor: str) -> Iterator[Way]:
    """Stop training a parameter, just after its module is built. A name that ends in a dot means all of them."""
    name, _, own = tensor.rpartition(".")
    call = places.constructors.call(name)
    if call is None or not (isinstance(call.parent, ast.Assign) and templates.is_name(call.parent.targets[0])):
        raise NoEdit
    code = ".".join(filter(None, [ast.unparse(call.parent.targets[0]), own, "requires_grad_(False)"]))
    patch = Patch([layout.add_statement(call.statement, code, after=True)])
    yield Way(patch, call, frozenset([name]), frozenset(places.constructors.alike(name)))


def _is_all_of_its_module(places: Places, index: int) -> bool:
    op = places.ops[index]
    beside = (other for other in places.ops if other.scope == op.scope and other.kind not in ("tap", op.kind))
    return op.in_module and places.constructors.builder(op.scope) == op.scope and not any(beside)


def _built_from(places: Places, cls: Piece) -> frozenset[str]:
    calls = ((name, places.constructors.call(name)) for name in places.constructors.modules)
    return frozenset(name for name, call in calls if call and flow.origin(call.callee) == cls)


def _taken_out(base: Way) -> Iterator[Way]:
    if patch := sequences.taken_out(base.cited, _BUILDERS):
        yield replace(base, patch=patch)


def _as_module(expression: Expression, near: Piece, rank: int) -> tuple[str, Patch]:
    """A constructor for a module that computes an expression of one value, and its class if PyTorch has none."""
    code = renamed(expression.code, dict.fromkeys(expression.operands, "x"))
    if stock := _stock_module(templates.parsed(code), rank):
        return stock.replace("'", '"'), Patch()
    top = names.top_statement(near)
    known = (names.last_name(node.func) for node in ast.walk(templates.parsed(code)) if isinstance(node, ast.Call))
    name = names.unused(near, next(known, "scale").title().replace("_", ""))
    (base, first), (body, second) = (templates.filled(top, text) for text in ("nn.Module", code))
    indent = next((line[0] for line in near.source.lines if line[0] == "\t"), "    ")
    text = f"class {name}({base}):\n{indent}def forward(self, x):\n{indent * 2}return {body}\n\n"
    return f"{name}()", first | second | {layout.add_statement(top, text)}


def _stock_module(call: Any, rank: int) -> str | None:
    """The constructor of the stock module that equals a call of one function on `x`, if PyTorch has one."""
    match call:
        case ast.Call(ast.Attribute(ast.Name("x"), name), rest, keywords):
            pass
        case ast.Call(ast.Attribute(ast.Name("F" | "torch"), name), [ast.Name("x"), *rest], keywords):
            pass
        case ast.Call(ast.Attribute(ast.Name("F"), name), [], [ast.keyword("input"), *keywords]):
            rest = []
        case _:
            return None
    if any(isinstance(node, ast.Name) and node.id == "x" for each in (*rest, *keywords) for node in ast.walk(each)):
        return None
    if name == "pad" and len(rest) == 1 and 1 <= (axes := len(getattr(rest[0], "elts", ())) // 2) <= min(3, rank):
        name = f"constant_pad{axes}d" if keywords else f"zero_pad{axes}d"
    elif name == "clamp" and len(rest) == 2:
        name = "hardtanh"
    cls = signatures.module_for(name)
    return f"nn.{cls.__name__}({', '.join(map(ast.unparse, (*rest, *keywords)))})" if cls else None
