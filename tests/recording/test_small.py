"""A file leaves out what PyTorch can compute again, and still gives the live model's verdicts."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn

import parity
from parity.keras_side.live import LiveRecording
from parity.recomputing import files
from parity.recording import file
from tests.engine.building import chain, data, found
from tests.recording import fixtures
from tests.recording.held import Held

PATH = fixtures.path_of("version_3")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path, (model, inputs, targets) = tmp_path_factory.mktemp("small") / "image.parity", fixtures.image_model()
    parity.record(model, path, inputs, targets=targets)
    return path, model, inputs, targets


def with_part(position, part):
    port = fixtures.image_port(wrong=False)
    port[position] = part
    return port


def pooling_first():
    port = fixtures.image_port(wrong=False)
    port[2], port[3] = port[3], port[2]
    return port


PORTS = {
    "pooling first": (pooling_first, True),
    "epsilon": (lambda: fixtures.image_port(wrong=True), False),
    "momentum": (lambda: with_part(1, nn.BatchNorm2d(6, eps=1e-3)), False),
    "cap": (lambda: with_part(2, nn.ReLU6()), False),
    "constant": (lambda: with_part(7, fixtures.raw_port(wrong=True)), False),
}


@pytest.mark.parametrize("name", PORTS)
def test_the_findings_are_those_of_the_live_model(recorded, name):
    (path, model, inputs, targets), (port, is_right) = recorded, PORTS[name]

    live = parity.check(model, port(), inputs, targets=targets, **fixtures.TRAINING)
    from_file = parity.check(path, port(), **fixtures.TRAINING)

    assert (live.ok, from_file.ok) == (is_right, is_right)
    assert found(from_file) == found(live)


def test_stock_layers_raw_code_and_dropout_are_all_left_out(recorded):
    held = Held(file.read(recorded[0]))

    for run in (held.probe_passes[0], held.trained.forward):
        assert [t.dtype for n, t in enumerate(run.tensors) if t.size and n not in run.inputs] in ([], [bool])
    assert not any(tensor.size for tensor in held.probe_passes[1].tensors)  # its input is seeded


def test_the_mnist_convnet_takes_under_a_megabyte(tmp_path):
    convolutions = [part for n in (32, 64) for part in (layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D())]
    model = chain((28, 28, 1), *convolutions, layers.Flatten(), layers.Dropout(0.5), layers.Dense(10, "softmax"))

    parity.record(model, tmp_path / "mnist.parity")

    assert (tmp_path / "mnist.parity").stat().st_size < 1_000_000


def test_a_layer_that_is_not_what_it_seems_keeps_its_values_and_those_before_it(tmp_path):
    held = Held(LiveRecording(*fixtures.image_model()[:2]))
    run = held.run_passes[0]
    norm = next(part for part in run.parts if part.layer == "norm")
    norm.nodes[0].config = {**norm.nodes[0].config, "epsilon": 1.1e-3}

    files.write(held, tmp_path / "model.parity")

    omitted = next(file.read(tmp_path / "model.parity").runs()).omitted.tensors
    assert min(omitted) == norm.outputs[0] + 1  # the ReLU after it is the first to be computed again


def test_values_that_drift_across_a_corner_are_corrected_for_the_gradients(tmp_path):
    # The second layer's terms cancel, so rounding alone decides which side of the ReLU its results are on.
    model = chain((1,), layers.Dense(64), layers.Dense(2000), layers.ReLU(name="relu"), layers.Dense(1))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    inputs, targets = data(8, 1), data(8, 1, seed=1)
    model.layers[1].bias.assign(-model.layers[1](model.layers[0](inputs))[0])
    port = nn.Sequential(nn.Linear(1, 64), nn.Linear(64, 2000), nn.ReLU(), nn.Linear(2000, 1))

    parity.record(model, tmp_path / "model.parity", inputs, targets=targets)

    run = files.Recomputed(file.read(tmp_path / "model.parity")).training().forward
    (before,) = next(part.inputs for part in run.parts if part.layer == "relu")
    assert ((run.tensors[before] > 0) != (run.corrected[before] > 0)).any()
    assert parity.check(tmp_path / "model.parity", port, **fixtures.TRAINING).ok


def with_setting(path, **settings):
    """The committed file, as if the translation of its norm had changed since."""
    held = Held(file.read(PATH))
    for run in held.probe_passes:
        next(node for node in run.program.all_nodes() if node.scope == "norm").config.update(settings)
    file.write(held, path)
    return path


def test_a_value_that_fails_its_samples_gives_no_verdict(tmp_path):
    path = with_setting(tmp_path / "model.parity", epsilon=1e-5)

    with pytest.raises(parity.CannotCheck, match=r"the layer 'norm', computed again .* Record it again"):
        parity.check(path, fixtures.image_port(wrong=True))


def test_a_setting_is_never_run_as_code(tmp_path):
    code = f"open({str(tmp_path / 'written')!r}, 'w')"
    path = with_setting(tmp_path / "model.parity", epsilon=code, momentum=code)

    with pytest.raises(parity.CannotCheck, match="cannot be computed again"):
        parity.check(path, fixtures.image_port(wrong=False))
    assert not (tmp_path / "written").exists()


def test_reading_leaves_the_random_state_alone():
    before = torch.get_rng_state()

    assert all(tensor.size for tensor in next(files.Recomputed(file.read(PATH)).probes()).tensors)
    assert torch.equal(torch.get_rng_state(), before)


def test_reading_imports_no_tensorflow():
    script = (
        "import sys; from parity.recomputing import files; from parity.recording import file;"
        "files.Recomputed(file.read(sys.argv[1])).training(); print({'tensorflow', 'keras'} & set(sys.modules))"
    )

    done = subprocess.run([sys.executable, "-c", script, PATH], capture_output=True, text=True)

    assert done.stdout == "set()\n", done.stderr


def test_other_rounding_leaves_the_file_as_it_is_and_any_change_replaces_it(tmp_path):
    path, (model, inputs, targets) = tmp_path / "model.parity", fixtures.mixed_model()
    held = Held(LiveRecording(model, inputs, targets=targets))
    assert files.write(held, path)
    before = path.read_bytes(), path.stat().st_mtime_ns
    gradient = next(filter(None, held.probe_passes[0].weight_gradients))

    gradient.samples = np.nextafter(gradient.samples, np.float32(np.inf))
    assert not files.write(held, path)
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before

    gradient.samples = gradient.samples * np.float32(1.001)
    assert files.write(held, path)

    held.weights[0] = np.nextafter(held.weights[0], np.float32(np.inf))
    assert files.write(held, path)
