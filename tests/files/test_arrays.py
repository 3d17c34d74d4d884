"""Inputs and targets in NumPy's files."""

import os

import numpy as np
import pytest

from parity.errors import CannotCheck
from parity.file_kinds import DATA_LIMIT, kind_of
from parity.project.arrays import read_arrays

X = np.arange(600.0).reshape(200, 3)


@pytest.mark.parametrize("saved", [X, X.astype(">f4"), np.asfortranarray(X), X.astype("uint16")])
def test_an_array_has_the_same_values_however_it_was_laid_out(tmp_path, saved):
    np.save(tmp_path / "x.npy", saved)
    array = read_arrays(tmp_path / "x.npy")

    np.testing.assert_array_equal(array, X)
    assert array.dtype.isnative and array.flags.c_contiguous


def test_an_archive_is_one_array_a_list_or_a_dict(tmp_path):
    path = tmp_path / "x.npz"
    np.savez_compressed(path, x=X)
    np.testing.assert_array_equal(read_arrays(path), X)
    np.savez(path, *(np.full(1, n) for n in range(12)))
    assert [array.item() for array in read_arrays(path)] == list(range(12))
    np.savez(path, user=X, item=X + 1)
    np.testing.assert_equal(read_arrays(path), {"user": X, "item": X + 1})


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_pickled_objects_are_not_loaded(tmp_path, name, save):
    save(tmp_path / name, np.array([MakesAFolder(tmp_path / "ran")]))
    with pytest.raises(CannotCheck, match="pickled Python objects"):
        read_arrays(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_a_truncated_file_says_so(tmp_path, name, save):
    save(tmp_path / name, X)
    os.truncate(tmp_path / name, 1000)
    with pytest.raises(CannotCheck, match="truncated or damaged"):
        read_arrays(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\1\2\3", "Expected a .npy, .npz, .csv"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "a download that failed"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, content, message):
    (tmp_path / "x.npy").write_bytes(content)
    with pytest.raises(CannotCheck, match=message):
        read_arrays(tmp_path / "x.npy")


def test_a_pipe_is_refused_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "x.npy")
    with pytest.raises(CannotCheck, match="not a regular file"):
        read_arrays(tmp_path / "x.npy")


def test_the_size_limit_counts_unpacked_bytes(tmp_path):
    np.save(tmp_path / "x.npy", X)
    os.truncate(tmp_path / "x.npy", DATA_LIMIT + 1)  # sparse, so it takes no space
    with pytest.raises(CannotCheck, match="the limit for it is 4 GiB"):
        read_arrays(tmp_path / "x.npy")

    np.savez_compressed(tmp_path / "x.npz", np.zeros(10**6))
    assert (tmp_path / "x.npz").stat().st_size < 10**5
    with pytest.raises(CannotCheck, match="the limit"):
        kind_of(tmp_path / "x.npz", limit=10**5)
