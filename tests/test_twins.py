"""The bundled twins: their sizes, and that each pair matches, in training too."""

import importlib
from pathlib import Path

import keras
import pytest
import tensorflow as tf
import torch

from parity.checks.engine import compare
from parity.checks.options import Options
from parity.keras_side.live import LiveRecording
from tests.recording.held import Held

ROOT = Path(__file__).parents[1]
NAMES = sorted({path.stem for path in ROOT.glob("models_*/*.py")})


def twin(name):
    return importlib.import_module(f"models_keras.{name}"), importlib.import_module(f"models_torch.{name}")


def count(tensors):
    return sum(tensor.numel() for tensor in tensors)


@pytest.mark.parametrize("name", NAMES)
def test_both_sides_have_the_pinned_count(name):
    in_keras, in_torch = twin(name)
    # Keras counts batch norm's statistics, and has neither PyTorch's batch counter nor its second LSTM bias.
    state = in_torch.build().state_dict()
    shared = [state[key] for key in state if not key.endswith(("num_batches_tracked", "bias_hh_l0"))]
    assert in_keras.build().count_params() == count(shared) == in_keras.PARAMETERS


def test_mlp_has_109_386_parameters_layer_by_layer():
    in_keras, in_torch = twin("mlp")
    assert [layer.count_params() for layer in in_keras.build().layers] == [100_480, 8_256, 650]
    assert [count(layer.parameters()) for layer in in_torch.build()] == [100_480, 0, 8_256, 0, 650]


@pytest.mark.parametrize(
    ("sizes", "parameters"),
    [
        pytest.param((224, 32, 8, 512, 256, 2048, 1000), 19_104_624, id="S/32"),
        pytest.param((224, 16, 12, 768, 384, 3072, 1000), 59_880_472, id="B/16"),
        pytest.param((224, 14, 32, 1280, 640, 5120, 0), 431_069_952, id="H/14 without its head"),
    ],
)
def test_the_mixer_has_its_published_sizes(sizes, parameters):
    in_keras, in_torch = twin("mixer")
    image, patch, blocks, *widths = sizes
    with tf.Graph().as_default(), torch.device("meta"):  # shapes without memory
        # Keras builds slowly, and all blocks are alike.
        bare, with_one = (in_keras.build(image, patch, n, *widths).count_params() for n in (0, 1))
        assert bare + blocks * (with_one - bare) == count(in_torch.build(*sizes).parameters()) == parameters


@pytest.mark.parametrize("name", NAMES)
def test_the_twins_match_and_train_alike_on_data_that_would_show_a_wrong_learning_rate(name):
    in_keras, in_torch = twin(name)
    keras.utils.set_random_seed(0)
    recording = Held(LiveRecording(in_keras.build(), in_keras.inputs(), targets=in_keras.targets()))

    def check(optimizer):
        return compare(recording, in_torch.build(), Options("keras", in_torch.loss(), optimizer)).report

    def too_fast(parameters):
        optimizer = in_torch.optimizer(parameters)
        for group in optimizer.param_groups:
            group["lr"] *= 1.1
        return optimizer

    report = check(in_torch.optimizer)
    assert report.ok and report.training, str(report)
    assert [finding.keras_layer for finding in check(too_fast).findings] == [None]
