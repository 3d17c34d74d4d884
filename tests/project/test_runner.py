"""Pairs checked through the worker process. The tests share one worker, because starting it takes seconds."""

import os
import random
import runpy
import shutil
import warnings
from dataclasses import replace
from hashlib import sha256

import keras
import numpy as np
import psutil
import pytest
import safetensors.torch
import torch

from parity.command.arguments import parser
from parity.command.selection import select
from parity.errors import CannotCheck
from parity.project.pair import Pair
from parity.project.runner import Runner
from tests.project import project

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


def running_workers():
    return {child for child in psutil.Process().children() if "parity.project.serve" in " ".join(child.cmdline())}


def test_each_pair_gets_its_own_verdict_and_one_failure_stops_none(runner, pair):
    reports = runner.check_all(
        [
            replace(pair, keras="model.py:legacy_too_late"),
            replace(pair, keras="tensorflow.python.keras.models:Sequential"),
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
        "a stale private copy",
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


def test_a_models_error_is_not_chained_to_one_of_the_workers_own(runner, pair):
    (pair.root / "model.py").write_text(project.KERAS + "assert sys.exc_info()[1] is None")

    assert runner.check(pair).ok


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


@pytest.mark.parametrize(("name", "flag"), [("net.pt", "--keras-weights"), ("net.keras", "--torch-weights")])
def test_weights_that_change_with_the_seed_replace_a_file_only_by_force(runner, pair, name, flag):
    path = pair.root / name
    path.write_text("trained")

    refused = runner.convert(pair, path)

    assert flag in refused.reason and "--force" in refused.reason
    assert path.read_text() == "trained"
    assert runner.convert(pair, path, force=True).ok
    assert path.read_bytes() != b"trained"


def test_a_recording_of_fresh_weights_replaces_a_file_only_by_force(runner, pair):
    path, recorded = pair.root / "net.pt", replace(pair, keras="net.parity")
    path.write_text("trained")
    runner.record(pair, pair.root / "net.parity")

    assert "--force" in runner.convert(recorded, path).reason
    assert path.read_text() == "trained"
    assert runner.convert(recorded, path, force=True).ok

    made(pair, "model.py:build").save_weights(pair.root / "w.weights.h5")
    runner.record(replace(pair, keras_weights="w.weights.h5"), pair.root / "net.parity")
    assert runner.convert(recorded, path).ok


@pytest.mark.parametrize("name", ["net.pt", "net.keras"])
def test_code_that_loads_its_own_weights_needs_no_force(runner, pair, name):
    made(pair, "model.py:build").save_weights(pair.root / "w.weights.h5")
    torch.save(made(pair, "port.py:Net").state_dict(), pair.root / "w.pt")
    (pair.root / "model.py").write_text(project.KERAS + "model = build()\nmodel.load_weights('w.weights.h5')")
    (pair.root / "port.py").write_text(project.TORCH + "net = Net()\nnet.load_state_dict(torch.load('w.pt'))")
    (pair.root / name).write_text("old")

    assert runner.convert(replace(pair, keras="model.py:model", torch="port.py:net"), pair.root / name).ok


def test_convert_takes_the_keras_model_while_there_is_one_and_then_the_recording(runner, pair):
    pair = replace(pair, keras="net.keras", recording=pair.root / "net.parity")
    old, new = (made(pair, "model.py:build") for _ in range(2))
    old.save(pair.root / "net.keras")
    runner.record(pair, pair.recording)
    new.save(pair.root / "net.keras")

    def converted():
        assert runner.convert(pair, pair.root / "net.pt").ok
        return torch.load(pair.root / "net.pt")["hidden.weight"].T

    np.testing.assert_array_equal(converted(), new.get_weights()[0])
    (pair.root / "net.keras").unlink()
    np.testing.assert_array_equal(converted(), old.get_weights()[0])


def test_a_recording_is_stale_exactly_when_the_files_that_made_it_differ(runner, pair, tmp_path):
    (pair.root / "zoo").mkdir()
    (pair.root / "model.py").rename(pair.root / "zoo/model.py")
    np.save(pair.root / "x.npy", X)
    pair = replace(pair, keras="zoo.model:build", inputs="x.npy")
    runner.record(pair, pair.root / "net.parity")
    root = shutil.copytree(pair.root, tmp_path / "another checkout")
    pair, code, data = replace(pair, root=root, recording=root / "net.parity"), root / "zoo/model.py", root / "x.npy"

    def reason(**settings):
        return runner.check(replace(pair, **settings)).reason

    code.write_text(project.KERAS, newline="\r\n")
    data.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256(data.read_bytes()).hexdigest()}\n")
    assert reason() is None
    assert "`keras` was model:build and is now model:large" in reason(keras="zoo.model:large")
    assert "`inputs` was x.npy and is now not set" in reason(inputs=None)
    assert "`keras_weights` was not set" in reason(keras_weights="w.h5")
    np.save(data, X + 1)
    assert "the file of `inputs` (x.npy) has changed" in reason()
    data.unlink()
    code.write_text("raise SystemExit('it was imported')")
    assert "the file of `keras` (model:build) has changed" in reason()
    code.unlink()
    assert reason() is None


def test_a_recording_replaces_no_other_kind_of_file(runner, pair):
    (path := pair.root / "saved.keras").write_text("precious")

    with pytest.raises(CannotCheck, match="is not a recording"):
        runner.record(pair, path)

    assert path.read_text() == "precious"


def test_a_write_protected_file_is_not_replaced(runner, pair):
    for name in ("net.pt", "net.parity"):
        (pair.root / name).touch(0o444)

    assert "write-protected" in runner.convert(pair, pair.root / "net.pt", force=True).reason
    with pytest.raises(CannotCheck, match="write-protected"):
        runner.record(pair, pair.root / "net.parity")


def test_one_pairs_keras_settings_do_not_reach_the_next(runner, pair):
    (pair.root / "meddling.py").write_text(project.KERAS + project.KERAS_MEDDLING)
    (pair.root / "wary.py").write_text(project.KERAS + project.KERAS_DEFAULTS)
    wary = replace(pair, keras="wary.py:build")

    before, meddling, after = runner.check_all(
        [wary, replace(pair, keras="meddling.py:build"), replace(wary, name="b")]
    )

    assert "eager execution off" in meddling.reason
    assert before.ok and after == replace(before, name="b")


def test_pairs_that_change_only_what_can_be_put_back_share_one_worker(runner, pair):
    (pair.root / "legacy.py").write_text(f"{project.KERAS}\nimport tf_keras\nos.environ['UNITS'] = '7'; os.chdir('..')")
    (pair.root / "wary.py").write_text(project.KERAS + project.KERAS_DEFAULTS)
    wary = replace(pair, keras="wary.py:build")
    before, workers = runner.check(wary), running_workers()

    legacy, after = runner.check_all(
        [replace(pair, keras="legacy.py:build", torch_loss="port.py:loss", **TRAINING), wary]
    )

    assert legacy.ok and before.ok and after == before
    assert running_workers() == workers


def test_the_bundled_twins_run_on_request(runner):
    (twin,) = select(parser().parse_args(["check", "--bundled", "xor"]))

    assert runner.check(twin).ok


def test_one_pairs_pytorch_settings_are_put_back(runner, pair):
    def settings():
        return (
            (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
            (torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()),
            (
                torch.backends.mkldnn.enabled,
                torch.backends.mha.get_fastpath_enabled(),
                torch.is_autocast_enabled("cpu"),
            ),
            (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, torch.backends.fp32_precision),
            (torch.backends.opt_einsum.enabled, torch.__future__.get_swap_module_params_on_conversion()),
            range in torch.serialization.get_safe_globals(),
            (os.getcwd(), dict(os.environ), list(warnings.filters), np.geterr()),
        )

    (pair.root / "meddling.py").write_text(project.TORCH + project.TORCH_MEDDLING)
    report, before = runner.check(pair), settings()

    runner.check(replace(pair, torch="meddling.py:Net"))

    assert settings() == before
    assert runner.check(pair) == report


def test_a_shared_file_makes_its_settings_for_every_pair_that_imports_it(runner, pair):
    (pair.root / "shared_.py").write_text("import os\nos.environ['SHARED'] = 'set'")
    for name, text in (("model.py", project.KERAS), ("port.py", project.TORCH)):
        (pair.root / name).write_text(f"{text}\nimport shared_\nassert os.environ['SHARED']")

    assert [report.verdict for report in runner.check_all([pair, replace(pair, seed=1)])] == ["match", "match"]


def test_a_large_models_weights_are_sent_on_request_even_between_passes(runner, pair):
    with runner._workers.recording(replace(pair, keras="model.py:large")) as recording:
        assert recording.loaded.weights is None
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
    workers = running_workers()

    with pytest.raises(KeyboardInterrupt):
        runner.check(replace(pair, torch="port.py:Interrupted"))

    assert workers and not any(worker.is_running() for worker in workers)
