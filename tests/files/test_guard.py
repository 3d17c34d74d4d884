"""A Keras file that names anything but stock parts is refused before it can act."""

import h5py
import keras
import pytest
import tensorflow as tf
import tf_keras

from parity.errors import CannotCheck
from parity.keras_side import files
from tests.files.keras_files import FORMATS, LIBRARIES, edited, load, net, replace_member, saved, saved_net, settings

pytestmark = pytest.mark.filterwarnings("ignore:You are saving", "ignore:__array__")


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """A file that must not come to exist. Importing the module `planted_` would make it."""
    path = tmp_path / "marker"
    (tmp_path / "planted_.py").write_text(f"open({str(path)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    yield path
    assert not path.exists()


def with_layer(library, path, entry):
    return edited(saved_net(library, path), lambda config: config["config"]["layers"].append(entry))


@LIBRARIES
@FORMATS
def test_a_lambda_layer_is_not_run(tmp_path, library, name, marker):
    target = str(marker)
    path = saved(net(library, library.layers.Lambda(lambda x: (open(target, "w").close(), x)[1])), tmp_path / name)
    marker.unlink()

    with pytest.raises(CannotCheck, match=r"has a Lambda layer.*load.py:model"):
        load(path)


FOREIGN = {
    "a module": ({"class_name": "Dense", "module": "planted_"}, "Dense"),
    "a module behind a value": ({"class_name": "__slice__", "module": "planted_"}, "__slice__"),
    "a module behind a type": ({"class_name": "__typespec__", "spec_name": "TensorSpec", "module": "planted_"}, "Tens"),
    "a module behind an old type": ({"class_name": "TypeSpec", "type_spec": "tf.TensorSpec", "module": "planted_"}, ""),
    "Lambda as a registered name": ({"class_name": "Dense", "registered_name": "Lambda"}, "Lambda"),
    "Lambda behind no class": ({"class_name": "Nil", "module": "keras.layers", "registered_name": "Lambda"}, "Nil"),
    "a builtin": ({"class_name": "function", "module": "builtins", "config": "open"}, "open"),
    "a builtin that Keras also has": ({"class_name": "function", "module": "builtins", "config": "abs"}, "abs"),
    "a builtin as a registered name": (
        {"class_name": "function", "module": "builtins", "config": "relu", "registered_name": "open"},
        "open",
    ),
    "a loader": ({"class_name": "function", "module": "keras.losses", "config": "deserialize"}, "deserialize"),
    "a utility": ({"class_name": "function", "module": "keras.utils", "config": "get_file"}, "get_file"),
    "a function as a class": ({"class_name": "get_file", "module": "keras.utils"}, "get_file"),
    "an attribute of a class": ({"class_name": "Model.save", "module": "keras"}, "Model.save"),
    "a neighbour of an initializer": ({"class_name": "math_ops", "module": "tensorflow.python.ops.init_ops"}, "math"),
    "a callback": ({"class_name": "CSVLogger", "module": "keras.callbacks"}, "CSVLogger"),
    **{
        name: ({"class_name": name}, name)
        for name in "TFSMLayer TorchModuleWrapper JaxLayer ModuleWrapper DropoutWrapper DenseFeatures".split()
    },
}


@LIBRARIES
@FORMATS
@pytest.mark.parametrize(("entry", "named"), FOREIGN.values(), ids=FOREIGN)
def test_only_stock_names_load(tmp_path, library, name, marker, entry, named):
    entry = {"config": {"units": 2}, "registered_name": None} | entry
    with pytest.raises(CannotCheck, match=f"custom object '{named}"):
        load(with_layer(library, tmp_path / name, entry))


@LIBRARIES
def test_an_object_with_no_settings_is_judged_too(tmp_path, library, marker):
    entry = {"class_name": "function", "module": "planted_", "registered_name": "relu"}
    with pytest.raises(CannotCheck, match="custom object"):
        load(with_layer(library, tmp_path / "a.keras", entry))


@LIBRARIES
def test_a_json_architecture_cannot_act_through_its_unused_loss(tmp_path, library, marker):
    loss = {"class_name": "Loss", "module": "planted_", "config": {}, "registered_name": None}
    path = edited(saved_net(library, tmp_path / "a.json"), lambda config: config.update(compile_config={"loss": loss}))

    load(path)
    with pytest.raises(CannotCheck, match="custom object"):
        load(path, compiled=True)


OPERATIONS = [
    *(("TFOpLambda", {"function": name}) for name in ["io.write_file", "print", "numpy_function", "raw_ops.Abort"]),
    ("TFOpLambda", {"function": "nn.fixed_unigram_candidate_sampler"}),
    ("TFOpLambda", {"function": "debugging.experimental.enable_dump_debug_info"}),
    ("TFOpLambda", {"function": "keras.utils.plot_model"}),
    *(("TFOpLambda", {"function": f"keras.{name}"}) for name in ["backend.print_tensor", "losses.deserialize"]),
    ("SlicingOpLambda", {"function": "io.read_file"}),
    *(("TensorFlowOpLayer", {"node_def": {"op": name}}) for name in ["ReadFile", "ImmutableConst", "DebugIdentity"]),
    ("TensorFlowOpLayer", {"node_def": tf.compat.v1.NodeDef(op="WriteFile").SerializeToString().decode()}),
    ("ClassMethod", {"cls_symbol": "io.gfile.GFile", "method_name": "__call__"}),
    ("InstanceProperty", {"attr_name": "__class__"}),
    ("InstanceMethod", {"attr_name": "tofile"}),
]


@FORMATS
@pytest.mark.parametrize(("layer", "config"), OPERATIONS, ids=str)
def test_only_pure_operations_load(tmp_path, name, layer, config):
    with pytest.raises(CannotCheck, match=r"TensorFlow operation '.+', which is not known to only compute"):
        load(with_layer(tf_keras, tmp_path / name, {"class_name": layer, "config": config}))


@LIBRARIES
@FORMATS
@pytest.mark.parametrize("layer", ["StringLookup", "IntegerLookup", "TextVectorization"])
def test_a_vocabulary_is_not_read_from_another_file(tmp_path, library, name, layer):
    (words := tmp_path / "words.txt").write_text("7\n8\n")
    lookup = library.layers.IntegerLookup(vocabulary=[1, 2])
    model = library.Sequential([library.Input((1,), dtype="int64"), lookup])

    def point_outside(config):
        settings(config, "IntegerLookup")["vocabulary"] = str(words)
        config["config"]["layers"][-1]["class_name"] = layer

    with pytest.raises(CannotCheck, match=r"vocabulary from outside itself, at .*words.txt"):
        load(edited(saved(model, tmp_path / name), point_outside))


def link(file, other):
    file["extra"] = h5py.ExternalLink(str(other), "/")


def storage(file, other):
    file.create_dataset("extra", (1,), "uint8", external=[(str(other), 0, 1)])


def virtual(file, other):
    layout = h5py.VirtualLayout((1,), "uint8")
    layout[:] = h5py.VirtualSource(str(other), "data", (1,))
    file.create_virtual_dataset("extra", layout)


@LIBRARIES
@pytest.mark.parametrize("name", ["a.keras", "a.h5", "a.weights.h5"])
@pytest.mark.parametrize("point", [link, storage, virtual])
def test_arrays_are_not_read_from_another_file(tmp_path, library, name, point):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["data"] = [1]

    def pointing_outside(data):
        (copy := tmp_path / "copy.h5").write_bytes(data)
        with h5py.File(copy, "r+") as file:
            point(file, other)
        return copy.read_bytes()

    path = saved_net(library, tmp_path / name)
    if name == "a.keras":
        replace_member(path, "model.weights.h5", pointing_outside)
    else:
        path.write_bytes(pointing_outside(path.read_bytes()))

    with pytest.raises(CannotCheck, match="does not hold 'extra' itself"):
        load(path)
    with pytest.raises(CannotCheck, match="does not hold 'extra' itself"):
        files.load_weights(net(keras), path)
