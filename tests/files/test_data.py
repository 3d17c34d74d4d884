"""Inputs and targets in parts of files, in PyTorch's files, and in CSV as spreadsheets save it."""

import keras
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import parity
from parity.errors import CannotCheck
from parity.project.arrays import read_arrays
from parity.project.columns import as_inputs, as_targets
from parity.project.data import read_for_worker
from parity.project.pair import Pair
from parity.project.specs import Code, Member, resolve
from tests.engine.building import chain, data, found
from tests.files.test_arrays import MakesAFolder

X = np.array([[1.5, -2, 1234.5], [0.25, 0, 6]])
PLAIN = "size,tilt,cost\n1.5,-2,1234.5\n0.25,0,6\n"
SAVED = {
    "plain": PLAIN.encode(),
    "no header": b"1.5,-2,1234.5\n.25,0,6e0",
    "Excel": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "German": "Größe;Neigung;Kosten\r\n1,5;-2;1.234,5\r\n0,25;0;6\r\n".encode("cp1252"),
    "formatted": b'size,tilt,cost\n150%,-2,"1,234.5"\n25%,FALSE, 6 \n',
    "title and blanks": b"Sample,,,\n,,,\nsize,tilt,cost,\n1.5,-2,1234.5,\n,,,\n0.25,0,6,\n\n",
    "exponents": b"a,b,c\n15E-01,-2E+00,12345E-01\n25E-02,0E+00,6E+00\n",
    "pandas": b",0,1,2\n0,1.5,-2,1234.5\n1,0.25,0,6\n",
}


@pytest.fixture
def read(tmp_path):
    def read(content, inputs="x.csv", targets=None):
        (tmp_path / "x.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_for_worker(Pair("a", tmp_path, inputs=inputs, targets=targets))

    return read


def taking(**specs):
    inputs = [keras.Input(shape, dtype=dtype, name=name) for name, (shape, dtype) in specs.items()]
    return keras.Model(inputs, [keras.layers.Identity()(each) for each in inputs])


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_numbers(read, form):
    np.testing.assert_array_equal(as_inputs(read(SAVED[form])["inputs"], chain((3,), keras.layers.Dense(1))), X)


def test_columns_go_to_the_inputs_of_their_names(read):
    model = taking(zip_code=((1,), "string"), user=((), "int64"), wind=((2,), "float32"))
    table = read("wind 2,note,User,Zip Code,wind 1\n2,,9007199254740993,007,1\n")["inputs"]

    arrays = {name: array.tolist() for name, array in as_inputs(table, model).items()}

    assert arrays == {"zip_code": [["007"]], "user": [9007199254740993], "wind": [[1, 2]]}


@pytest.mark.parametrize("inputs", ["x.csv", "x.csv:-label", "x.csv:a,b,c,d"])
def test_one_table_holds_inputs_and_labels(read, inputs):
    model = chain((2, 2), keras.layers.Flatten(), keras.layers.Dense(3))
    tables = read("label,a,b,c,d\n2,1,2,3,4\n0,5,6,7,8\n", inputs, "x.csv:label")

    np.testing.assert_array_equal(as_inputs(tables["inputs"], model), np.arange(1, 9).reshape(2, 2, 2))
    assert as_targets(tables["targets"], model).tolist() == [2, 0]
    assert as_targets(tables["targets"], chain((4,), keras.layers.Dense(1))).tolist() == [[2], [0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n\n3,n/a\n", "line 4, column 'b': 'n/a' is not a number"),
        ("a,b\n1,\n3,4\n", "line 2, column 'b': '' is empty"),
        ("a,b\n1,2.5\n", "'2.5' is not a whole number"),
        ("a\tb\n1,234\t2\n", "'1,234' may have a decimal comma or a comma for thousands"),
        ("a,b\n1,2\n3,4,5\n", "line 3, has 3 cells under 2 names"),
        ("a,B,b,b\n1,2,3,4\n", "2 columns named 'b'"),
        ("a,c\n1,2\n", "needs columns named b, as in the Keras model. Its columns are a, c"),
        ("n/a,2.5\n3,4\n", "It has no header"),
        ("a,b\n", "no rows of data"),
    ],
)
def test_a_table_that_is_wrong_or_ambiguous_says_where(read, content, message):
    with pytest.raises(CannotCheck, match=message):
        as_inputs(read(content)["inputs"], taking(a=((1,), "float32"), b=((1,), "int32")))


def test_columns_go_to_the_outputs_of_their_names(read):
    x = keras.Input((1,), name="age")
    model = keras.Model(x, [keras.layers.Dense(1, name="price")(x), keras.layers.Dense(3, name="kind")(x)])
    tables = read("Kind,Age,Price\n2,30,1.5\n", targets="x.csv")

    assert as_inputs(tables["inputs"], model).tolist() == [[30]]
    assert [target.tolist() for target in as_targets(tables["targets"], model)] == [[[1.5]], [2]]


def test_too_many_columns_are_not_cut_down(read):
    with pytest.raises(CannotCheck, match=r"gives 3 columns .* size, tilt, cost.*x.csv:-id"):
        as_inputs(read(PLAIN)["inputs"], chain((2,), keras.layers.Dense(1)))


def test_one_array_of_an_archive_is_read_alone(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=X, names=np.array([MakesAFolder(tmp_path / "ran")]))

    np.testing.assert_array_equal(read_arrays(tmp_path / "data.npz", "x_train"), X)
    with pytest.raises(CannotCheck, match="Did you mean 'x_train'"):
        read_arrays(tmp_path / "data.npz", "xtrain")
    assert not (tmp_path / "ran").exists()


def test_a_module_may_be_named_like_a_data_file(tmp_path):
    assert resolve("data.csv:load", tmp_path) == Member(tmp_path / "data.csv", "load")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "csv.py").touch()
    assert resolve("data.csv:load", tmp_path) == Code("data.csv", "load")


def test_tensors_are_read_as_arrays(tmp_path):
    x = torch.tensor(X, requires_grad=True)
    torch.save(x, tmp_path / "x.pt")
    torch.save((x, x[0].bfloat16()), tmp_path / "two.pt")
    torch.save({"x": x, "epoch": 3}, tmp_path / "mixed.pt")
    safetensors.torch.save_file({"x": x, "y": -x}, tmp_path / "x.safetensors")
    expected = {"x.pt": X, "two.pt": [X, [1.5, -2, 1232]], "x.safetensors": {"x": X, "y": -X}, "x.safetensors:y": -X}

    for spec, arrays in (expected | {"mixed.pt:x": X}).items():
        np.testing.assert_equal(read_for_worker(Pair("a", tmp_path, inputs=spec)), {"inputs": arrays})
    with pytest.raises(CannotCheck, match="int, which is not a tensor"):
        read_for_worker(Pair("a", tmp_path, inputs="mixed.pt"))


def test_labels_in_a_column_reach_cross_entropy():
    model = chain((5,), keras.layers.Dense(3))
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def check(loss, dtype):
        labels = (np.arange(6).reshape(6, 1) % 3).astype(dtype)
        training = {"torch_loss": loss, "torch_optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1)}
        return parity.check(model, nn.Linear(5, 3), data(6, 5), targets=labels, **training)

    assert check(nn.CrossEntropyLoss(), "float32").ok
    assert found(check(nn.CrossEntropyLoss(reduction="sum"), "uint8")) == [("loss-reduction", None)]
