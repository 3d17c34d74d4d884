"""Which PyTorch module each Keras layer gets, where names and sizes cannot tell."""

import itertools

import pytest
import torch
from keras import layers as L
from torch import nn

from parity.keras_side.live import LiveRecording
from parity.matching import differences, scores
from parity.matching.connect import connect
from parity.torch_side.judging import judging
from parity.torch_side.model import TorchModel
from tests.engine.building import Net, chain, graph


def pairing_of(model, port, **pins):
    with judging(port):
        connection, _ = connect(LiveRecording(model), TorchModel(port), "keras", pins)
    layers = [weight.layer for weight in connection.outline.weights]
    links = connection.pairing.map.links()
    return connection.pairing, {layers[link.weight]: link.slot.tensor.partition(".")[0] for link in links}


def linears(names):
    return {name: nn.Linear(4, 4) for name in names}


def branches(x, names):
    return [L.Dense(4, name=name)(x) for name in names]


@pytest.mark.parametrize("order", list(itertools.permutations("xyz")), ids="".join)
def test_equal_branches_are_settled_by_where_they_merge(order):
    def keras_side(x):
        a, b, c = branches(x, "abc")
        return L.Dense(2, name="head")(a * b - c * a)

    def forward(m, given):
        made = {name: getattr(m, name)(given) for name in order}
        return m.out(-(made["x"] * made["z"]) + made["y"] * made["x"])

    pairing, modules = pairing_of(graph(keras_side, (4,)), Net(forward, **linears(order), out=nn.Linear(4, 2)))
    assert (pairing.trouble, modules) == (0, {"a": "x", "b": "y", "c": "z", "head": "out"})


def test_a_tie_is_taken_the_other_way_when_the_outputs_differ(monkeypatch):
    def keras_side(x):
        a, b = branches(x, "ab")
        return L.Dense(4, name="c")(a) - L.Dense(4, name="d")(b)

    model, port = graph(keras_side, (4,)), Net(lambda m, given: -m.w(m.x(given)) + m.z(m.y(given)), **linears("wxyz"))
    pairing, modules = pairing_of(model, port)
    assert (pairing.trouble, modules) == (0, {"a": "y", "b": "x", "c": "z", "d": "w"})
    monkeypatch.setattr(scores, "RETRIES", 0)
    assert pairing_of(model, port)[0].trouble


def test_a_pin_settles_branches_that_are_interchangeable():
    model = graph(lambda x: L.Add()(branches(x, "ab")), (4,))
    port = Net(lambda m, given: m.x(given) + m.y(given), **linears("xy"))
    assert pairing_of(model, port, a="x")[1] == {"a": "x", "b": "y"}
    assert pairing_of(model, port, a="y")[1] == {"a": "y", "b": "x"}


def test_the_layers_after_a_wrong_step_are_still_paired():
    model = chain((4,), *(L.Dense(4, "relu", name=name) for name in "abc"))
    port = Net(lambda m, given: m.z(m.y(torch.tanh(m.x(given))).relu()).relu(), **linears("zyx"))
    pairing, modules = pairing_of(model, port)
    assert (pairing.trouble, modules) == (scores.OTHER_RESULT, {"a": "x", "b": "y", "c": "z"})


def test_a_layer_that_only_one_side_has_is_a_difference():
    short, long = (chain((4,), *(L.Dense(4, "relu") for _ in range(count))) for count in (1, 3))
    port = Net(lambda m, given: m.y(m.x(given).relu()).relu(), **linears("xy"))
    assert [type(each) for each in pairing_of(short, port)[0].differences] == [differences.ExtraLayer]
    assert [type(each) for each in pairing_of(long, port)[0].differences] == [differences.MissingLayer]
