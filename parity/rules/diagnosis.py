"""Find the cause of a step that differs. A rule takes the difference, and yields a draft for each cause it sees."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from parity.layers.code import Custom
from parity.layers.moves import MOVES
from parity.program.edits import Redefine
from parity.rules import (
    activations,
    attention,
    axes,
    constants,
    conventions,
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
from parity.rules.difference import StepDifference, tried_fixes
from parity.rules.draft import Draft
from parity.rules.guard import attempted
from parity.rules.parting import naming, search

Rule = Callable[[StepDifference], Iterable[Draft]]

# These read settings, so all that they find is true at once.
GEOMETRY: tuple[Rule, ...] = (convolutions.convolution, pooling.window, conventions.stft_frames)
SETTINGS: tuple[Rule, ...] = (norms.stock, axes.wrong_axis, *GEOMETRY, conventions.response_norm)
# These try out an explanation of the numbers, the likeliest first.
TRIALS: tuple[Rule, ...] = (
    resizing.conventions,
    conventions.pixel_shuffle,
    norm_formulas.hand_written,
    pooling.over_all_positions,
    recurrent.recurrent,
    recurrent.stacked_state,
    conventions.float_mask,
    attention.attention,
    activations.activation,
    order.swapped_layers,
    lookups.other_vocabulary,
    merges.shortcut,
    merges.concatenation,
    merges.wrong_input,
    activations.misplaced,
)
# These come after the search of `parting/`, whose fixes are smaller.
LAST_TRIALS: tuple[Rule, ...] = (constants.factor, merges.rearranged, masks.only_in_torch, structure.absent)
_SURE_OF_THE_PLACE = ("lookup", "recurrent-output", "wrong-axis")  # though these cannot show their cause


def diagnose(difference: StepDifference) -> list[Draft]:
    """A rule's explanation if it is certain, or else the change that the code suggests, or else whatever a rule saw."""
    named = _first_certain(difference, [SETTINGS, *((rule,) for rule in TRIALS)])
    is_certain = any(draft.is_certain for draft in named)
    if any(draft.is_tried for draft in named) and not _replaces_much(difference, named):
        return named
    if mends := attempted(search.mend, difference):
        # The rule may know the cause, and the search the smallest fix. A cap before an activation is no part of it.
        is_apart = mends[0].rule == "extra-operation" and mends[0].op is difference.op
        if len(named) == len(mends) == 1 and not is_apart and (is_certain or named[0].rule in _SURE_OF_THE_PLACE):
            return [replace(named[0], fix=mends[0].fix, op=mends[0].op)]
        return mends
    last = [] if is_certain else _first_certain(difference, [(rule,) for rule in LAST_TRIALS])
    return last if any(draft.is_certain for draft in last) else named or last or [unexplained(difference)]


def _first_certain(difference: StepDifference, groups: Iterable[Iterable[Rule]]) -> list[Draft]:
    """The first explanation that is certain, or else the first that sees anything."""
    seen: list[Draft] = []
    for rules in groups:
        drafts = [draft for rule in rules for draft in attempted(rule, difference)]
        if any(draft.is_certain for draft in drafts):
            # The numbers that were measured belong to the cause that is known to give them.
            return [draft if draft.is_certain else replace(draft, measured=None) for draft in drafts]
        seen = seen or drafts
    return seen


def _replaces_much(difference: StepDifference, drafts: list[Draft]) -> bool:
    """Whether the one fix puts new code in the place of several operations, only one of which may be wrong."""
    fix, *others = tried_fixes(drafts)
    if others or not isinstance(fix, Redefine) or fix.value in fix.expression.operands.values():
        return False
    replaced = difference.graph.between([fix.value], {*fix.expression.operands.values(), *difference.starts})[0]
    return sum(difference.graph.ops[index].kind not in MOVES for index in replaced) > 1


def geometry(difference: StepDifference) -> list[Draft]:
    """Where values cannot be compared, the settings that change a shape still can."""
    return [draft for rule in GEOMETRY for draft in attempted(rule, difference)]


def unexplained(difference: StepDifference) -> Draft:
    assert difference.distance is not None
    fix = "compare the two pieces of code by hand"
    if difference.steps(Custom):
        fix += "; if only the layout of the weights differs, tell parity.register_layout"
    message = "the results differ, and no change that was tried makes them agree"
    values = f"{difference.distance.keras:.7g}", f"{difference.distance.torch:.7g}"
    draft = difference.draft("unexplained", message, fix, *values)
    return next(iter(attempted(naming.marked, difference, draft)), draft)
