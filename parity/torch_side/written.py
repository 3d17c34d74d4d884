"""Run the source that `parity port` has written: to learn its parameters, to fill them, and to check it."""

import ast
import linecache
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parity.blame import blaming
from parity.recording.data import Array
from parity.torch_side import building, files
from parity.torch_side.origins import noting_origins

Data = Mapping[str, Any]  # what the source reads from files beside it, by the file's middle name


@dataclass(frozen=True)
class Place:
    """A parameter of a stock module or of a helper."""

    kind: str  # the module's class, as the source names it
    depth: int  # how many classes that is derived from
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Loaded:
    build: Callable[[], nn.Module]
    loss: Callable[[], Any] | None
    optimizer: Callable[[Any], Any] | None
    torch_inputs: Callable[[Any], Any] | None

    def model(self, weights: Path) -> nn.Module:
        with building.seeded(0), noting_origins(), blaming("the written port"):
            model = self.build()
        files.load_weights(model, weights)
        return model


def load(path: Path) -> Loaded:
    linecache.checkcache(str(path))
    names: dict[str, Any] = {"__name__": path.stem, "__file__": str(path)}
    with blaming("the written port"):
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), names)
    return Loaded(*map(names.get, ("build", "loss", "optimizer", "torch_inputs")))  # type: ignore[arg-type]


def run(text: str, data: Data) -> dict[str, Any]:
    """The names that some source defines. It is given its data, since the files are not there yet."""
    tree = ast.parse(text)
    tree.body = [statement for statement in tree.body if not isinstance(getattr(statement, "value", None), ast.Call)]
    names = {"__name__": "port", **{name.upper(): content for name, content in data.items()}}
    exec(compile(tree, "<port>", "exec", dont_inherit=True), names)
    return names


def places(text: str, data: Data, own: Container[str]) -> dict[str, Place]:
    """By key. The parameters of the classes in `own` are left out, since those draw them by themselves."""
    with torch.device("meta"):
        model = run(text, data)["build"]()
    found = {}
    for path, module in model.named_modules():
        classes = [cls for cls in type(module).__mro__ if cls.__module__ == "port" or vars(nn).get(cls.__name__) is cls]
        kind = classes[0].__name__ if classes[0].__module__ == "port" else f"nn.{classes[0].__name__}"
        for name, parameter in () if kind in own else module.named_parameters(recurse=False):
            found[f"{path}.{name}".lstrip(".")] = Place(kind, len(classes), name, tuple(parameter.shape))
    return found


def state_with(text: str, data: Data, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    """The model's whole state dict, holding these values. What Keras has no weight for is as `build` leaves it."""
    names = run(text, data)
    names["initialize"] = lambda model: model  # it only draws what is replaced here
    with building.seeded(0):
        state = names["build"]().state_dict()
    for key, values in arrays.items():
        state[key] = torch.from_numpy(np.array(values, order="C")).reshape(state[key].shape).to(state[key].dtype)
    return dict(state)
