"""One test for each rule: its wrong port gives that rule, and both its right port and its edited one match."""

import ast
import re

import pytest

from parity.rules.catalog import RULES, SECTIONS, reference
from tests.docs.pages import ROOT
from tests.docs.snippets import check, check_file
from tests.edits.applying import apply

FINDINGS = [rule for rule in RULES.values() if rule.keras and not rule.is_note]
NOTES = [rule for rule in RULES.values() if rule.keras and rule.is_note]
# PyTorch's norms cannot lose their scale and keep their shift.
ALSO = {"missing-scale": {"missing-bias"}}
# The rules whose example must have an edit. Every edit is applied, whether or not its rule is listed.
EDITED = """
    missing-activation extra-activation different-activation activation-slope activation-cap activation-axis
    activation-approximation norm-epsilon norm-variance norm-formula norm-groups norm-mode layer-order missing-bias
    extra-bias missing-scale extra-scale missing-shortcut extra-shortcut wrong-input concatenation-order
    merge-operation constant-factor value-order extra-operation missing-operation different-operation output-shape
    kernel-size convolution-groups stride dilation padding pooling-window pooling-type pooling-padding interpolation
    pixel-shuffle response-norm stft-frames recurrent-batch-first recurrent-activation attention-batch-first
    attention-heads attention-scale gradient-stopped padding-index dropout-in-evaluation dropout-rate dropout-shape
    norm-momentum loss-function loss-logits loss-reduction loss-broadcast loss-setting optimizer-type learning-rate
    learning-rate-schedule momentum-schedule optimizer-setting optimizer-epsilon weight-decay gradient-clipping
    gradient-accumulation weight-averaging double-bias lookup different-constant different-argument
""".split()


def names(findings):
    return {finding.rule for finding in findings}


@pytest.mark.parametrize("rule", FINDINGS, ids=lambda rule: rule.name)
def test_the_wrong_port_breaks_the_rule_and_the_right_one_matches(rule, tmp_path):
    wrong, right = check_file(tmp_path / "example.py", rule.keras, rule.wrong), check(rule.keras, rule.right)

    assert names(wrong.findings) == {rule.name, *ALSO.get(rule.name, ())}, str(wrong)
    assert right.ok, str(right)
    assert names([*wrong.notes, *right.notes]) <= RULES.keys()
    edit = wrong.findings[0].edit
    assert edit or rule.name not in EDITED, str(wrong)
    if edit:
        apply(edit)
        mended = check_file(tmp_path / "example.py")
        assert mended.ok, f"{edit.diff}\n{mended}"


@pytest.mark.parametrize("rule", NOTES, ids=lambda rule: rule.name)
def test_a_note_is_given_and_does_not_fail_the_check(rule):
    report = check(rule.keras, rule.wrong or rule.right)

    assert report.ok, str(report)
    assert rule.name in names(report.notes), str(report)
    if rule.wrong:
        assert rule.name not in names(check(rule.keras, rule.right).notes)


def names_in(node):
    """Hyphenated words are rule names wherever they stand. Single words are, where a message follows them."""
    match node:
        case ast.Constant(str(text)) if re.fullmatch(r"[a-z]+(-[a-z]+)+", text):
            yield text
        case ast.Call(func, [ast.Constant(str(text)), *_]) if re.search(r"([dD]raft|Finding)$", ast.unparse(func)):
            yield text
        case ast.Tuple([ast.Constant(str(text)), ast.Name("message") | ast.JoinedStr(), _, *_]) if text.isalpha():
            yield text


def test_every_name_in_the_source_is_in_the_catalog():
    sources = [path for folder in ("rules", "checks") for path in (ROOT / "parity" / folder).rglob("*.py")]
    trees = [ast.parse(path.read_text()) for path in sources if "catalog" not in path.parts]
    found = {name for tree in trees for node in ast.walk(tree) for name in names_in(node) if name}

    assert {"norm-epsilon", "frozen", "penalty"} <= found
    assert found - RULES.keys() == set()


def test_no_name_is_used_twice():
    assert sum(map(len, SECTIONS.values())) == len(RULES)


def test_the_reference_is_current():
    written = (ROOT / "docs" / "rules.md").read_text(encoding="utf-8")
    assert written == reference.markdown(), "run: python -m parity.rules.catalog.reference > docs/rules.md"
