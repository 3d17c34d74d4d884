import math
from dataclasses import replace

import pytest

from parity.report import text, wording
from parity.report.data import Layer


def test_a_single_pair_shows_its_layers_and_mapping(match):
    assert str(match).splitlines() == [
        "Checked Keras's weights on 8 rows.",
        "",
        "keras layer  kind   torch module    keras    torch    error  x floor    mapping",
        "dense        Dense  body.0        109,386  109,386  2.4e-07      1.2    kernel -> weight (transposed), bias -> bias",  # noqa: E501
        "",
        "pair  keras params  torch params  largest error  x floor  verdict",
        "mlp        109,386       109,386        2.4e-07      1.2  match",
    ]


def test_several_pairs_get_a_row_each_and_no_layers(match, mismatch, error):
    lines = text.render([match, mismatch, error]).splitlines()

    assert lines[2:6] == [
        "pair     keras params  torch params  largest error  x floor  verdict",
        "mlp           109,386       109,386        2.4e-07      1.2  match",
        "tabular       109,386       109,386        4.0e-02    3,100  mismatch",
        "half                                                         error",
    ]
    assert lines[-4:] == [
        "half",
        "  could not check: models_torch/half.py is missing",
        "",
        "1 matched, 1 mismatched, 1 could not be checked",
    ]


def test_the_first_line_says_whose_weights_were_checked(match, error):
    own = replace(match, weights="own", evidence="Other evidence.")

    assert text.render([match, match, own, error]).startswith(
        "Checked 2 pairs with Keras's weights and 1 pair with each side's own weights,"
    )
    assert str(error).startswith("Nothing could be checked.")


def test_repeats_of_a_cause_are_one_group(mismatch):
    assert text.details(mismatch).splitlines() == [
        'norm-epsilon: at keras "bn_0" <-> torch "body.0", src/port.py:12',
        "  worst at [0, 0]: keras 1.70769, torch 1.71042",
        "  cause: Keras has epsilon=0.001, PyTorch has eps=1e-05",
        "  fix (tried: the step then agrees): pass eps=0.001",
        "  the same in 2 more places:",
        '    keras "bn_1" <-> torch "body.1", src/port.py:12',
        '    keras "bn_2" <-> torch "body.2", src/port.py:20',
        "  see `parity explain norm-epsilon`",
        "",
        "loss-reduction:",
        "  cause: PyTorch sums the loss",
        '  fix: pass reduction="mean"',
        "  see `parity explain loss-reduction`",
        "",
        'waived dropout-rate at keras "drop" <-> torch "(model)":',
        "  Keras has 0.1, PyTorch has 0.5",
        'note dead-layer at keras "relu":',
        "  it outputs only zeros",
    ]


def test_one_rule_with_other_values_is_another_group(mismatch):
    first = mismatch.findings[0]
    other = replace(first, message="Keras has epsilon=1e-06, PyTorch has eps=1e-05")

    assert wording.groups([first, other, first]) == [[first, first], [other]]


def test_a_long_group_counts_the_places_it_leaves_out(mismatch):
    assert "and 47 more" in text.describe([mismatch.findings[0]] * 53)


@pytest.mark.parametrize(
    ("value", "shown"),
    [(None, ""), (0.0, "0.0"), (99.96, "100"), (45_000.0, "45,000"), (3e9, "3.0e+09"), (math.inf, "inf")],
)
def test_multiples_stay_short(value, shown):
    assert wording.multiple(value) == shown


def test_wide_characters_keep_the_columns_aligned(match):
    lines = str(replace(match, layers=(Layer("全結合", "Dense", "a"), Layer("abcdef", "Dense", "a")))).splitlines()

    assert lines[3].replace("全結合", "abcdef") == lines[4]


def test_control_characters_are_spelled_out(named):
    shown = str(named("a\x1b[2J\r\x07\u202eb"))

    assert r"a\x1b[2J\r\x07\u202eb" in shown
    assert all(line.isprintable() for line in shown.split("\n"))


@pytest.mark.parametrize("name", ["::error::x", "a\n::error::x", "a ##[error]x"])
def test_a_name_is_no_command_in_a_ci_log(named, name):
    shown = text.render([named(name)]) + "\n" + text.render([named(name)] * 2)

    assert "##[" not in shown
    assert not [line for line in shown.splitlines() if line.lstrip().startswith("::")]
