"""Every mutant of a source file: each constant, argument, operand and operation, changed in turn.

The operators know nothing of the checker. They leave alone docstrings and the code that draws the first weights.
"""

import ast
import copy
import inspect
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
    line: int
    column: int
    old: str
    new: str
    text: str  # the whole file


def mutants(source):
    tree, seen = ast.parse(source), {ast.dump(ast.parse(source))}
    for function in _functions(tree):
        for node in _expressions(function):
            for kind, new in _changes(node, function):
                mutant = _written(source, node, kind, new)
                if (shape := ast.dump(ast.parse(mutant.text))) not in seen:
                    seen.add(shape)
                    yield mutant


def _functions(tree):
    """The outermost functions and the methods, but for `initialize` and its helpers."""
    found = [each for node in tree.body for each in (node.body if isinstance(node, ast.ClassDef) else [node])]
    found = [each for each in found if isinstance(each, ast.FunctionDef)]
    drawing = {ast.unparse(node) for each in found if each.name == "initialize" for node in ast.walk(each)}
    return [each for each in found if each.name not in {"initialize", *drawing}]


def _expressions(node):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant):
            continue
        is_drawing = isinstance(child, ast.Call) and ast.unparse(child.func) in ("initialize", "nn.Parameter")
        if isinstance(child, ast.expr) and not is_drawing and not isinstance(getattr(child, "ctx", None), ast.Store):
            yield child
        if _constant(child) is None and not (is_drawing and ast.unparse(child.func) == "nn.Parameter"):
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
        case ast.Tuple(items) | ast.List(items):
            yield from (("operands exchanged", _with(node, elts=each)) for each in _exchanges(items))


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
    if len(call.args) > 1:
        yield "argument removed", _with(call, args=call.args[:-1])
    yield from (("operands exchanged", _with(call, args=each)) for each in _exchanges(call.args))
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


def _exchanges(items):
    return ([*items[:n], items[n + 1], items[n], *items[n + 2 :]] for n in range(len(items) - 1))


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
    lines = source.splitlines(keepends=True)
    before = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    after = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
    code = ast.unparse(new)
    if isinstance(new, ast.Tuple) and not ast.get_source_segment(source, node).startswith("("):
        code = code[1:-1]
    elif _parsed(f"{before}({code}){after}") not in (None, _parsed(before + code + after)):
        code = f"({code})"
    text = before + code + after
    return Mutant(kind, node.lineno, node.col_offset, ast.unparse(node), code, text if _parsed(text) else source)


def _parsed(text):
    try:
        return ast.dump(ast.parse(text))
    except SyntaxError:
        return None
