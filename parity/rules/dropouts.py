"""Notes on dropouts that differ, for a check without training, in whose passes no dropout acts."""

import math
from collections.abc import Iterator

from parity.layers.attention import heads_of
from parity.layers.step import Step
from parity.measure.plan import Plan
from parity.program.graph import Op
from parity.rules.draft import Draft
from parity.rules.places import op_before, step_before


def other_rates(plan: Plan) -> Iterator[Draft]:
    """A dropout pairs with one that has the same input. Failing that, it may be on the other side of an activation."""
    steps = {index: step for index, step in enumerate(plan.steps) if step.drop_rate}
    ops = [op for op in plan.pairing.graph.idle_dropouts if op.kwargs["p"]]
    places = {id(op): _in_torch(plan, op) for op in ops}
    for same_place, same_rate in ((True, True), (True, False), (False, True)):
        for index, step in list(steps.items()):
            place = _in_keras(plan, step)
            for op in ops if same_place or not _is_inside_attention(plan, step) else ():
                is_equal = math.isclose(op.kwargs["p"], step.drop_rate, rel_tol=1e-6)
                if is_equal == same_rate and (places[id(op)] == place or not same_place):
                    yield from () if is_equal else [_other_rate(index, step, op.kwargs["p"], op)]
                    del steps[index]
                    ops = [other for other in ops if other is not op]
                    break
    for index, step in steps.items():
        if not _is_inside_attention(plan, step):
            yield _other_rate(index, step, 0, op_before(plan.pairing, plan.run, index))
    for op in ops:
        message = f"PyTorch has a dropout of {op.kwargs['p']:g} that Keras does not; this matters only in training"
        step_index = step_before(plan.pairing, plan.run, op.inputs[0])
        yield Draft("dropout-rate", message, "remove it", 0, op.kwargs["p"], step_index, op)


def _other_rate(index: int, step: Step, torch: float, op: Op | None) -> Draft:
    message = (
        f"Keras has a dropout rate of {step.drop_rate:g}, and PyTorch has {torch:g}; this matters only in training"
    )
    advice = f"use p={step.drop_rate:g}" if torch else f"add nn.Dropout({step.drop_rate:g})"
    return Draft("dropout-rate", message, advice, step.drop_rate, torch, index, op)


def _in_torch(plan: Plan, op: Op) -> set[int]:
    """The tensors that both sides have, from which a dropout's input is made."""
    value = op.inputs[0]
    starts = [value] if value in plan.anchors else plan.pairing.graph.between([value], plan.anchors)[1]
    return {plan.anchors[start].tensor for start in starts if start in plan.anchors}


def _in_keras(plan: Plan, step: Step) -> set[int]:
    before = (plan.steps[index] for index in plan.flow.upstream(step.inputs[:1], plan.anchored))
    return plan.anchored.intersection([*step.inputs[:1], *(tensor for each in before for tensor in each.inputs)])


def _is_inside_attention(plan: Plan, step: Step) -> bool:
    """PyTorch's fused attention does not show its dropout in evaluation mode."""
    if heads_of(step):
        return True
    source, ops = plan.flow.producer.get(step.inputs[0]), plan.pairing.graph.ops
    around = (plan.segments[value] for value, region in plan.regions.items() if source in region)
    is_fused = any(ops[index].kind == "scaled_dot_product_attention" for segment in around for index in segment.ops)
    return is_fused and step.inputs[0] not in plan.anchored
