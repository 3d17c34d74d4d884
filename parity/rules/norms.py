"""A stock PyTorch norm with another epsilon, grouping, mode or axis."""

import itertools
import math
from collections.abc import Iterator

from parity.layers import family_of_operation
from parity.layers.norms import BatchNorm, GroupNorm, Norm
from parity.program.edits import SetArguments
from parity.program.graph import Op
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft

COMMON_EPSILONS = (0.0, 1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-3)


class _FollowMode(SetArguments):
    """Let a batch norm follow the model's mode."""

    def __str__(self) -> str:
        return "pass training=self.training"


class _StayInEvaluation(SetArguments):
    def __str__(self) -> str:
        return "a frozen Keras batch norm stays in inference mode: override train() to keep this module in eval()"


def stock(difference: StepDifference) -> Iterator[Draft]:
    for (index, step), (position, op) in zip(difference.steps(Norm), difference.ops_of(Norm), strict=False):
        if step.epsilon is None or "eps" not in op.kwargs:
            continue
        shape, drafts = difference.tensors[step.inputs[0]].shape, []
        if not math.isclose(step.epsilon, op.kwargs["eps"], rel_tol=1e-6):
            fix = SetArguments(position, {"eps": float(f"{step.epsilon:g}")})
            drafts.append(other_epsilon(difference, step.epsilon, op.kwargs["eps"], fix, index, op))
        if isinstance(step, GroupNorm) and op.kwargs.get("num_groups", step.groups(shape)) != step.groups(shape):
            keras, torch = step.groups(shape), op.kwargs["num_groups"]
            message, fix = (
                f"Keras normalises in {keras} groups, and PyTorch in {torch}",
                SetArguments(position, {"num_groups": keras}),
            )
            drafts.append(difference.draft("norm-groups", message, fix, keras, torch, step=index, op=op))
        uses_batch = difference.graph.is_training and isinstance(step, BatchNorm) and not step.is_frozen
        if op.kind in BatchNorm.operations and op.kwargs["training"] != uses_batch:
            drafts.append(_other_mode(difference, index, position, op))
        yield from (found := difference.trying(*drafts))
        if not any(draft.is_tried for draft in found):
            yield from _other_axis(difference, index, step, op)


def against_custom(difference: StepDifference) -> Iterator[Draft]:
    """A stock PyTorch norm where Keras has custom code. The usual epsilons are tried."""
    norms = [] if difference.steps(Norm) else [each for each in difference.ops_of(Norm) if "eps" in each[1].kwargs]
    for (position, op), epsilon in itertools.product(norms, COMMON_EPSILONS):
        fix = SetArguments(position, {"eps": epsilon})
        if found := difference.mended_by(other_epsilon(difference, epsilon, op.kwargs["eps"], fix, None, op)):
            yield from found
            return


def other_epsilon(
    difference: StepDifference, keras: float, torch: float, fix: object, step: int | None, op: Op | None
) -> Draft:
    message = f"Keras has epsilon={keras:g}, and PyTorch has eps={torch:g}"
    return difference.draft("norm-epsilon", message, fix, f"{keras:g}", f"{torch:g}", step=step, op=op)


def _other_mode(difference: StepDifference, step: int, position: int, op: Op) -> Draft:
    batch, moving, uses_batch = "the batch's statistics", "the moving statistics", op.kwargs["training"]
    keras, torch = (moving, batch) if uses_batch else (batch, moving)
    kind = _StayInEvaluation if difference.graph.is_training and uses_batch else _FollowMode
    message = f"Keras's batch norm uses {keras} here, and PyTorch's uses {torch}"
    return difference.draft(
        "norm-mode", message, kind(position, {"training": not uses_batch}), keras, torch, step=step, op=op
    )


def _other_axis(difference: StepDifference, index: int, step: Norm, op: Op) -> Iterator[Draft]:
    family = family_of_operation(op.kind)
    assert issubclass(family, Norm)
    keras, torch = step.extent(difference.tensors[step.inputs[0]].shape), family.torch_extent(op)
    if keras != torch:
        message = f"Keras takes its statistics {keras}, and PyTorch's {op.kind} takes them {torch}"
        fix = "use the same kind of norm, and move the normalised axis to where PyTorch expects it"
        yield difference.draft("norm-axis", message, fix, step.kind, op.kind, step=index, op=op)
