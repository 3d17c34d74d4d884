"""What a call does besides computing its outputs, and where its path depends on the mode or on a size."""

import re
from typing import Any

from parity.translation.code import Code, Setting, Unwritable, rounded_to
from parity.translation.lines import Var
from parity.translation.numbers import is_number
from parity.translation.registry import writes
from parity.translation.writer import Writer

_IN_PLACE = {"assign": "copy_", "assign_add": "add_", "assign_sub": "sub_"}


@writes("either", channels="same")
def either(w: Writer, kind: str, training: Any, inference: Any) -> Var:
    if is_number(training) and is_number(inference):
        return w.number(f"{w.operand(training)} if self.training else {w.operand(inference)}", dtype=w.out.dtype)
    outer, w.guard = w.guard, False
    inference = w.tensor(inference)
    w.guard = True
    training = w.arranged(w.tensor(training), inference.layout)
    w.guard = outer
    return w.line(f"{training} if self.training else {inference}", inference, hint=inference.name or inference.hint)


@writes("add_loss")
def add_loss(w: Writer, kind: str, x: Any) -> None:
    term = w.tensor(x)
    term = w.line(f"{term}.sum()", Var.of_shape((), term.dtype)) if term.rank else term
    if (guard := w.guard) is not None:  # the model returns the term in both modes, so it is zero in the other
        w.guard, zero = None, f"torch.zeros((){w.placed('float')})"
        term = w.line(f"{term if guard else zero} if self.training else {zero if guard else term}", term)
        w.guard = guard
    term.hint = "added_loss"
    w.losses.append(term)


@writes("activity_penalty")
def activity_penalty(w: Writer, kind: str, x: Var, penalty: dict[str, Any]) -> None:
    config = penalty.get("config", {})
    terms = [
        f"{Setting(key, rounded_to(7, config[key]))} * {x}.{method}().sum()"
        for key, method in (("l1", "abs"), ("l2", "square"))
        if config.get(key)
    ]
    if penalty["class_name"] not in ("L1", "L2", "L1L2"):
        raise Unwritable("of your own")
    if terms:
        add_loss(w, kind, w.line(f"({' + '.join(terms)}) / len({x})", Var.of_shape((), x.dtype)))


@writes(*_IN_PLACE)
def assign(w: Writer, kind: str, weight: Var, x: Any, **_: Any) -> None:
    x = w.tensor(x)
    x = w.arranged(x, weight.layout) if x.rank == weight.rank else w.plain(x)
    w.add([], f"{weight}.data.{_IN_PLACE[kind]}({x})", kind="effect")


@writes("assume")
def assume(w: Writer, kind: str, x: Any, seen: Any, by: str) -> None:
    """Python has read a value. A size that it has built in shows in the call at other sizes, and needs nothing here."""
    if not isinstance(x, Var) or x.known is not None or (x.is_number and not isinstance(seen, bool)):
        return
    if not x.is_number:
        raise Unwritable("Python reads a tensor's value")
    test = next(line for line in reversed(w.lines) if x in line.targets).code
    if not _is_certain(w, test):
        w.effect_once(f"require({'' if seen else 'not '}({test.text()}))")


def _is_certain(w: Writer, test: Code) -> bool:
    """Whether a comparison comes out the same at every size, as `n == n`, `n >= 0` and `n != -1` do."""
    if re.fullmatch(r"_0 \S+ _0", test.template):
        return True
    is_size = len(test.symbols) == 1 and any(test.symbols[0] in sizes for sizes in w.measured.values())
    if not (is_size and re.fullmatch(r"_0 \S+ _s0|_s0 \S+ _0", test.template)):
        return False
    bound = test.settings[0].value
    return bound < 0 or (bound == 0 and test.template in ("_0 >= _s0", "_0 < _s0", "_s0 <= _0", "_s0 > _0"))


@writes("kernel.assert kernel.noop tf.debugging.Assert tf.Assert tf.print kernel.printv2 tf.no_op")
def nothing(w: Writer, kind: str, *_: Any, **__: Any) -> None:
    """Keras's code checks or prints something, which changes no result."""
