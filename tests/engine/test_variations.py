"""Faults that one size, one mask or one call hides, and right ports that the further probes must not trip."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from keras import layers as L
from keras import ops
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import parity
from tests.engine.building import Net, chain, data, found, graph, noted


@pytest.fixture(params=["live", "recorded"])
def check(request, tmp_path):
    def from_file(model, port, inputs=None, **options):
        parity.record(model, tmp_path / "model.parity", inputs)
        return parity.check(tmp_path / "model.parity", port, **options)

    return parity.check if request.param == "live" else from_file


def rules(report):
    return [finding.rule for finding in report.findings]


def linear(function, *sizes):
    return Net(lambda m, x: function(m.a(x)), a=nn.Linear(*sizes or (4, 3)))


def test_a_view_that_mixes_rows_is_found_from_one_row(check):
    def port(join):
        return Net(lambda m, x: join(m.rnn(x)[1]), rnn=nn.GRU(2, 3, batch_first=True, bidirectional=True))

    model, x = chain((5, 2), L.Bidirectional(L.GRU(3), name="rnn")), data(1, 5, 2)
    assert check(model, port(lambda h: h.transpose(0, 1).flatten(1)), x).ok
    assert found(check(model, port(lambda h: h.view(-1, 6)), x)) == [("value-order", "rnn")]


def test_a_built_in_batch_size_is_a_fault_unless_keras_has_it_too_or_it_is_waived(check):
    port, x = linear(lambda y: y.view(8, 3)), data(8, 4)
    assert rules(check(chain((4,), L.Dense(3)), port, x)) == ["fixed-size"]
    assert check(chain((4,), L.Dense(3)), port, x, ignore=["fixed-size"]).ok
    assert check(keras.Sequential([keras.Input((4,), batch_size=8), L.Dense(3)]), port, x).ok


@pytest.mark.parametrize(("window", "stride"), [(2, 2), (3, 2), (4, 2), (5, 3), (2, 3)])
def test_the_padding_that_is_offered_for_a_free_axis_holds_at_every_size(window, stride):
    def port(code):
        return Net(lambda m, x: m.c(eval(code, {"F": F, "x": x})), c=nn.Conv2d(2, 3, window, stride))

    model = chain((None, None, 2), L.Conv2D(3, window, stride, "same", name="conv"))
    (finding,) = parity.check(model, port("x"), data(2, 12, 12, 2)).findings
    fixed = port(finding.fix.partition(" after ")[2])
    assert (finding.rule, finding.verified) == ("padding", True)
    parity.copy_weights(model, fixed)
    for size in range(6, 13):
        x = data(1, size, size + 1, 2)
        np.testing.assert_allclose(fixed(torch.tensor(x).movedim(-1, 1)).movedim(1, -1).detach(), model(x), atol=1e-5)


class Subclassed(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function, self.dense = function, L.Dense(3)

    def call(self, x):
        return self.dense(self.function(x))


def test_a_subclassed_models_axis_is_free_only_if_it_reads_all_of_it(check):
    def port(function):
        return Net(lambda m, x: m.a(function(x)), a=nn.Linear(2, 3))

    x = data(3, 5, 2)
    assert not check(Subclassed(lambda x: ops.mean(x, 1)), port(lambda x: x.sum(1) / 5), x).ok
    assert check(Subclassed(lambda x: x[:, 0] * x[:, 4]), port(lambda x: x[:, 0] * x[:, -1]), x).ok


def test_two_sequences_get_lengths_of_their_own(check):
    def port(length):
        return Net(lambda m, a, b: m.a(a.mean(1) + b.sum(1) / length(a, b)), a=nn.Linear(2, 3))

    model = graph(lambda a, b: L.Dense(3)(ops.mean(a, 1) + ops.mean(b, 1)), (None, 2), (None, 2))
    assert check(model, port(lambda a, b: b.shape[1])).ok
    assert not check(model, port(lambda a, b: a.shape[1])).ok


@pytest.mark.parametrize("left", [False, True])
def test_padding_stays_on_the_side_where_the_users_rows_have_it(check, left):
    def forward(m, ids):
        ids = torch.stack([row.roll(-int((row == 0).sum())) for row in ids]) if left else ids
        return m.rnn(pack_padded_sequence(m.e(ids), (ids != 0).sum(1), True, False))[1][0]

    model = chain((5,), L.Embedding(9, 3, mask_zero=True), L.GRU(4), dtype="int32")
    port = Net(forward, e=nn.Embedding(9, 3), rnn=nn.GRU(3, 4, batch_first=True))
    assert check(model, port, np.array([[1, 2, 3, 4, 5], [6, 7, 0, 0, 0]])[:, :: -1 if left else 1]).ok


@pytest.mark.parametrize("masking", [lambda: L.Embedding(9, 3, mask_zero=True), lambda: L.Masking(-1.0)])
def test_a_mask_is_probed_though_no_row_is_padded(check, masking):
    first = masking()
    has_ids = isinstance(first, L.Embedding)
    model = chain((5,) if has_ids else (5, 3), first, L.GRU(4, name="rnn"), dtype="int32" if has_ids else "float32")
    embed = nn.Embedding(9, 3) if has_ids else nn.Identity()
    port = Net(lambda m, x: m.rnn(m.e(x))[1][0], e=embed, rnn=nn.GRU(3, 4, batch_first=True))
    assert found(check(model, port, np.full((2, 5), 3) if has_ids else data(2, 5, 3)))[-1] == ("mask", "rnn")


def test_a_padding_id_that_only_pytorch_masks(check):
    port = Net(lambda m, ids: m.e(ids) * (ids != 0)[..., None], e=nn.Embedding(9, 3))
    assert rules(check(chain((5,), L.Embedding(9, 3), dtype="int32"), port, np.full((2, 5), 3))) == ["mask"]


def test_every_token_type_is_probed_and_equal_inputs_are_told_apart(check):
    def port(types):
        return Net(lambda m, a, b: m.b(types(b)) + 2 * m.a(a), b=nn.Embedding(3, 4), a=nn.Embedding(3, 4))

    model = graph(lambda a, b: 2 * L.Embedding(3, 4)(a) + L.Embedding(3, 4)(b), (5,), (5,), dtype="int32")
    zeros = [np.zeros((2, 5), int)] * 2
    assert check(model, port(lambda b: b), zeros).ok
    assert not check(model, port(lambda b: b.clamp(max=1)), zeros).ok


def test_lengths_that_are_all_full(check):
    def keras_side(x, lengths):
        real = ops.cast(ops.greater(lengths, np.arange(5)), "float32")
        return ops.sum(L.Dense(3)(x) * real[..., None], 1)

    def port(mask):
        return Net(lambda m, x, n: (m.a(x) * mask(n)[..., None]).sum(1), a=nn.Linear(2, 3))

    x, lengths = keras.Input((5, 2)), keras.Input((1,), dtype="int32")
    model, inputs = keras.Model([x, lengths], keras_side(x, lengths)), [data(4, 5, 2), np.full((4, 1), 5)]
    assert check(model, port(lambda n: torch.arange(5) < n), inputs).ok
    assert not check(model, port(lambda n: n > 0), inputs).ok


@pytest.mark.parametrize("constraint", [None, "non_neg"])
def test_a_scale_has_both_signs_unless_it_is_constrained(check, constraint):
    model = chain((4,), L.LayerNormalization(gamma_constraint=constraint))
    port = Net(lambda m, x: F.layer_norm(x, (4,), eps=1e-3) * m.g.abs() + m.b, g=torch.ones(4), b=torch.zeros(4))
    assert check(model, port).ok == bool(constraint)


def test_a_slope_has_both_signs_and_passes_one(check):
    port = Net(lambda m, x: torch.maximum(x, m.slope * x), slope=torch.zeros(16))
    assert not check(chain((16,), L.PReLU()), port).ok


def test_a_weight_under_a_root_stays_positive(check):
    class Root(L.Layer):
        def build(self, shape):
            self.w = self.add_weight((4,), "ones")

        def call(self, x):
            return x * ops.sqrt(self.w)

    assert check(chain((4,), Root()), Net(lambda m, x: x * m.w.sqrt(), w=torch.ones(4))).ok


def test_a_cache_that_the_port_never_renews(check):
    def forward(m, x):
        m.positions = torch.arange(x.shape[1])[:, None] if m.positions is None else m.positions
        return m.a(x + m.positions)

    model = Subclassed(lambda x: x + ops.cast(ops.arange(ops.shape(x)[1])[:, None], "float32"))
    (finding,) = check(model, Net(forward, a=nn.Linear(2, 3), positions=None), data(2, 5, 2)).findings
    assert finding.rule == "kept-state" and " in positions," in finding.message


def test_keras_attributes_are_state_and_are_put_back(check):
    class Counting(L.Layer):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def call(self, x):
            self.calls += 1
            return x * self.calls

    model = chain((4,), L.Dense(3), counting := Counting())
    counting.calls = 0
    assert rules(check(model, linear(lambda y: y))) == ["kept-state"]
    assert counting.calls == 0


@pytest.mark.parametrize(
    ("keras_side", "right", "wrong"),
    [
        (lambda y: ops.minimum(y, 5e4), lambda y: y.clamp(max=5e4), lambda y: y),
        (lambda y: ops.log(ops.abs(y) + 1e-9), lambda y: (y.abs() + 1e-9).log(), lambda y: (y.abs() + 1e-10).log()),
        (lambda y: y / ops.maximum(ops.abs(y), 1e-7), lambda y: y / y.abs().clamp(min=1e-7), torch.sign),
    ],
)
def test_keras_constants_are_crossed(check, keras_side, right, wrong):
    model = graph(lambda x: keras_side(L.Dense(3)(x)), (4,))
    assert check(model, linear(right)).ok
    assert not check(model, linear(wrong)).ok


def test_a_cap_of_the_ports_is_crossed_or_else_leaves_no_verdict(tmp_path):
    model, port = chain((4,), L.Dense(3)), linear(lambda y: y.clamp(-6e4, 6e4))
    parity.record(model, path := tmp_path / "model.parity")
    assert not parity.check(model, port).ok
    with pytest.raises(parity.CannotCheck, match=r"60000.*Keras has no such limit"):
        parity.check(path, port)
    assert parity.check(path, port, ignore=["not-compared"]).ok


def test_a_keras_model_that_asserts_its_range(check):
    def asserting(x):
        tf.debugging.assert_non_negative(x)
        return x

    model, x = Subclassed(asserting), np.abs(data(4, 4))
    assert "kept-range" in noted(report := check(model, nn.Linear(4, 3), x)) and report.ok
    assert not check(model, linear(lambda y: y.clamp(max=7)), x).ok


def test_a_waiver_hides_no_fault_at_another_size(check):
    def port(pool):
        return Net(lambda m, x: pool(m.norm(x)), norm=nn.LayerNorm(4))

    model, x = chain((None, 4), L.LayerNormalization(), L.GlobalAveragePooling1D()), data(2, 5, 4)
    assert check(model, port(lambda y: y.mean(1)), x, ignore=["norm-epsilon"]).ok
    assert not check(model, port(lambda y: y.sum(1) / 5), x, ignore=["norm-epsilon"]).ok


def embedded(keras_side, torch_side, shape=(None,), rows=30):
    model = graph(lambda ids: L.Embedding(rows, 3)(keras_side(ids)), shape, dtype="int32")
    return model, Net(lambda m, ids: m.e(torch_side(ids)), e=nn.Embedding(rows, 3))


@pytest.mark.parametrize(
    ("keras_side", "right", "wrong"),
    [
        (lambda ids: ids[:, 1], lambda ids: ids[:, 1], lambda ids: ids[:, 1] % 29),
        (lambda ids: ids - 1, lambda ids: ids - 1, lambda ids: (ids - 1).clamp(max=28)),
        (lambda ids: ids % 30, lambda ids: ids % 30, lambda ids: ids.clamp(max=29)),
    ],
)
def test_ids_that_pass_through_code_are_varied_too(check, keras_side, right, wrong):
    ids = np.array([[1, 2], [3, 4], [5, 6]])
    assert check(*embedded(keras_side, right, (2,)), ids).ok
    assert not check(*embedded(keras_side, wrong, (2,)), ids).ok


@pytest.mark.parametrize(
    "wrong", [lambda ids: ids[:, :512], lambda ids: torch.where(ids == 102, 0, ids), lambda ids: ids[:40]]
)
def test_a_length_or_an_id_that_only_the_port_names(wrong):
    shape = (None,) if wrong(torch.ones(50, 1)).shape[0] == 50 else (8,)
    assert not parity.check(*embedded(lambda ids: ids, wrong, shape, 5000), np.full((3, 8), 7)).ok


def test_a_length_that_only_keras_names(check):
    model = Subclassed(lambda x: ops.mean(x[:, -32:] if x.shape[1] > 32 else x, 1))
    assert not check(model, Net(lambda m, x: m.a(x.mean(1)), a=nn.Linear(2, 3)), data(2, 8, 2)).ok


def test_a_cap_on_a_value_that_was_scaled_down():
    assert not parity.check(chain((4,), L.Dense(3)), linear(lambda y: (y / 1000).clamp(-1, 1) * 1000)).ok


def test_the_padding_id_is_read_from_your_rows(check):
    def mean(values, real):
        return (values * real[..., None]).sum(1)

    model = graph(
        lambda ids, mask: ops.sum(L.Embedding(9, 3)(ids) * ops.cast(mask, "float32")[..., None], 1),
        (4,),
        (4,),
        dtype="int32",
    )
    ids = np.array([[2, 3, 4, 5], [6, 7, 1, 1]])
    assert check(model, Net(lambda m, ids, _: mean(m.e(ids), ids != 1), e=nn.Embedding(9, 3)), [ids, ids != 1]).ok


def test_a_port_may_assert_what_holds_of_all_your_rows(check):
    def forward(m, x):
        assert ((x.sum(1) - 1).abs() < 1e-3).all()
        return m.a(x)

    shares = np.random.default_rng(0).dirichlet(np.ones(4), 5)
    assert check(chain((4,), L.Dense(3)), Net(forward, a=nn.Linear(4, 3)), shares).ok


@pytest.mark.parametrize("nodes", [6, 40])
def test_inputs_with_no_batch_axis(check, nodes):
    model, inputs = Subclassed(lambda x: x[1] @ x[0]), [data(nodes, 2), data(nodes, nodes)]
    assert check(model, Net(lambda m, x, edges: m.a(edges @ x), a=nn.Linear(2, 3)), inputs).ok


def test_a_cache_that_is_renewed_only_for_another_shape(check):
    def forward(m, x):
        m.mean = x.mean(0).expand_as(x) if m.mean is None or m.mean.shape != x.shape else m.mean
        return m.a(x - m.mean)

    model = graph(lambda x: L.Dense(3)(x - ops.mean(x, 0)), (4,))
    assert rules(check(model, Net(forward, a=nn.Linear(4, 3), mean=None))) == ["kept-state"]


def test_a_mask_that_is_added_to_the_scores(check):
    def keras_side(x, mask):
        return ops.sum(x * ops.softmax(L.Dense(1, use_bias=False)(x) + mask, 1), 1)

    def forward(m, x, mask):
        return (x * m.a(x).masked_fill(mask < 0, -1e9).softmax(1)).sum(1)

    inputs = [data(2, 4, 3), np.float32([[0, 0, 0, 0], [0, 0, -1e9, -1e9]])[..., None]]
    assert check(graph(keras_side, (None, 3), (None, 1)), Net(forward, a=nn.Linear(3, 1, bias=False)), inputs).ok
