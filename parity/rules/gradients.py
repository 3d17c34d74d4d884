"""Why gradients differ when the forward pass agrees."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from parity.layers.code import Code
from parity.layers.embedding import Embedding
from parity.measure.gradients import GradientDifference
from parity.measure.plan import Plan
from parity.measure.replay import Replay
from parity.program.edits import Fix, Remove, SetArguments
from parity.program.graph import Graph, Op
from parity.rules.draft import Draft, Tried
from parity.rules.guard import attempted
from parity.rules.places import step_before
from parity.torch_side.model import TorchModel

_MOST_TRIALS = 8  # each costs a backward pass


@dataclass(frozen=True)
class _TrackGradients(Fix):
    ops: tuple[int, ...]

    def apply(self, graph: Graph) -> None:
        for index in self.ops:
            graph.ops[index] = replace(graph.ops[index], tracks_gradient=True)

    def __str__(self) -> str:
        return "remove torch.no_grad()"


def frozen(plan: Plan, model: TorchModel) -> Iterator[Draft]:
    """Weights that only one side trains. Each layer is named once."""
    named = set()
    for index, binding in plan.pairing.bindings.items():
        for link in binding.links:
            tensor, weight = model.tensors.get(link.slot.tensor), plan.outline.weights[link.weight]
            if tensor and not link.only and tensor.trainable != weight.trainable and weight.layer not in named:
                named.add(weight.layer)
                keras, torch = ("trainable", "frozen") if weight.trainable else ("frozen", "trainable")
                message = f"{weight.name} is {keras} in Keras, and {link.slot.tensor} is {torch} in PyTorch"
                advice = f"call requires_grad_({weight.trainable})"
                advice = advice if tensor.is_parameter else "make it an nn.Parameter, not a buffer"
                yield Draft("frozen", message, advice, keras, torch, index, plan.pairing.op_of(index))


def scaled_by_frequency(plan: Plan) -> Iterator[Draft]:
    """Read `scale_grad_by_freq` from the settings, since it shows only in a batch that repeats an id.

    Ids that do not depend on the inputs are left to the probes, which have the very same ones.
    """
    for index, binding in plan.pairing.bindings.items():
        op = plan.pairing.graph.ops[binding.sites[0].op]
        if op.kwargs.get("scale_grad_by_freq") and plan.pairing.graph.values[op.outputs[0]].varies:
            message = "PyTorch divides a row's gradient by how often the batch has its id, and Keras does not"
            fix = SetArguments(binding.sites[0].op, {"scale_grad_by_freq": False})
            yield Draft("gradient", message, fix, "summed", "averaged", index, op)


def explain(
    replay: Replay, differences: list[GradientDifference], compare: Callable[[Replay], list[GradientDifference]]
) -> Iterator[Draft]:
    """`compare` gives the differences that are left after a fix. Those that no fix mends are named at their layer."""
    plan = replay.plan
    for draft in attempted(_suspects, replay)[:_MOST_TRIALS] if differences else ():
        assert isinstance(draft.fix, Fix)
        if differences and len(left := compare(fixed := replay.after([draft.fix]))) < len(differences):
            mended = next(each for each in differences if each.key not in {other.key for other in left})
            yield replace(draft, fix=Tried(draft.fix), measured=_measured(plan, mended))
            replay, differences = fixed, left
    while differences:  # the last layer that differs is nearest the cause, and accounts for all before it
        last = max(differences, key=lambda each: -1 if each.weight is None else step_of(plan, each))
        yield _unknown(replay, last)
        before = with_upstream(plan, [step_of(plan, last)])
        differences = [other for other in differences if other is not last and not passes_through(plan, other, before)]


def step_of(plan: Plan, difference: GradientDifference) -> int:
    """The last step that uses the weight, or the first that uses the input."""
    if difference.weight is None:
        return next(iter(plan.flow.users[plan.run.inputs[~difference.key]]), 0)
    return max((i for i, step in enumerate(plan.steps) if difference.weight in step.weights.values()), default=0)


def with_upstream(plan: Plan, steps: list[int]) -> set[int]:
    """These steps, and all that feed them."""
    return {*steps, *plan.flow.upstream(tensor for index in steps for tensor in plan.steps[index].inputs)}


def spoiled_by(plan: Plan, faulty: set[int]) -> set[int]:
    """The steps whose gradients pass through a fault, which may lie just after the step that it is named for."""
    users = (user for index in faulty for tensor in plan.steps[index].outputs for user in plan.flow.users[tensor])
    return with_upstream(plan, [*faulty, *users])


def passes_through(plan: Plan, difference: GradientDifference, steps: set[int]) -> bool:
    """Whether one of these steps uses the weight or the input."""
    if difference.weight is None:
        return any(plan.run.inputs[~difference.key] in plan.steps[index].inputs for index in steps)
    return any(difference.weight in plan.steps[index].weights.values() for index in steps)


def _subject(plan: Plan, difference: GradientDifference) -> str:
    outline = plan.outline
    return outline.input_names[~difference.key] if difference.weight is None else outline.weights[difference.key].path


def _measured(plan: Plan, difference: GradientDifference) -> str:
    return f"gradient of {_subject(plan, difference)}: {difference.distance}"


def _suspects(replay: Replay) -> Iterator[Draft]:
    """What might stop a gradient, from the outputs backwards, each with the fix to try."""
    graph, pairing = replay.graph, replay.plan.pairing
    ops = {index: op for index, op in reversed(graph.live_ops().items()) if graph.values[op.outputs[0]].floating}

    def at(op: Op, draft: Draft) -> Draft:
        if anchor := pairing.anchors.get(op.outputs[0]):
            return replace(draft, step=replay.plan.flow.producer.get(anchor.tensor), op=op)
        return replace(draft, step=step_before(pairing, replay.run, op.outputs[0]), op=op)

    for index, op in ops.items():
        if op.kind in ("detach", "detach_", "data"):
            message = f"PyTorch stops the gradient here with {op.kind}, and Keras lets it through"
            yield at(op, Draft("gradient-stopped", message, Remove(index, 0, f".{op.kind}"), "flows", "stopped"))
        elif op.kind in Embedding.operations and Embedding.untrained_row(op) is not None:
            message = "padding_idx gives that row no gradient; Keras's row gets one, and mask_zero does not stop it"
            fix = SetArguments(index, {"padding_idx": None})
            yield at(op, Draft("padding-index", message, fix, "trained", "not trained"))
    if untracked := tuple(index for index, op in ops.items() if not op.tracks_gradient):
        message = "PyTorch stops the gradient here with torch.no_grad(), and Keras lets it through"
        yield at(ops[untracked[0]], Draft("gradient-stopped", message, _TrackGradients(untracked), "flows", "stopped"))


def _unknown(replay: Replay, difference: GradientDifference) -> Draft:
    plan = replay.plan
    subject, step = _subject(plan, difference), step_of(plan, difference)
    op, measured = plan.pairing.op_of(step), _measured(plan, difference)
    if difference.is_missing:
        message = (
            f"no gradient reaches {subject} in PyTorch: a value is detached, or leaves PyTorch through NumPy or .item()"
        )
        advice = "keep the value a tensor, and attached"
        return Draft("gradient-stopped", message, advice, "flows", "stopped", step, op, measured=measured)
    if any(isinstance(later, Code) and later.stops_gradient for later in plan.steps[step:]):
        message = f"the gradient of {subject} differs, and Keras has a stop_gradient after it"
        advice = "add .detach() at the same place"
        return Draft("gradient-stopped", message, advice, "stopped", "flows", step, op, measured=measured)
    advice = "look for a custom gradient on either side"
    if custom := next((op for op in replay.graph.ops if op.kind.endswith(".apply")), None):
        advice, op = f"check the backward() of {custom.kind.removesuffix('.apply')}", custom
    message = (
        f"the outputs agree, but the gradient of {subject} does not; PyTorch's is {difference.ratio:.4g} times the size"
    )
    values = f"{difference.distance.keras:.7g}", f"{difference.distance.torch:.7g}"
    return Draft("gradient", message, advice, *values, step, op, measured=measured)
