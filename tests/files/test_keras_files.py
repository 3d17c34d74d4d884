"""Keras's files, old and new, as people have them."""

import os
import queue
import sys

import h5py
import keras
import numpy as np
import pytest
import tf_keras

from parity.errors import CannotCheck
from parity.keras_side import files
from tests.files.keras_files import FORMATS, LIBRARIES, X, edited, load, net, saved, saved_net, settings

pytestmark = pytest.mark.filterwarnings("ignore:You are saving", "ignore:Skipping variable", "ignore:__array__")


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
        files.load_model(tmp_path / "net.json", compiled=False, weights_follow=False)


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
    path = saved_net(keras, tmp_path / name)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(CannotCheck, match="truncated"):
        load(path)
    with pytest.raises(CannotCheck, match="truncated"):
        files.load_weights(net(keras), path)


def failure(action, *arguments):
    """The message of an action that fails while an unrelated error is being handled, as in the worker's loop."""
    try:
        queue.SimpleQueue().get_nowait()
    except queue.Empty:
        with pytest.raises(CannotCheck) as raised:
            action(*arguments)
    return str(raised.value)


@LIBRARIES
@FORMATS
@pytest.mark.parametrize(("change", "cause"), [({"colour": "red"}, "colour"), ({"units": -5}, "`units`")])
def test_a_bad_setting_is_given_as_the_cause(tmp_path, library, name, change, cause):
    path = edited(saved_net(library, tmp_path / name), lambda config: settings(config, "Dense").update(change))

    message = failure(load, path)

    assert cause in message
    assert "kernel_initializer" not in message


@LIBRARIES
@pytest.mark.parametrize("name", ["a.keras", "a.h5"])
def test_weights_of_another_shape_are_given_as_the_cause(tmp_path, library, name):
    path = edited(saved_net(library, tmp_path / name), lambda config: settings(config, "Dense").update(units=7))
    assert "(3, 7)" in failure(load, path)

    other = saved(net(library, library.layers.Dense(2)), tmp_path / name)
    assert "(2, 7)" in failure(files.load_weights, net(library, library.layers.Dense(7)), other)


@LIBRARIES
def test_missing_weights_are_given_as_the_cause(tmp_path, library):
    path = saved_net(library, tmp_path / "a.h5")
    with h5py.File(path, "r+") as file:
        del file["model_weights"]
    assert "model_weights" in failure(load, path)


def test_a_missing_folder_is_given_as_the_cause_of_a_failed_save(tmp_path):
    assert "No such file" in failure(files.save, net(keras), tmp_path / "gone" / "a.keras")


def test_a_keras_2_file_says_that_it_needs_tf_keras(tmp_path, monkeypatch):
    path = saved_net(tf_keras, tmp_path / "a.h5")
    monkeypatch.setitem(sys.modules, "tf_keras", None)  # Python's own way to make an import fail
    assert "written by Keras 2 and needs tf_keras" in failure(load, path)


def test_files_that_are_not_a_model_say_what_they_are(tmp_path):
    (tmp_path / "exported").mkdir()
    (tmp_path / "exported" / "saved_model.pb").touch()
    (tmp_path / "other.json").write_text('{"hidden_size": 4}')
    np.savez(tmp_path / "x.npz", X)
    saved_net(keras, tmp_path / "a.weights.h5")

    for name, message in {
        "exported": "SavedModel.*model.save",
        "other.json": "does not describe a Keras model",
        "x.npz": "is an archive of NumPy arrays",
        "a.weights.h5": "holds no model.*--keras-weights",
    }.items():
        with pytest.raises(CannotCheck, match=message):
            load(tmp_path / name)
