"""Try edits, check again, and keep those that help, until nothing more can be mended.

Nothing here writes a file. A check is given the edited texts, and runs them in the place of what is saved.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from parity.report.data import Finding
from parity.report.report import Report
from parity.source.edits.checked import Checked, Mended
from parity.source.edits.proposals import Offer
from parity.source.edits.text import Patch, edited, overlap

Texts = Mapping[str, bytes]  # by real path
Check = Callable[[Texts], Checked]
Trial = Sequence[tuple[Finding, Offer]]

_LOOKAHEAD = 3  # how many faults may lie behind one another


@dataclass(frozen=True)
class _State:
    texts: Texts
    saved: Texts  # what each of those files held when it was first read
    checked: Sequence[Checked]


def mend(checks: Sequence[Check], texts: Texts, first: Sequence[Checked]) -> Mended:
    """Mend each pair in turn, starting from the results that `texts` gave. No edit may harm another of the pairs."""
    state = _State(texts, texts, first)
    for index in range(len(checks)):
        state = _mended(checks, state, index)
    files = {file: (state.saved[file], text) for file, text in state.texts.items() if text != state.saved[file]}
    # What is left has no edit that works.
    after = (replace(c.report, findings=tuple(replace(f, edit=None) for f in c.report.findings)) for c in state.checked)
    return Mended([each.report for each in first], list(after), files)


def confirmed(report: Report, findings: Sequence[Finding], check: Callable[[Sequence[Finding]], Report]) -> Report:
    """Mark as tried those of these findings whose fixes work. Only they keep their edits."""
    working: set[Finding] = set()
    pending = [findings] if findings else []
    while pending:
        some = pending.pop()
        after = check(some)
        if after.verdict != "error" and not _beyond(after, report, some):
            working.update(some)
        elif len(some) > 1:
            pending += [some[: len(some) // 2], some[len(some) // 2 :]]
    marked = (replace(each, verified=True) if each in working else replace(each, edit=None) for each in report.findings)
    return replace(report, findings=tuple(marked))


def confirmed_in_source(checked: Checked, check: Check, texts: Texts) -> Report:
    def with_edits(findings: Sequence[Finding]) -> Report:
        patch = Patch().union(*(checked.offers[finding][0].patch for finding in findings))
        return checked.report if overlap(patch) else check({**texts, **edited(patch)}).report

    return confirmed(checked.report, [finding for finding in checked.report.findings if finding.edit], with_edits)


def _mended(checks: Sequence[Check], state: _State, index: int) -> _State:
    """Improve one pair until no trial helps. A trial that has failed gets another turn once other edits are made."""
    failed, may_retry = set[object](), False
    while True:
        if better := _improved(checks, state, index, failed):
            state, may_retry = better, bool(failed)
        elif may_retry:
            failed, may_retry = set(), False
        else:
            return state


def _improved(checks: Sequence[Check], state: _State, index: int, failed: set[object]) -> _State | None:
    """The first trial after which its findings are gone and no new one has come."""
    before = state.checked[index].report
    for name, trial in _trials(state.checked[index]):
        if name in failed:
            continue
        targets, after = [finding for finding, _ in trial], _after(checks[index], state, index, trial)
        for _ in range(_LOOKAHEAD):  # a fault can hide another, and then only the two edits together count
            checked = after.checked[index]
            if not (further := _first_offers(checked, _beyond(checked.report, before, targets))):
                break
            after = _after(checks[index], after, index, further)
        report = after.checked[index].report
        is_better = report.verdict != "error" and not _beyond(report, before, targets)
        # An edit that also changes layers which have no such finding is kept only if the pair then matches.
        is_proven = all(offer.is_agreed for _, offer in trial) or _is_clean_match(report, before)
        if is_better and is_proven and (whole := _with_neighbours(checks, state, after, index)):
            return whole
        failed.add(name)
    return None


def _trials(checked: Checked) -> Iterator[tuple[object, Trial]]:
    """All the likeliest edits at once, then each rule's, then fewer, and at last the other edits one by one."""
    together = _first_offers(checked, checked.report.findings)
    rules = dict.fromkeys(finding.rule for finding, _ in together)
    by_rule = [[(finding, offer) for finding, offer in together if finding.rule == rule] for rule in rules]
    singles = ([(finding, offer)] for finding, offers in checked.offers.items() for offer in offers)
    patches = set()
    for trial in (together, *(part for group in by_rule for part in _halves(group)), *singles):
        if trial and (patch := _patch(trial)) not in patches:
            patches.add(patch)
            # An edit moves the text after it, so a trial is known by its findings and its new text.
            places = frozenset(_place(finding, checked.report) for finding, _ in trial)
            yield (places, frozenset(each.text for each in patch), len(patch)), trial


def _halves(trial: Trial) -> Iterator[Trial]:
    yield trial
    if len(trial) > 1:
        yield from _halves(trial[: len(trial) // 2])
        yield from _halves(trial[len(trial) // 2 :])


def _first_offers(checked: Checked, findings: Sequence[Finding]) -> Trial:
    """The best agreed edit of each finding, as far as they fit together."""
    trial: list[tuple[Finding, Offer]] = []
    for finding in findings:
        offer = next((offer for offer in checked.offers.get(finding, ()) if offer.is_agreed), None)
        if offer and not overlap(_patch(trial) | offer.patch):
            trial.append((finding, offer))
    return trial


def _patch(trial: Trial) -> Patch:
    return Patch().union(*(offer.patch for _, offer in trial))


def _after(check: Check, state: _State, index: int, trial: Trial) -> _State:
    patch = _patch(trial)
    texts, saved = {**state.texts, **edited(patch)}, {each.source.file: each.source.data for each in patch}
    return _State(texts, {**saved, **state.saved}, [*state.checked[:index], check(texts), *state.checked[index + 1 :]])


def _with_neighbours(checks: Sequence[Check], before: _State, after: _State, index: int) -> _State | None:
    """Check the other pairs that run an edited file. None if one of them has got worse."""
    changed = {file for file, text in after.texts.items() if text != before.texts.get(file)}
    checked = list(after.checked)
    for other, old in enumerate(before.checked):
        if other != index and old.report.verdict != "error" and changed & old.files:
            checked[other] = checks[other](after.texts)
            if checked[other].report.verdict == "error" or _beyond(checked[other].report, old.report, ()):
                return None
    return replace(after, checked=checked)


def _place(finding: Finding, report: Report) -> object:
    """A finding's rule and its layer in the reference. An edit may change the port's own names and lines."""
    return finding.rule, finding.keras_layer if report.reference == "keras" else finding.torch_module


def _beyond(after: Report, before: Report, targets: Sequence[Finding]) -> list[Finding]:
    """The findings that are new, or that should have gone."""
    allowed = Counter(_place(finding, before) for finding in before.findings if finding not in targets)
    found = []
    for finding in after.findings:
        allowed[_place(finding, after)] -= 1
        if allowed[_place(finding, after)] < 0:
            found.append(finding)
    return found


def _is_clean_match(after: Report, before: Report) -> bool:
    """Whether the pair matches, and nothing that is waived has changed."""
    return after.ok and [each.message for each in after.waived] == [each.message for each in before.waived]
