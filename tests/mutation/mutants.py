"""Every mutant of a source file: each constant, argument, operand and operation, changed in turn.

The operators know nothing of the checker. They leave alone docstrings and the first values of parameters.
"""

import ast
import copy
import inspect
import itertools
import re
from dataclasses import dataclass

import torch
from torch import nn

# A name is replaced by each of the next two in its ring.
RINGS = [
    ring.split()
    for ring in (
        "relu gelu silu elu leaky_relu relu6 hardswish mish softplus selu",
        "ReLU GELU SiLU ELU LeakyReLU Tanh Sigmoid SELU Softplus Mish",
        *("sigmoid tanh", "softmax log_softmax", "Softmax LogSoftmax", "sqrt rsqrt abs exp log"),
        *("mean sum amax", "tril triu", "ones zeros", "randn_like rand_like", "cat stack", "maximum minimum"),
        *("max_pool1d avg_pool1d", "max_pool2d avg_pool2d", "MaxPool1d AvgPool1d", "MaxPool2d AvgPool2d"),
        *("Conv1d ConvTranspose1d", "Conv2d ConvTranspose2d", "BatchNorm2d InstanceNorm2d", "LayerNorm RMSNorm"),
        *("Dropout Dropout1d AlphaDropout", "LSTM GRU RNN", "LSTMCell GRUCell"),
        *("MSELoss L1Loss HuberLoss", "CrossEntropyLoss NLLLoss", "BCELoss BCEWithLogitsLoss"),
        *("cross_entropy nll_loss", "SGD Adam AdamW RMSprop Adagrad"),
    )
]
WORDS = [ring.split() for ring in ("tanh none", "nearest bilinear bicubic", "zeros reflect circular", "mean sum")]
OPERATORS = {
    **{ast.Add: (ast.Sub, ast.Mult), ast.Sub: (ast.Add,), ast.Mult: (ast.Add, ast.Div), ast.Div: (ast.Mult,)},
    **{ast.Pow: (ast.Mult,), ast.MatMult: (ast.Mult,), ast.FloorDiv: (ast.Mult,), ast.BitAnd: (ast.BitOr,)},
    **{ast.Gt: (ast.GtE, ast.Lt), ast.Lt: (ast.LtE, ast.Gt), ast.Eq: (ast.NotEq,), ast.NotEq: (ast.Eq, ast.Gt)},
    **{ast.Is: (ast.IsNot,), ast.IsNot: (ast.Is,)},
}
LIBRARIES = {"torch": torch, "nn": nn, "F": nn.functional}


@dataclass(frozen=True)
class Mutant:
    kind: str
    lines: list[int]  # two, if items on two lines have changed places
    column: int
    old: str
    new: str
    text: str  # the whole file


def mutants(source):
    tree, seen = ast.parse(source), {ast.dump(ast.parse(source))}
    for function in _functions(tree):
        for node in _expressions(function):
            changed = (_written(source, node, *change) for change in _changes(node, function))
            for mutant in (*changed, *_exchanges(source, node)):
                if (shape := ast.dump(ast.parse(mutant.text))) not in seen:
                    seen.add(shape)
                    yield mutant


def without_initialize(source):
    """A check replaces the first weights anyway, and code that zeroes every bias would reject `bias=False`."""
    lines, body = source.splitlines(keepends=True), ast.parse(source).body
    for function in reversed([each for each in body if isinstance(each, ast.FunctionDef)]):
        if function.name == "initialize" or function.name.endswith("_"):  # its helpers work in place
            del lines[function.lineno - 1 : function.end_lineno + 2]
    return re.sub(r"return initialize\((.*)\)", r"return \1", "".join(lines))


def _functions(tree):
    found = (each for node in tree.body for each in (node.body if isinstance(node, ast.ClassDef) else [node]))
    return [each for each in found if isinstance(each, ast.FunctionDef)]


def _expressions(node):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant):
            continue
        if isinstance(child, ast.Call) and ast.unparse(child.func) == "nn.Parameter":
            continue
        if isinstance(child, ast.expr) and not isinstance(getattr(child, "ctx", None), ast.Store):
            yield child
        if _constant(child) is None:
            yield from _expressions(child)


def _changes(node, function):
    if (value := _constant(node)) is not None:
        yield from (("constant", _literal(other)) for other in _neighbours(value))
        return
    match node:
        case ast.Call():
            yield from _arguments(node)
            yield from (("operation removed", kept) for kept in _without_call(node))
        case ast.Attribute(owner, name):
            yield from (("operation replaced", _with(node, attr=other)) for other in _next(RINGS, name))
            if ast.unparse(owner) == "self":
                yield from (("operand replaced", _with(node, attr=other)) for other in _siblings(name, function))
        case ast.Name(name):
            yield from (("operand replaced", ast.Name(other)) for other in _other_variables(node, function))
        case ast.BinOp(left, operator, right):
            yield from (("operation replaced", _with(node, op=other())) for other in OPERATORS.get(type(operator), ()))
            yield from (("operation removed", kept) for kept in (left, right))
            yield "operands exchanged", _with(node, left=right, right=left)
        case ast.Compare(_, [operator]):
            others = OPERATORS.get(type(operator), ())
            yield from (("operation replaced", _with(node, ops=[other()])) for other in others)
        case ast.UnaryOp(_, operand):
            yield "operation removed", operand
        case ast.IfExp(_, body, otherwise):
            yield from (("operation removed", kept) for kept in (body, otherwise))


def _constant(node):
    is_negative = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
    return ast.literal_eval(node) if isinstance(node.operand if is_negative else node, ast.Constant) else None


def _literal(value):
    return ast.parse(repr(value), mode="eval").body


def _neighbours(value):
    match value:
        case bool():
            return [not value]
        case int():
            return [value + 1, value - 1]
        case float():
            return [float(f"{each:g}") for each in (value * 2, value / 10)] if value else [0.1]
    return _next(WORDS, value)


def _next(rings, name):
    after = (ring[ring.index(name) + 1 :] + ring[: ring.index(name)] for ring in rings if name in ring)
    return next(after, [])[:2]


def _arguments(call):
    for each in call.keywords:
        yield "argument removed", _with(call, keywords=[other for other in call.keywords if other is not each])
    if len(call.args) > 1 and ast.unparse(call.func) != "nn.Sequential":  # its modules become nn.Identity
        yield "argument removed", _with(call, args=call.args[:-1])
    given = {each.arg for each in call.keywords}
    for parameter in _parameters(call.func)[len(call.args) :]:
        for other in _neighbours(parameter.default)[:1] if parameter.name not in given else ():
            added = ast.keyword(parameter.name, _literal(other))
            yield "argument added", _with(call, keywords=[*call.keywords, added])


def _parameters(function):
    """Those of a class or a function of PyTorch's, if Python can read them."""
    try:
        return list(inspect.signature(eval(ast.unparse(function), dict(LIBRARIES))).parameters.values())
    except Exception:
        return []


def _without_call(call):
    """What is left: a method's owner, a function's first argument, or a module that does nothing."""
    name = ast.unparse(call.func)
    if name.startswith("nn."):
        return [] if name == "nn.Sequential" else [ast.parse("nn.Identity()", mode="eval").body]
    is_method = isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) not in ("self", *LIBRARIES)
    return [call.func.value] if is_method else [each for each in call.args[:1] if not isinstance(each, ast.Starred)]


def _exchanges(source, node):
    """Two neighbours in a call, a tuple or a list change places."""
    items = node.args if isinstance(node, ast.Call) else getattr(node, "elts", [])
    for first, second in itertools.pairwise(items):
        (a, b), (c, d) = _span(source, first), _span(source, second)
        new = source[c:d] + source[b:c] + source[a:b]
        if _parsed(text := source[:a] + new + source[d:]):
            lines = sorted({first.lineno, second.lineno})
            yield Mutant("operands exchanged", lines, first.col_offset, source[a:d], new, text)


def _siblings(name, function):
    """The layer before and the layer after, as `conv1` and `conv3` are for `conv2`."""
    is_numbered = name[-1].isdigit() and function.name == "forward"
    return [f"{name[:-1]}{int(name[-1]) + step}" for step in (-1, 1)] if is_numbered else []


def _other_variables(variable, function):
    """The two that were set last before this line, if it is a variable of the function."""
    names = [each.arg for each in function.args.args if each.arg != "self"]
    stored = (each for each in ast.walk(function) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
    names += [each.id for each in sorted(stored, key=lambda each: each.lineno) if each.lineno < variable.lineno]
    others = [name for name in dict.fromkeys(reversed(names)) if name not in (variable.id, "_")]
    return others[:2] if variable.id in names else []


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _written(source, node, kind, new):
    """The new code is on one line, and has parentheses only if it needs them."""
    start, end = _span(source, node)
    before, code, after = source[:start], ast.unparse(new), source[end:]
    if _parsed(f"{before}({code}){after}") not in (None, _parsed(before + code + after)):
        code = f"({code})"
    text = before + code + after
    return Mutant(kind, [node.lineno], node.col_offset, ast.unparse(node), code, text if _parsed(text) else source)


def _span(source, node):
    starts = [0, *itertools.accumulate(map(len, source.splitlines(keepends=True)))]
    return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset


def _parsed(text):
    try:
        return ast.dump(ast.parse(text))
    except SyntaxError:
        return None
