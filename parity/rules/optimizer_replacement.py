"""The optimizer of `parity.optim` that takes Keras's steps, with the groups that this port's tensors need."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.matching.links import Link, add_into
from parity.measure.updates import Updates
from parity.recording.data import Schedule
from parity.torch_side import optimizer_code
from parity.torch_side.optimizer_fixes import UseOptimizer

ByTensor = dict[str, dict[str, Any]]


def equal_optimizer(updates: Updates) -> UseOptimizer | None:
    """None if `parity.optim` has no such optimizer. Tensors that need the same settings of their own share a group."""
    recorded, keras = updates.recorded, updates.recorded.settings["optimizer"]
    own: ByTensor = defaultdict(dict, _undecayed(updates) if updates.loss.penalty else penalties_and_decays(updates))
    for name, constraint in _constraints(updates):
        own[name]["constraint"] = constraint
    together = list(_split_weights(updates)) if "clipnorm" in keras else []
    for name, packed in _packed(updates) if "clipnorm" in keras else ():
        own[name]["packed"] = packed
    groups = [(names, own[names[0]] | {"clip_together": True}) for names in together]
    alike = defaultdict(list)
    for name in (name for name in own if own[name] and not any(name in names for names in together)):
        alike[str(own[name])].append(name)
    groups += [(names, own[names[0]]) for names in alike.values()]
    first = [update.rate for update in recorded.updates]  # all that an older recording has
    schedules = recorded.schedules or [Schedule("", {}, [], list(range(len(first))), first, None)]
    return UseOptimizer.like(keras, optimizer_code.rate(schedules[0]), groups)


def penalty_factors(updates: Updates) -> ByTensor:
    """The factors of Keras's regularisers."""
    return {
        link.slot.tensor: {key: float(f"{entry[key]:.6g}") for key in ("l1", "l2") if entry[key]}
        for entry in updates.recorded.settings["regularisers"]
        for link in _links(updates, entry["weight"])
    }


def penalties_and_decays(updates: Updates) -> ByTensor:
    factors, undecayed = penalty_factors(updates), _undecayed(updates)
    return {name: factors.get(name, {}) | undecayed.get(name, {}) for name in factors | undecayed}


def _links(updates: Updates, weight: int) -> list[Link]:
    return [link for link in updates.map.by_weight.get(weight, ()) if not link.only]


def _undecayed(updates: Updates) -> ByTensor:
    undecayed = updates.recorded.settings.get("undecayed", ())
    spared = (weight for weight in undecayed if updates.outline.weights[weight].trainable)
    return {
        link.slot.tensor: {"weight_decay": 0.0} for weight in spared for link in updates.map.by_weight.get(weight, ())
    }


def _constraints(updates: Updates) -> Iterator[tuple[str, optimizer_code.Code]]:
    for entry in (entry for entry in updates.recorded.settings["constraints"] if "config" in entry):
        shape, links = updates.outline.weights[entry["weight"]].shape, _links(updates, entry["weight"])
        numbers = optimizer_code.norm_numbers(shape, entry["config"])
        for name in dict.fromkeys(link.slot.tensor for link in links):
            tensor = np.zeros(updates.model.tensors[name].shape)
            for link in (link for link in links if link.slot.tensor == name):
                add_into(tensor, link.slot.pick, link.to_torch(numbers))
            dims = optimizer_code.constant_dims(tensor)
            if code := optimizer_code.constraint(entry["name"], entry["config"], dims):
                yield name, code


def _packed(updates: Updates) -> Iterator[tuple[str, int | list[int]]]:
    """The tensors that hold several Keras weights, with their number or, if they differ in size, their rows."""
    for name in sorted(updates.probing.tensors):
        shape = updates.model.tensors[name].shape
        links = [link for link in updates.map.by_tensor[name] if not link.only]
        if len({link.weight for link in links}) < 2:
            continue
        sizes = Counter[int]()
        for link in sorted(links, key=lambda link: link.slot.start):
            sizes[link.weight] += link.slot.size
        rows = [size // math.prod(shape[1:]) for size in sizes.values()]
        if sum(rows) == shape[0]:
            yield name, len(rows) if len(set(rows)) == 1 else rows


def _split_weights(updates: Updates) -> Iterator[list[str]]:
    """The tensors that share one Keras weight, as a GRU's two biases do."""
    taken: set[str] = set()
    for weight in updates.probing.weights:
        names = list(dict.fromkeys(link.slot.tensor for link in _links(updates, weight)))
        if len(names) > 1 and taken.isdisjoint(names):
            taken.update(names)
            yield names
