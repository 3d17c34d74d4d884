"""Why gradients differ when the forward pass agrees."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from parity.checks import gradients
from parity.checks.gradients import GradientGap
from parity.checks.replay import Replay
from parity.recording.data import Array, Outline
from parity.rules.fault import Cause
from parity.rules.guard import attempted
from parity.rules.structure import step_before
from parity.torch_side import stock
from parity.torch_side.graph import Graph, Op
from parity.torch_side.model import TorchModel

_MOST_TRIALS = 8


def frozen(replay: Replay, outline: Outline, model: TorchModel) -> Iterator[Cause]:
    pairing, named = replay.plan.pairing, set()
    for index, binding in pairing.bindings.items():
        for link in binding.links:
            info, weight = model.tensors.get(link.slot.tensor), outline.weights[link.weight]
            if info and not link.only and info.trainable != weight.trainable and weight.layer not in named:
                named.add(weight.layer)
                ours, theirs = ("trainable", "frozen") if weight.trainable else ("frozen", "trainable")
                message = f"{weight.name} is {ours} in Keras, and {link.slot.tensor} is {theirs} in PyTorch"
                fix = (
                    f"call requires_grad_({weight.trainable})"
                    if info.is_parameter
                    else "make it an nn.Parameter, not a buffer"
                )
                yield Cause(
                    "frozen", index, pairing.graph.ops[binding.sites[0].op].place, message, fix, False, ours, theirs
                )


def causes(
    replay: Replay, outline: Outline, cotangents: Callable[[bool], Mapping[int, Array]], faulty: set[int]
) -> Iterator[Cause]:
    """`faulty` are the steps with forward findings. No gradient that passes through one of them can agree."""
    plan, run = replay.plan, replay.run
    step_of = {weight: index for index, step in enumerate(run.steps) for weight in step.weights.values()}

    def behind(gap: GradientGap, steps: set[int]) -> bool:
        if gap.weight is None:
            return any(run.inputs[gap.input or 0] in run.steps[index].inputs for index in steps)
        return any(gap.weight in run.steps[index].weights.values() for index in steps)

    def upstream(steps: list[int]) -> set[int]:
        return {*steps, *plan.flow.upstream(tensor for index in steps for tensor in run.steps[index].inputs)}

    # A fault may lie just after the step that it is named for, and so reach that step's neighbours.
    named = list(faulty)
    spoiled = upstream(
        [*named, *(user for index in named for t in run.steps[index].outputs for user in plan.flow.users[t])]
    )

    def gaps_in(graph: Graph) -> list[GradientGap]:
        trial = Replay(plan, graph, run, replay.weights)
        trial.dropped = replay.dropped
        return [gap for gap in gradients.compare(trial, outline, cotangents) if not behind(gap, spoiled)]

    if all(index in spoiled for index in step_of.values()) and named:
        return
    graph, gaps = replay.graph, gaps_in(replay.graph)
    for patches, cause in attempted(_suspects, replay)[: _MOST_TRIALS if gaps else 0]:
        patched = replace(graph, ops=[patches.get(index, op) for index, op in enumerate(graph.ops)])
        if gaps and len(left := gaps_in(patched)) < len(gaps):
            mended = next(gap for gap in gaps if (gap.weight, gap.input) not in {(g.weight, g.input) for g in left})
            yield replace(cause, verified=True, measured=f"gradient of {_subject(mended, outline)}: {mended.distance}")
            graph, gaps = patched, left
    while gaps:
        gap = max(gaps, key=lambda gap: step_of.get(-1 if gap.weight is None else gap.weight, -1))
        step = (
            step_of.get(gap.weight, 0)
            if gap.weight is not None
            else next(iter(plan.flow.users[run.inputs[gap.input or 0]]), 0)
        )
        yield _unknown(replay, outline, gap, step)
        gaps = [other for other in gaps if other is not gap and not behind(other, upstream([step]))]


def _subject(gap: GradientGap, outline: Outline) -> str:
    return outline.input_names[gap.input or 0] if gap.weight is None else outline.weights[gap.weight].path


def _suspects(replay: Replay) -> Iterator[tuple[dict[int, Op], Cause]]:
    """Changes to the graph that might mend the gradients, from the outputs backwards."""
    graph, pairing = replay.graph, replay.plan.pairing
    ops = {index: graph.ops[index] for index in reversed(graph.between(graph.outputs)[0])}
    ops = {index: op for index, op in ops.items() if graph.values[op.outputs[0]].floating}

    def cause(rule: str, op: Op, message: str, fix: str, ours: str, theirs: str) -> Cause:
        anchor = pairing.anchors.get(op.outputs[0])
        step = (
            replay.plan.flow.producer.get(anchor.tensor) if anchor else step_before(pairing, replay.run, op.outputs[0])
        )
        return Cause(rule, step, op.place, message, fix, False, ours, theirs)

    for index, op in ops.items():
        if op.name in ("detach", "detach_", "data"):
            message = f"PyTorch stops the gradient here with {op.name}, and Keras lets it through"
            through = replace(op, call=stock.port, mutates=())
            yield {index: through}, cause("gradient-stopped", op, message, f"remove .{op.name}", "flows", "stopped")
        elif op.name == "embedding" and op.kwargs["padding_idx"] is not None:
            message = "padding_idx gives that row no gradient; Keras's row gets one, and mask_zero does not stop it"
            yield (
                {index: op.with_arguments(padding_idx=None)},
                cause("padding-index", op, message, "remove padding_idx", "trained", "not trained"),
            )
    if untracked := {index: op for index, op in ops.items() if not op.tracks_gradient}:
        message = "PyTorch stops the gradient here with torch.no_grad(), and Keras lets it through"
        patches = {index: replace(op, tracks_gradient=True) for index, op in untracked.items()}
        yield (
            patches,
            cause(
                "gradient-stopped",
                next(iter(untracked.values())),
                message,
                "remove torch.no_grad()",
                "flows",
                "stopped",
            ),
        )


def _unknown(replay: Replay, outline: Outline, gap: GradientGap, step: int) -> Cause:
    subject, binding = _subject(gap, outline), replay.plan.pairing.bindings.get(step)
    place, measured = (
        replay.graph.ops[binding.sites[0].op].place if binding else None,
        f"gradient of {subject}: {gap.distance}",
    )
    custom = next((op for op in replay.graph.ops if op.name.endswith(".apply")), None)
    if any("StopGradient" in later.settings.get("ops", ()) for later in replay.run.steps[step:]) and not gap.missing:
        message = f"the gradient of {subject} differs, and Keras has a stop_gradient after it"
        return Cause(
            "gradient-stopped",
            step,
            place,
            message,
            "add .detach() at the same place",
            False,
            "stopped",
            "flows",
            measured,
        )
    if gap.missing:
        message = (
            f"no gradient reaches {subject} in PyTorch: a value is detached, or leaves PyTorch through NumPy or .item()"
        )
        return Cause(
            "gradient-stopped",
            step,
            place,
            message,
            "keep the value a tensor, and attached",
            False,
            "flows",
            "stopped",
            measured,
        )
    message = f"the outputs agree, but the gradient of {subject} does not; PyTorch's is {gap.ratio:.4g} times the size"
    fix = (
        f"check the backward() of {custom.name.removesuffix('.apply')}"
        if custom
        else "look for a custom gradient on either side"
    )
    return Cause(
        "gradient",
        step,
        custom.place if custom else place,
        message,
        fix,
        False,
        f"{gap.distance.keras:.7g}",
        f"{gap.distance.torch:.7g}",
        measured,
    )
