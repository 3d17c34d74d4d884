"""Keras's weights where they are not one plain file: checkpoints, shards, folders, and files from Windows."""

import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from parity.errors import CannotCheck
from parity.keras_side import files
from parity.project.pair import Pair
from parity.project.sources import require_fresh, sources_of
from parity.project.specs import locate_file
from tests.files.keras_files import LIBRARIES, X, load, net, replace_member, saved

pytestmark = pytest.mark.filterwarnings("ignore:You are saving", "ignore:Skipping variable", "ignore:__array__")


def randomised(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(0.1, 1, weight.shape) for weight in model.get_weights()])
    return model


def varied(library, in_a_list):
    """It has equal shapes in many places, so a weight that went astray would still fit."""
    layers = library.layers

    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = layers.Dense(4), layers.Dense(4)
            self.parts = [layers.Dense(4)] * in_a_list
            self.gain = self.add_weight(name="gain", shape=())

        def call(self, x):
            return self.second(self.first(self.parts[0](x) if in_a_list else x)) * self.gain

    ids = library.Input((3,), dtype="int32")
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(layers.Embedding(9, 4)(ids))
    x = layers.MultiHeadAttention(2, 2)(layers.Dense(4)(x), layers.Dropout(0.1)(layers.Dense(4)(x)))
    inner = library.Sequential([library.Input((3, 4)), layers.BatchNormalization(), layers.Normalization()])
    return library.Model(ids, Block()(inner(x)))


@pytest.mark.parametrize(("writer", "reader"), [(tf_keras, tf_keras), (tf_keras, keras), (keras, keras)])
def test_a_checkpoint_fills_every_weight(tmp_path, writer, reader):
    in_a_list = writer is tf_keras  # Keras 3 leaves the layers in a list out of its checkpoints
    model, fresh, ids = randomised(varied(writer, in_a_list)), varied(reader, in_a_list), np.array([[1, 5, 8]])
    for layer in model._flatten_layers():
        getattr(layer, "finalize_state", lambda: None)()
    tf.train.Checkpoint(net=model, step=tf.Variable(3)).write(str(tmp_path / "ckpt-3"))

    files.load_weights(fresh, locate_file("ckpt-3", tmp_path))

    np.testing.assert_allclose(fresh(ids), model(ids), rtol=1e-5)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("trained"), net(tf_keras)
    model.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
    model.train_on_batch(X, X[:, :2])
    model.save_weights(str(folder / "cp.ckpt"))
    model.save(str(folder / "exported"))
    return folder, model


@LIBRARIES
@pytest.mark.parametrize("spec", ["cp.ckpt", "cp.ckpt.index", "exported", r"exported\variables\variables"])
def test_a_checkpoint_is_named_in_any_way(trained, library, spec):
    (folder, model), fresh = trained, net(library)
    files.load_weights(fresh, locate_file(spec, folder))
    np.testing.assert_equal(fresh.get_weights(), model.get_weights())


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    index = tmp_path / "cp.index"
    net(tf_keras, tf_keras.layers.Dense(2)).save_weights(str(tmp_path / "cp"))

    for extra, message in {
        (): "no place for: layer_with_weights-3/bias",
        (2, 2): "no value for",
        (7,): "shapes",
    }.items():
        with pytest.raises(CannotCheck, match=message):
            files.load_weights(net(keras, *map(keras.layers.Dense, extra)), index)
    with pytest.raises(CannotCheck, match="holds no model"):
        load(index)
    os.truncate(data := tmp_path / "cp.data-00000-of-00001", 20)
    with pytest.raises(CannotCheck, match="truncated or damaged"):
        files.load_weights(net(keras), index)
    data.unlink()
    with pytest.raises(CannotCheck, match=r"needs its \.data files"):
        files.load_weights(net(keras), index)


def test_a_checkpoint_of_two_models_is_not_guessed_at(tmp_path):
    tf.train.Checkpoint(a=net(keras), b=net(keras)).write(str(tmp_path / "two"))
    with pytest.raises(CannotCheck, match="under a, b"):
        files.load_weights(net(keras), tmp_path / "two.index")

    tf.train.Checkpoint(model=net(keras), ema=net(keras)).write(str(tmp_path / "two"))
    with pytest.warns(UserWarning, match="those under ema are not"):
        files.load_weights(net(keras), tmp_path / "two.index")


def sharded(model, folder):
    model.save_weights(folder / "a.weights.json", max_shard_size=70 / 2**30)
    return folder / "a.weights.json"


def test_shards_are_one_file_of_weights(tmp_path):
    model, fresh = randomised(net(keras)), net(keras)
    index = sharded(model, tmp_path)

    files.load_weights(fresh, index)

    np.testing.assert_equal(fresh.get_weights(), model.get_weights())
    with pytest.raises(CannotCheck, match="no place for"):
        files.load_weights(keras.Sequential([keras.Input((3,)), keras.layers.Dense(5)]), index)
    (tmp_path / "a_00001.weights.h5").unlink()
    with pytest.raises(CannotCheck, match="not beside it: a_00001"):
        files.load_weights(fresh, index)
    index.write_text(json.dumps({"weight_map": {"/vars": "../other.weights.h5"}}))
    with pytest.raises(CannotCheck, match="beside itself"):
        files.load_weights(fresh, index)


def unzipped(model, folder):
    with zipfile.ZipFile(saved(model, folder.with_name("zipped.keras"))) as archive:
        archive.extractall(folder)
    return folder


@LIBRARIES
def test_an_unzipped_model_loads_with_its_vocabulary(tmp_path, library):
    words, texts = library.layers.StringLookup(), tf.constant([["b"], ["a"]])
    words.adapt(["a", "b", "b"])
    model = library.Sequential([library.Input((1,), dtype="string"), words, library.layers.Embedding(3, 2)])
    folder = unzipped(model, tmp_path / "a.keras")

    np.testing.assert_array_equal(load(folder)(texts), model(texts))

    (vocabulary,) = folder.rglob("vocabulary.txt")
    vocabulary.symlink_to(vocabulary.rename(tmp_path / "elsewhere.txt"))
    with pytest.raises(CannotCheck, match="is a link"):
        load(folder)


@LIBRARIES
@pytest.mark.parametrize("name", ["a.keras", "a.weights.h5"])
@pytest.mark.parametrize("layers", ["layers", "_layer_checkpoint_dependencies"], ids=["2.15", "2.13"])
def test_paths_with_backslashes_load(tmp_path, library, name, layers):
    def as_on_windows(data):
        (copy := tmp_path / "copy.h5").write_bytes(data)
        with h5py.File(copy, "r+") as file:
            for layer in list(file["layers"]):
                file.move(f"layers/{layer}", f"{layers}\\{layer}")
            del file["layers"]
        return copy.read_bytes()

    model, fresh = randomised(net(library)), net(library)
    path = saved(model, tmp_path / name)
    if name == "a.keras":
        replace_member(path, "model.weights.h5", as_on_windows)
        np.testing.assert_array_equal(load(path)(X), model(X))
    else:
        path.write_bytes(as_on_windows(path.read_bytes()))

    files.load_weights(fresh, path)
    np.testing.assert_equal(fresh.get_weights(), model.get_weights())


def from_printed_line(path):
    with pytest.raises(CannotCheck, match=r"--keras load\.py:model") as refusal:
        load(path)
    line, variables = str(refusal.value).splitlines()[1].strip(), {}
    with ThreadPoolExecutor() as pool:  # the line for JSON turns the safe mode off for its thread
        pool.submit(exec, line, variables).result()
    return variables["model"]


@LIBRARIES
@pytest.mark.parametrize("name", ["a.keras", "a b.h5", "a.json"])
@pytest.mark.filterwarnings("ignore:unclosed file", "ignore:The object being serialized")
def test_the_line_for_a_lambda_loads_it(tmp_path, library, name):
    model = library.Sequential([library.Input((3,)), library.layers.Lambda(lambda x: 2 * x)])
    np.testing.assert_array_equal(from_printed_line(saved(model, tmp_path / name))(X), 2 * X)


def test_the_line_for_a_keras_2_saved_model_loads_it(trained):
    folder, model = trained
    np.testing.assert_array_equal(from_printed_line(folder / "exported")(X), model(X))


@pytest.mark.parametrize(
    ("spec", "save"),
    [
        ("a.weights.json", sharded),
        ("a.keras", lambda model, folder: unzipped(model, folder / "a.keras")),
        ("cp", lambda model, folder: tf.train.Checkpoint(model).write(str(folder / "cp"))),
    ],
)
def test_a_recording_is_out_of_date_when_any_part_changes(tmp_path, spec, save):
    pair, model = Pair("a", tmp_path, "m.py:build", keras_weights=spec, recording=tmp_path / "a.parity"), net(keras)
    save(model, tmp_path)
    recorded = sources_of(pair)

    require_fresh(pair, recorded)
    require_fresh(Pair(**vars(pair) | {"root": tmp_path / "emptied"}), recorded)
    save(randomised(model), tmp_path)
    with pytest.raises(CannotCheck, match="out of date"):
        require_fresh(pair, recorded)
