"""Twins and `[tool.parity]` pairs are found without opening a model."""

from pathlib import Path

import pytest

from parity.errors import CannotCheck
from parity.project.discover import bundled, discover
from parity.project.pair import Pair
from parity.project.runner import Runner

LISTED = """\
[tool.parity.pairs.net]
keras = "saved model.keras"
torch = "port.py:Net"
torch-weights = "net.pt"
torch_logits = true
mapping = { dense = "body.0" }
ignore = ["norm-epsilon:bn"]
seed = 3
"""


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("raise SystemExit('a model was imported')")


def test_twins_come_in_order_and_helpers_are_left_out(tmp_path):
    touch(tmp_path, *(f"models_{side}/{name}.py" for side in ("keras", "torch") for name in ("b", "a", "_shared")))

    assert [(pair.name, pair.torch) for pair in discover(tmp_path)] == [
        ("a", "models_torch/a.py:build"),
        ("b", "models_torch/b.py:build"),
    ]
    assert [pair.name for pair in discover(tmp_path, ["b", "b"])] == ["b"]


def names(folder, *wanted):
    return [pair.name for pair in discover(folder, wanted)]


@pytest.mark.parametrize("wanted", [(), ("mlp",)])
def test_the_bundled_twins_never_stand_in_for_a_projects(tmp_path, wanted):
    with pytest.raises(CannotCheck, match="--bundled"):
        discover(tmp_path, wanted)
    assert "mlp" in [pair.name for pair in bundled(wanted)]


def test_the_project_is_the_nearest_folder_above_with_pairs_in_the_same_repository(tmp_path):
    touch(tmp_path, "models_torch/mlp.py", "inner/models_torch/mlp.py", "inner/src/a.py", "clone/.git/HEAD")
    (tmp_path / "inner/src/pyproject.toml").write_text("project.name = 'parity'")

    assert [pair.root for pair in discover(tmp_path / "inner/src")] == [tmp_path / "inner"]
    assert [pair.root for pair in discover(tmp_path / "models_torch", ["mlp"])] == [tmp_path]
    with pytest.raises(CannotCheck, match="no twins"):
        discover(tmp_path / "clone")


def test_nested_projects_count_but_copies_and_environments_do_not(tmp_path):
    folders = [".", "a/b", ".cache", "build/lib", "env/lib", "conda/pkgs", "node_modules/x"]
    touch(tmp_path, "env/pyvenv.cfg", "conda/conda-meta/history", "c/x", *(f"{f}/models_torch/net.py" for f in folders))
    (tmp_path / "c/pyproject.toml").write_text(LISTED)
    (tmp_path / "a/loop").symlink_to(tmp_path)

    assert names(tmp_path) == ["net", "a/b/net", "c/net"]
    assert names(tmp_path, "c/net") == ["c/net"]


def test_a_folder_with_no_pairs_is_searched_downwards_only_if_it_is_a_repository(tmp_path):
    touch(tmp_path, "vision/models_torch/net.py")
    with pytest.raises(CannotCheck, match="Run this in your project"):
        discover(tmp_path)

    touch(tmp_path, ".git/HEAD")
    assert names(tmp_path) == ["vision/net"]


@pytest.mark.parametrize("saved", [LISTED.encode(), LISTED.replace("\n", "\r\n").encode("utf-8-sig")])
def test_listed_pair_has_every_setting_however_the_file_was_saved(tmp_path, saved):
    (tmp_path / "pyproject.toml").write_bytes(saved)

    (pair,) = discover(tmp_path)

    assert pair == Pair(
        "net",
        tmp_path,
        keras="saved model.keras",
        torch="port.py:Net",
        torch_weights="net.pt",
        torch_logits=True,
        mapping=(("dense", "body.0"),),
        ignore=("norm-epsilon:bn",),
        seed=3,
    )
    assert pair.whose_weights == "own"


def test_settings_under_a_twins_name_are_added_to_it(tmp_path):
    touch(tmp_path, "models_torch/net.py")
    (tmp_path / "pyproject.toml").write_text('[tool.parity.pairs.net]\nrecording = "net.parity"')

    (pair,) = discover(tmp_path)

    assert (pair.twin, pair.torch, pair.recording) == (True, "models_torch/net.py:build", tmp_path / "net.parity")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tool.parity.pairs.net]\ninput = "x.npy"', "unknown setting 'input'. Did you mean 'inputs'?"),
        ("[tool.parity.pair.net]", "unknown setting 'pair'. Did you mean 'pairs'?"),
        ('[tool.parity]\nkeras = "a.keras"', r"its own table, \[tool.parity.pairs.NAME\]"),
        ('[[tool.parity.pairs]]\nname = "net"', r"Write each pair as \[tool.parity.pairs.NAME\]"),
        ('[tool.parity.pairs.net]\nignore = "norm-epsilon"', "ignore must be a list"),
        ('[tool.parity.pairs.net]\nweights = "net.pt"', 'weights must be "keras", "torch" or "own"'),
        ("[tool.parity.pairs.net]\nseed = true", "seed must be a whole number"),
        ("[tool.parity.pairs.net]\ntorch-logits = true\ntorch_logits = false", "sets torch_logits twice"),
        ('[tool.parity.pairs."vision/net"]', "needs a name with no slash"),
        ("[tool.parity.pairs.net", "pyproject.toml cannot be read"),
    ],
)
def test_wrong_settings_say_what_is_right(tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(CannotCheck, match=message):
        discover(tmp_path)


def test_an_unknown_name_suggests_the_right_one():
    with pytest.raises(CannotCheck, match="Did you mean 'mlp'"):
        bundled(["mpl"])


@pytest.mark.parametrize(("present", "absent"), [("keras", "torch"), ("torch", "keras")])
def test_half_a_twin_is_an_error(tmp_path, present, absent):
    touch(tmp_path, f"models_{present}/net.py")
    with Runner() as runner:
        report = runner.check(*discover(tmp_path))

    assert report.verdict == "error"
    assert f"models_{absent}/net.py is missing" in report.reason


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keras": "modle.py:build"}, "modle.py does not exist. Did you mean 'model.py'?"),
        ({"keras": "model.py"}, "Say which name"),
        ({"torch": "old.parity"}, "is not code"),
        ({"inputs": "data.npy"}, "data.npy does not exist"),
        ({"recording": Path("absent.parity")}, "pytest --parity-update"),
        ({"keras": "old.parity", "inputs": "model.py:x"}, "holds its own"),
        ({"keras": "old.parity", "weights": "torch"}, "cannot take PyTorch's weights"),
    ],
)
def test_mistakes_that_need_no_model_are_found_without_one(tmp_path, settings, message):
    touch(tmp_path, "model.py", "old.parity")
    with Runner() as runner:
        report = runner.check(Pair("net", tmp_path, **{"keras": "model.py:a", "torch": "model.py:b"} | settings))

    assert message in report.reason


@pytest.mark.parametrize("difference", ['keras = "b.keras"', 'keras = "a.keras"\nseed = 1'])
def test_pairs_share_a_recording_only_if_they_would_write_the_same_one(tmp_path, difference):
    def listed(*keras_sides):
        tables = (f'[tool.parity.pairs.p{i}]\nrecording = "r.parity"\n{side}\n' for i, side in enumerate(keras_sides))
        (tmp_path / "pyproject.toml").write_text("".join(tables))
        return names(tmp_path)

    assert listed('keras = "a.keras"', 'keras = "a.keras"', "") == ["p0", "p1", "p2"]
    with pytest.raises(CannotCheck, match="Give each its own"):
        listed('keras = "a.keras"', difference)
