"""Why the real PyTorch model differs from its trace: fused paths, gradient hooks and unsaved buffers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.checks.connect import Connection
from parity.checks.floor import EPSILON, LIMIT, Distance
from parity.checks.gradients import GradientGap
from parity.checks.referee import Referee
from parity.pairing.binding import Pairing
from parity.recording.data import Pass
from parity.recording.seeded import rms
from parity.rules.fault import Cause
from parity.rules.structure import step_before
from parity.torch_side import hidden
from parity.torch_side.evaluate import TABLE_ROUNDING
from parity.torch_side.graph import Place


def outputs(referee: Referee, run: Pass, distance: Distance, epsilon: float) -> Cause:
    """`run` has the steps that the finding refers to."""
    pairing, module = referee.connection.pairing, referee.connection.model.module
    shown = f"{distance}".replace("keras", "traced").replace("torch", "real")
    mode = "under eval() and no_grad()" if referee.loss is None else "when it is trained"
    message = f"{mode} the model computes something else than it does step by step"
    fix = "look for code that depends on torch.is_grad_enabled(), requires_grad or earlier calls"
    found = Cause("real-call", len(run.steps) - 1, None, message, fix, measured=shown)
    for path in hidden.fast_paths(module) if referee.loss is None else ():
        with path.turned_off():
            if referee.gap_to_trace(referee.predict(), epsilon).agrees:
                inside = (op for op in pairing.graph.ops if f"{op.place.module}.".startswith(f"{path.module}."))
                op = next(inside, None)
                step = step_before(pairing, run, op.outputs[0]) if op else found.step
                place = replace(op.place if op else Place(), module=path.module)
                message = f"under eval() and no_grad(), {path.effect}"
                return Cause("fast-path", step, place, message, path.fix, True, measured=shown)
    return found


def gradients(referee: Referee, pairing: Pairing, run: Pass, gaps: list[GradientGap]) -> Iterator[Cause]:
    """`gaps` are between a real backward pass and the traced one. The last layer that has one is nearest the cause."""
    step_of = {weight: index for index, step in enumerate(run.steps) for weight in step.weights.values()}
    connection = referee.connection
    for gap in sorted(gaps, key=lambda gap: step_of.get(gap.weight or 0, 0))[-1:]:
        weight = gap.weight or 0
        step, name = step_of.get(weight, 0), pairing.map.by_weight[weight][0].slot.tensor
        binding = pairing.bindings.get(step)
        place = pairing.graph.ops[binding.sites[0].op].place if binding else None
        effect = "gets no gradient" if gap.missing else f"gets a gradient of {gap.ratio:.4g} times the size"
        shown = f"gradient of {name}: {gap.distance}".replace("keras", "traced").replace("torch", "real")
        message = f"in a real backward(), {name} {effect}"
        if hooks := hidden.gradient_hooks(connection.model.module, name, referee.traced.graph):
            message += f": there is a gradient hook on {', '.join(hooks[:4])}"
            yield Cause("gradient-hook", step, place, message, "remove the hook", measured=shown)
        else:
            fix = "pass use_reentrant=False to checkpoint(), and look for code that depends on requires_grad"
            yield Cause("real-backward", step, place, f"{message}, though each step's agrees", fix, measured=shown)


def backward_error(error: Exception, run: Pass) -> Cause:
    fix = "replace in-place operations on values that the gradient needs: x = x + y for x += y, and inplace=False"
    fix = fix if "inplace" in str(error).replace("-", "") else "make the model differentiable"
    return Cause("real-backward", len(run.steps) - 1, None, f"the model cannot be trained: {error}", fix)


def unsaved(connection: Connection) -> Iterator[Cause]:
    """Buffers that no state dict carries must hold Keras's values already, up to the rounding of a computed table."""
    model, pairing, copied = connection.model, connection.pairing, connection.in_torch(connection.recording.weight)
    for step, binding in pairing.bindings.items():
        for name in dict.fromkeys([*(link.slot.tensor for link in binding.links), *binding.fills]):
            if name not in model.unsaved:
                continue
            wanted, held = copied(name), model.own(name)
            epsilon = max(EPSILON, model.epsilon)
            if not rms(wanted - held) <= LIMIT * TABLE_ROUNDING * epsilon * rms(wanted):
                worst = int(np.nan_to_num(np.abs(wanted - held), nan=np.inf).argmax())
                values = f"{wanted.flat[worst]:.7g}", f"{held.flat[worst]:.7g}"
                where = list(map(int, np.unravel_index(worst, wanted.shape)))
                yield Cause(
                    "unsaved-buffer",
                    step,
                    pairing.graph.ops[binding.sites[0].op].place,
                    f"the buffer {name} differs from Keras's weight, and with persistent=False no state dict holds it",
                    "compute it as Keras does, or remove persistent=False so that it is copied",
                    False,
                    *values,
                    f"worst at {where}: keras {values[0]}, torch {values[1]}",
                )
