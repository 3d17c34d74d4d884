"""What the Python interface promises, on good days and bad."""

import random
import threading

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers as L
from torch import nn

import parity
import parity.optim
from tests.engine.building import Net, chain, data, found, graph, noted

pytestmark = pytest.mark.filterwarnings("ignore")


def pair(eps=1e-3, dtype="float32"):
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    layers = (
        L.Dense(6, "gelu", name="a", dtype=dtype),
        L.BatchNormalization(name="n", dtype=dtype),
        L.Dropout(0.5, dtype=dtype),
        L.Dense(6, name="b", dtype=dtype),
    )
    port = nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.BatchNorm1d(6, eps, 0.01), nn.Dropout(0.5), nn.Linear(6, 6))
    return chain((6,), *layers, dtype=dtype), port.to(getattr(torch, dtype))


def state(model, port):
    arrays = [*(np.array(v) for v in model.variables), *(t.numpy().copy() for t in port.state_dict().values())]
    modes = [m.training for m in port.modules()], [p.grad for p in port.parameters()], torch.get_default_dtype()
    return (
        [a.tobytes() for a in arrays],
        modes,
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_models_and_random_states_are_left_as_they_were(error):
    model, port = pair()
    model.compile("adam", "mse")
    port[3].eval()
    before = state(model, port)

    def optimizer(parameters):
        made = parity.optim.Adam(parameters)
        if error:
            made.register_step_post_hook(lambda *_: (_ for _ in ()).throw(error("stop")))
        return made

    def check():
        return parity.check(
            model, port, data(8, 6), targets=data(8, 6), torch_loss=F.mse_loss, torch_optimizer=optimizer
        )

    if error:
        with pytest.raises(parity.CannotCheck if error is RuntimeError else error, match="stop"):
            check()
    else:
        assert check().to_dict() == check().to_dict()
    assert state(model, port) == before
    assert int(model.optimizer.iterations) == 0


def test_own_weights_say_which_tensor_is_wrong_and_how():
    model, port = pair()
    model.set_weights([np.abs(data(*w.shape, seed=i)) for i, w in enumerate(model.weights)])
    parity.copy_weights(model, port)
    assert parity.check(model, port, weights="own").ok
    with torch.no_grad():
        port[0].weight.copy_(port[0].weight.T.clone())
        port[0].bias.data, port[4].bias.data = port[4].bias.data, port[0].bias.data
        port[2].running_var.fill_(1)
    assert found(parity.check(model, port, weights="own")) == [
        ("weight-layout", "a"),
        ("weight-swapped", "a"),
        ("weight-not-copied", "n"),
        ("weight-swapped", "b"),
    ]
    assert parity.check(model, port).ok


def test_copying_to_keras_and_all_or_none():
    model, port = pair()
    parity.copy_weights(port, model)
    np.testing.assert_allclose(model(data(4, 6)), port.eval()(torch.tensor(data(4, 6))).detach(), atol=1e-5)
    port[4], before = nn.Linear(6, 6, bias=False), port[0].weight.data.normal_().clone()
    with pytest.raises(parity.CannotCheck, match="nothing was copied: at 'b', Keras has a bias"):
        parity.copy_weights(model, port)
    assert torch.equal(port[0].weight, before)


def test_waivers_are_listed_and_stale_ones_noted():
    report = parity.check(*pair(eps=1e-5), ignore=["norm-epsilon:n", "stride"])
    assert (
        report.ok
        and [f.rule for f in report.waived] == ["norm-epsilon"]
        and {"unused-waiver", "not-compared"} <= noted(report)
    )
    assert not parity.check(*pair(eps=1e-5), ignore=["norm-epsilon:a"]).ok
    with pytest.raises(AssertionError, match=r"use eps=0\.001"):
        parity.assert_parity(*pair(eps=1e-5))


def test_mapping_pins_branches_that_could_go_either_way():
    model = graph(lambda x: L.Dense(3, name="a")(x) + L.Dense(3, name="b")(x), (4,))
    port = Net(lambda m, x: m.p(x) + m.q(x), p=nn.Linear(4, 3), q=nn.Linear(4, 3))
    report = parity.check(model, port, mapping={"a": "q"})
    assert report.ok and [(row.keras_layer, row.torch_module) for row in report.layers[:2]] == [("a", "q"), ("b", "p")]
    with pytest.raises(parity.CannotCheck, match="PyTorch module 'z'"):
        parity.check(model, port, mapping={"a": "z"})


def test_a_registered_layout():
    class Backwards(L.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(shape=(4, 3), name="kernel")

        def call(self, x):
            return keras.ops.matmul(x, keras.ops.flip(self.kernel, 0))

    model, port = chain((4,), Backwards()), nn.Linear(4, 3, bias=False)
    assert "register_layout" in parity.check(model, port).findings[0].fix
    parity.register_layout(Backwards, {"kernel": ("weight", lambda kernel: kernel[::-1].T)})
    assert parity.check(model, port).ok and parity.check(model, port, weights="torch").ok


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_precisions(dtype):
    model, port = pair(dtype=dtype)
    report = parity.check(model, port)
    assert report.ok and "precision" in noted(report), str(report)
    port[1] = nn.Tanh()
    assert [layer for _, layer in found(parity.check(model, port))] == ["a"]


def test_a_model_that_cannot_be_copied_or_run_in_float64():
    class OnlySingle(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            assert x.dtype == torch.float32
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            return gradient

    model, port = pair()
    assert parity.check(
        model, Net(lambda m, x: OnlySingle.apply(m.net(x)), net=port, lock=threading.Lock()), data(1, 6)
    ).ok


def test_a_difference_in_the_last_of_many_rows():
    model, inputs = chain((4,), L.Dense(3)), data(3000, 4).astype("float64")
    port = Net(lambda m, x: m.a(x - (x - 1000).relu()), a=nn.Linear(4, 3))
    assert parity.check(model, port, inputs).ok
    inputs[-1, 0] = 2000
    assert not parity.check(model, port, inputs).ok


def with_nan_weights():
    model, port = pair()
    model.weights[0].assign(np.full((6, 6), np.nan))
    return model, port


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (with_nan_weights, "a/kernel holds NaN"),
        (lambda: (*pair(), np.full((2, 6), np.nan)), "NaN or infinite"),
        (lambda: (*pair(), data(2, 5)), r"has the shape \(None, 6\), but the array given has \(2, 5\)"),
        (lambda: (*pair(), np.zeros((0, 6))), "empty"),
        (lambda: pair()[::-1], "expected a Keras model"),
        (lambda: (keras.Sequential([L.Dense(2)]), nn.Linear(2, 2)), "is not built"),
        (lambda: (pair()[0], nn.Linear(5, 6)), "the PyTorch model, given .* raised RuntimeError"),
        (lambda: (pair()[0], nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))), "remove_parametrizations"),
        (lambda: (chain((4,), L.ReLU()), nn.ReLU()), "no weights"),
        (
            lambda: (chain((4,), L.Dense(1, "softmax")), nn.Sequential(nn.Linear(4, 1), nn.Softmax(1))),
            "does not change",
        ),
        (
            lambda: (chain((4,), L.Rescaling(0.0), L.Dense(2)), Net(lambda m, x: m.a(x * 0), a=nn.Linear(4, 2))),
            "does not change",
        ),
    ],
)
def test_no_verdict_names_the_cause(build, message):
    with pytest.raises(parity.CannotCheck, match=message):
        parity.check(*build())


def test_a_recording_stands_in_with_the_same_arguments(tmp_path):
    model, port = pair(eps=1e-5)
    model.compile("sgd", "mse")
    inputs, targets, path = data(300, 6), data(300, 6, seed=1), tmp_path / "pair.parity"
    training = {"targets": targets, "torch_loss": F.mse_loss, "torch_optimizer": parity.optim.SGD}
    parity.record(model, path, inputs, targets=targets)
    assert parity.check(path, port, inputs, **training) == parity.check(model, port, inputs, **training)
    with pytest.raises(parity.CannotCheck, match="other inputs"):
        parity.check(path, port, inputs + 1)


def test_a_frozen_extra_bias_is_harmless_only_at_zero():
    model, port = chain((4,), L.Dense(3, use_bias=False)), nn.Linear(4, 3)
    port.bias.requires_grad_(False)
    assert parity.check(model, port).ok
    assert not parity.check(model, port, weights="torch").ok
    with pytest.raises(parity.CannotCheck, match="bias is not 0"):
        parity.copy_weights(port, model)
    parity.copy_weights(model, port)
    assert parity.check(model, port, weights="own").ok


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_module_is_refused_by_name():
    with pytest.raises(parity.CannotCheck, match="TorchScript"):
        parity.check(chain((3,), L.Dense(2)), torch.jit.trace(nn.Linear(3, 2), torch.ones(1, 3)))
