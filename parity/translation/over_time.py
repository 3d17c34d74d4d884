"""Layers that run another layer at each position of a sequence.

That layer is translated for one step, on variables that stand for any step. The line that runs the loop binds them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from parity.program.nodes import leaves
from parity.translation.code import Unwritable, commas
from parity.translation.layer import Layer
from parity.translation.lines import Layout, Var, plain
from parity.translation.loops import LOOP
from parity.translation.stock.recurrent import mask_options
from parity.translation.writer import Writer

OneStep = Callable[[Sequence[Var]], list[Var]]

_PER_POSITION = ("Dense", "Dropout", "Activation", "ReLU", "LeakyReLU")  # these can take a whole sequence as it is


def time_distributed(w: Writer, layer: Layer, blanks: list[Var], one_step: OneStep) -> Var:
    """A stock layer gets all the steps as one batch. Others may hold a batch norm, which Keras gives one at a time."""
    x, inner, out = w.tensor(layer.x), layer["layer"]["class_name"], w.out
    x = x if x.layout[:2] == (0, 1) else w.plain(x)
    if inner in _PER_POSITION and x.rank == 3:  # the lines for one step are given the whole sequence instead
        start, x = len(w.lines), w.plain(x)
        step, (y,) = blanks[0], one_step(blanks)
        for line in w.lines[start:]:
            line.code = replace(line.code, symbols=tuple(x if each is step else each for each in line.code.symbols))
        vars(y).update(shape=out.shape, free=out.free, layout=out.layout)
        return x if y is step else y
    if layer["is_stock"] and (inner != "BatchNormalization" or w.is_keras_2) and len(blanks) == 1:
        step = w.folded.get(x) or w.line(f"{x}.flatten(0, 1)", blanks[0], layout=_without_time(x.layout))
        (y,) = one_step([step])
        y = y if y.layout[0] == 0 and y.order is None else w.plain(y)
        rows = w.folded_sizes[y] = w.folded_sizes.setdefault(step, w.size(x, 0))
        whole = w.line(f"{y}.unflatten(0, ({rows}, -1))", layout=_with_time(y.layout))
        w.folded[whole] = y
        return whole
    sequences = [x, *([layer.kwargs["mask"]] if len(blanks) > 1 else [])]
    steps = _steps(w, [blanks[n].like(layout=_without_time(each.layout)) for n, each in enumerate(sequences)])
    (y,) = one_step(steps)
    unbound = [f"{each}.unbind(1)" for each in sequences]
    source = unbound[0] if len(steps) == 1 else f"zip({', '.join(unbound)})"
    y = y if y.layout[0] == 0 else w.plain(y)
    result = w.out.like(layout=_with_time(y.layout))
    w.add([result], f"torch.stack([{y} for {commas(steps)} in {source}], 1)", kind="loop")
    return result


def rnn(w: Writer, layer: Layer, blanks: list[Var], one_step: OneStep) -> list[Var] | Var:
    """An `RNN` around a cell of the user's."""
    if layer["stateful"] or not isinstance(layer.x, Var) or layer.kwargs.get("constants") or layer["time_major"]:
        raise Unwritable("with these arguments")
    x, mask = w.plain(w.floating(layer.x)), next(leaves(layer.kwargs.get("mask"), Var), None)
    states = [w.plain(state) for state in leaves(layer.kwargs.get("initial_state"), Var)] or [
        w.line(f"{x}.new_zeros({w.size(x, 0)}, {commas(w.sizes(blank.shape[1:]))})", blank, hint="state")
        for blank in blanks[1:]
    ]
    if layer["go_backwards"]:
        x, mask = w.line(f"{x}.flip(1)", x), mask and w.line(f"{mask}.flip(1)", mask)
    steps = _steps(w, blanks)
    results, packed = _packed(w, steps, one_step, repeats_a_state=True)
    name_states(steps[1:], states, results[1:])
    code = f"run_cell(lambda {commas(steps)}: {packed}, {x}, {states}{mask_options(w, layer, mask)})"
    shape, free = (*x.shape[:2], *results[0].shape[1:]), (*x.free[:2], *results[0].free[1:])
    outputs = results[0].like(shape=shape, free=free, layout=plain(len(shape)))
    states = [step.like(hint=step.hint) for step in steps[1:]]
    w.add([outputs, *states], code, kind="loop", unpacks=True)
    output = outputs if layer["return_sequences"] else w.line(f"{outputs}[:, -1]")
    return [output, *states] if layer["return_state"] else output


def loop(w: Writer, layer: Layer, blanks: list[Var], one_step: OneStep) -> list[Var] | Var:
    """A Python loop of the user's. See `loops.py`."""
    states, results = list(map(w.plain, layer.kwargs["states"])), [each.like() for each in w.result.values]
    steps = _steps(w, blanks, "t")
    returned, packed = _packed(w, steps, one_step)
    name_states(steps[1:], states, returned)
    for result, step in zip(results, steps[1:], strict=False):
        result.hint = step.hint
    code = f"run_steps(lambda {commas(steps)}: {packed}, {layer.x}, {states})"
    w.add(results, code, kind="loop", unpacks=True)
    return results if len(results) > 1 else results[0]


def name_states(states: Sequence[Var], firsts: Sequence[Any], nexts: Sequence[Any]) -> None:
    """A loop's state is called what a step calls its next value, or else what its first value is called."""
    for state, first, following in zip(states, firsts, nexts, strict=False):
        known = [x for x in (following, first) if isinstance(x, Var)]
        state.hint = next(filter(None, [*(x.name for x in known), *(x.hint for x in known)]), state.hint)


def _packed(w: Writer, steps: list[Var], one_step: OneStep, *, repeats_a_state: bool = False) -> tuple[list[Var], Var]:
    """The results of one step, and their tuple. A cell's output may be left out of it if it is the first state."""
    start, results = len(w.lines), one_step(steps)
    returned = results[1:] if repeats_a_state and results[:1] == results[1:2] else results
    last = w.lines[-1].frames if len(w.lines) > start else w.frames
    outer, w.frames = w.frames, last[: len(w.frames) + 1]  # the cell itself returns all its results as one
    packed = w.line(f"({commas(map(w.plain, returned))},)", hint="results")
    w.frames = outer
    return results, packed


def _steps(w: Writer, blanks: list[Var], first: str = "step") -> list[Var]:
    """The variables that the loop binds: what it takes of the sequence, and then the states."""
    return [w.step(blank, "state" if n else first) for n, blank in enumerate(blanks)]


def _without_time(layout: Layout) -> Layout:
    return (0, *(axis - 1 for axis in layout[2:]))


def _with_time(layout: Layout) -> Layout:
    return (0, 1, *(axis + 1 for axis in layout[1:]))


KINDS: dict[str, Callable[[Writer, Layer, list[Var], OneStep], Any]] = {
    "TimeDistributed": time_distributed,
    "RNN": rnn,
    LOOP: loop,
}
