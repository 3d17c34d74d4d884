"""Ports whose Python code branches on the values of a tensor."""

import keras
import pytest
import torch
from keras import layers as L
from keras import ops
from torch import nn

import parity
from tests.engine.building import Net, chain, data, found, noted


def model_with(*between):
    return chain((5,), L.Dense(7, "relu", name="hidden"), *between, L.Dense(3))


def port_with(between):
    return Net(lambda m, x: m.b(between(m.a(x).relu())), a=nn.Linear(5, 7), b=nn.Linear(7, 3))


def scaled_above(limit):
    return L.Lambda(lambda h: ops.cond(ops.max(h) > limit, lambda: h / ops.max(h), lambda: h), output_shape=(7,))


@pytest.mark.parametrize("read", [lambda h: h.max(), lambda h: h.max().item()], ids=["tensor", "item"])
def test_a_branch_beyond_the_usual_probes_is_taken_and_named(read):
    def halved(h):
        return h / 2 if read(h) > 500 else h

    report = parity.check(model_with(), port_with(halved), data(8, 5))

    assert found(report) == [("end-to-end", "hidden")]
    assert "PyTorch takes another branch" in report.findings[0].message
    assert report.findings[0].line == halved.__code__.co_firstlineno + 1


def test_a_branch_on_a_count_of_far_values_is_taken():
    assert not parity.check(model_with(), port_with(lambda h: h / 2 if int((h > 500).sum()) else h), data(8, 5)).ok


def test_a_recording_says_that_it_cannot_reach_the_branch(tmp_path):
    parity.record(model_with(), tmp_path / "model.parity", data(8, 5))

    report = parity.check(tmp_path / "model.parity", port_with(lambda h: h / 2 if h.max() > 500 else h))

    assert "not-compared" in noted(report)


@pytest.mark.parametrize("limit", [1.0, 500.0])
def test_a_branch_that_both_sides_have_matches_whichever_way_the_ports_own_weights_go(limit):
    port = port_with(lambda h: h / h.max() if h.max() > limit else h)
    port.a.weight.data *= 0.01

    assert parity.check(model_with(scaled_above(limit)), port, data(8, 5)).ok


def test_other_code_behind_a_far_branch_that_both_sides_have_is_found():
    port = port_with(lambda h: h / h.mean() if h.max() > 500 else h)

    assert [rule for rule, _ in found(parity.check(model_with(scaled_above(500.0)), port, data(8, 5)))] == [
        "end-to-end"
    ]


def test_a_branch_at_another_threshold_is_found():
    port = port_with(lambda h: h / h.max() if h.max() > 2 else h)

    assert not parity.check(model_with(scaled_above(1.0)), port, data(8, 5)).ok


def test_a_guard_on_the_values_is_no_difference():
    def guarded(h):
        assert h.max().item() < 1000
        return h.nan_to_num() if h.isnan().any() else h

    assert parity.check(model_with(), port_with(guarded), data(8, 5)).ok


class Mixture(L.Layer):
    def __init__(self, count):
        super().__init__()
        self.gate, self.experts = L.Dense(count), [L.Dense(3, "tanh") for _ in range(count)]

    def call(self, x):
        chosen = ops.one_hot(ops.argmax(self.gate(x), -1), len(self.experts)) * ops.softmax(self.gate(x))
        return sum(chosen[:, n : n + 1] * expert(x) for n, expert in enumerate(self.experts))


def mixture(count, *, called=None, skips=True, factor=1):
    def forward(m, x):
        (share, chosen), out = m.gate(x).softmax(-1).max(-1), x.new_zeros(len(x), 3)
        for n, expert in enumerate(m.experts[:called]):
            rows = chosen == n
            if not skips or rows.any():
                out[rows] = expert(x[rows]).tanh() * share[rows, None].pow(factor)
        return out

    return Net(forward, gate=nn.Linear(5, count), experts=nn.ModuleList(nn.Linear(5, 3) for _ in range(count)))


@pytest.mark.parametrize("skips", [True, False])
def test_an_expert_that_gets_no_row_gives_no_verdict(skips):
    keras.utils.set_random_seed(1)  # other weights may send one of the rows to that expert
    torch.manual_seed(1)
    with pytest.raises(parity.CannotCheck, match="give more rows"):
        parity.check(chain((5,), Mixture(5)), mixture(5, skips=skips), data(3, 5))


def test_an_expert_that_is_never_called_is_missing():
    assert "missing-layer" in dict(found(parity.check(chain((5,), Mixture(3)), mixture(3, called=2), data(64, 5))))


def test_the_choices_of_a_router_are_not_taken_for_ids():
    report = parity.check(chain((5,), Mixture(3)), mixture(3, factor=0), data(64, 5))

    assert not report.ok and "mask" not in dict(found(report))
