"""One mutant of each kind that once had a wrong verdict, a wrong line or no fix."""

from functools import cache

import keras
import numpy as np
import pytest

import parity
from tests.mutation import study
from tests.mutation.models.subject import floats
from tests.mutation.mutants import Mutant


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ports")
    port_of = cache(lambda name: next(study.ports(folder, [name])))

    def judge(name, old, new):
        source = port_of(name).source
        assert old in source
        line = source[: source.index(old)].count("\n") + 1
        return port_of(name).judged(Mutant("by hand", [line], 0, old, new, source.replace(old, new, 1)))

    return judge


@pytest.mark.parametrize(
    ("name", "old", "new", "rule"),
    [
        ("siamese", "min=1e-4", "min=2e-4", "different-constant"),
        ("siamese", ".clamp(min=1e-4)", "", "missing-operation"),
        ("siamese", "nn.Linear(8, 5)", "nn.Identity()", "missing-layer"),
        ("squeeze_excite", "nn.Conv2d(8, 4, 1)", "nn.Conv2d(8, 4, 1, padding=1)", "padding"),
        ("squeeze_excite", "nn.Conv2d(3, 8, 3, padding=1)", "nn.ConvTranspose2d(3, 8, 3)", "layer-type"),
        ("squeeze_excite", "self.fc3(x)", "x", "missing-layer"),
        ("deep_fm", "nn.Embedding(14, 1)", "nn.Embedding(14, 1, scale_grad_by_freq=True)", "gradient"),
        ("deep_fm", "nn.Embedding(14, 1)", "nn.Embedding(14, 1, _freeze=True)", "frozen"),
        ("deep_fm", ".sum(1, keepdim=True)", ".sum(1)", "output-shape"),
        ("lenet", "1 / 127.5", "1 / 255", "constant-factor"),
        ("lenet", "nn.Tanh()", "nn.Identity()", "missing-activation"),
        ("bert", "nn.Linear(8, 3)", "nn.Linear(8, 3, bias=False)", "missing-bias"),
        ("bert", "nn.LayerNorm(8, eps=1e-3)", "nn.LayerNorm(8, eps=1e-3, elementwise_affine=False)", "missing-scale"),
        ("bert", "self.norm2(", "self.norm1(", "tied-weights"),
        ("bert", "x + self.fc2(y)", "x", "missing-layer"),
        ("bert", " / query.shape[-1] ** 0.5", "", "missing-operation"),
        ("bert", "nn.Dropout(0.1)", "nn.Identity()", "dropout-rate"),
        ("bert", "dropout=0.0", "dropout=0.1", "dropout-rate"),
    ],
)
def test_the_fault_is_named_at_its_line_and_mended(judged, name, old, new, rule):
    result = judged(name, old, new)

    assert (result.rules[0], result.is_cited_first) == (rule, True)
    assert (result.is_restored, result.is_harmed) == (True, False)


def test_a_floor_that_is_written_another_way_is_no_finding(judged):
    squares = "((left - right) ** 2).sum(1, keepdim=True)"
    result = judged("siamese", f"torch.sqrt({squares}.clamp(min=1e-4))", f"torch.sqrt({squares}).clamp(min=1e-2)")

    assert result.verdict == "match"


def test_positions_never_repeat_so_scaling_by_frequency_changes_nothing(judged):
    result = judged("gpt", "nn.Embedding(32, 8)", "nn.Embedding(32, 8, scale_grad_by_freq=True)")

    assert (result.difference, result.verdict) == (None, "match")


def test_targets_of_one_channel_get_the_layout_of_the_output(tmp_path):
    model = keras.Sequential([keras.Input((5, 5, 2)), keras.layers.Conv2D(1, 3)])
    model.compile(keras.optimizers.SGD(0.1), "mae")
    rng = np.random.default_rng(0)

    assert parity.port(model, tmp_path / "port.py", floats(rng, 5, 5, 2), targets=floats(rng, 3, 3, 1)).ok


def test_a_transposed_convolution_at_a_stride_of_one_is_a_plain_one(judged):
    result = judged("squeeze_excite", "nn.Conv2d(3, 8,", "nn.ConvTranspose2d(3, 8,")

    assert (result.verdict, result.is_rearranged) == ("match", True)
