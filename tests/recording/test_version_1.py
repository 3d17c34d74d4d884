import pytest
import torch

import parity
from models_keras import mlp
from parity.keras_side.live import LiveRecording
from parity.recording import file
from tests.recording import version_1
from tests.recording.held import Held, exactly

TRAINING = {"torch_loss": torch.nn.MSELoss(), "torch_optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1)}


def test_the_committed_file_still_passes_a_right_port_with_training():
    report = parity.check(version_1.PATH, version_1.torch_model(), **TRAINING)

    assert report.ok, report
    assert len(report.training.keras) > 1


def test_the_report_says_that_it_used_a_recording():
    report = parity.check(version_1.PATH, version_1.torch_model())

    assert report.to_dict()["recording"].endswith("version_1.parity")
    assert f"from the recording {report.recording}" in str(report)


def test_recording_replaces_no_saved_model_and_no_protected_file(tmp_path):
    model, saved, protected = version_1.keras_model(), tmp_path / "model.keras", tmp_path / "model.parity"
    model.save(saved)
    protected.write_bytes(version_1.PATH.read_bytes())
    protected.chmod(0o444)

    for path, cause in ((saved, "is not a recording"), (protected, "write-protected")):
        before = path.read_bytes()
        with pytest.raises(parity.CannotCheck, match=cause):
            parity.record(model, path)
        assert path.read_bytes() == before


def test_the_committed_file_still_fails_a_wrong_port():
    report = parity.check(version_1.PATH, version_1.torch_model(eps=1e-5))

    assert [(finding.rule, finding.keras_layer) for finding in report.findings] == [("norm-epsilon", "norm")]


def test_a_file_holds_exactly_what_the_live_model_gives(tmp_path):
    inputs, targets = version_1.data()
    first, second = tmp_path / "first.parity", tmp_path / "second.parity"
    live = Held(LiveRecording(version_1.keras_model(), inputs, targets=targets))

    file.write(live, first)
    parity.record(version_1.keras_model(), second, inputs, targets=targets)

    assert exactly(Held(file.read(first))) == exactly(live)
    assert exactly(Held(file.read(second))) == exactly(live)


def test_a_file_gives_the_same_report_as_the_live_model(tmp_path):
    inputs, targets = version_1.data()
    model, wrong, path = version_1.keras_model(), version_1.torch_model(eps=1e-5), tmp_path / "model.parity"
    parity.record(model, path, inputs, targets=targets)

    live = parity.check(model, wrong, inputs, targets=targets, **TRAINING)

    assert live.findings
    assert parity.check(path, wrong, **TRAINING) == live


def test_the_recording_of_mlp_is_small_enough_to_commit(tmp_path):
    parity.record(mlp.build(), tmp_path / "mlp.parity", mlp.inputs(), targets=mlp.targets())

    assert (tmp_path / "mlp.parity").stat().st_size < 2_000_000
