"""A small sample of the study, and tests of its own parts."""

import pytest

from tests.mutation import study, tables
from tests.mutation.mutants import mutants


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    return next(study.ports(tmp_path_factory.mktemp("ports"), ["siamese"]))


def test_each_part_of_a_line_is_mutated_and_no_docstring():
    source = 'def f(x, y):\n    """Adds 1."""\n    return x.sum(dim=1) - y\n'

    found = {mutant.text.removeprefix(source[: source.index("return ") + 7]).strip() for mutant in mutants(source)}

    assert found == {
        *("x.sum(dim=2) - y", "x.sum(dim=0) - y", "x.sum() - y", "x.amax(dim=1) - y", "x.mean(dim=1) - y", "x - y"),
        *("y.sum(dim=1) - y", "x.sum(dim=1) - x", "x.sum(dim=1) + y", "x.sum(dim=1)", "y", "y - x.sum(dim=1)"),
    }


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("left - right", "right - left", None),
        ("left - right", "left + right", "outputs"),
        ("left - right", "left - right.detach()", "gradients"),
        ("left - right", "F.dropout(left, 0.1, self.training) - right", "training"),
        ("nn.Linear(1, 1)", "nn.Linear(1, 1, bias=False)", "parameters"),
    ],
)
def test_brute_force_tells_what_differs(port, old, new, difference):
    assert old in port.source
    assert port.oracle.difference(port.source.replace(old, new)) == difference


def test_a_sample_has_no_wrong_verdict_and_no_harmful_fix(port):
    chosen, raising = study.sample([port], seed=0, count=8)
    results = [port.judged(mutant) for _, mutant in chosen]

    assert raising > 0
    assert not [result for result in results if tables.is_wrong(result)]
    assert sum(result.is_cited and result.is_restored for result in results) >= 4
    assert "| Mutants that run | 8 |" in tables.written(results)
