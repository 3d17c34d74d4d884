"""Find the cause of a step that disagrees. Each rule yields the causes that it can show."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from parity.rules import activations, attention, axes, convolutions, merges, norms, pooling, recurrent
from parity.rules.fault import Cause, Fault
from parity.rules.guard import attempted

Rule = Callable[[Fault], Iterator[Cause]]

# These read settings, so all that they find is true at once.
SETTINGS: tuple[Rule, ...] = (norms.stock, axes.wrong_axis, convolutions.convolution, pooling.pooling, pooling.resizing)
# These try out an explanation of the numbers, the likeliest first.
TRIALS: tuple[Rule, ...] = (
    norms.hand_written,
    norms.against_custom,
    pooling.global_pooling,
    recurrent.recurrent,
    recurrent.stacked_state,
    attention.attention,
    activations.activation,
    merges.shortcut,
    merges.operands,
    merges.constant,
    activations.extra_operation,
    merges.wrong_input,
    merges.rearranged,
    norms.absent,
)


def diagnose(fault: Fault) -> list[Cause]:
    """The first explanation whose fix works, or else the first that sees a difference."""
    seen: list[Cause] = []
    for rules in (SETTINGS, *((rule,) for rule in TRIALS)):
        causes = [cause for rule in rules for cause in attempted(rule, fault)]
        if any(cause.verified for cause in causes):
            # The numbers belong to a cause whose fix was seen to mend them.
            return [cause if cause.verified else replace(cause, measured=None) for cause in causes]
        seen = seen or causes
    return seen or [_unexplained(fault)]


def geometry(fault: Fault) -> list[Cause]:
    """Where values cannot be compared, the settings that change a shape still can."""
    return [*attempted(convolutions.convolution, fault), *attempted(pooling.pooling, fault)]


def _unexplained(fault: Fault) -> Cause:
    assert fault.distance is not None
    steps = [fault.plan.steps[index] for index in fault.region]
    ours = (
        ", ".join(dict.fromkeys(name for step in steps for name in step.settings.get("ops", [step.kind]))) or "nothing"
    )
    theirs = ", ".join(dict.fromkeys(op.name for _, op in fault.ops("") if op.name != "port")) or "nothing"
    fix = "compare the two pieces of code by hand"
    if any(step.kind == "Custom" for step in steps):
        fix += "; if only the layout of the weights differs, tell parity.register_layout"
    message = f"the results differ and no rule explains the numbers. Keras runs {ours} here, and PyTorch runs {theirs}"
    return fault.cause(
        "unexplained",
        message,
        fix,
        keras_value=f"{fault.distance.keras:.7g}",
        torch_value=f"{fault.distance.torch:.7g}",
    )
