"""Fill a Keras model from a TensorFlow checkpoint, whichever Keras wrote it.

A checkpoint is a graph of objects, whose edges are the names of attributes. It is followed here beside the model's own
attributes. TensorFlow's `restore` would not do: it leaves a Keras 3 model as it was, if Keras 2 wrote the file.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from parity.errors import CannotCheck, some, summary
from parity.file_kinds import CHECKPOINT_SUFFIX, files_behind
from parity.keras_side.layers import backing, weights_of
from parity.keras_side.state import refresh

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_TRAINING_STATE = re.compile(
    r"optimizer|metric|loss_tracker|keras_api|save_counter|(seed|random)_generator|^_?(states|\w*_counter)$"
)
_LAYER = re.compile(r"layer_with_weights-(\d+)")  # Keras 2 numbers the layers of a functional or Sequential model


def load_checkpoint(model: Any, index: Path) -> None:
    """Every weight of the model must be in the checkpoint, and the other way round."""
    if index.suffix != CHECKPOINT_SUFFIX:
        raise CannotCheck(f"{index.name} is the index of a TensorFlow checkpoint, so its name must end in .index.")
    if files_behind(index) == [index]:
        raise CannotCheck(f"{index.name} needs its .data files beside it.")
    try:
        _fill(model, tf.train.load_checkpoint(str(index.absolute().with_suffix(""))), index.name)
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
        raise CannotCheck(f"The checkpoint {index.name} is truncated or damaged: {summary(error)}") from error
    refresh(model)


def _fill(model: Any, reader: Any, name: str) -> None:
    if not reader.has_tensor(_GRAPH):
        raise CannotCheck(f"{name} is a TensorFlow 1 checkpoint. Restore it in your own code, and name that function.")
    graph, weights = _Graph(reader), weights_of(model)
    # `save_weights` puts the model at the top, and `tf.train.Checkpoint(net=model)` one step below.
    places = {"": 0, **graph.children(0)}
    found = {place: graph.paired(node, model) for place, node in places.items()}
    counts = {place: sum(id(weight) in keys for weight in weights) for place, keys in found.items()}
    best = [place for place in places if counts[place] == max(counts.values())]
    place = next((usual for usual in ("", "model") if usual in best), best[0])
    if place not in ("", "model") and len({places[each] for each in best}) > 1:
        raise CannotCheck(f"{name} has weights for this model under {some(best)}. Save the one that you mean alone.")

    keys, held = found[place], graph.keys_below(places[place])
    placed = [(weight, keys[id(weight)]) for weight in weights if id(weight) in keys]
    faults = {
        "The model has no place for": sorted(map(_shown, held - set(keys.values()))),
        "The file has no value for": [getattr(w, "path", w.name) for w in weights if id(w) not in keys],
        "The shapes differ for": [
            f"{_shown(key)}, {tuple(graph.shapes[key])} in the file and {tuple(weight.shape)} in the model"
            for weight, key in placed
            if graph.shapes[key] != list(weight.shape)
        ],
    }
    if listed := [f"{fault}: {some(names)}" for fault, names in faults.items() if names]:
        raise CannotCheck(f"{name} does not fit the Keras model. {'. '.join(listed)}.")
    if unread := [key for key in graph.keys_below(0) - held if graph.shapes[key]]:
        others = some(sorted({key.partition("/")[0] for key in unread}))
        warnings.warn(
            f"{name}: the weights under {place!r} are checked, and those under {others} are not.", stacklevel=1
        )
    for weight, key in placed:
        backing(weight).assign(tf.cast(reader.get_tensor(key), backing(weight).dtype))


class _Graph:
    """The objects in a checkpoint, each by its number. A *key* names the array that one of them holds."""

    def __init__(self, reader: Any) -> None:
        self._nodes = TrackableObjectGraph.FromString(reader.get_tensor(_GRAPH)).nodes
        self.shapes: dict[str, list[int]] = reader.get_variable_to_shape_map()

    def children(self, node: int) -> dict[str, int]:
        """By name, without the state of training."""
        edges = self._nodes[node].children
        return {edge.local_name: edge.node_id for edge in edges if not _TRAINING_STATE.search(edge.local_name)}

    def key(self, node: int) -> str | None:
        return next(
            (each.checkpoint_key for each in self._nodes[node].attributes if each.name == "VARIABLE_VALUE"), None
        )

    def keys_below(self, top: int) -> set[str]:
        reached, waiting = {top}, [top]
        while waiting:
            new = set(self.children(waiting.pop()).values()) - reached
            reached |= new
            waiting += new
        keys = (key for key in map(self.key, reached) if key)
        # A key is the shortest way to its array, and a SavedModel lists the metrics' among the model's variables too.
        return {key for key in keys if not any(map(_TRAINING_STATE.search, key.split("/")))}

    def paired(self, top: int, model: Any) -> dict[int, str]:
        """The key for each variable, by its id, that the same names lead to in the file and in the model."""
        keys: dict[int, str] = {}
        seen, waiting = set(), [(top, model)]
        for node, item in waiting:
            if (node, id(item)) not in seen:
                seen.add((node, id(item)))
                if key := self.key(node):
                    keys.setdefault(id(item), key)
                else:
                    waiting += self._counterparts(node, item)
        return keys

    def _counterparts(self, node: int, item: Any) -> Iterator[tuple[int, Any]]:
        edges, parts = self._nodes[node].children, _parts(item)
        numbered = sorted((int(m[1]), edge.node_id) for edge in edges if (m := _LAYER.fullmatch(edge.local_name)))
        if numbered and hasattr(item, "layers"):
            # Keras 2 also counts a layer that has only a vocabulary or a metric.
            layers = [layer for layer in item.layers if weights_of(layer)]
            yield from zip([child for _, child in numbered if self.keys_below(child)], layers)
        for edge in edges:
            name = edge.local_name  # Keras 3 has `_kernel` for Keras 2's `kernel`
            if found := [parts[each] for each in (name, f"_{name}", name.lstrip("_")) if each in parts]:
                yield edge.node_id, found[0]


def _parts(item: Any) -> Mapping[str, Any]:
    """By name. Attributes are not read with `getattr`, since the names come from a file and a property runs code."""
    if isinstance(item, (list, tuple)):
        return {str(position): part for position, part in enumerate(item)}
    if isinstance(item, Mapping):
        return item
    attributes = getattr(item, "__dict__", {})
    return {**attributes.get("_self_unconditional_dependency_names", {}), **attributes}


def _shown(key: str) -> str:
    return key.partition("/.ATTRIBUTES")[0]
