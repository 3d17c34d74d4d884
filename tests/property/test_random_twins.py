"""A quick sample of the study in docs/accuracy.md, and checks on the generator itself."""

import random

import numpy as np
import pytest
import torch

from . import faults, study, trial
from .blueprint import Fault
from .families import FAMILIES, depth_of
from .twin import Twin

SAMPLE = [("dense", seed) for seed in range(20)] + [("layers", seed) for seed in range(10)]
SAMPLE += [("varied", seed) for seed in range(10)]
# A gradient that is all rounding error, and shortcuts around attention, whose result PyTorch holds in another shape.
HARD = [("layers", seed) for seed in (50048, 50191, 50281)]
HARD += [("layers", 80137)]  # a group norm on channels-last data with a large mean
HARD += [("varied", 70272)]  # a pooling hides the wrong padding at every other odd size
HARD += [("varied", 129), ("varied", 131)]  # a cap before a ReLU, and a batch size behind other code of its module


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On a busy machine, threads make models this small several times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("family", "seed"), SAMPLE + HARD)
def test_a_right_port_matches_and_a_planted_fault_gets_its_layer_and_rule(family, seed):
    result = trial.run(family, seed)

    assert not list(result.failures()), f"see: python -m tests.property.study --show {family} {seed}"


@pytest.mark.parametrize(("family", "seed"), [("dense", 0), ("dense", 5), *SAMPLE[-4:]])
def test_the_generator_copies_weights_rightly_by_itself(family, seed):
    twin = Twin(family, seed)
    model, inputs = twin.torch_model().eval(), twin.random_inputs(np.random.default_rng(0), 1)

    assert model.load(twin.keras_weights())
    with torch.no_grad():
        np.testing.assert_allclose(model(twin.for_torch(inputs)), twin.keras_model(inputs), rtol=1e-4, atol=1e-4)


def test_a_change_without_effect_is_never_planted():
    twin = Twin("dense", 0)
    node = twin.plan.nodes[-1]
    harmless = Fault("harmless", "none", {node.name: node.port})
    twin.plan.faults = [harmless]

    assert not faults.has_effect(twin, harmless)
    assert all(faults.choose(twin, random.Random(seed)) is not harmless for seed in range(5))


def test_the_dense_family_reaches_its_stated_depth_and_width():
    plans = [FAMILIES["dense"](seed) for seed in range(200)]

    assert max(depth_of(plan.nodes[-1]) for plan in plans) == 30
    assert max(node.width for plan in plans for node in plan.nodes) == 2048


@pytest.mark.parametrize(
    ("right", "wrong", "findings", "row"),
    [
        ("mismatch", "mismatch", [("frozen", "a")], ["False alarms: `parity`", "1"]),
        ("crash", "mismatch", [("frozen", "a")], ["No verdict from `parity`", "1"]),
        ("match", "match", [], ["Missed: `parity`", "1"]),
        ("match", "mismatch", [("frozen", "b")], ["First finding at the planted layer", "0"]),
        ("match", "mismatch", [("gradient", "a")], ["... and with the planted rule", "0"]),
        ("match", "mismatch", [("frozen", "a"), ("gradient", "b")], ["... and no other finding", "0"]),
    ],
)
def test_the_study_counts_each_kind_of_failure(right, wrong, findings, row):
    verdicts = trial.Verdicts(right, [], 1.0, "", [True, True]), trial.Verdicts(wrong, findings, 1.0, "", [True, True])
    result = trial.Trial("dense", 0, "", 1, 1, "frozen", "frozen", ["a"], *verdicts)

    lines = study.scores({"dense": [result]}).splitlines()
    assert row in [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    assert len(list(result.failures())) == 1
