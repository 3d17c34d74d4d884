"""Every case is written, matches, and passes Ruff. Between them the cases cover Keras's layers."""

import inspect
import runpy
import subprocess
import sys

import keras
import pytest

import parity
from tests.docs import pages
from tests.port import code_cases, keras_2_cases, layer_cases, operation_cases, training_cases
from tests.property.twin import Twin

CASES = {
    f"{module.__name__.rpartition('.')[2].removesuffix('_cases')}_{name}": build
    for module in (layer_cases, code_cases, keras_2_cases, operation_cases, training_cases)
    for name, build in module.CASES.items()
}
TWINS = sorted((pages.ROOT / "models_keras").glob("*.py"))


def built(name):
    keras.utils.set_random_seed(0)
    made = CASES[name]()
    return (*(made if isinstance(made, tuple) else [made]), None, None)[:3]


def assert_written(path, model, inputs, targets=None):
    report = parity.port(model, path, inputs, targets=targets)

    assert report.ok, f"{report}\n{path.read_text()}"
    assert (report.training is None) == (targets is None)
    for command in (["check"], ["format", "--check"]):
        ruff = subprocess.run([sys.executable, "-m", "ruff", *command, "--isolated", "-n", path], capture_output=True)
        assert ruff.returncode == 0, ruff.stdout.decode()


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_written_and_matches(name, tmp_path):
    assert_written(tmp_path / "port.py", *built(name))


@pytest.mark.parametrize("file", TWINS, ids=lambda file: file.stem)
def test_a_bundled_twin_is_written_and_trains_alike(file, tmp_path):
    keras.utils.set_random_seed(0)
    source = runpy.run_path(str(file))

    assert_written(tmp_path / "port.py", source["build"](), source["inputs"](), source["targets"]())


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        *((family, seed) for family in ("dense", "layers", "varied") for seed in range(1, 5)),
        ("layers", 141),  # a bias's gradient is a long sum of nearly equal terms
    ],
)
def test_a_random_model_is_written_and_matches(family, seed, tmp_path):
    twin = Twin(family, seed)

    assert_written(tmp_path / "port.py", twin.keras_model, twin.inputs)


def test_every_stock_layer_is_in_a_case_or_is_named_as_unsupported():
    classes = {cls for cls in vars(keras.layers).values() if inspect.isclass(cls) and issubclass(cls, keras.Layer)}
    models = [built(name)[0] for name in CASES if name.startswith(("layer", "code"))]
    written = {type(layer) for model in models for layer in model._flatten_layers()} | {
        keras.Layer,
        keras.layers.Wrapper,
    }
    rows = pages.rows("docs/port.md", "Not written", "Layers")
    named = {getattr(keras.layers, name) for _, names in rows for name in pages.code(names)}

    assert sorted(cls.__name__ for cls in classes - written - named) == []
    assert not written & named
