"""Every port in `arrangements.py` matches and is copied, and is a mismatch once it has a fault.

Running Keras is most of the cost of a check, so each model is recorded once for all that needs only Keras's weights.
"""

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import parity
from tests.engine.building import data
from tests.matching.arrangements import CASES

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")

# These agree in inference only: one side trains two biases where the other has one, or only PyTorch iterates its norm.
IN_TRAINING = {
    "split_over_a_concatenation": {"double-bias"},
    "joined_over_a_concatenation": {"double-bias"},
    "embedding_for_one_hot_dense": {"double-bias"},
    "stacked_cells_for_a_stacked_module": {"double-bias"},
    "stacked_cells_for_a_loop": {"double-bias"},
    "spectral_norm": {"constant-factor"},
}


def loss(output, target):
    return F.mse_loss(output if output.shape == target.shape else output.movedim(1, -1), target)


TRAINING = {"torch_loss": loss, "torch_optimizer": lambda parameters: torch.optim.SGD(parameters, 0.01)}


def assert_same_outputs(model, port, inputs, *, channels_first):
    """Compare the two models without parity."""
    expected = np.asarray(model(inputs))
    actual = port.eval()(torch.tensor(np.moveaxis(inputs, -1, 1) if channels_first else inputs)).detach().numpy()
    actual = actual if actual.shape == expected.shape else np.moveaxis(actual, 1, -1)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)


def record(model, inputs, path):
    model.compile("sgd", "mse")
    parity.record(model, path, inputs, targets=data(*model(inputs).shape))
    return path


def rules(report):
    return {finding.rule for finding in report.findings}


@pytest.mark.parametrize("name", CASES)
def test_a_port_matches_and_is_copied_unless_it_has_a_fault(name, tmp_path):
    factor, rng = 1, np.random.default_rng(1)
    model, port, inputs = CASES[name](lambda x: x if factor == 1 else x * factor)
    for weight in model.weights:  # fresh biases are zero, and would hide a wrong copy
        if len(weight.shape) == 1 or weight.name == "bias":
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
    path = record(model, inputs, tmp_path / "model.parity")

    from_keras = parity.check(path, port, **({} if name in IN_TRAINING else TRAINING))
    assert from_keras.ok, str(from_keras)
    from_torch = parity.check(model, port, inputs, weights="torch")
    assert from_torch.ok, str(from_torch)

    parity.copy_weights(path, port)
    assert_same_outputs(model, port, inputs, channels_first=any("was given" in n.message for n in from_torch.notes))
    copied = parity.check(path, port, weights="own")
    assert copied.ok, str(copied)

    factor = 1.05
    faulty = parity.check(path, port)
    assert not faulty.ok
    assert rules(faulty).isdisjoint({"missing-layer", "extra-layer", "layer-width"}), str(faulty)


@pytest.mark.parametrize("name", IN_TRAINING)
def test_a_port_that_agrees_only_in_inference_is_found_out_in_training(name, tmp_path):
    model, port, inputs = CASES[name](lambda x: x)
    for bias in (weight for weight in model.weights if weight.name == "bias"):
        bias.assign(data(*bias.shape))
    report = parity.check(record(model, inputs, tmp_path / "model.parity"), port, **TRAINING)
    assert rules(report) == IN_TRAINING[name], str(report)
