"""Read from a program what the model does with each of its inputs. That says which values a probe may put there."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parity.layers.code import RawCode
from parity.layers.embedding import Embedding
from parity.layers.lookups import Categories, Lookup, Vectorization
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.program import vocabulary
from parity.program.calls import Program, Scope
from parity.program.nodes import Node, Ref, leaves
from parity.program.thresholds import COMPARISONS, KerasThresholds
from parity.recording.data import Pass

_TURNS = 4  # how many times a probe's values go round, where the model takes them modulo something
_JOINS = ("Concatenate", "Add", "Subtract", "concatenate")
_MIXES_POSITIONS = ("matmul", "einsum", "tensordot", "dot_product_attention", "Dot")


@dataclass(frozen=True)
class Span:
    """Some columns of an input go into a table, which takes these values of them."""

    columns: tuple[int, ...] | None  # None for all
    ids: range


@dataclass(frozen=True)
class _View:
    """A value that is made of one input and constants alone."""

    index: int  # of that input
    columns: tuple[int, ...] | None = None  # None for all
    offset: int | None = 0  # what was added to it, or None if it was changed in another way

    @property
    def is_plain(self) -> bool:
        return self.columns is None and self.offset == 0


@dataclass
class Use:
    group: int  # inputs whose positions belong together have the same group, as ids and their mask do
    rows: int = 0  # of the smallest table that it indexes, or 0
    vocabulary: list[Any] = field(default_factory=list)  # what its lookup layers know, and one value that they do not
    separator: str | None = None  # it is text, of several entries of the vocabulary with this between them
    tokens: int = 0  # how many of those Keras keeps, or 0 for all
    is_plain: bool = True  # each table takes all of it, as it is
    spans: list[Span] = field(default_factory=list)  # or else what each table takes
    is_index: bool = False  # some of it is made an integer, or is tested for equality
    is_numbers: bool = False  # some of it reaches a layer as a quantity
    filler: float | None = None  # the value that marks a padded position
    marks: list[float] = field(default_factory=list)  # the constants that it is compared with


def uses_of(run: Pass, layer_at: Callable[[str], Any]) -> list[Use]:
    """`layer_at` gives the Keras layer that has a path."""
    assert run.program is not None
    reader = _Reader(run.program, layer_at)
    steps = (step for step in SteppedPass.of(run).steps if not isinstance(step, RawCode))
    stock = {id(step.nodes[0]): step for step in reversed(list(steps))}
    for node in run.program.all_nodes():
        if not isinstance(node, Scope) and node.kind not in vocabulary.SIZES:
            reader.read(node, stock.get(id(node)))
    return reader.uses


class _Reader:
    def __init__(self, program: Program, layer_at: Callable[[str], Any]) -> None:
        self._program, self._layer_at, self._thresholds = program, layer_at, KerasThresholds(program)
        self.uses = [Use(index) for index in range(len(program.inputs))]
        self._sources = {value: {index} for index, value in enumerate(program.inputs)}
        self._bare = {value: _View(index) for index, value in enumerate(program.inputs)}
        self._met: set[int] = set()  # the inputs that have met a layer or another input

    def read(self, node: Node, step: Step | None) -> None:
        data = [value for value in node.inputs if value in self._sources]
        if not data:
            return
        sources = set().union(*(self._sources[value] for value in data))
        self._sources.update((value, sources) for value in node.outputs)
        if any(self._sources[value] != sources for value in data):
            self._join(node, data)
        bare = [value for value in data if value in self._bare]
        is_passed_on = [self._note(node, step, value) for value in bare]
        if len(sources) == 1 and len(bare) == len(data) and all(is_passed_on):
            self._bare.update((value, self._view(node, step, bare)) for value in node.outputs)
        else:
            self._met |= sources

    def _view(self, node: Node, step: Step | None, operands: list[int]) -> _View:
        """What is left of an input after a node."""
        view, shape = self._bare[operands[0]], self._program.values[operands[0]].shape
        if step.only_moves if step else node.kind in vocabulary.MOVES:
            return view
        other = node.args[-1] if node.args and len(operands) == 1 else None
        shift = self._thresholds.whole_number(other) if node.kind in ("add", "subtract") else None
        if shift is not None and view.offset is not None:
            return replace(view, offset=view.offset + (shift if node.kind == "add" else -shift))
        is_whole = view.columns is None and shape == self._program.values[self._program.inputs[view.index]].shape
        if node.kind == "get_item" and is_whole and not any(leaves(other, (Ref, list))):
            picked = np.broadcast_to(np.arange(shape[-1]), shape)[other]
            return replace(view, columns=tuple(np.unique(picked).tolist()))
        return replace(view, offset=None)

    def _note(self, node: Node, step: Step | None, value: int) -> bool:
        """Note what a node does with an input. Returns whether its result is still only that input, changed."""
        view = self._bare[value]
        index, is_plain = view.index, view.is_plain
        use, constants = self.uses[index], self._thresholds([node])
        if node.kind in COMPARISONS or isinstance(step, Categories):
            use.marks += constants if view.offset == 0 else []
        if node.kind in ("isnan", "nan_to_num", "isfinite") and view.offset == 0:
            use.marks.append(math.nan)
        if node.kind == "mod" and (base := self._thresholds.whole_number(node.args[-1])) and view.offset is not None:
            use.spans.append(Span(view.columns, range(_TURNS * abs(base))))
        if rows := self._table_rows(node, step, value):
            use.rows, use.is_plain, use.is_index = min(use.rows or rows, rows), use.is_plain and is_plain, True
            if view.offset is not None:
                use.spans.append(Span(view.columns, range(-view.offset, rows - view.offset)))
            elif not any(span.columns == view.columns for span in use.spans):
                use.spans.append(Span(view.columns, range(0)))  # nothing is known to be valid
            use.filler = 0 if isinstance(step, Embedding) and step.masks_zero and is_plain else use.filler
        elif isinstance(step, Vectorization):
            if step.separator is not None and is_plain:
                use.vocabulary += _vocabulary(self._layer_at(step.layer))
                use.separator, use.tokens = step.separator, step.settings.get("output_sequence_length", 0)
        elif isinstance(step, Lookup):
            use.vocabulary += _vocabulary(self._layer_at(step.layer))
            use.filler, use.is_index = step.settings.get("mask_token", use.filler), True
        elif node.kind in ("equal", "not_equal") and constants:
            use.filler, use.is_index = constants[0] if use.filler is None and is_plain else use.filler, True
        elif node.kind == "cast":
            use.is_index |= "int" in self._program.values[node.outputs[0]].dtype
        elif node.kind == "Masking" and step:
            use.filler = step.settings["mask_value"]
        has_weights = bool(step and step.weights) or not self._program.weights.keys().isdisjoint(node.inputs)
        use.is_numbers |= not rows and node.inputs[0] == value and has_weights
        use.is_numbers |= node.kind in _JOINS
        return not (rows or has_weights or isinstance(step, Categories))

    def _table_rows(self, node: Node, step: Step | None, value: int) -> int:
        """The size of the table that a node looks this value up in, or 0."""
        if step:
            return step.table_rows or 0
        if node.kind == "one_hot" and isinstance(node.args[1], int):
            return node.args[1]
        if node.kind in vocabulary.LOOKUPS and node.inputs[0] != value and node.inputs[0] not in self._sources:
            axis = node.kwargs.get("axis")
            return (self._program.values[node.inputs[0]].shape or (0,))[axis if isinstance(axis, int) else 0]
        return 0

    def _join(self, node: Node, data: list[int]) -> None:
        """Two sequences belong together if they are merged position by position. A mask belongs to what it meets."""
        shapes = {self._program.values[value].shape[:2] for value in (*data, *node.outputs[:1])}
        is_apart = sum(len(self._sources[value]) for value in data) == len(
            set().union(*map(self._sources.__getitem__, data))
        )
        is_aligned = is_apart and len(shapes) == 1 and node.kind not in _MIXES_POSITIONS
        sources = set().union(*(self._sources[value] for value in data))
        unmet = (self._program.values[self._program.inputs[index]] for index in sources - self._met)
        lengths = {self._program.values[self._program.inputs[index]].shape[1:2] for index in sources}
        is_mask = node.kind not in _MIXES_POSITIONS and any(value.shape[-1:] in lengths for value in unmet)
        if (is_aligned and len(self._program.values[data[0]].shape) > 2) or is_mask:
            groups = {self.uses[index].group for index in sources}
            for use in self.uses:
                use.group = min(groups) if use.group in groups else use.group


def _vocabulary(layer: Any) -> list[Any]:
    """Each entry, and unknown values if the layer takes them: one in a gap, and one above all."""
    known = [np.asarray(entry).item() for entry in layer.get_vocabulary(include_special_tokens=False)]
    if getattr(layer, "invert", False):
        return []
    if not known or not getattr(layer, "num_oov_indices", 1):
        return known
    if isinstance(known[0], str):
        return [*known, "unknown" + max(known, key=len).replace(" ", "")]
    taken = set(known)
    return list(dict.fromkeys([*known, next(n + 1 for n in sorted(known) if n + 1 not in taken), max(known) + 1]))
