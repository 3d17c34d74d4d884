"""Find the cause of a step that differs. A rule takes the difference, and yields a draft for each cause it sees."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from parity.layers.code import Custom
from parity.rules import (
    activations,
    attention,
    axes,
    constants,
    convolutions,
    lookups,
    masks,
    merges,
    norm_formulas,
    norms,
    order,
    pooling,
    recurrent,
    resizing,
    structure,
)
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.guard import attempted

Rule = Callable[[StepDifference], Iterable[Draft]]

# These read settings, so all that they find is true at once.
SETTINGS: tuple[Rule, ...] = (norms.stock, axes.wrong_axis, convolutions.convolution, pooling.window, resizing.mode)
# These try out an explanation of the numbers, the likeliest first.
TRIALS: tuple[Rule, ...] = (
    norm_formulas.hand_written,
    norms.against_custom,
    pooling.over_all_positions,
    recurrent.recurrent,
    recurrent.stacked_state,
    attention.attention,
    activations.activation,
    order.swapped_layers,
    lookups.other_vocabulary,
    merges.shortcut,
    merges.operands,
    activations.on_weight,
    constants.factor,
    activations.extra_operation,
    merges.wrong_input,
    merges.rearranged,
    masks.only_in_torch,
    structure.absent,
)


def diagnose(difference: StepDifference) -> list[Draft]:
    """The first explanation that is certain, or else the first that sees anything."""
    seen: list[Draft] = []
    for rules in (SETTINGS, *((rule,) for rule in TRIALS)):
        drafts = [draft for rule in rules for draft in attempted(rule, difference)]
        if any(draft.is_certain for draft in drafts):
            # The numbers that were measured belong to the cause that is known to give them.
            return [draft if draft.is_certain else replace(draft, measured=None) for draft in drafts]
        seen = seen or drafts
    return seen or [unexplained(difference)]


def geometry(difference: StepDifference) -> list[Draft]:
    """Where values cannot be compared, the settings that change a shape still can."""
    return [*attempted(convolutions.convolution, difference), *attempted(pooling.window, difference)]


def unexplained(difference: StepDifference) -> Draft:
    assert difference.distance is not None
    steps = [difference.plan.steps[index] for index in difference.region]
    keras = ", ".join(dict.fromkeys(name for step in steps for name in step.description)) or "nothing"
    torch = ", ".join(dict.fromkeys(op.kind for op in difference.ops.values() if op.kind != "tap")) or "nothing"
    fix = "compare the two pieces of code by hand"
    if difference.steps(Custom):
        fix += "; if only the layout of the weights differs, tell parity.register_layout"
    message = f"the results differ and no rule explains the numbers. Keras runs {keras} here, and PyTorch runs {torch}"
    values = f"{difference.distance.keras:.7g}", f"{difference.distance.torch:.7g}"
    return difference.draft("unexplained", message, fix, *values)
