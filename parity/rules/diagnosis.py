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
    paddings,
    pooling,
    recurrent,
    resizing,
    structure,
    written_weights,
)
from parity.rules.difference import StepDifference, tried_fixes
from parity.rules.draft import Draft
from parity.rules.guard import attempted
from parity.rules.parting import naming, search

Rule = Callable[[StepDifference], Iterable[Draft]]

# These come first, since their faults look like a wrong setting of the layer that follows.
FIRST_TRIALS: tuple[Rule, ...] = (paddings.moved_padding, paddings.mirrored_padding)
# These read settings, so all that they find is true at once.
GEOMETRY: tuple[Rule, ...] = (convolutions.convolution, pooling.window, conventions.stft_frames)
SETTINGS: tuple[Rule, ...] = (norms.stock, axes.wrong_axis, *GEOMETRY, conventions.response_norm)
# These try out an explanation of the numbers, the likeliest first.
TRIALS: tuple[Rule, ...] = (
    paddings.other_amounts,
    resizing.conventions,
    conventions.pixel_shuffle,
    norm_formulas.hand_written,
    pooling.over_all_positions,
    masks.other_test,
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
# These rules cannot show their cause, but they name it better than the search does.
_TRUSTED = ("lookup", "recurrent-output", "wrong-axis")


def diagnose(difference: StepDifference) -> list[Draft]:
    """Writes to weights are set apart first, since the search would offer to delete them."""
    if not (undoing := written_weights.undoing(difference)):
        return _causes(difference)
    writes = attempted(written_weights.findings, difference)
    if writes and difference.is_mended_by(undoing):
        return writes
    # A write may also be the port's way to do what Keras's code does, so it is blamed only if that explains more.
    with_writes, left = _causes(difference), difference.after(undoing)
    others = _causes(left) if left else []
    is_simpler = len(others) < len(with_writes) or not _any_certain(with_writes)
    return [*writes, *others] if _any_certain(others) and is_simpler else with_writes


def _causes(difference: StepDifference) -> list[Draft]:
    """Ask the rules. Unless one has a small fix that works, search the code too, and then ask the last rules."""
    by_rule = _first_certain(difference, [FIRST_TRIALS, SETTINGS, *((rule,) for rule in TRIALS)])
    if any(draft.is_tried for draft in by_rule) and not _replaces_much(difference, by_rule):
        return by_rule
    if by_search := attempted(search.mend, difference):
        return _best_of_both(difference, by_rule, by_search)
    if _any_certain(by_rule):
        return by_rule
    last = _first_certain(difference, [(rule,) for rule in LAST_TRIALS])
    return last if _any_certain(last) else by_rule or last or [unexplained(difference)]


def _any_certain(drafts: list[Draft]) -> bool:
    return any(draft.is_certain for draft in drafts)


def _best_of_both(difference: StepDifference, by_rule: list[Draft], by_search: list[Draft]) -> list[Draft]:
    """Where both see one fault, the rule knows its cause and the search knows the smallest fix."""
    if len(by_rule) != 1 or len(by_search) != 1:
        return by_search
    named, mend = by_rule[0], by_search[0]
    # An extra first operation, such as a cap before an activation, is no part of what the rule has named.
    is_apart = mend.rule == "extra-operation" and mend.op is difference.op
    is_trusted = named.is_certain or named.rule in _TRUSTED
    return [replace(named, fix=mend.fix, op=mend.op)] if is_trusted and not is_apart else by_search


def _first_certain(difference: StepDifference, groups: Iterable[Iterable[Rule]]) -> list[Draft]:
    """The first explanation that is certain, or else the first that sees anything."""
    seen: list[Draft] = []
    for rules in groups:
        drafts = [draft for rule in rules for draft in attempted(rule, difference)]
        if _any_certain(drafts):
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
