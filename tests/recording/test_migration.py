"""Committed recordings keep opening, and give the verdicts that they gave when they were written."""

import json

import pytest
from safetensors import safe_open

from parity.program.vocabulary import kernel_kind
from parity.recording import file
from tests.engine.building import found, noted
from tests.recording import fixtures
from tests.recording.held import Held, exactly

FINDINGS = {
    "version_1_raw": ("constant-factor", "gate"),
    "version_1_attention": ("attention-heads", "attention"),
    "version_1_masked": ("mask", "gru"),
    "version_1_dropout": ("dropout-rate", "drop"),
    "version_2": ("constant-factor", "gate"),
    "version_3": ("norm-epsilon", "norm"),
}
IN_FORMAT_1 = ["version_1", *(name for name in FINDINGS if name.startswith("version_1"))]


@pytest.mark.parametrize("name", FINDINGS)
def test_a_right_port_passes_and_a_wrong_one_gets_its_finding(name):
    right = fixtures.check(name, wrong=False)
    assert right.ok
    assert ("old-recording" in noted(right)) == (name in IN_FORMAT_1)
    assert found(fixtures.check(name, wrong=True)) == [FINDINGS[name]]


@pytest.mark.parametrize("name", IN_FORMAT_1)
def test_the_steps_are_those_that_the_file_stored(name):
    with safe_open(fixtures.path_of(name), "numpy") as opened:
        tree = json.loads(opened.metadata()["parity"])
    held = Held(file.read(fixtures.path_of(name)))
    stored = [*tree["probes"], *tree["runs"], *([tree["training"]["forward"]] if held.trained else [])]
    passes = [*held.probe_passes, *held.run_passes, *([held.trained.forward] if held.trained else [])]

    assert (tree["version"], held.outline.format) == (1, 1)
    assert list(dict.fromkeys(one.kind for one in passes))[:4] == ["middle", "small", "far", "data"]
    for old, new in zip(stored, passes, strict=True):
        for before, step in zip(old["steps"], new.parts, strict=True):
            settings = before.pop("settings")
            if step.kind == "Embedding":
                settings["input_dim"] = settings.pop("rows")
            assert {key: getattr(step, key) for key in before} == before
            assert step.settings.keys() == settings.keys()
            assert set(step.settings.get("ops", ())) == set(map(kernel_kind, settings.get("ops", ())))
            assert all(step.settings[key] == settings[key] for key in settings.keys() - {"op", "ops"})


def test_a_migrated_recording_still_says_so_when_it_is_written_again(tmp_path):
    old = file.read(fixtures.path_of("version_1_dropout"))

    file.write(old, tmp_path / "again.parity")

    assert exactly(Held(file.read(tmp_path / "again.parity"))) == exactly(Held(old))


def test_a_file_in_format_2_has_the_constants_and_the_source_of_raw_code():
    recording = file.read(fixtures.path_of("version_2"))
    nodes = next(recording.probes()).program.all_nodes()

    assert recording.outline.format == 2
    assert ("multiply", 2, "fixtures.py") in [(n.kind, n.args[0], n.span.file) for n in nodes if n.span]
