"""What a written file is like: its text, its first weights, its two modes, and what it does where it has a gap."""

import json
import random
import re
import runpy

import keras
import numpy as np
import pytest
import safetensors.torch
import tensorflow as tf
import torch
from keras import layers, ops

import parity
from tests.port import code_cases
from tests.port.cases import assert_written, numbers


@pytest.fixture
def write(tmp_path):
    def write(model, inputs=None, **options):
        keras.utils.set_random_seed(0)
        path = tmp_path / "port.py"
        assert_written(path, model, inputs, force=True, **options)
        return path.read_text(), runpy.run_path(str(path))

    return write


def mlp():
    return keras.Sequential([keras.Input((4,)), layers.Dense(8, "relu"), layers.Dense(3, "softmax")])


def test_a_stack_of_layers_is_a_sequential_of_stock_modules(write):
    text, port = write(mlp())

    assert [type(module).__name__ for module in port["build"]()] == ["Linear", "ReLU", "Linear", "Softmax"]
    assert "class " not in text


def test_a_model_gives_the_same_bytes_whatever_was_built_before_and_from_its_recording(write, tmp_path):
    parity.record(code_cases.vision_transformer(), tmp_path / "model.parity")

    assert write(tmp_path / "model.parity")[0] == write(code_cases.vision_transformer())[0]


def test_the_users_classes_attributes_and_variables_keep_their_names(write):
    text, port = write(code_cases.residual_classes())

    assert text.count("class ") == 1
    assert [name for name, _ in port["Residual"](4, 6, 2, use_shortcut=True).named_children()] == ["body", "shortcut"]
    assert "nearest = " in write(code_cases.quantizer())[0]


def test_a_layer_whose_instances_each_have_parts_that_the_others_lack_is_one_class(write):
    class Unit(layers.Layer):
        def __init__(self, filters, activation, stride=1, rate=0.0):
            super().__init__()
            self.conv, self.norm = layers.Conv2D(filters, 3, stride, "same"), layers.BatchNormalization()
            self.act, self.drop = layers.Activation(activation), layers.Dropout(rate)

        def call(self, x):
            return self.drop(self.act(self.norm(self.conv(x))))

    units = [Unit(4, "relu", stride=2), Unit(5, "relu", rate=0.1), Unit(6, "gelu")]

    text, port = write(keras.Sequential([keras.Input((8, 8, 3)), *units]))

    assert text.count("class ") == 1
    assert port["build"]()[1].drop.p == 0.1


def test_a_loops_states_keep_their_names_and_hide_no_other_variable(write):
    class Model(keras.Model):
        def build(self, shape):
            self.first = layers.Dense(4)

        def call(self, x):
            t = self.first(x[:, 0])
            total = ops.zeros_like(t)
            for n in range(x.shape[1]):
                total = ops.sin(total + t * x[:, n])
            return total

    text, _ = write(Model(), numbers(3, 5, 4))

    assert "lambda t2, total: self.step(t2, total, " in text
    assert "def forward(self, t, total, " in text


def test_repeated_blocks_are_one_class_in_a_loop_with_no_permute(write):
    images = x = keras.Input((8, 8, 4))
    for _ in range(5):
        x = layers.ReLU()(x + layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(x)))

    text, _ = write(keras.Model(images, layers.Dense(2)(layers.Flatten()(x))))

    assert text.count("nn.Conv2d(") == 1
    assert "for _ in range(5)" in text
    assert "permute" not in text.lower()


def test_the_first_weights_are_drawn_as_in_keras(write):
    first = [layers.Embedding(300, 40), layers.LSTM(40), layers.Dense(200, kernel_initializer="he_normal")]
    last = layers.Dense(100, kernel_initializer=keras.initializers.RandomNormal(stddev=0.3), bias_initializer="ones")
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *first, layers.Dense(150), last])

    drawn = [weight for weight in write(model)[1]["build"]().parameters() if weight.requires_grad]

    for keras_weight, weight in zip(model.get_weights(), drawn, strict=True):
        assert weight.std().item() == pytest.approx(keras_weight.std(), rel=0.05)
        assert weight.abs().max().item() == pytest.approx(abs(keras_weight).max(), rel=0.3)


def test_frozen_weights_stay_frozen_and_a_frozen_norm_keeps_its_statistics(write):
    model = code_cases.frozen_base()
    port = write(model)[1]["build"]().train()
    before = {name: value.clone() for name, value in port.state_dict().items()}

    port(torch.rand(4, 2, 6, 6))

    assert sum(weight.numel() for weight in port.parameters() if weight.requires_grad) == 3 * 2 + 2
    assert all(torch.equal(value, before[name]) for name, value in port.state_dict().items())


@pytest.mark.parametrize(
    "augment",
    [
        lambda: layers.RandomFlip("horizontal"),
        lambda: layers.RandomFlip(),
        lambda: layers.RandomRotation((0.05, 0.15)),
        lambda: layers.RandomZoom((0.1, 0.4), (-0.3, 0), "constant"),
        lambda: layers.RandomTranslation((0.1, 0.2), (-0.3, 0), "nearest"),
        lambda: layers.RandomContrast(0.5),
        lambda: layers.RandomBrightness((0.1, 0.3)),
    ],
)
def test_an_augmentation_has_the_mean_and_the_spread_of_keras(augment, write):
    model = keras.Sequential([keras.Input((9, 12, 1)), augment(), layers.Conv2D(1, 1, kernel_initializer="ones")])
    port = write(model)[1]["build"]().train()
    rows, columns = np.mgrid[:9, :12]
    images = np.tile((8 * rows + columns**2)[None, ..., None], (2000, 1, 1, 1)).astype("float32")

    expected = np.array(model(images, training=True))[..., 0]
    actual = port(torch.tensor(images).movedim(-1, 1))[:, 0].detach().numpy()

    np.testing.assert_allclose(actual.mean(0), expected.mean(0), atol=0.15 * expected.std(0).max())
    np.testing.assert_allclose(actual.std(0), expected.std(0), atol=0.15 * expected.std(0).max())


def test_with_logits_the_softmax_is_left_out_and_the_loss_takes_scores(write):
    model = mlp()
    model.compile("sgd", "sparse_categorical_crossentropy")

    text, port = write(model, numbers(6, 4), targets=np.arange(6) % 3, torch_logits=True)

    assert "Softmax" not in text
    assert isinstance(port["loss"](), torch.nn.CrossEntropyLoss)
    assert type(port["optimizer"](port["build"]().parameters())) is torch.optim.SGD


def test_names_and_strings_stay_text(write, tmp_path):
    trap = '"""\'\n\\ __import__("os").abort() #'
    tokens = keras.Input((2,), dtype="string", name="class")
    x = layers.StringLookup(vocabulary=[trap, "b"], mask_token="'", name="lambda")(tokens)
    x = layers.Dense(2, name="forward")(layers.Embedding(5, 3, name=trap)(x))

    _, port = write(keras.Model(tokens, {trap: layers.Dense(2, name="torch")(x)}, name=trap))

    assert list(json.loads((tmp_path / "port.vocabulary.json").read_text()).values()) == [[trap, "b"]]
    assert list(port["build"]()(port["torch_inputs"]([[trap, "?"]]))) == [trap]


def test_strings_hash_as_in_tensorflow(write):
    model = keras.Sequential([keras.Input((1,), dtype="string"), layers.Hashing(1009), layers.Embedding(1009, 2)])
    texts = [["".join(chr(33 + (7 * n + size) % 90) for n in range(size))] for size in range(65)]

    assert (
        write(model)[1]["torch_inputs"](texts).tolist() == tf.strings.to_hash_bucket_fast(texts, 1009).numpy().tolist()
    )


def test_a_size_is_guarded_once_and_only_where_the_outcome_can_change(write):
    class Model(keras.Model):
        def build(self, shape):
            self.dense = layers.Dense(4)

        def call(self, x):
            length = x.shape[1]
            assert length != -1 and length >= 0 and length == x.shape[1]
            for _ in range(2):
                x = x if length < 2 else self.dense(x)
            return x

    text, port = write(Model(), numbers(3, 5, 4))

    assert re.findall(r" {8}require\((.*)\)", text) == ["x.shape[1] >= 2"]
    with pytest.raises(NotImplementedError, match="another path at this size"):
        port["build"]()(torch.zeros(3, 1, 4))


class Spectrum(layers.Layer):
    def call(self, x):
        return ops.tanh(ops.nancumsum(x, 1))


class Steps(layers.Layer):
    def call(self, x):
        return sum(x[:, step] * 0.9**step for step in range(x.shape[1]))


class Branch(layers.Layer):
    def call(self, x):
        return x * 2 if ops.mean(x) > 0 else x

    def compute_output_shape(self, shape):
        return shape


class Noisy(layers.Layer):
    def call(self, x, training=False):
        return x + np.random.normal(size=3).astype("float32") if training else x


class Skipping(layers.Layer):
    def call(self, x, training=False):
        return x if training and random.random() < 0.3 else ops.tanh(x)


class Counting(layers.Layer):
    def __init__(self):
        super().__init__()
        self.step = 0

    def call(self, x, training=False):
        self.step += training
        return x * (self.step / 100) if training else x


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (Spectrum, r"nancumsum at .*test_written.py:\d+: return ops.tanh"),
        (Steps, "steps depend on a size"),
        (Noisy, "add with what Python draws or counts"),
        (Skipping, "steps depend on what Python draws or counts"),
        (Counting, "multiply with what Python draws or counts"),
        (Branch, "reads a tensor"),
    ],
)
def test_what_cannot_be_written_raises_at_its_place_and_the_rest_is_there(layer, words, tmp_path):
    keras.utils.set_random_seed(0)

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.odd, self.last = layers.Dense(3), layer(), layers.Dense(2)

        def call(self, x):
            return self.last(self.odd(self.first(x)))

    with pytest.raises(parity.CannotCheck, match=f"(?s){words}.*parity check .*--torch-weights"):
        parity.port(Model(), tmp_path / "port.py", numbers(4, 5, 3))

    port = runpy.run_path(str(tmp_path / "port.py"))["build"]()
    safetensors.torch.load_model(port, tmp_path / "port.safetensors")
    assert port.last.out_features == 2
    with pytest.raises(NotImplementedError, match=words):
        port(torch.zeros(4, 5, 3))


@pytest.mark.parametrize("name", ["port.py", "port.safetensors"])
def test_no_file_is_replaced_without_force(name, tmp_path):
    (tmp_path / name).write_text("mine")

    with pytest.raises(parity.CannotCheck, match=f"{name} exists"):
        parity.port(mlp(), tmp_path / "port.py")

    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]
