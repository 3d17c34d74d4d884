"""A port that is right on the batch that it was given, but not on every call that Keras takes."""

import re
import traceback
from collections.abc import Iterator
from dataclasses import replace

from parity.blame import is_users
from parity.errors import CannotCheck, some
from parity.layers.recurrent import Recurrent
from parity.layers.stepped import SteppedPass
from parity.matching.connect import Connection
from parity.measure.floor import Distance
from parity.measure.plan import Plan
from parity.program.graph import Op
from parity.program.origins import span_of
from parity.rules.draft import Draft
from parity.rules.operations import is_of, runs_in
from parity.rules.places import step_before
from parity.torch_side.feeding import are_crossed, parameter_names
from parity.torch_side.model import TorchModel

_FOR_ANY_SIZE = {
    "rows": "take the batch size and the padded length from the input's shape",
    "sizes": "take each size from the input's shape; or, if no other size will occur, fix it in keras.Input",
}


def input_order(connection: Connection) -> Iterator[Draft]:
    """Find crossed inputs by their names. If both are treated alike, the weights cross too and the values agree."""
    names, module = connection.outline.given_names, connection.model.module
    if are_crossed(names, module) and not (connection.outline.inputs_by_name or connection.feed.prepare):
        keras, torch = ", ".join(names), ", ".join(parameter_names(module)[: len(names)])
        message = f"Keras takes its inputs in the order [{keras}], and forward() has the same names as ({torch})"
        yield Draft("input-order", message, f"write forward(self, {keras})", keras, torch, step=0)


def refused(plan: Plan, model: TorchModel, run: SteppedPass, error: CannotCheck) -> Draft:
    """The port raises where Keras gives a result."""
    op, what = _raising_op(plan, model, error), run.name.removeprefix("probe with ")
    step = None if op is None else _step_of(plan, op)
    message = f"Keras takes {what}, and {error}"
    if run.varies == "choices":
        return Draft("refused-input", message, "take every id, and padding in any row", step=step, op=op)
    return Draft("fixed-size", message, _FOR_ANY_SIZE[str(run.varies)], step=step, op=op)


def for_any_size(draft: Draft, run: SteppedPass) -> Draft:
    """A change that was worked out at one other size would break the port at the first, unless it reads the size."""
    return at_one_size(draft, str(run.varies)) if may_hold_size(draft) else draft


def may_hold_size(draft: Draft) -> bool:
    return not isinstance(draft.fix, str) and ".shape[" not in str(draft.fix) and bool(re.search(r"\d", str(draft.fix)))


def may_change_sizes(draft: Draft) -> bool:
    """Whether a fault could be why the port raises at another size."""
    words = "padding", "stride", "dilation", "pooling", "interpolation", "different", "shape"
    return any(word in draft.rule for word in words)


def at_one_size(draft: Draft, varies: str) -> Draft:
    """A finding whose numbers belong to the size of its input."""
    return replace(draft, message=f"at this size, {draft.message}", fix=_FOR_ANY_SIZE[varies])


def is_guard(error: CannotCheck) -> bool:
    """Whether the port's own code says that it does not take such values."""
    cause = error.__cause__
    if cause is None or isinstance(cause, AssertionError):
        return cause is not None
    last = traceback.extract_tb(cause.__traceback__)[-1]
    return is_users(last.filename) and (last.line or "").startswith("raise ")


def other_shape(plan: Plan, run: SteppedPass, keras: tuple[int, ...], torch: tuple[int, ...]) -> Draft:
    message = f"given {run.name.removeprefix('probe with ')}, Keras returns the shape {keras}, and PyTorch {torch}"
    live = plan.pairing.graph.live_ops().values()
    squeezes = (op for op in live if op.kind == "squeeze" and len(op.args) + len(op.kwargs) == 1)
    if op := next(squeezes, None):
        message += ": a bare squeeze() also removes any other axis of length one"
    step = len(plan.steps) - 1 if op is None else _step_of(plan, op)
    advice = "give squeeze() its axis" if op else _FOR_ANY_SIZE.get(str(run.varies), _FOR_ANY_SIZE["rows"])
    if not op and any("pad_packed" in each.kind for each in plan.pairing.graph.ops):
        advice = "pass total_length to pad_packed_sequence"
    return Draft("fixed-size", message, advice, keras, torch, step, op)


def whole_call(plan: Plan, run: SteppedPass, distance: object) -> Draft:
    message = f"the outputs of a whole call differ on the {run.name}, though they agree on yours"
    advice = "look for code that depends on the values or the sizes"
    return Draft("end-to-end", message, advice, step=len(plan.steps) - 1, measured=str(distance))


def state_in_keras(plan: Plan, result: Distance | CannotCheck) -> Draft:
    """The first call agrees, and the second does not."""
    step = next((index for index, step in enumerate(plan.steps) if step.keeps_state), len(plan.steps) - 1)
    message = "Keras carries state from one call to the next, and PyTorch's second call does not start from the same"
    advice = "keep the last state on the module, detached, and start the next call from it"
    measured = f"on a second call, {result}"
    return Draft("kept-state", message, advice, "kept", "other", step, plan.pairing.op_of(step), measured=measured)


def state_in_torch(plan: Plan, result: Distance | CannotCheck, stored: list[tuple[str, str]]) -> Draft:
    """`stored` has the module and the name of each attribute that a call changes."""
    module, names = next((module for module, _ in stored), ""), [".".join(filter(None, place)) for place in stored]
    layers = [op for op in plan.pairing.graph.live_ops().values() if runs_in(op, module) and op.kind != "tap"]
    op = next((op for op in layers if is_of(op, Recurrent)), next(iter(layers), None))
    where = f" in {some(names)}" if names else ""
    message = f"PyTorch keeps state from one call to the next{where}, and Keras starts each call afresh"
    advice = "store nothing on the module that a later call reads, or renew it for each input"
    bound = plan.pairing.bindings.items()
    holding = (step for step, binding in bound if any(k.slot.tensor.startswith(f"{module}.") for k in binding.links))
    step = next(holding, None) if op is None else _step_of(plan, op)
    return Draft("kept-state", message, advice, "none", "kept", step, op, measured=f"on a later call, {result}")


def _step_of(plan: Plan, op: Op) -> int | None:
    bound = (step for step in plan.pairing.bindings if plan.pairing.op_of(step) is op)
    return next(bound, step_before(plan.pairing, plan.run, op.outputs[0]))


def _raising_op(plan: Plan, model: TorchModel, error: CannotCheck) -> Op | None:
    """The operation of the paired call that is in the module, and at the line, where another call raised."""
    frames = list(traceback.walk_tb(error.__cause__.__traceback__)) if error.__cause__ else []
    names = {id(module): name for name, module in model.module.named_modules()}
    scopes = [names[id(frame.f_locals["self"])] for frame, _ in frames if id(frame.f_locals.get("self")) in names]
    ops = [op for op in plan.pairing.graph.ops if op.kind != "tap" and [op.scope] == scopes[-1:]]
    for frame, line in reversed(frames):  # the innermost line that has an operation
        if found := [op for op in ops if op.span and (op.span.file, op.span.line) == (frame.f_code.co_filename, line)]:
            return next((op for op in found if op.span == span_of(frame)), found[0])
    return next((op for op in ops if op.span is None), None)
