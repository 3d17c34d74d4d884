"""Write, edit and load small Keras files."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tf_keras

from parity.keras_side import files

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
FORMATS = pytest.mark.parametrize("name", ["a.keras", "a.h5", "a.json"])
_SAVED = {}


def net(library, *extra):
    """`hard_sigmoid` has another slope in each version, so equal outputs show that the right one was used."""
    layers = library.layers
    body = [layers.Dense(5, activation="hard_sigmoid"), layers.BatchNormalization(), layers.Dense(2)]
    return library.Sequential([library.Input((3,)), *body, *extra])


def load(path, compiled=False):
    return files.load_model(path, compiled=compiled, weights_follow=path.suffix == ".json")


def saved(model, path, written_as=None):
    first = path.with_name(written_as or path.name)
    if first.suffix == ".json":
        first.write_text(model.to_json())
    else:
        (model.save_weights if "weights" in first.name else model.save)(str(first))
    return first.rename(path)


def saved_net(library, path):
    """Save a plain `net`. Building one takes longer than most tests, so each kind of file is made only once."""
    if (library, path.name) not in _SAVED:
        _SAVED[library, path.name] = saved(net(library), path).read_bytes()
    path.write_bytes(_SAVED[library, path.name])
    return path


def edited(path, edit):
    """Let `edit` change the configuration in a model's file."""

    def changed(text):
        edit(config := json.loads(text))
        return json.dumps(config)

    if path.suffix == ".json":
        path.write_text(changed(path.read_text()))
    elif path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = changed(file.attrs["model_config"])
    else:
        replace_member(path, "config.json", changed)
    return path


def replace_member(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for each, data in (members | {name: change(members[name])}).items():
            archive.writestr(each, data)


def settings(config, class_name):
    """The settings of a model's first layer of this class."""
    layers = config.get("config", config)["layers"]
    return next(layer["config"] for layer in layers if layer["class_name"] == class_name)
