"""Branches, loops and custom gradients. `keras_side/capture/callbacks.py` says what each of these nodes means."""

from typing import Any

from parity.translation.broadcasting import aligned
from parity.translation.code import Unwritable, commas
from parity.translation.lines import Var
from parity.translation.numbers import either_number, is_number
from parity.translation.over_time import name_states
from parity.translation.registry import writes
from parity.translation.writer import Writer


@writes("choose", channels="same")
def choose(w: Writer, kind: str, condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Var) or condition.known is not None or (is_number(a) and is_number(b)):
        return either_number(w, condition, a, b)
    a, b = w.tensor(a), w.tensor(b)
    if a.rank != b.rank:
        raise Unwritable("between tensors of other ranks")
    return w.keeping(f"{a} if {condition} else {w.arranged(b, a.layout)}", a)


@writes("loop_row")
def loop_row(w: Writer, kind: str, sequence: Any) -> Var:
    return w.step(w.out, "row")


@writes("loop_carry")
def loop_carry(w: Writer, kind: str, first: Any, position: int) -> Var:
    return w.step(w.out, "state")


@writes("loop_map")
def loop_map(w: Writer, kind: str, y: Any, rows: list[Var], sequences: list[Any]) -> Var:
    given, result = list(map(w.plain, sequences)), w.out.like()
    source = given[0] if len(given) == 1 else f"zip({commas(given)})"
    w.add([result], f"torch.stack([{w.plain(y)} for {commas(rows)} in {source}])", kind="loop")
    return result


@writes("loop_scan")
def loop_scan(
    w: Writer, kind: str, carries: Any, ys: Any, rows: list[Var], sequences: Any, carried: list[Var], firsts: Any,
    reverse: bool,
) -> tuple[Var, ...]:  # fmt: skip
    name_states(carried, firsts, carries)
    given, results = list(map(w.plain, sequences)), [x.like() for x in w.result.values]
    for result, state in zip(results, carried, strict=False):
        result.hint = state.hint
    is_stacked = list(ys) == list(carries)  # as in `tf.scan`, where the step then need not be written twice
    returned = list(map(w.plain, carries if is_stacked else [*carries, *ys]))
    step = f"lambda {commas([*rows, *carried])}: {returned}"
    options = ", reverse=True" * bool(reverse) + ", stacks_states=True" * is_stacked
    w.add(results, f"scan({step}, {given}, {list(map(w.plain, firsts))}{options})", kind="loop", unpacks=True)
    return tuple(results)


@writes("with_slope", channels="same")
def with_slope(w: Writer, kind: str, *operands: Any) -> Var:
    (y, x, slope), layout = aligned(w, operands, as_tensors=True)
    return w.line(f"with_gradient({y}, {x}, slope={slope})", layout=layout)


@writes("refuse")
def refuse(w: Writer, kind: str, *_: Any, why: str) -> None:
    raise Unwritable(f"- {str.__str__(why)}")
