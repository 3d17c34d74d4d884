"""Strings, lookups and other preprocessing, inside the PyTorch model or in `torch_inputs`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import torch.nn.functional as F
from keras import layers as L
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import parity
from tests.engine.building import Net, chain, data, found
from tests.engine.test_variations import check as check

WORDS = ["the", "film", "was", "good", "bad", "café"]
TEXTS = np.array(["the film was good", "bad café", "the plot was bad"])
both = pytest.mark.parametrize("library", [keras, tf_keras], ids=lambda library: library.__name__)


def tokens(texts, words=WORDS, length=5):
    rows = [[words.index(word) + 2 if word in words else 1 for word in text.split()] for text in np.ravel(texts)]
    return torch.tensor([(row + [0] * length)[:length] for row in rows])


def classifier(library):
    layers = library.layers
    text = library.Input((), dtype="string")
    ids = layers.TextVectorization(vocabulary=WORDS, output_sequence_length=5, name="words")(text)
    return library.Model(text, layers.Dense(1)(layers.GlobalAveragePooling1D()(layers.Embedding(8, 4)(ids))))


def bag(tokenise=lambda ids: ids):
    return Net(lambda m, x: m.head(m.table(tokenise(x)).mean(1)), table=nn.Embedding(8, 4), head=nn.Linear(4, 1))


@both
@pytest.mark.parametrize("inputs", [TEXTS, None], ids=["given", "made up"])
def test_text_is_tokenised_outside_the_port_or_inside_it(check, library, inputs):
    model, swapped = classifier(library), ["the", "film", "was", "good", "café", "bad"]
    assert check(model, bag(), inputs, torch_inputs=tokens).ok
    assert check(model, bag(tokens), inputs).ok
    assert found(check(model, bag(), inputs, torch_inputs=lambda x: tokens(x, swapped))) == [("lookup", "words")]
    assert found(check(model, bag(lambda x: tokens(x, swapped)), inputs)) == [("lookup", "words")]


def test_a_word_and_a_length_that_your_texts_do_not_have(check):
    model, texts = classifier(keras), ["the film", "was good"]
    assert not check(model, bag(), texts, torch_inputs=lambda x: tokens(x, WORDS[:-1])).ok
    assert not check(model, bag(), texts, torch_inputs=lambda x: F.pad(tokens(x, length=4), (0, 1))).ok


def test_weights_are_copied_both_ways_through_torch_inputs():
    model, port = classifier(keras), bag()
    for source, target in ((port, model), (model, port := bag())):
        parity.copy_weights(source, target, TEXTS, torch_inputs=tokens)
        ours = source if isinstance(source, nn.Module) else target
        np.testing.assert_allclose(ours(tokens(TEXTS)).detach(), model(tf.constant(TEXTS)), atol=1e-6)


def test_scaling_and_layout_outside_the_port(check):
    model = chain((6, 5, 3), L.Rescaling(1 / 127.5, -1, name="scale"), L.Conv2D(4, 3), L.GlobalMaxPooling2D())
    port, images = Net(lambda m, x: m.c(x).amax((2, 3)), c=nn.Conv2d(3, 4, 3)), np.abs(data(2, 6, 5, 3)) * 60
    assert check(model, port, images, torch_inputs=lambda x: x.transpose(0, 3, 1, 2) / 127.5 - 1).ok
    assert found(check(model, port, images, torch_inputs=lambda x: x.transpose(0, 3, 1, 2) / 255))[0][1] == "scale"


def test_normalization_outside_the_port(check):
    (norm := L.Normalization()).adapt(x := data(20, 4) * [1, 10, 100, 1000] + 50)
    model = chain((4,), norm, L.Dense(3))
    assert check(model, nn.Linear(4, 3), x, torch_inputs=lambda v: (v - x.mean(0)) / x.std(0)).ok
    assert not check(model, nn.Linear(4, 3), x, torch_inputs=lambda v: (v - x.mean(0)) / x.std(0, ddof=1)).ok


def test_lengths_and_keywords(check):
    class Port(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rnn = nn.Embedding(9, 3), nn.GRU(3, 4, batch_first=True)

        def forward(self, *, ids, lengths):
            return self.rnn(pack_padded_sequence(self.table(ids), lengths, True, False))[1][0]

    model = chain((None,), L.Embedding(9, 3, mask_zero=True), L.GRU(4), dtype="int32")
    assert check(model, Port(), torch_inputs=lambda ids: {"ids": ids, "lengths": (ids != 0).sum(1).tolist()}).ok
    assert not check(model, Port(), torch_inputs=lambda ids: {"ids": ids, "lengths": [ids.shape[1]] * len(ids)}).ok


def test_an_error_in_torch_inputs_is_named():
    with pytest.raises(parity.CannotCheck, match=r"torch_inputs raised KeyError.*test_preprocessing\.py"):
        parity.check(chain((4,), L.Dense(3)), nn.Linear(4, 3), torch_inputs=lambda x: {}["x"])


TABLE = {
    "colour": np.array([["red"], ["blue"], ["pink"], ["red"]]),
    "code": np.array([[10], [30], [20], [7]]),
    "age": data(4, 1),
    "city": np.array([["oslo"], ["rome"], ["lima"], ["bern"]]),
}


def features(table, colours=("red", "green", "blue")):
    colour = [colours.index(name) + 1 if name in colours else 0 for name in table["colour"].ravel()]
    code = [[10, 20, 30].index(n) + 1 if n in (10, 20, 30) else 0 for n in table["code"].ravel()]
    age = np.digitize(table["age"].ravel(), [-0.5, 0.5])
    city = tf.strings.to_hash_bucket_fast(table["city"].ravel().tolist(), 4).numpy()
    return np.concatenate([np.eye(3)[age], np.eye(4)[city], np.eye(4)[code], np.eye(4)[colour]], axis=1)


@both
def test_a_table_of_mixed_columns(check, library):
    layers, kinds = library.layers, {"colour": "string", "code": "int64", "age": "float32", "city": "string"}
    given = {name: library.Input((1,), dtype=kind, name=name) for name, kind in kinds.items()}
    parts = [
        layers.CategoryEncoding(3, "one_hot")(layers.Discretization([-0.5, 0.5])(given["age"])),
        layers.Hashing(4, output_mode="one_hot")(given["city"]),
        layers.IntegerLookup(vocabulary=[10, 20, 30], output_mode="one_hot")(given["code"]),
        layers.StringLookup(vocabulary=["red", "green", "blue"], output_mode="one_hot")(given["colour"]),
    ]
    model = library.Model(given, layers.Dense(2)(layers.Concatenate()([layers.Flatten()(part) for part in parts])))
    assert check(model, nn.Linear(15, 2), TABLE, torch_inputs=features).ok
    assert check(model, nn.Linear(15, 2), torch_inputs=features).ok
    assert not check(model, nn.Linear(15, 2), TABLE, torch_inputs=lambda t: features(t, ("red", "teal", "blue"))).ok


@pytest.mark.parametrize("is_subclassed", [False, True])
def test_a_feature_space(check, is_subclassed):
    space = keras.utils.FeatureSpace({"colour": "string_categorical", "age": "float"})
    table = {name: TABLE[name] for name in ("age", "colour")}
    space.adapt(tf.data.Dataset.from_tensor_slices({name: column.ravel() for name, column in table.items()}))
    known = space.preprocessors["colour"].get_vocabulary()

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.space, self.dense = space, L.Dense(2)

        def call(self, x):
            return self.dense(self.space(x))

    def encode(shift):
        def prepare(table):
            colour = [known.index(name) if name in known else shift for name in table["colour"].ravel()]
            return np.concatenate([table["age"], np.eye(4)[colour]], axis=1)

        return prepare

    model = Model() if is_subclassed else keras.Model(space.get_inputs(), L.Dense(2)(space.get_encoded_features()))
    assert check(model, nn.Linear(5, 2), table, torch_inputs=encode(0)).ok
    assert not check(model, nn.Linear(5, 2), table, torch_inputs=encode(1)).ok


def test_a_recording_keeps_any_string(tmp_path):
    texts = np.array([b"the \xff film", "café\n".encode(), b""], object)
    parity.record(classifier(keras), tmp_path / "model.parity", texts)
    assert parity.check(tmp_path / "model.parity", bag(), texts, torch_inputs=tokens).ok
    with pytest.raises(parity.CannotCheck, match="other inputs"):
        parity.check(tmp_path / "model.parity", bag(), TEXTS, torch_inputs=tokens)


def test_capitals_and_punctuation_are_compared_where_your_texts_have_them():
    (finding,) = parity.check(classifier(keras), bag(), ["The film!", "was good"], torch_inputs=tokens).findings
    assert (finding.rule, finding.fix.split()[0]) == ("lookup", "lower")
    notes = parity.check(classifier(keras), bag(), TEXTS, torch_inputs=tokens).notes
    assert any("capitals" in note.message for note in notes)
