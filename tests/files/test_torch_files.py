"""PyTorch checkpoints as training scripts leave them."""

import argparse
import json
import os
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from parity.errors import CannotCheck
from parity.torch_side.files import load_weights, save_weights
from tests.files.test_arrays import MakesAFolder


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def tied(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in STATE.items()}


def sharded(index):
    shards = {name: f"model-0000{1 + position % 2}-of-00002.safetensors" for position, name in enumerate(STATE)}
    for shard in set(shards.values()):
        safetensors.torch.save_file(
            {name: STATE[name] for name in STATE if shards[name] == shard}, index.with_name(shard)
        )
    index.write_text(json.dumps({"metadata": {}, "weight_map": shards}))


STATE = net(0).state_dict()
SAVED = {
    "plain.pt": lambda path: torch.save(STATE, path),
    "before-zip.pth": lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
    "with space.safetensors": lambda path: safetensors.torch.save_file(STATE, path),
    "safetensors-misnamed.bin": lambda path: safetensors.torch.save_file(STATE, path),
    "pickle-misnamed.safetensors": lambda path: torch.save(STATE, path),
    "parallel.pt": lambda path: torch.save({"model": prefixed("module."), "epoch": 3}, path),
    "compiled.pt": lambda path: torch.save({"model_state_dict": prefixed("_orig_mod.module.")}, path),
    "any-key.pt": lambda path: torch.save({"net": STATE, "acc": 0.9, "rng_state": torch.get_rng_state()}, path),
    "any-prefix.pt": lambda path: torch.save(
        {"model_state": prefixed("net.body."), "opt": {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": []}},
        path,
    ),
    "model.safetensors.index.json": sharded,
    "folder": lambda path: (path.mkdir(), sharded(path / "model.safetensors.index.json")),
    "lightning.ckpt": lambda path: torch.save(
        {
            "state_dict": prefixed("model."),
            "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
            "arguments": argparse.Namespace(rate=0.1),
            "best": np.float64(0.9),
            "hyper_parameters": {"data": Path("data"), "logs": PureWindowsPath("C:/logs")},
            "classes": [np.array(["cat", "dog"]), np.str_("cat"), np.array([{}, None])],
            "numpy_state": np.random.get_state(),
            "version": torch.__version__,
        },
        path,
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel], ids=["bare", "DataParallel"])
@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_same_weights(tmp_path, name, wrap):
    SAVED[name](tmp_path / name)
    model = net(1)

    load_weights(wrap(model), tmp_path / name)

    torch.testing.assert_close(model.state_dict(), STATE, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (STATE | {"head.weight": torch.ones(2)}, "no place for: head.weight"),
        (STATE | {"module.0.bias": torch.ones(4)}, "no place for: module.0.bias"),
        ({name: STATE[name] for name in list(STATE)[1:]}, "no value for: 0.weight"),
        (STATE | {"0.bias": torch.ones(5)}, "size mismatch for 0.bias"),
        ({"generator": STATE, "critic": STATE}, "tensors under generator, critic"),
        (prefixed("generator.") | prefixed("critic."), "no place for: generator.0.weight"),
        (prefixed("net.") | {"head.bias": torch.ones(2)}, "no place for: head.bias"),
        (STATE | {"0.bias": np.ones(4)}, "NumPy arrays.*0.bias"),
        (torch.ones(3), "holds a Tensor, not a state dict"),
        (net(0), r"pickled torch.nn.*Sequential.*model.state_dict\(\)"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, saved, message):
    torch.save(saved, tmp_path / "net.pt")
    with pytest.raises(CannotCheck, match=message):
        load_weights(net(1), tmp_path / "net.pt")


def test_a_second_set_of_weights_is_mentioned(tmp_path):
    torch.save({"model": STATE, "ema": STATE}, tmp_path / "net.pt")
    with pytest.warns(UserWarning, match="those under ema are not"):
        load_weights(net(1), tmp_path / "net.pt")


def test_the_model_may_have_the_prefix(tmp_path):
    torch.save({"student": STATE, "teacher": {"weight": torch.ones(2)}}, tmp_path / "net.pt")
    model = nn.ModuleDict({"net": net(1)})

    with pytest.warns(UserWarning, match="those under teacher are not"):
        load_weights(model, tmp_path / "net.pt")

    torch.testing.assert_close(model.net.state_dict(), STATE, rtol=0, atol=0)


def test_a_missing_shard_is_named(tmp_path):
    sharded(index := tmp_path / "model.safetensors.index.json")
    with pytest.raises(CannotCheck, match="It is one shard"):
        load_weights(net(1), shard := tmp_path / "model-00002-of-00002.safetensors")
    shard.unlink()
    with pytest.raises(CannotCheck, match=f"not beside it: {shard.name}"):
        load_weights(net(1), index)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_newer_pickle_protocol_is_the_reason(tmp_path, zipped):
    torch.save(STATE, tmp_path / "net.pt", pickle_protocol=4, _use_new_zipfile_serialization=zipped)
    with pytest.raises(CannotCheck, match="saved with pickle protocol 4"):
        load_weights(net(1), tmp_path / "net.pt")


def test_loading_runs_no_code(tmp_path):
    torch.save({"state_dict": STATE, "extra": MakesAFolder(tmp_path / "ran")}, tmp_path / "net.pt")
    with pytest.raises(CannotCheck, match="could run code"):
        load_weights(net(1), tmp_path / "net.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["plain.pt", "before-zip.pth", "with space.safetensors"])
def test_a_truncated_file_says_so(tmp_path, name):
    path = tmp_path / name
    SAVED[name](path)
    os.truncate(path, path.stat().st_size - 30)
    with pytest.raises(CannotCheck, match="truncated"):
        load_weights(net(1), path)


def test_tied_weights_that_a_file_holds_once_are_complete(tmp_path):
    safetensors.torch.save_model(tied(0), tmp_path / "net.safetensors")
    model = tied(1)

    load_weights(model, tmp_path / "net.safetensors")

    torch.testing.assert_close(model.state_dict(), tied(0).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "load"), [("w.pt", torch.load), ("w.safetensors", safetensors.torch.load_file)])
def test_saved_weights_load_with_the_frameworks_own_call(tmp_path, name, load):
    state = tied(0).state_dict()
    state["1.bias"] = torch.arange(10.0)[::2]  # not contiguous
    model = tied(1)

    save_weights(state, tmp_path / name)
    model.load_state_dict(load(tmp_path / name))

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
