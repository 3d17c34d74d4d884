"""The changes to one PyTorch operation that could make it compute what Keras does."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from parity.layers import family_of_operation
from parity.program import spelling
from parity.program.edits import (
    Expression,
    Fix,
    Redefine,
    Remove,
    ReplaceFunction,
    ReplaceOperand,
    Rewire,
    SetArguments,
    SetConstant,
    SwapOperands,
)
from parity.program.graph import Op
from parity.program.nodes import Path, Ref
from parity.rules.operations import SYMBOLS, plain_name
from parity.rules.parting.alignment import Alignment
from parity.rules.places import name_of_value
from parity.torch_side import stock

Kind = Literal["constant", "function", "order", "operand", "extra", "missing", "code", "layout"]

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}
_TINY = 1e-5  # a constant this near to the neutral one does nothing that a probe could show
_NEED_A_GUARD = ("sqrt", "rsqrt", "log", "log2", "log10", "div", "reciprocal", "pow")
_TAKE_FRACTIONS = (*SYMBOLS, *"clamp clip masked_fill where full leaky_relu elu hardtanh gt lt ge le".split())
# Functions that take the same arguments, the likeliest first.
_EXCHANGEABLE = [
    group.split()
    for group in (
        "add sub mul div maximum minimum",
        "eq ne gt ge lt le",
        "sum mean amax amin prod logsumexp var std",
        "max min",
        "argmax argmin",
        "softmax log_softmax cumsum cumprod",
        "tril triu",
        "zeros ones",
        "zeros_like ones_like",
        "logical_and logical_or",
        "clamp_min clamp_max",
    )
]
# The same for the words that one argument takes.
_WORDS = [("none", "tanh"), ("constant", "reflect", "replicate", "circular"), ("floor", "trunc")]
# The defaults of arguments that a call may have left out, by function.
_DEFAULTS: dict[str, dict[str, Any]] = {
    **{name: {"keepdim": False, "dim": None} for name in "sum mean amax amin prod logsumexp".split()},
    **{name: {"correction": 1, "keepdim": False} for name in ("var", "std")},
    **{name: {"diagonal": 0} for name in ("tril", "triu")},
    **{name: {"dim": 0} for name in ("cat", "stack", "chunk", "split", "unbind")},
    **{name: {"min": None, "max": None} for name in ("clamp", "clip")},
    **{name: {"descending": False} for name in ("sort", "argsort")},
    "gelu": {"approximate": "none"},
    "bucketize": {"right": False},
    "scaled_dot_product_attention": {"is_causal": False, "scale": None},
}
_WITHOUT_EFFECT = ("_stacklevel", "inplace", "dtype", "device", "out", "training", "momentum", "return_indices")
# Each candidate costs a run of the step, so every source of them is bounded.
_MOST_NUMBERS = 12  # Keras's constants that are tried in the place of one
_MOST_OPERANDS = 6  # other values that are tried in the place of one
_LOOK_BACK = 60  # earlier operations among which those values are sought
_MOST_ORDERS = 24  # orders of a value's axes
_MOST_ITEMS = 8  # arguments that are exchanged with each other
_LARGEST_TO_SQUARE = 1e18  # the square of a larger number overflows float32


@dataclass(frozen=True)
class Candidate:
    """A fix to try, with what each side has there. `value` is the first that it changes, and `op` is where it goes."""

    kind: Kind
    fix: Fix
    op: int
    value: int
    keras: object = None
    torch: object = None

    @property
    def reads(self) -> set[int]:
        """The values that new code is computed from."""
        return set(self.fix.expression.operands.values()) if isinstance(self.fix, Redefine | Rewire) else set()


def constants_of(op: Op) -> Iterator[tuple[Path, Any]]:
    """The constants that an operation was given, and the defaults of those that it was not."""
    for path, item in op.items():
        if path[0] not in _WITHOUT_EFFECT and (item is None or isinstance(item, int | float | str)):
            yield path, item
    yield from (((name,), item) for name, item in _DEFAULTS.get(op.kind, {}).items() if name not in op.kwargs)


def takes_fractions(op: Op, item: Any) -> bool:
    return isinstance(item, float) or (type(item) is int and plain_name(op).startswith(_TAKE_FRACTIONS))


def with_constant(index: int, op: Op, path: Path, old: Any, new: Any) -> Candidate:
    is_keyword = len(path) == 1 and isinstance(path[0], str)
    fix = SetArguments(index, {str(path[0]): new}) if is_keyword else SetConstant(index, path, old, new)
    return Candidate("constant", fix, index, op.outputs[0], new, old)


def of_operation(alignment: Alignment, index: int) -> Iterator[Candidate]:
    """Every change to one operation. Another constant comes before a removal, as a tiny epsilon looks like none."""
    op, keras = alignment.graph.ops[index], alignment.keras
    if op.kind == "tap":
        yield from _other_operands(alignment, index, op)
    if not alignment.is_editable(op):
        return
    near = keras.numbers(alignment.parted_nodes)
    yield from _other_constants(alignment, index, op, near or keras.numbers(keras.nodes))
    yield from _removals(alignment, index, op)
    yield from _other_functions(alignment, index, op)
    yield from _swaps(alignment, index, op)
    yield from _other_operands(alignment, index, op)
    yield from _transpositions(alignment, index, op)


def unread_operands(alignment: Alignment, index: int) -> Iterator[Candidate]:
    """The changes that give an operation a value which PyTorch computes and never reads."""
    op = alignment.graph.ops[index]
    for candidate in _other_operands(alignment, index, op) if op.kind == "tap" or alignment.is_editable(op) else ():
        if isinstance(candidate.fix, ReplaceOperand) and candidate.fix.value not in alignment.users:
            yield candidate


def _other_constants(alignment: Alignment, index: int, op: Op, numbers: list[float]) -> Iterator[Candidate]:
    rank = max(len(alignment.graph.values[value].shape) for value in (*op.inputs, *op.outputs))
    numbers = list(dict.fromkeys(numbers))[:_MOST_NUMBERS]
    for path, old in constants_of(op):
        options: list[Any]
        if isinstance(old, bool):
            options = [not old]
        elif isinstance(old, str):
            equations = [node.args[0] for node in alignment.parted_nodes if node.kind == op.kind == "einsum"]
            options = next((list(words) for words in _WORDS if old in words), equations)
        elif takes_fractions(op, old) or path[0] in ("min", "max", "scale", "value"):
            options = [n for n in _forms(numbers, old) if not _is_idle(alignment, op, n)]
            options += [-math.inf] * (path[0] == "value" or op.kind.startswith("masked_fill"))
        elif old is None and path[-1] not in ("dim", "start", "stop", "step"):
            options = []
        else:  # an axis, a size or an index
            axes = range(-1, -rank - 1, -1) if old is None or old < 0 else range(rank)
            options = [
                *(n for n in numbers if n in axes and type(n) is int),
                *axes,
                *(n for n in numbers if type(n) is int),
                *(() if old is None else (old - 1, old + 1, -1)),
            ]
        yield from (with_constant(index, op, path, old, new) for new in dict.fromkeys(options) if new != old)


def _is_idle(alignment: Alignment, op: Op, number: float) -> bool:
    """Whether an operation would do nothing with this constant. A tiny one still counts if it guards against zero."""
    neutral = _NEUTRAL.get(plain_name(op), math.inf)
    users = (alignment.graph.ops[index] for index in alignment.users.get(op.outputs[0], ()))
    is_guard = neutral == 0 and any(plain_name(user) in _NEED_A_GUARD for user in users)
    return number == neutral or (abs(number - neutral) < _TINY and not is_guard)


def _forms(numbers: list[float], old: float | None) -> Iterator[float]:
    """Keras's constants as PyTorch may have them: one side may divide where the other multiplies, or take a root."""
    yield from numbers
    derived = [*(form for n in numbers if n for form in (-n, 1 / n)), *([-old] if old else [])]
    derived += [n**power for n in numbers if n > 0 for power in (-0.5, 0.5, 2) if n < _LARGEST_TO_SQUARE]
    for number in derived:  # digits that only come from float32 are dropped, so 1 / 0.003921569 is 255
        short = float(f"{number:.5g}")
        yield short if math.isclose(short, number, rel_tol=2e-7) else spelling.shortest(float(number))


def _removals(alignment: Alignment, index: int, op: Op) -> Iterator[Candidate]:
    values = alignment.graph.values
    made = values[op.outputs[0]]
    has_weights = any(op.operand(name) is not None for name in family_of_operation(op.kind).operands.values())
    if len(op.outputs) > 1 or has_weights:
        return
    for kept, value in enumerate(op.inputs):
        # To drop a weight is to drop a layer, which the pairing would have seen.
        others = [other for other in op.inputs if other != value]
        drops_weight = any(alignment.difference.plan.pairing.map.has_tensor(values[v].tensor or "") for v in others)
        if values[value].shape == made.shape and values[value].floating == made.floating and not drops_weight:
            yield Candidate("extra", Remove(index, kept, f"the {op.kind}"), index, op.outputs[0], "nothing", op.kind)


def _other_functions(alignment: Alignment, index: int, op: Op) -> Iterator[Candidate]:
    name, result = plain_name(op), op.outputs[0]
    fix: Fix
    if name in SYMBOLS and len(op.args) == 2 and not op.kwargs and isinstance(op.args[1], int | float):
        # A trace does not always show on which side the number was written.
        number = spelling.number_code(op.args[1])
        for code in (*(f"x {s} {number}" for s in SYMBOLS.values()), f"{number} - x", f"{number} / x"):
            fix = Redefine(result, Expression(code, {"x": op.inputs[0]}))
            yield Candidate("function", fix, index, result, code, op.kind)
        return
    for new in next((group for group in _EXCHANGEABLE if name in group), []):
        if new != name:
            fix = ReplaceFunction(index, name, new, stock.function(new, op))
            yield Candidate("function", fix, index, result, new, name)


def _swaps(alignment: Alignment, index: int, op: Op) -> Iterator[Candidate]:
    if plain_name(op) in ("add", "mul") or family_of_operation(op.kind).operands:
        return
    items = [(path, item) for path, item in op.items() if type(item) in (Ref, int, float)][:_MOST_ITEMS]
    for (first, a), (second, b) in itertools.combinations(items, 2):
        if a != b and isinstance(a, Ref) == isinstance(b, Ref) and first[0] != "_stacklevel" != second[0]:
            names = (
                name_of_value(alignment.difference.plan, alignment.graph, n.value) if isinstance(n, Ref) else repr(n)
                for n in (a, b)
            )
            fix = SwapOperands(index, first, second, " and ".join(names))
            yield Candidate("order", fix, index, op.outputs[0], op.kind, op.kind)


def _other_operands(alignment: Alignment, index: int, op: Op) -> Iterator[Candidate]:
    """Give the operation another value of the same type that was computed just before."""
    graph, plan = alignment.graph, alignment.difference.plan
    recent = (each for each in reversed(graph.ops[max(index - _LOOK_BACK, 0) : index]) if each.call is not None)
    earlier = [*(value for each in recent for value in each.outputs), *graph.inputs]
    read = {plan.anchors[v].tensor for v in earlier if v in plan.anchors}
    wanted = read & {alignment.keras.tensor_of.get(v) for node in alignment.parted_nodes for v in node.inputs}
    used = alignment.users
    read_by_keras = {v for v in earlier if v in plan.anchors and plan.anchors[v].tensor in wanted}
    earlier.sort(key=lambda v: 0 if v not in used else 1 if v in read_by_keras else 2)  # the likeliest first
    for path, old in op.items():
        if not isinstance(old, Ref) or not (graph.values[old.value].varies or graph.producer(old.value)):
            continue
        was, source = graph.values[old.value], graph.producer(old.value)
        # To go round an operation that nothing else reads is to remove it.
        around = source.inputs if source and used.get(old.value) == [index] else []
        others = (v for v in earlier if v not in (old.value, *around) and graph.values[v].dtype == was.dtype)
        fitting = [v for v in others if v not in used or _broadcasts(graph.values[v].shape, was.shape)]
        for value in fitting[:_MOST_OPERANDS]:
            keras, torch = (name_of_value(plan, graph, v) for v in (value, old.value))
            yield Candidate("operand", ReplaceOperand(index, path, value, keras), index, op.outputs[0], keras, torch)


def _transpositions(alignment: Alignment, index: int, op: Op) -> Iterator[Candidate]:
    """A reshape takes its values in any order of axes, and a product takes them in any that has the same shape."""
    is_reshape = op.kind in ("reshape", "view", "flatten")
    for value in op.inputs if is_reshape or op.kind in ("matmul", "bmm") else ():
        shape = alignment.graph.values[value].shape
        for rest in itertools.islice(itertools.permutations(range(1, len(shape))), 1, _MOST_ORDERS):
            if is_reshape or shape[1:] == tuple(shape[axis] for axis in rest):
                code = f"x.permute{(0, *rest)}" + ".contiguous()" * (op.kind == "view")
                fix = Rewire(value, (index,), Expression(code, {"x": value}), f"give the {op.kind} {{}}")
                yield Candidate("layout", fix, index, op.outputs[0])


def _broadcasts(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


def each_time(alignment: Alignment, candidate: Candidate) -> list[Fix]:
    """The change for every time that its code runs in the step. Each takes the values of its own turn."""
    graph, runs = alignment.graph, alignment.runs.get(candidate.op, [candidate.op])

    def moved(fix: Any, by: int) -> Fix:
        def value(old: int) -> int:
            index = graph.values[old].op
            if index is None or not 0 <= index + by < len(graph.ops):
                return old
            op, later = graph.ops[index], graph.ops[index + by]
            is_same = (op.span, op.kind, len(op.outputs)) == (later.span, later.kind, len(later.outputs))
            return later.outputs[op.outputs.index(old)] if is_same else old

        fields = {"op": lambda op: op + by, "value": value, "users": lambda users: tuple(user + by for user in users)}
        fields["expression"] = lambda old: replace(old, operands={n: value(v) for n, v in old.operands.items()})
        return replace(fix, **{name: move(getattr(fix, name)) for name, move in fields.items() if hasattr(fix, name)})

    return [moved(candidate.fix, index - candidate.op) for index in runs]
