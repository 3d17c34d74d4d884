"""Keras's files, old and new, as people have them."""

import json
import os
import zipfile

import keras
import numpy as np
import pytest
import tf_keras

from parity.errors import CannotCheck
from parity.keras_side import files

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
pytestmark = pytest.mark.filterwarnings("ignore:You are saving", "ignore:Skipping variable", "ignore:__array__")


def net(library, *extra):
    """`hard_sigmoid` has another slope in each version, so equal outputs show that the right one was used."""
    layers = library.layers
    body = [layers.Dense(5, activation="hard_sigmoid"), layers.BatchNormalization(), layers.Dense(2)]
    return library.Sequential([library.Input((3,)), *body, *extra])


def load(path, compiled=False):
    return files.load_model(path, compiled=compiled, weights_follow=False)


def saved(model, path, written_as=None):
    first = path.with_name(written_as or path.name)
    (model.save_weights if "weights" in first.name else model.save)(str(first))
    return first.rename(path)


@LIBRARIES
@pytest.mark.parametrize(
    ("written_as", "name"), [("a.keras", "my model.keras"), ("a.h5", "a.h5"), ("a.h5", "a.keras"), ("a.keras", "a.zip")]
)
def test_a_saved_model_computes_what_it_did(tmp_path, library, written_as, name):
    model = net(library)
    np.testing.assert_array_equal(load(saved(model, tmp_path / name, written_as))(X), model(X))


@LIBRARIES
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_json_architecture_takes_its_weights_file(tmp_path, library, encoding):
    model = net(library)
    (tmp_path / "net.json").write_text(model.to_json(), encoding=encoding)
    weights = saved(model, tmp_path / ("net.weights.h5" if library is keras else "net_weights.h5"))

    loaded = files.load_model(tmp_path / "net.json", compiled=False, weights_follow=True)
    files.load_weights(loaded, weights)

    np.testing.assert_array_equal(loaded(X), model(X))
    with pytest.raises(CannotCheck, match="--keras-weights"):
        load(tmp_path / "net.json")


@pytest.mark.parametrize(
    ("library", "written_as", "name"),
    [
        (keras, "a.weights.h5", "a.weights.h5"),
        (keras, "a.weights.h5", "a.h5"),
        (keras, "a.keras", "a.keras"),
        (tf_keras, "a_weights.h5", "a.weights.h5"),
        (tf_keras, "a.weights.h5", "a.weights.h5"),
        (tf_keras, "a.h5", "a.keras"),
    ],
)
def test_weights_of_a_trained_model_load_into_code(tmp_path, library, written_as, name):
    model, fresh = net(library), net(keras)
    model.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
    model.train_on_batch(X, X[:, :2])

    files.load_weights(fresh, saved(model, tmp_path / name, written_as))

    np.testing.assert_equal(fresh.get_weights(), model.get_weights())


@pytest.mark.parametrize("name", ["a.weights.h5", "a.keras", "a.h5"])
def test_left_over_weights_are_refused(tmp_path, name):
    path = saved(net(keras, keras.layers.Dense(2)), tmp_path / name)
    with pytest.raises(CannotCheck, match=r"no place for: layers/dense_2/vars/0|Layer count mismatch"):
        files.load_weights(net(keras), path)


def test_weights_of_another_shape_are_refused(tmp_path):
    path = saved(net(keras, keras.layers.Dense(2)), tmp_path / "a.weights.h5")
    with pytest.raises(CannotCheck, match="does not fit the Keras model"):
        files.load_weights(net(keras, keras.layers.Dense(3)), path)


@LIBRARIES
@pytest.mark.parametrize("name", ["a.keras", "a.h5", "a.json"])
def test_a_lambda_layer_is_not_run(tmp_path, library, name, monkeypatch):
    model = net(library, library.layers.Lambda(lambda x: (__import__("os").environ.update(RAN="yes"), x)[1]))
    path = tmp_path / name
    path.write_text(model.to_json()) if name == "a.json" else saved(model, path)
    monkeypatch.setenv("RAN", "no")

    with pytest.raises(CannotCheck, match=r"has a Lambda layer.*file.py:function"):
        files.load_model(path, compiled=False, weights_follow=True)
    assert os.environ["RAN"] == "no"


def test_a_keras_2_file_cannot_have_a_module_imported(tmp_path, monkeypatch):
    (tmp_path / "planted_.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    with (
        zipfile.ZipFile(saved(net(tf_keras), tmp_path / "a.keras")) as old,
        zipfile.ZipFile(tmp_path / "b.keras", "w") as new,
    ):
        for name in old.namelist():
            edited = name == "config.json" and json.dumps(json.loads(old.read(name)) | {"module": "planted_"})
            new.writestr(name, edited or old.read(name))

    with pytest.raises(CannotCheck, match="custom object"):
        load(tmp_path / "b.keras")
    assert not (tmp_path / "ran").exists()


def test_keras_2_operators_load_but_file_operations_do_not(tmp_path):
    x = tf_keras.Input((3,))
    model = tf_keras.Model(x, (tf_keras.layers.Dense(3)(x) + x)[:, :2])
    np.testing.assert_array_equal(load(saved(model, tmp_path / "a.h5"))(X), model(X))

    (tmp_path / "a.json").write_text(model.to_json().replace('"__operators__.add"', '"io.read_file"'))
    with pytest.raises(CannotCheck, match=r"'io.read_file'"):
        files.load_model(tmp_path / "a.json", compiled=False, weights_follow=True)


@LIBRARIES
@pytest.mark.parametrize("name", ["a.keras", "a.h5"])
def test_a_custom_layer_is_named_with_what_to_do(tmp_path, library, name):
    class Doubler(library.layers.Layer):
        def call(self, x):
            return 2 * x

    with pytest.raises(CannotCheck, match=r"custom object 'Doubler'.*--keras-weights"):
        load(saved(net(library, Doubler()), tmp_path / name))


@pytest.mark.parametrize(("library", "name"), [(keras, "a.keras"), (tf_keras, "a.keras"), (tf_keras, "a.h5")])
def test_a_custom_loss_matters_only_for_training(tmp_path, library, name):
    def my_loss(y, p):
        return (y - p) ** 2

    model = net(library)
    model.compile("sgd", my_loss)
    path = saved(model, tmp_path / name)

    np.testing.assert_array_equal(load(path)(X), model(X))
    with pytest.raises(CannotCheck, match="custom object 'my_loss'"):
        load(path, compiled=True)


@LIBRARIES
@pytest.mark.parametrize("name", ["a.keras", "a.h5"])
def test_a_stock_loss_and_optimizer_come_back(tmp_path, library, name):
    if library is keras and name == "a.h5" and keras.__version__.startswith("3.15"):
        pytest.skip("Keras 3.15 cannot load the loss of its own .h5 files")
    model = net(library)
    model.compile(library.optimizers.RMSprop(0.25), "mse", metrics=["accuracy"])

    optimizer = load(saved(model, tmp_path / name), compiled=True).optimizer

    assert (type(optimizer).__name__, float(optimizer.learning_rate.numpy())) == ("RMSprop", 0.25)


@pytest.mark.parametrize("name", ["a.keras", "a.h5", "a.weights.h5"])
def test_a_truncated_file_says_so(tmp_path, name):
    path = saved(net(keras), tmp_path / name)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(CannotCheck, match="truncated"):
        load(path)
    with pytest.raises(CannotCheck, match="truncated"):
        files.load_weights(net(keras), path)


def test_files_that_are_not_a_model_say_what_they_are(tmp_path):
    (tmp_path / "exported").mkdir()
    (tmp_path / "exported" / "saved_model.pb").touch()
    (tmp_path / "other.json").write_text('{"hidden_size": 4}')
    np.savez(tmp_path / "x.npz", X)
    saved(net(keras), tmp_path / "a.weights.h5")

    for name, message in {
        "exported": "SavedModel.*model.save",
        "other.json": "does not describe a Keras model",
        "x.npz": "is an archive of NumPy arrays",
        "a.weights.h5": "holds no model.*--keras-weights",
    }.items():
        with pytest.raises(CannotCheck, match=message):
            load(tmp_path / name)
