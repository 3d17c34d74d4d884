"""Every case is written, matches, and passes Ruff. Between them the cases cover Keras's layers."""

import inspect
import runpy

import keras
import pytest

from tests.docs import pages
from tests.port import code_cases, keras_2_cases, layer_cases, operation_cases, training_cases
from tests.port.cases import assert_written
from tests.property.twin import Twin

CASES = {
    f"{module.__name__.rpartition('.')[2].removesuffix('_cases')}_{name}": build
    for module in (layer_cases, code_cases, keras_2_cases, operation_cases, training_cases)
    for name, build in module.CASES.items()
}
# The others add no layer, loss or optimizer to these. `test_command.py` writes "cnn".
TWINS = (
    "binary encoder feed_forward lstm mixer multiclass multilabel rbf recommender regression rosenblatt tabular".split()
)
LAYERS = {}  # by case, the classes in its model, so that none has to be built twice


def built(name):
    keras.utils.set_random_seed(0)
    made = CASES[name]()
    model, *data = made if isinstance(made, tuple) else [made]
    LAYERS[name] = set(map(type, model._flatten_layers()))
    return model, *data


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_written_and_matches(name, tmp_path):
    assert_written(tmp_path / "port.py", *built(name))


@pytest.mark.parametrize("name", TWINS)
def test_a_bundled_twin_is_written_and_trains_alike(name, tmp_path):
    keras.utils.set_random_seed(0)
    source = runpy.run_path(str(pages.ROOT / "models_keras" / f"{name}.py"))

    assert_written(tmp_path / "port.py", source["build"](), source["inputs"](), source["targets"]())


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        *((family, seed) for family in ("dense", "layers", "varied") for seed in (1, 2)),
        ("layers", 141),  # a bias's gradient is a long sum of nearly equal terms
    ],
)
def test_a_random_model_is_written_and_matches(family, seed, tmp_path):
    twin = Twin(family, seed)

    assert_written(tmp_path / "port.py", twin.keras_model, twin.inputs)


def test_every_stock_layer_is_in_a_case_or_is_named_as_unsupported():
    classes = {cls for cls in vars(keras.layers).values() if inspect.isclass(cls) and issubclass(cls, keras.Layer)}
    cases = [name for name in CASES if name.startswith("layer")]
    for name in set(cases) - LAYERS.keys():
        built(name)
    written = {keras.Layer, keras.layers.Wrapper}.union(*map(LAYERS.get, cases))
    rows = pages.rows("docs/port.md", "Not written", "Layers")
    named = {getattr(keras.layers, name) for _, names in rows for name in pages.code(names)}

    assert sorted(cls.__name__ for cls in classes - written - named) == []
    assert not written & named
