"""Where no rule applies, the finding is at the line where the two programs part, with a fix as small as the fault."""

import runpy

import pytest
from keras import layers as L
from keras import ops
from torch import nn

import parity
from parity.measure import passes
from tests.engine.building import Net, data, graph

PORT = """\
import torch
from torch import nn

class Port(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.last = nn.Linear(3, 8), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        a, b = self.first(x).chunk(2, dim=-1)
        g = torch.sigmoid(-1.7 * self.gate(a))
        h = g * b + (1 - g) * a
        d = h - torch.roll(h, 1, 1)
        n = torch.rsqrt(d.square().mean(dim=-1, keepdim=True) + 1e-6)
        return self.last((d * n).sum(dim=1))
"""


class Mix(L.Layer):
    def build(self, shape):
        self.gate = L.Dense(4)
        self.gate.build((*shape[:-1], 4))

    def call(self, x):
        a, b = ops.split(x, 2, -1)
        g = ops.sigmoid(-1.7 * self.gate(a))
        h = g * b + (1 - g) * a
        d = h - ops.roll(h, 1, 1)
        return ops.sum(d * ops.rsqrt(ops.mean(d**2, -1, keepdims=True) + 1e-6), 1)


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parting")
    parity.record(graph(lambda x: L.Dense(2)(Mix()(L.Dense(8)(x))), (None, 3)), folder / "mix.parity", data(3, 5, 3))

    def check(*changes):
        source = PORT
        for right, wrong in changes:
            assert right in source
            source = source.replace(right, wrong)
        path = folder / f"port_{len(list(folder.iterdir()))}.py"
        path.write_text(source)
        return parity.check(folder / "mix.parity", runpy.run_path(str(path))["Port"]())

    return check


def line_of(code):
    return PORT[: PORT.index(code)].count("\n") + 1


def test_the_port_is_right(check):
    assert check().ok


@pytest.mark.parametrize(
    ("right", "wrong", "rule", "fix"),
    [
        ("-1.7", "1.7", "constant-factor", "use -1.7 in place of 1.7"),
        ("1e-6", "1e-3", "norm-epsilon", "use 1e-06 in place of 0.001"),
        ("(1 - g)", "(2 - g)", "different-constant", "use 1 in place of 2"),
        ("(1 - g)", "(g - 1)", "different-operation", "use 1 - x"),
        ("roll(h, 1, 1)", "roll(h, 1, 2)", "different-argument", "use 1 in place of 2"),
        ("h - torch", "h + torch", "merge-operation", "use sub in place of add"),
        ("h - torch.roll(h, 1, 1)", "torch.roll(h, 1, 1) - h", "merge-operation", "swap the result of roll"),
        ("torch.rsqrt", "torch.sqrt", "different-operation", "use torch.rsqrt(x)"),
        (".sum(dim=1)", ".mean(dim=1)", "different-operation", "use sum in place of mean"),
        ("g * b", "g * g", "wrong-input", "use result 2 of chunk"),
        ("self.gate(a))", "self.gate(a)).tanh()", "extra-activation", "remove torch.tanh(x)"),
        (" + 1e-6", "", "missing-operation", "add x + 1e-06"),
    ],
)
def test_one_change_to_the_port_is_found_at_its_line_and_undone(check, right, wrong, rule, fix):
    (finding,) = check((right, wrong)).findings

    assert (finding.rule, finding.line, finding.verified) == (rule, line_of(right), True)
    assert finding.fix.startswith(fix)


def test_the_two_pieces_of_code_are_shown_with_a_mark(check):
    (finding,) = check(("(1 - g)", "(2 - g)")).findings

    heading, *lines = finding.message.splitlines()[1:]
    (marked,) = [line for line in lines if line.startswith(">")]
    assert heading.split() == ["Keras", "PyTorch"]
    assert "= subtract(1, " in marked.split(">")[1]
    assert ", 2)" in marked.split(">")[2]


def test_two_faults_in_one_step_are_both_found(check):
    report = check(("(1 - g)", "(2 - g)"), ("1e-6", "1e-2"))

    assert [(f.line, f.verified) for f in report.findings] == [(line_of("(1 - g)"), True), (line_of("1e-6"), True)]


def test_a_finding_without_a_fix_is_still_at_the_line_where_the_sides_part(check):
    (finding,) = check(("torch.roll(h, 1, 1)", "h.cumsum(2).sort(1).values")).findings

    assert finding.line == line_of("torch.roll")


def between(keras_side, torch_side, shape=(None, 3)):
    model = graph(lambda x: L.Dense(2)(L.Lambda(keras_side, output_shape=(4,))(L.Dense(4)(x))), shape)
    return model, Net(lambda m, x: m.b(torch_side(m.a(x))), a=nn.Linear(3, 4), b=nn.Linear(4, 2)), data(3, 5, 3)


@pytest.mark.parametrize(
    "torch_side",
    [lambda y: y.sum(1), lambda y: y.sum(1) / 4, lambda y: sum(y.unbind(1)) / 4],
    ids=["left out", "built in", "in a loop"],
)
def test_no_fix_holds_the_length_of_the_test_input(torch_side):
    (finding,) = parity.check(*between(lambda y: ops.sum(y, 1) / ops.shape(y)[1], torch_side)).findings

    assert not any(number in finding.fix for number in ("5", "0.2", "0.8"))


def test_a_length_that_cannot_change_may_be_in_a_fix():
    pair = between(lambda y: ops.sum(y, 1) / ops.shape(y)[1], lambda y: y.sum(1) / 4, (5, 3))
    (finding,) = parity.check(*pair).findings

    assert (finding.fix, finding.verified) == ("use 5 in place of 4", True)


def test_a_constant_that_keras_does_not_show_is_solved_for():
    model = graph(lambda x: L.Dense(2)(L.Dense(4, "hard_sigmoid")(x)), (3,))
    port = Net(lambda m, x: m.b((m.a(x) / 7 + 0.5).clamp(0, 1)), a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    (finding,) = parity.check(model, port).findings

    assert (finding.fix, finding.verified) == ("use 6.0 in place of 7", True)


def test_a_fix_is_held_to_earlier_passes_that_were_too_large_to_keep(monkeypatch):
    monkeypatch.setattr(passes, "_ROOM", 0)
    model = graph(lambda x: L.Dense(2)(ops.sqrt(ops.maximum(ops.square(L.Dense(4)(x)), 1e-7))), (3,))
    port = Net(lambda m, x: m.b(m.a(x).square().sqrt()), a=nn.Linear(3, 4), b=nn.Linear(4, 2))

    assert [f.fix for f in parity.check(model, port).findings] == ["add torch.clamp(x, min=1e-07)"]


def test_a_fault_in_a_loop_is_one_finding():
    def loop(y, squash):
        state = y[:, 0]
        for turn in range(1, 5):
            state = squash(state * 0.5) + y[:, turn]
        return state

    (finding,) = parity.check(
        *between(lambda y: loop(y, abs), lambda y: loop(y, lambda s: s.abs().tanh()), (5, 3))
    ).findings

    assert (finding.rule, finding.fix, finding.verified) == ("extra-activation", "remove torch.tanh(x)", True)


def test_a_port_that_is_right_only_in_float64_is_no_match():
    report = parity.check(*between(lambda y: ops.max(y, 1), lambda y: (y + 1e9 - 1e9).amax(1)))

    assert report.verdict == "mismatch"
