"""The guard lets every ordinary Keras file through."""

import importlib
import inspect
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from parity.errors import CannotCheck
from parity.keras_side.guard import require_stock
from tests.files.keras_files import FORMATS, LIBRARIES, X, load, net, saved

pytestmark = pytest.mark.filterwarnings("ignore:You are saving", "ignore:Skipping variable", "ignore:__array__")

NAMESPACES = "activations constraints initializers layers losses metrics optimizers optimizers.schedules regularizers"
REFUSED = {
    keras: {"Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"},
    tf_keras: {"Lambda", "DenseFeatures", "InputSpec"},
}


def is_refused(entry, library):
    try:
        require_stock(entry, library, Path("a.keras"))
    except CannotCheck:
        return True
    return False


@LIBRARIES
def test_every_public_part_is_stock_unless_it_holds_code_or_a_path(library):
    refused = set()
    for namespace in NAMESPACES.split():
        for name, item in vars(importlib.import_module(f"{library.__name__}.{namespace}")).items():
            if inspect.isclass(item) and hasattr(item, "from_config"):
                entries = [{"class_name": name, "config": {}}, {"class_name": name, "module": f"keras.{namespace}"}]
            elif inspect.isfunction(item) and namespace in ("activations", "losses", "metrics"):
                entries = json.loads(json.dumps(library.saving.serialize_keras_object(item)))
            else:
                continue
            if is_refused(entries, library):
                refused.add(name)

    assert refused - {"get", "serialize", "deserialize"} == REFUSED[library]


def assert_comes_back(model, path, x=X):
    loaded = load(saved(model, path))
    if path.suffix == ".json":
        loaded.set_weights(model.get_weights())
    np.testing.assert_array_equal(loaded(x), model(x))


@LIBRARIES
@FORMATS
def test_layers_with_parts_inside_them_load(tmp_path, library, name):
    layers = library.layers
    dense = layers.Dense(
        4,
        activation=layers.LeakyReLU(0.1),
        kernel_initializer=library.initializers.HeNormal(1),
        kernel_regularizer=library.regularizers.L1L2(0.1, 0.2),
        kernel_constraint=library.constraints.MaxNorm(),
    )
    x = library.Input((3,))
    y = layers.RepeatVector(2)(net(library, layers.Activation(library.activations.gelu), dense)(x))
    y = layers.Bidirectional(layers.GRU(2, return_sequences=True))(y)
    y = layers.TimeDistributed(layers.Dense(2, dtype="mixed_float16"))(layers.MultiHeadAttention(2, 2)(y, y))
    y = layers.RNN([layers.LSTMCell(2), layers.SimpleRNNCell(3)])(y)
    y = layers.Normalization(mean=np.ones(3), variance=np.ones(3))(y)

    assert_comes_back(library.Model(x, y), tmp_path / name)


@pytest.mark.parametrize("name", ["a.keras", "a.json"])
def test_keras_3_operations_load(tmp_path, name):
    x = keras.Input((3,))
    y = keras.activations.relu(keras.ops.sin(x) + x * np.arange(3, dtype="float32"))[..., :2]
    y = keras.layers.Dense(2, kernel_initializer=keras.initializers.HeNormal(keras.random.SeedGenerator(1)))(y)
    assert_comes_back(keras.Model(x, keras.ops.softmax(y)), tmp_path / name)


@FORMATS
def test_keras_2_operations_load(tmp_path, name):
    x = tf_keras.Input((3,))
    y = (tf_keras.layers.Dense(3, activation=tf.nn.relu)(x) + x)[:, :2] / 2
    y = tf.concat([tf.nn.gelu(y), tf.math.exp(-y), tf.where(y > 0, y, tf.zeros_like(y))], axis=1)
    y = tf.reshape(tf.cast(y, "float64"), (tf.shape(x)[0], 2, 3))
    y = tf_keras.backend.batch_dot(y, tf.transpose(tf_keras.backend.clip(y, -1, 1), (0, 2, 1)))
    y = tf.reduce_mean(tf.squeeze(tf.image.resize(tf.expand_dims(y, -1), (4, 4)), -1), axis=1)
    model = tf_keras.Model(x, y)
    model.add_loss(tf.reduce_sum(y))

    assert_comes_back(model, tmp_path / name)


def test_keras_2_ragged_operations_load(tmp_path):
    x = tf_keras.Input((None,), ragged=True)
    y = tf.RaggedTensor.from_row_splits(x.values * 2, x.row_splits).to_tensor()
    assert_comes_back(tf_keras.Model(x, y), tmp_path / "a.h5", tf.ragged.constant([[1.0, 2.0], [3.0]]))


@pytest.mark.parametrize("name", ["a.h5", "a.json"])
@pytest.mark.parametrize("operation", ["AddV2", "Relu", "Identity"])
def test_a_pure_tensorflow_op_layer_loads(tmp_path, name, operation):
    x = tf_keras.Input((3,))
    inputs = [x, x] if operation == "AddV2" else [x]
    node = {"name": "node", "op": operation, "input": ["x"] * len(inputs), "attr": {"T": {"type": "DT_FLOAT"}}}
    layer = tf_keras.src.engine.base_layer.TensorFlowOpLayer(node, "node")
    assert_comes_back(tf_keras.Model(x, layer(inputs)), tmp_path / name)


@pytest.mark.parametrize("layer", ["StringLookup", "TextVectorization"])
@pytest.mark.parametrize(
    ("library", "name", "source"),
    [
        *((keras, "a.keras", source) for source in ("list", "array", "file", "adapt")),
        *((tf_keras, "a.keras", source) for source in ("list", "adapt")),
        (tf_keras, "a.h5", "list"),  # Keras 2 cannot write an adapted vocabulary to HDF5
    ],
)
def test_a_vocabulary_inside_the_file_loads(tmp_path, layer, library, name, source):
    words = ["red", "green"]
    (file := tmp_path / "words.txt").write_text("\n".join(words))
    vocabulary = {"list": words, "array": np.array(words), "file": str(file), "adapt": None}[source]
    lookup = getattr(library.layers, layer)(vocabulary=vocabulary)
    if vocabulary is None:
        lookup.adapt(words)
    model = library.Sequential([library.Input((1,), dtype="string"), lookup])
    assert_comes_back(model, tmp_path / name, tf.constant([["green"], ["blue"]]))


@pytest.mark.parametrize(
    ("library", "optimizers", "name"),
    [
        (keras, keras.optimizers, "a.keras"),
        *(
            (tf_keras, each, name)
            for each in (tf_keras.optimizers, tf_keras.optimizers.legacy)
            for name in ("a.keras", "a.h5")
        ),
    ],
)
def test_stock_training_parts_load(tmp_path, library, optimizers, name):
    model = net(library)
    model.compile(
        optimizers.Adam(library.optimizers.schedules.CosineDecay(0.1, 10)),
        library.losses.Huber(),
        metrics=[library.metrics.RootMeanSquaredError(), library.metrics.mean_absolute_error, "mse"],
    )
    assert type(load(saved(model, tmp_path / name), compiled=True).loss) is library.losses.Huber


@LIBRARIES
@FORMATS
def test_an_output_may_be_called_class_name(tmp_path, library, name):
    x = library.Input((3,))
    model = library.Model(x, {"class_name": library.layers.Dense(2)(x), "box": library.layers.Dense(4)(x)})
    assert set(load(saved(model, tmp_path / name))(X)) == {"class_name", "box"}


@FORMATS
@pytest.mark.filterwarnings("ignore:The `keras.initializers.serialize")
@pytest.mark.parametrize("initializer", [tf.random_normal_initializer, tf.compat.v1.truncated_normal_initializer])
def test_tensorflows_initializers_load_in_keras_2(tmp_path, name, initializer):
    assert_comes_back(net(tf_keras, tf_keras.layers.Dense(2, kernel_initializer=initializer())), tmp_path / name)


@FORMATS
@pytest.mark.parametrize("loss", ["binary_crossentropy", "binary_focal_crossentropy", "categorical_crossentropy"])
def test_a_keras_2_loss_inside_the_model_loads(tmp_path, name, loss):
    x = tf_keras.Input((3,))
    y = tf_keras.layers.Dense(3, activation="sigmoid")(x)
    assert_comes_back(tf_keras.Model(x, getattr(tf_keras.losses, loss)(tf.sigmoid(x), y)), tmp_path / name)
