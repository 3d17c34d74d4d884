"""What the nodes of a captured program hold."""

import inspect
import json
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from parity.keras_side.capture import Capture, functions
from parity.keras_side.configuration import configuration
from parity.keras_side.layers import Index
from parity.keras_side.live import LiveRecording
from parity.program.nodes import Ref
from tests.program.capturing import LIBRARIES, as_text, captured, custom, data

both = pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
X = data(3, 3, 3)


def body(function, library=keras):
    (scope,) = captured(custom(library, function), X).program.nodes
    return [(node.kind, node.args, node.kwargs) for node in scope.body]


@both
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x * 2, lambda x: x * 7),
        (lambda x: tf.reduce_mean(x, axis=1), lambda x: tf.reduce_mean(x, axis=2)),
        (lambda x: tf.exp(x) - x, lambda x: x - tf.exp(x)),
        (lambda x: x / x.shape[1], lambda x: x / x.shape[2]),
        (lambda x: tf.raw_ops.LeakyRelu(features=x), lambda x: tf.raw_ops.LeakyRelu(features=x, alpha=0.3)),
    ],
    ids=["constant", "axis", "operand", "size", "attribute"],
)
def test_layers_that_differ_record_differently(library, first, second):
    assert body(first, library) == body(first, library) != body(second, library)


@pytest.mark.parametrize(
    "spellings",
    [
        (lambda x: 2.0 - x, lambda x: tf.subtract(2.0, x), lambda x: ops.subtract(2.0, x)),
        (lambda x: x @ x, lambda x: tf.linalg.matmul(x, x), lambda x: ops.matmul(x, x)),
        (lambda x: tf.reduce_sum(x, 1), lambda x: ops.sum(x, 1), lambda x: tf.raw_ops.Sum(input=x, axis=1)),
        (lambda x: tf.concat([x, x], 1), lambda x: ops.concatenate([x, x], axis=1)),
        (lambda x: tf.nn.softmax(x), lambda x: ops.softmax(x), lambda x: tf.raw_ops.Softmax(logits=x)),
        (lambda x: tf.reduce_max(x), lambda x: ops.amax(x)),
        (lambda x: tf.nn.gelu(x), lambda x: ops.gelu(x, approximate=False), lambda x: keras.activations.gelu(x)),
    ],
)
def test_one_operation_has_one_form(spellings):
    assert all(body(spelling) == body(spellings[0]) for spelling in spellings)


def test_default_arguments_are_stored():
    assert body(lambda x: ops.gelu(x)) == [("gelu", (Ref(0),), {"approximate": True})]


@both
def test_a_stock_layer_keeps_its_whole_configuration(library):
    L = library.layers
    dense = L.Dense(2, "relu", kernel_initializer="he_normal", bias_regularizer=library.regularizers.L2(0.5))
    model = library.Sequential([L.UpSampling1D(3), L.TimeDistributed(dense), L.Bidirectional(L.RNN(L.GRUCell(5)))])

    upsampling, distributed, recurrent = captured(model, X).program.nodes[0].body

    assert upsampling.config["size"] == 3
    inner = distributed.config["layer"]["config"]
    assert (inner["activation"], inner["kernel_initializer"]["class_name"]) == ("relu", "HeNormal")
    assert inner["bias_regularizer"] == {"class_name": "L2", "config": {"l2": 0.5}}
    assert set(distributed.weights) == {"kernel", "bias"}
    assert recurrent.config["backward_layer"]["config"]["cell"]["config"]["units"] == 5


@both
def test_arrays_are_settings_but_a_pretrained_table_is_left_to_the_weights(library):
    table = library.initializers.Constant(data(100, 50))

    assert configuration(library.layers.Rescaling(np.array([1.0, 2.0])))["scale"] == [1.0, 2.0]
    assert len(json.dumps(configuration(library.layers.Embedding(100, 50, embeddings_initializer=table)))) < 1000


@both
def test_every_stock_layer_with_defaults_gives_json_for_its_parameters(library):
    for cls in vars(library.layers).values():
        if inspect.isclass(cls) and library.layers.Layer in cls.__mro__[1:] and ".layers." in cls.__module__:
            try:
                layer = cls()
            except (TypeError, ValueError, ImportError):
                continue
            config = configuration(layer)
            assert json.loads(json.dumps(config)) == config
            assert set(layer.get_config()) - set(config) <= {"name"}, cls


@both
def test_a_custom_layer_is_a_scope_with_its_class_settings_and_source(library):
    class Block(library.layers.Layer):
        def __init__(self, width, source):
            super().__init__(name="block")
            self.width, self.source, self.attention = width, source, library.layers.MultiHeadAttention(1, width)

        def get_config(self):
            raise NotImplementedError

        def call(self, x):
            return x + self.attention(x, x, use_causal_mask=True)

    program = captured(Block(4, __file__), X).program

    (block,) = program.nodes
    attention, add = block.body
    assert (block.kind, block.custom, block.config["width"]) == ("Block", True, 4)
    assert (attention.stock, attention.custom, attention.config["key_dim"]) == ("MultiHeadAttention", False, 4)
    assert (attention.args, attention.kwargs) == ((Ref(0), Ref(0)), {"use_causal_mask": True})
    assert "query/kernel" in attention.weights
    assert (add.span.file, add.span.line) == ("test_nodes.py", block.definition.line + 1)
    assert attention.span.column == add.span.column + len("x + ")
    assert __file__ not in as_text(program)


def test_a_subclass_that_keeps_a_stock_call_is_named():
    class Head(keras.layers.Dense):
        def __init__(self, classes):
            super().__init__(classes, use_bias=False)

    (node,) = captured(Head(2), X).program.nodes

    assert (node.kind, node.subclass, node.config["units"], node.config["use_bias"]) == ("Dense", "Head", 2, False)


def test_a_draw_keeps_its_free_size_and_its_standard_numbers():
    run = captured(custom(keras, lambda x: x + keras.random.normal(ops.shape(x), stddev=0.5, seed=1)), X)

    (normal,) = (node for node in run.program.all_nodes() if node.kind == "random.normal")
    assert all(isinstance(size, Ref) for size in normal.args[0])
    assert normal.kwargs["stddev"] == 0.5
    assert {"noise": "normal"} in [step.settings for step in run.parts]


def test_each_step_has_the_nodes_that_it_covers():
    layer = custom(keras, lambda x, w: tf.tanh(tf.square(x) * tf.exp(w)) + tf.ones(3), w=(3,))

    steps = captured(keras.Sequential([layer, keras.layers.Dense(2, "relu")]), X).parts

    assert [(step.kind, [node.kind for node in step.nodes]) for step in steps] == [
        ("Ops", ["square"]),
        ("Custom", ["exp", "multiply"]),
        ("Ops", ["tanh", "ones", "add"]),
        ("Dense", ["Dense"]),
        ("Activation", ["Dense"]),
    ]
    assert steps[2].settings["ops"] == ["tanh", "add"]


def test_each_pass_has_its_kind_and_the_free_axes():
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    recording = LiveRecording(model, data(300, 2, 3), targets=data(300, 2, 2))

    passes = [*recording.probes(), *recording.runs(), recording.training().forward]

    assert list(dict.fromkeys(one.kind for one in passes)) == ["middle", "small", "far", "data", "rows", "training"]
    assert passes[0].program.free_axes == [[0, 1]]


def test_traced_sizes_act_as_plain_ones():
    def code(x):
        n = x.shape[1]
        assert isinstance(x.shape, tf.TensorShape) and x.shape == (3, 3, 3) and isinstance(n, int)
        assert (f"{n:02}", repr(n), json.dumps(n), divmod(n, 2), n >> 1, -n) == ("03", "3", "3", (1, 1), 1, -3)
        assert (np.ones(2, "float32") / n).dtype == (np.float32(1) * n).dtype == np.float32
        assert isinstance(range(n), range) and n in (None, "3", 3)
        return ops.multiply(x, n**-0.5)

    captured(custom(keras, code), X)


def test_a_size_that_a_layer_keeps_ends_as_a_plain_number():
    class Keeping(keras.layers.Layer):
        def call(self, x):
            self.scale = x.shape[1] ** -0.5
            return x

    captured(layer := Keeping(), X)

    assert type(layer.scale) is float


def test_other_threads_are_not_recorded():
    def code(x):
        thread = threading.Thread(target=lambda: tf.exp(x) * x.shape[0])
        thread.start()
        thread.join()
        return -x

    assert [kind for kind, _, _ in body(code)] == ["negative"]


@both
@pytest.mark.parametrize("fails", [False, True])
def test_no_patch_is_left_behind(library, fails):
    layer = library.layers.Lambda(lambda x: x[9] if x.shape[0] == 1 else tf.exp(x))
    layer.kept = tf.exp
    layer(tf.ones(2))
    classes = [*type(tf.ones(1)).__mro__, tf.Variable, library.layers.Layer, keras.Operation]
    owners = [*functions.namespaces(), *classes, sys.modules[__name__]]
    before, x = [dict(vars(owner)) for owner in owners], tf.ones(1 if fails else 2)

    try:
        with Capture(Index(layer), 0).watching([x]):
            layer(x)
    except tf.errors.InvalidArgumentError:
        assert fails

    assert [dict(vars(owner)) for owner in owners] == before
    assert layer.kept is tf.exp
    assert not tf.config.functions_run_eagerly()
