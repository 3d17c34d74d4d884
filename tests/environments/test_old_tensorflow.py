"""The Keras side in real, old environments. `make environments-test` builds them and runs this."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from parity.project.pair import Pair
from parity.project.porting import port_request
from parity.project.runner import Runner
from tests.environments import ports

FOLDER = os.environ.get("PARITY_TEST_ENVIRONMENTS")
ENVIRONMENTS = sorted(Path(FOLDER).glob("tensorflow-*")) if FOLDER else []
pytestmark = pytest.mark.skipif(not FOLDER, reason="run `make environments-test`")

SEQUENCES = {"inputs": "models.py:sequences"}
TRAINING = {"inputs": "models.py:features", "targets": "models.py:labels", "torch_loss": "torch.nn:CrossEntropyLoss"}
ADAM = TRAINING | {"torch_optimizer": "ports.py:adam"}


def snapshot(environment):
    return {path: path.lstat().st_mtime_ns for path in environment.rglob("*")}


@pytest.fixture(scope="module")
def runner():
    """One runner serves all environments. None of them may be any different afterwards."""
    before = list(map(snapshot, ENVIRONMENTS))
    with Runner() as runner:
        yield runner
    assert list(map(snapshot, ENVIRONMENTS)) == before


@pytest.fixture(scope="module", params=ENVIRONMENTS, ids=lambda path: path.name)
def pair(request, tmp_path_factory):
    """Makes pairs in a project that has the files which this environment saves."""
    root, python = tmp_path_factory.mktemp("project"), str(request.param / "bin" / "python")
    for name in ("models.py", "ports.py"):
        shutil.copy(Path(__file__).with_name(name), root)
    subprocess.run([python, "-B", "models.py"], cwd=root, check=True)

    def make(keras, torch, **settings):
        spec = keras if "." in keras or (root / keras).exists() else f"models.py:{keras}"
        return Pair(keras, root, spec, f"ports.py:{torch}", keras_python=python, **settings)

    return make


@pytest.mark.parametrize(
    ("keras", "torch", "settings"),
    [
        ("alone", "Residual", {}),
        ("convnet", "Convnet", {}),
        ("convnet", "Convnet", {"weights": "torch"}),
        ("with_lambda", "WithLambda", {}),
        ("raw_code", "RawCode", {}),
        ("recurrent", "Recurrent", {}),
        ("masked", "Masked", {}),
        ("Attention", "Attention", SEQUENCES),
        ("text", "Text", {}),
        ("classifier", "classifier", ADAM),
        ("scheduled", "classifier", TRAINING | {"torch_optimizer": "ports.py:scheduled"}),
        ("with_nadam", "classifier", TRAINING | {"torch_optimizer": "ports.py:nadam"}),
        ("classifier.h5", "classifier", ADAM),
        ("residual.h5", "Residual", {}),
        ("convnet.keras", "Convnet", {}),
    ],
)
def test_a_right_port_matches(runner, pair, keras, torch, settings):
    report = runner.check(pair(keras, torch, **settings))
    assert report.ok, str(report)


@pytest.mark.parametrize(
    ("keras", "torch", "settings", "finding"),
    [
        ("convnet", "default_epsilon", {}, ("norm-epsilon", "norm")),
        ("with_lambda", "other_length", {}, "unit"),
        ("raw_code", "fixed_steps", {}, "pooling"),
        ("recurrent", "first_step", {}, "gru"),
        ("masked", "unmasked", {}, ("mask", "lstm")),
        ("Attention", "four_heads", SEQUENCES, "multi_head_attention"),
        ("classifier", "classifier", TRAINING | {"torch_optimizer": "ports.py:faster_adam"}, None),
    ],
)
def test_a_wrong_port_is_located(runner, pair, keras, torch, settings, finding):
    report = runner.check(pair(keras, torch, **settings))

    assert report.verdict == "mismatch", str(report)
    first = report.findings[0]
    assert finding in ((first.rule, first.keras_layer), first.keras_layer), str(report)


@pytest.mark.parametrize(
    ("keras", "settings"), [("classifier.h5", {}), ("classifier", {"keras_weights": "checkpoint/classifier"})]
)
def test_converted_weights_give_what_keras_did(runner, pair, keras, settings):
    trained = pair(keras, "classifier", **settings)
    report = runner.convert(trained, path := trained.root / f"{keras}.safetensors")

    assert report.ok, str(report)
    port = ports.classifier().eval()
    port.load_state_dict(safetensors.torch.load_file(path))
    np.testing.assert_allclose(port(torch.ones(1, 5)).detach(), np.load(trained.root / "classifier.npy"), atol=1e-6)


@pytest.mark.parametrize("name", ["back.keras", "back.weights.h5"])
def test_weights_go_back_to_keras(runner, pair, name):
    back = pair("classifier", "classifier", torch_weights="port.pt")
    torch.save(ports.classifier().state_dict(), back.root / "port.pt")

    assert runner.convert(back, back.root / name).ok
    assert runner.check(replace(back, keras_weights=name)).ok


@pytest.mark.parametrize(
    ("keras", "settings"),
    [
        *((name, {}) for name in ("convnet", "with_lambda", "raw_code", "recurrent", "masked", "text", "residual.h5")),
        ("Attention", SEQUENCES),
        *(
            (name, {"inputs": TRAINING["inputs"], "targets": TRAINING["targets"]})
            for name in ("scheduled", "with_nadam")
        ),
    ],
)
def test_a_port_is_written_and_matches(runner, pair, keras, settings, tmp_path):
    old = replace(pair(keras, "", **settings), torch=None)
    report = runner.port(old, port_request(old, tmp_path / "port.py", force=False)).report

    assert report.ok, str(report)


def test_a_recording_needs_the_interpreter_no_more(runner, pair):
    live = pair("classifier", "classifier", **ADAM)
    runner.record(live, path := live.root / "classifier.parity")
    recorded = replace(live, recording=path, keras_python="gone/bin/python")

    assert runner.check(recorded).ok
    assert runner.check(replace(recorded, torch_optimizer="ports.py:faster_adam")).verdict == "mismatch"


@pytest.mark.parametrize(("file", "torch"), [("lambda.h5", "WithLambda"), ("saved_model", "classifier")])
def test_the_printed_line_loads_a_file_that_holds_code(runner, pair, file, torch):
    refused = pair(file, torch)
    (refused.root / "load.py").write_text(runner.check(refused).reason.splitlines()[1].strip())

    report = runner.check(replace(refused, keras="load.py:model"))
    assert report.ok, str(report)


def test_pairs_of_one_run_may_differ_in_interpreter_and_take_our_files(runner, pair):
    old = pair("residual.h5", "Residual", inputs="x.pt")
    torch.save(torch.randn(4, 5), old.root / "x.pt")
    (old.root / "x.csv").write_text("a;b;c;d;e\n0,5;1;2;3;4\n5;6,25;7;8;9\n")

    reports = runner.check_all([old, replace(old, keras_python=None), replace(old, inputs="x.csv")])
    assert [report.verdict for report in reports] == ["match"] * 3
