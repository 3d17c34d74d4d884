"""Pairs checked through the worker process. The tests share one worker, because starting it takes seconds."""

import random
import runpy
from dataclasses import replace

import keras
import numpy as np
import psutil
import pytest
import safetensors.torch
import torch

from parity.pairs.pair import Pair
from parity.pairs.runner import Runner
from tests.pairs import project

X = np.random.default_rng(0).normal(size=(6, 50)).astype("float32")
TRAINING = {"inputs": "model.py:inputs", "targets": "model.py:targets", "torch_optimizer": "port.py:optimizer"}


@pytest.fixture(scope="module")
def runner():
    with Runner() as shared:
        yield shared


@pytest.fixture
def pair(tmp_path):
    root = tmp_path / "my project"
    root.mkdir()
    return Pair("net", project.write(root), keras="model.py:build", torch="port.py:Net")


def made(pair, spec):
    file, name = spec.split(":")
    return runpy.run_path(str(pair.root / file))[name]()


def test_each_pair_gets_its_own_verdict_and_one_failure_stops_none(runner, pair):
    reports = runner.check_all(
        [
            replace(pair, keras="model.py:legacy_too_late"),
            replace(pair, keras="model.py:raises"),
            replace(pair, keras="model.py:exits"),
            replace(pair, keras="model.py:asks"),
            replace(pair, keras="model.py:inputs"),
            replace(pair, keras="model.py:Subclassed"),
            replace(pair, inputs="model.py:targets"),
            replace(pair, torch="port.py:Exits"),
            replace(pair, torch="port.py:make_loss"),
            replace(pair, targets="model.py:targets"),
            replace(pair, torch="port.py:Wrong"),
            replace(pair, weights="torch"),
            pair,
        ]
    )

    causes = [
        "Set that variable in the shell",
        "raised ValueError: no such backbone (",
        "sys.exit(1)",
        "EOFError",
        "gave ndarray, not a Keras model",
        "not built",
        "(6, 3)",
        "exit",
        "gave function, not a torch.nn.Module",
        "needs --torch-loss and --torch-optimizer",
    ]
    assert [report.verdict for report in reports] == ["error"] * len(causes) + ["mismatch", "match", "match"]
    for cause, report in zip(causes, reports, strict=False):
        assert cause.lower() in report.reason.lower()


def test_the_same_seed_gives_the_same_report_and_recording_whatever_ran_before(runner, pair, tmp_path):
    pair = replace(pair, torch_loss="port.py:loss", **TRAINING)
    first, other, again = runner.check_all([pair, replace(pair, seed=1), pair])
    for name, seed in (("first", 0), ("other", 1), ("again", 0)):
        runner.record(replace(pair, seed=seed), tmp_path / f"{name}.parity")

    assert first.ok and first == again != other
    assert (tmp_path / "first.parity").read_bytes() == (tmp_path / "again.parity").read_bytes()
    assert (tmp_path / "first.parity").read_bytes() != (tmp_path / "other.parity").read_bytes()
    assert runner.check(replace(pair, recording=tmp_path / "first.parity")) == first


def test_global_settings_are_left_as_they_were(runner, pair):
    def settings():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    before = settings()
    assert runner.check(pair).ok
    assert runner.check(replace(pair, torch="port.py:Exits")).verdict == "error"
    assert settings() == before


@pytest.mark.parametrize("loss", ["port.py:make_loss", "torch.nn:MSELoss", "torch.nn.functional:mse_loss"])
def test_a_loss_may_be_a_factory_a_class_or_a_function(runner, pair, loss):
    report = runner.check(replace(pair, torch_loss=loss, **TRAINING))
    assert report.ok and report.training


def test_a_named_checkpoint_is_judged_and_not_overwritten(runner, pair):
    torch.save(made(pair, "port.py:Net").state_dict(), pair.root / "other.pt")
    report = runner.check(replace(pair, torch_weights="other.pt"))
    assert (report.weights, report.verdict) == ("own", "mismatch")


@pytest.mark.parametrize(("name", "load"), [("w.safetensors", safetensors.torch.load_file), ("w.pt", torch.load)])
def test_convert_to_torch_from_a_subclassed_models_weights_file(runner, pair, name, load):
    model, port = made(pair, "model.py:Subclassed"), made(pair, "port.py:Net")
    expected = model(X)
    model.save_weights(pair.root / "net.weights.h5")
    np.save(pair.root / "x.npy", X.astype("float64"))
    pair = replace(pair, keras="model.py:Subclassed", keras_weights="net.weights.h5", inputs="x.npy")

    assert runner.convert(pair, pair.root / name).ok

    port.load_state_dict(load(pair.root / name))
    np.testing.assert_allclose(port(torch.tensor(X)).detach(), expected, atol=1e-5)
    assert runner.check(replace(pair, torch_weights=name)).ok


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
@pytest.mark.parametrize("name", ["net.keras", "net.weights.h5"])
def test_convert_to_keras(runner, pair, name):
    port, path = made(pair, "port.py:Net"), pair.root / name
    torch.save(port.state_dict(), pair.root / "net.pt")

    assert runner.convert(replace(pair, torch_weights="net.pt"), path).ok

    model = keras.models.load_model(path) if name == "net.keras" else made(pair, "model.py:build")
    if name != "net.keras":
        model.load_weights(path)
    np.testing.assert_allclose(model(X), port(torch.tensor(X)).detach(), atol=1e-5)


def test_convert_writes_nothing_after_a_mismatch(runner, pair):
    (pair.root / "net.pt").write_text("precious")
    before = set(pair.root.iterdir())

    assert runner.convert(replace(pair, torch="port.py:Wrong"), pair.root / "net.pt").verdict == "mismatch"

    assert (pair.root / "net.pt").read_text() == "precious"
    assert set(pair.root.iterdir()) == before


def test_a_large_models_weights_are_sent_on_request_even_between_passes(runner, pair):
    with runner._remote(replace(pair, keras="model.py:large")) as recording:
        assert recording.opening.weights is None
        before, passes = recording.weight(0), recording.probes()
        next(passes)
        np.testing.assert_array_equal(recording.weight(0), before)
        assert before.shape == (4_100_000, 4) and before.any()


def test_a_dead_worker_fails_only_the_pair_that_killed_it(runner, pair):
    before, killed, after = runner.check_all([pair, replace(pair, keras="model.py:killed"), replace(pair, seed=1)])

    assert before.ok and after.ok
    assert "died of signal 9" in killed.reason


def test_ctrl_c_ends_the_worker(runner, pair):
    assert runner.check(pair).ok
    workers = [child for child in psutil.Process().children() if "parity.pairs.serve" in " ".join(child.cmdline())]

    with pytest.raises(KeyboardInterrupt):
        runner.check(replace(pair, torch="port.py:Interrupted"))

    assert workers and not any(worker.is_running() for worker in workers)
