"""What cannot be paired gives no verdict, unless values differ or weights cannot correspond."""

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers as L
from torch import nn

import parity
from tests.engine.building import Net, chain, data, found, graph, noted
from tests.matching.arrangements import CASES, ROWS, Raw, cross, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


def copied(make):
    """A pair whose second layer `make` turns into something else, after the weights were copied."""
    model = chain((4,), L.Dense(3, "tanh"), L.Dense(2, bias_initializer="ones", name="last"))
    port = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    parity.copy_weights(model, port)
    port[2] = make(port[2])
    return model, port


def scattered(layer):
    flat = layer.weight.detach().flatten()
    parts = {"first": flat[:1].clone(), "rest": flat[1:].clone(), "bias": layer.bias}
    return Net(lambda m, x: F.linear(x, torch.cat([m.first, m.rest]).view(2, 3), m.bias), **parts)


OBSTACLES = {
    "TorchScript.*use the Python module": torch.jit.script,
    "vmap.*in a loop": lambda layer: Net(lambda m, x: torch.vmap(m.layer)(x), layer=layer),
    "weight norm.*remove_parametrizations": nn.utils.parametrizations.weight_norm,
    "at the Keras layer 'last', no way was found": scattered,
}


@pytest.mark.parametrize("message", OBSTACLES)
def test_no_verdict_and_no_copy(message):
    model, port = copied(OBSTACLES[message])
    for run in (parity.check, parity.copy_weights):
        with pytest.raises(parity.CannotCheck, match=message):
            run(model, port, ROWS)


@pytest.mark.parametrize("message", OBSTACLES)
def test_own_weights_are_judged_end_to_end(message):
    model, port = copied(OBSTACLES[message])
    report = parity.check(model, port, ROWS, weights="own")
    assert report.ok and "outputs only" in report.evidence and "not-compared" in noted(report), str(report)

    port[1] = Net(lambda m, x: x.tanh() * 1.001)
    report = parity.check(model, port, ROWS, weights="own")
    assert found(report) == [("end-to-end", None)] and "outputs differ" in str(report)


def test_outputs_alone_settle_neither_training_nor_a_constant_output():
    model, port = copied(torch.jit.script)
    with pytest.raises(parity.CannotCheck, match="the same for every row"):
        parity.check(model, port, np.zeros((3, 4), "float32"), weights="own")
    model.compile("sgd", "mse")
    training = {"targets": data(6, 2), "torch_loss": F.mse_loss, "torch_optimizer": torch.optim.SGD}
    with pytest.raises(parity.CannotCheck, match="TorchScript"):
        parity.check(model, port, ROWS, weights="own", **training)


def test_the_advice_works():
    model, port = copied(lambda layer: Net(lambda m, x: torch.stack([m.layer(row) for row in x]), layer=layer))
    assert parity.check(model, port, ROWS).ok
    model, port = copied(nn.utils.parametrizations.weight_norm)
    nn.utils.parametrize.remove_parametrizations(port[2], "weight")
    assert parity.check(model, port, ROWS).ok


def test_a_layer_that_is_really_missing_beside_fused_ones():
    model, port, inputs = CASES["glu"](lambda x: x)
    longer = keras.Model(model.input, L.LayerNormalization(name="norm")(model.output))
    assert found(parity.check(longer, port, inputs)) == [("missing-layer", "norm")]
    assert [rule for rule, _ in found(parity.check(model, nn.Sequential(port, nn.Linear(2, 2))))] == ["extra-layer"]


@pytest.mark.parametrize("rounds", [2, 4])
def test_a_stack_of_another_height_is_a_mismatch(rounds):
    model, _, inputs = CASES["rounds_stacked_in_pytorch"](lambda x: x)
    port = Net(lambda m, x: cross(x, m.k, m.b), **weights(k=(rounds, 4, 1), b=(rounds, 4)))
    assert not parity.check(model, port, inputs).ok


def test_a_trained_tensor_that_only_pytorch_has_is_extra_even_where_it_does_nothing_yet():
    port = Net(lambda m, x: x @ (m.w * m.gain), w=torch.ones(4, 3), gain=torch.ones(3))
    assert [rule for rule, _ in found(parity.check(chain((4,), Raw(lambda s, x: x @ s.w, w=(4, 3))), port))] == [
        "extra-layer"
    ]


def test_another_index_is_a_mismatch():
    model, port, inputs = CASES["integer_index"](lambda x: x)
    port.index[0] = 5
    assert not parity.check(model, port, inputs).ok


def test_a_table_is_excused_only_for_its_rounding():
    model, port, inputs = CASES["computed_table"](lambda x: x)
    port.table[1, 1] += 1e-4
    assert not parity.check(model, port, inputs).ok


def test_weights_that_eval_merges_are_not_called_missing():
    class Merging(Net):
        def train(self, mode=True):
            if mode != self.training:
                self.base.weight.data += (self.b @ self.a).data * (-1 if mode else 1)
            return super().train(mode)

    def forward(m, x):
        return m.base(x) + x @ m.a.T @ m.b.T if m.training else m.base(x)

    model = graph(lambda x: L.Dense(3)(x) + L.Dense(3, use_bias=False)(L.Dense(2, use_bias=False)(x)), (4,))
    with pytest.raises(parity.CannotCheck, match="may merge"):
        parity.check(model, Merging(forward, base=nn.Linear(4, 3), **weights(a=(2, 4), b=(3, 2))))


def test_a_copy_is_refused_where_no_value_shows_the_place():
    model = chain((4,), L.Normalization(), L.Dense(3))
    model.layers[0].adapt(3 * ROWS)
    buffers = {"mean": nn.Buffer(torch.zeros(4)), "inverse": nn.Buffer(torch.ones(4))}
    port = Net(lambda m, x: m.a((x - m.mean) * m.inverse), a=nn.Linear(4, 3), **buffers)
    with pytest.raises(parity.CannotCheck, match="nothing shows where"):
        parity.copy_weights(model, port)


def test_a_copy_is_refused_where_keras_cannot_hold_a_buffer():
    port = Net(lambda m, x: m.a(x - m.mean), a=nn.Linear(4, 3), mean=nn.Buffer(torch.ones(4)))
    with pytest.raises(parity.CannotCheck, match="no weight for mean"):
        parity.copy_weights(port, chain((4,), L.Dense(3)))
