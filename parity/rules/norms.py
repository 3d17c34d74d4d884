"""A stock PyTorch norm with another epsilon, grouping, mode or axis."""

import math
from collections.abc import Iterator

from parity.layers import family_of_operation
from parity.layers.norms import BatchNorm, GroupNorm, Norm
from parity.program.edits import SetArguments
from parity.program.graph import Op
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft

LARGEST_EPSILON = 0.2  # a larger constant in the code is not taken for an epsilon


class _FollowMode(SetArguments):
    """Let a batch norm follow the model's mode."""

    def __str__(self) -> str:
        return "pass training=self.training"


class _StayInEvaluation(SetArguments):
    def __str__(self) -> str:
        return "override train() to keep this module in eval(), as Keras's is frozen or called with training=False"


class _StayInTraining(SetArguments):
    def __str__(self) -> str:
        return "override train() to keep this module in training mode, as Keras's is called with training=True"


def stock(difference: StepDifference) -> Iterator[Draft]:
    for index, step, position, op in difference.in_order(Norm):
        if step.epsilon is None or "eps" not in op.kwargs:
            continue
        shape, drafts = difference.tensors[step.inputs[0]].shape, []
        if not math.isclose(step.epsilon, op.kwargs["eps"], rel_tol=1e-6):
            fix = SetArguments(position, {"eps": float(f"{step.epsilon:g}")})
            drafts.append(other_epsilon(difference, step.epsilon, op.kwargs["eps"], fix, index, op))
        if isinstance(step, GroupNorm) and op.kwargs.get("num_groups", step.groups(shape)) != step.groups(shape):
            keras, torch = step.groups(shape), op.kwargs["num_groups"]
            message = f"Keras normalises in {keras} groups, and PyTorch in {torch}"
            fix = SetArguments(position, {"num_groups": keras})
            drafts.append(difference.draft("norm-groups", message, fix, keras, torch, step=index, op=op))
        if op.kind in BatchNorm.operations and op.kwargs["training"] != _uses_batch(difference, step):
            drafts.append(_other_mode(difference, index, position, op))
        yield from (found := difference.trying(*drafts))
        if not any(draft.is_tried for draft in found):
            yield from _other_axis(difference, index, step, op)


def epsilons_in_words(keras: float, torch: float) -> str:
    return f"Keras has epsilon={keras:g}, and PyTorch has eps={torch:g}"


def other_epsilon(
    difference: StepDifference, keras: float, torch: float, fix: object, step: int | None, op: Op | None
) -> Draft:
    message = epsilons_in_words(keras, torch)
    return difference.draft("norm-epsilon", message, fix, f"{keras:g}", f"{torch:g}", step=step, op=op)


def _uses_batch(difference: StepDifference, step: Norm) -> bool:
    """Whether Keras used the batch's statistics. Only the values tell, since any caller can pass `training=`."""
    if not isinstance(step, BatchNorm):
        return False
    given, made = (difference.tensors[ends[0]] for ends in (step.inputs, step.outputs))
    return step.took_batch_statistics(
        given, made, {role: difference.keras_weight(w) for role, w in step.weights.items()}
    )


def _other_mode(difference: StepDifference, step: int, position: int, op: Op) -> Draft:
    batch, moving, uses_batch = "the batch's statistics", "the moving statistics", op.kwargs["training"]
    keras, torch = (moving, batch) if uses_batch else (batch, moving)
    stays = _StayInEvaluation if uses_batch else _StayInTraining
    kind = _FollowMode if uses_batch != difference.graph.is_training else stays
    message = f"Keras's batch norm uses {keras} here, and PyTorch's uses {torch}"
    fix = kind(position, {"training": not uses_batch})
    return difference.draft("norm-mode", message, fix, keras, torch, step=step, op=op)


def _other_axis(difference: StepDifference, index: int, step: Norm, op: Op) -> Iterator[Draft]:
    family = family_of_operation(op.kind)
    assert issubclass(family, Norm)
    keras, torch = step.extent(difference.tensors[step.inputs[0]].shape), family.torch_extent(op)
    if keras != torch:
        message = f"Keras takes its statistics {keras}, and PyTorch's {op.kind} takes them {torch}"
        fix = "use the same kind of norm, and move the normalised axis to where PyTorch expects it"
        yield difference.draft("norm-axis", message, fix, step.kind, op.kind, step=index, op=op)
