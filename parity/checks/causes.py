"""Find the cause at one anchor that differs, and hold its fix to every pass.

Without that, "remove the clamp" would pass for a wrong bound, since one pass need not reach the right one.
"""

from collections.abc import Callable
from dataclasses import replace

from parity.measure.passes import Seen, refutes
from parity.program.edits import Fix, Rewire
from parity.rules import diagnosis, variations
from parity.rules.difference import StepDifference, fixes_of, tried_fixes
from parity.rules.draft import Draft, Tried

Diagnose = Callable[[StepDifference], list[Draft]]


def _tried_together(difference: StepDifference, drafts: list[Draft]) -> list[Draft]:
    """Each rule tries its own fix alone, which fails where another rule has found a second fault."""
    untried, fixes = fixes_of(drafts), [*tried_fixes(drafts), *fixes_of(drafts)]
    if not (untried and 1 < len(fixes) == len(drafts) and difference.is_mended_by(fixes)):
        return drafts
    return [draft if draft.is_tried else replace(draft, fix=Tried(draft.fix)) for draft in drafts]


class Cause:
    """`witness` is the first pass on which the anchor differed."""

    def __init__(self, witness: StepDifference, diagnose: Diagnose = diagnosis.diagnose) -> None:
        self._diagnose: Diagnose = lambda difference: _tried_together(difference, diagnose(difference))
        self.witness, self._kinds = witness, {witness.replay.run.kind}
        self._settle(self._diagnose(witness))

    def _settle(self, drafts: list[Draft]) -> None:
        self.drafts, fixes = drafts, tried_fixes(drafts)
        # A fix that changes a size is tried on its layer alone, and is not among these.
        self.fixes: list[Fix] = fixes if fixes and self.witness.is_mended_by(fixes) else []
        self.passes_missed = self.witness.passes.dropped  # that came before the fix, and were too large to keep

    def look_again(self, difference: StepDifference) -> None:
        """A pass of another kind may explain what the others could not."""
        kind = difference.replay.run.kind
        if kind in self._kinds or not any(draft.rule == "unexplained" for draft in self.drafts):
            return
        self._kinds.add(kind)
        drafts = self._diagnose(difference)
        # Near zero all formulas look alike, so on the small probe only a fix that works everywhere counts.
        if self._mends(drafts) or (kind != "small" and any(draft.is_shown for draft in drafts)):
            self._settle(drafts)

    def hold_to(self, seen: Seen, on_that_pass: StepDifference | None = None) -> None:
        """If the fix fails on this pass, look for one that works on all, or for a second fault."""
        witness = self.witness
        replay = seen.under(witness.passes.plan)
        if not self.fixes or not refutes(replay, witness.value, [*witness.made, *self.fixes]):
            return
        witness.passes.keep(seen)
        later = on_that_pass or witness
        for difference in dict.fromkeys([witness, later]):
            if self._mends(drafts := self._diagnose(difference)):
                self._settle(drafts)
                return
        rest = later.after(self.fixes) if on_that_pass else None
        if rest and self._mends(both := [*self.drafts, *self._diagnose(rest)]):
            self._settle(both)
        elif replay.run.varies in ("rows", "sizes"):
            self.holds_at_one_size(replay.run.varies)
        else:
            self._settle([diagnosis.unexplained(witness)])

    def takes_in(self, other: StepDifference) -> bool:
        """If the fix gives some operations another value, let it do so at this anchor too, provided that mends it."""
        if len(self.fixes) != 1 or self.witness.made or not isinstance(fix := self.fixes[0], Rewire):
            return False
        users = [index for index, op in other.ops.items() if fix.value in op.inputs]
        wider = replace(fix, users=tuple(sorted({*fix.users, *users})))
        if not (users and other.is_mended_by([wider])):
            return False
        self.fixes, self.drafts = [wider], [replace(self.drafts[0], fix=Tried(wider))]
        return True

    def holds_at_one_size(self, varies: str) -> None:
        """A fix without a number is still good advice, though it is no longer tried."""
        self._settle(
            [
                variations.at_one_size(draft, varies)
                if variations.may_hold_size(draft)
                else replace(draft, fix=str(draft.fix))
                for draft in self.drafts
            ]
        )

    def _mends(self, drafts: list[Draft]) -> bool:
        fixes = tried_fixes(drafts)
        return len(fixes) == len(drafts) and self.witness.is_mended_by(fixes)
