"""Why the real PyTorch model differs from its trace: fused paths, gradient hooks and code that runs twice."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from parity.errors import some
from parity.measure.floor import Distance
from parity.measure.gradients import GradientDifference
from parity.measure.plan import Plan
from parity.program.graph import Graph
from parity.rules.draft import Draft, Tried
from parity.rules.gradients import step_of
from parity.rules.operations import runs_in
from parity.rules.places import step_before
from parity.torch_side import hidden
from parity.torch_side.model import TorchModel


def outputs(plan: Plan, model: TorchModel, distance: Distance, now_agrees: Callable[[], bool] | None) -> Draft:
    """`now_agrees` calls the real model again, to try a fix. It is None in training, which has no fast paths."""
    measured, last = distance.between("traced", "real"), len(plan.steps) - 1
    for path in hidden.fast_paths(model.module) if now_agrees else ():
        with path.turned_off(model.module):
            if not (now_agrees and now_agrees()):
                continue
        op = next((replace(op, scope=path.module) for op in plan.pairing.graph.ops if runs_in(op, path.module)), None)
        step = step_before(plan.pairing, plan.run, op.outputs[0]) if op else last
        message = f"under eval() and no_grad(), {path.effect}"
        return Draft("fast-path", message, Tried(path), step=step, op=op, measured=measured)
    mode = "under eval() and no_grad()" if now_agrees else "with gradients on"
    advice = "look for code that depends on torch.is_grad_enabled(), requires_grad or earlier calls"
    message = f"{mode} the model computes something else than it does step by step"
    return Draft("real-call", message, advice, step=last, measured=measured)


def gradients(plan: Plan, model: TorchModel, traced: Graph, differences: list[GradientDifference]) -> Iterator[Draft]:
    """A draft for each layer whose real gradient is not the traced one, from the last, which is nearest the cause."""
    by_step = {step_of(plan, difference): difference for difference in differences}
    for step, difference in sorted(by_step.items(), reverse=True):
        name, op = plan.pairing.map.by_weight[difference.key][0].slot.tensor, plan.pairing.op_of(step)
        effect = "no gradient" if difference.is_missing else f"a gradient of {difference.ratio:.4g} times the size"
        message = f"in a real backward(), {name} gets {effect}"
        measured = f"gradient of {name}: {difference.distance.between('traced', 'real')}"
        if not difference.is_missing and (hooks := hidden.gradient_hooks(model.module, name, traced)):
            message += f": there is a gradient hook on {some(hooks, 4)}"
            yield Draft("gradient-hook", message, "remove the hook", step=step, op=op, measured=measured)
        else:
            advice = "pass use_reentrant=False to checkpoint(), and look for code that depends on requires_grad"
            message += ", though each step's agrees"
            yield Draft("real-backward", message, advice, step=step, op=op, measured=measured)


def backward_error(plan: Plan, error: Exception) -> Draft:
    advice = "make the model differentiable"
    if "inplace" in str(error).replace("-", ""):
        advice = (
            "replace in-place operations on values that the gradient needs: x = x + y for x += y, and inplace=False"
        )
    return Draft("real-backward", f"the model cannot be trained: {error}", advice, step=len(plan.steps) - 1)


def buffer(plan: Plan, name: str) -> Draft:
    """A buffer that a real training step moves otherwise than the traced call does."""
    module = name.rpartition(".")[0]
    bound = ((step, plan.pairing.op_of(step)) for step in plan.pairing.bindings)
    step, op = next(((step, op) for step, op in bound if op and op.scope == module), (None, None))
    message = f"a real backward() moves {name} again, as when checkpoint() runs a batch norm a second time"
    advice = "keep the norm out of checkpoint()"
    return Draft("running-statistics", message, advice, step=step, op=op)
