"""What the rules for convolutions and pooling share: the padding on each side, its fix, and how fixes are tried."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from parity.layers.moves import ZeroPadding
from parity.layers.window import Pads, Window, Windowed
from parity.program.edits import Expression, Fix, SetArguments, edited
from parity.program.graph import Graph, Op, TracedValue
from parity.program.nodes import Ref
from parity.rules.difference import StepDifference, fixes_of
from parity.rules.draft import Draft, tried
from parity.rules.operations import is_of
from parity.torch_side.evaluate import CannotRun, Segment


def for_pad(pads: Sequence[tuple[Any, Any]]) -> tuple[Any, ...]:
    """The amounts before and after each axis in the order that `F.pad` takes, which starts with the last axis.

    >>> for_pad([(0, 1), (2, 3)])
    (2, 3, 0, 1)
    """
    return tuple(amount for pair in pads[::-1] for amount in pair)


@dataclass(frozen=True)
class Pad(Fix):
    """Pad the input of an operation by these amounts, and by nothing else."""

    op: int
    source: int  # its input before any padding
    pads: Pads
    fill: str = ""  # the further argument of `F.pad`
    by_itself: bool = False  # whether the operation's own `padding` can do it
    replaces: bool = False  # whether there is an `F.pad` before it already
    formulas: Sequence[tuple[str, str]] = ()  # the amounts as code, where they depend on a size that may change

    @property
    def _code(self) -> str:
        amounts = ", ".join(map(str, for_pad(self.formulas or self.pads)))
        return f"F.pad(x, ({amounts}){self.fill})"

    @property
    def _padding(self) -> tuple[int, ...] | int:
        return tuple(before for before, _ in self.pads) if self.by_itself else 0

    def apply(self, graph: Graph) -> None:
        op, padded = graph.ops[self.op], self.source
        if not self.by_itself:
            padded = graph.add_value(TracedValue((), graph.values[self.source].dtype))
            Expression(self._code, {"x": self.source}).add_to(graph, op, padded)
        graph.ops[self.op] = op.with_arguments(input=Ref(padded), padding=self._padding)

    def __str__(self) -> str:
        text = f"use padding={self._padding}" + ("" if self.by_itself else f" after {self._code}")
        return text + (", in place of the present padding" if self.replaces else "")


@dataclass(frozen=True)
class WindowPair:
    """A Keras step and a PyTorch operation that each slide a window. Either may have a padding layer before it."""

    difference: StepDifference
    index: int
    step: Windowed
    position: int
    op: Op
    window: Window  # PyTorch's

    @cached_property
    def zero_padding(self) -> ZeroPadding | None:
        return next((s for _, s in self.difference.steps(ZeroPadding) if s.outputs == self.step.inputs), None)

    @cached_property
    def pad(self) -> int | None:
        """The position of the `F.pad` just before the operation."""
        graph, value = self.difference.graph, self.op.kwargs["input"].value
        value = tap.inputs[0] if (tap := graph.producer(value)) and tap.kind == "tap" else value
        index = graph.values[value].op
        return index if index in self.difference.ops and self.difference.ops[index].kind == "pad" else None

    @property
    def pad_arguments(self) -> dict[str, object]:
        return {"mode": "constant", "value": None} if self.pad is None else self.difference.ops[self.pad].kwargs

    @property
    def source(self) -> int:
        """The operation's input, before any `F.pad`."""
        return int((self.op if self.pad is None else self.difference.ops[self.pad]).kwargs["input"].value)

    @property
    def step_pads(self) -> Pads:
        """What the Keras step pads by itself."""
        sizes = self.step.spatial(self.difference.tensors[self.step.inputs[0]].shape)
        return self.step.window.keras_pads(self.step.padding, sizes)

    @property
    def keras_pads(self) -> Pads:
        return _plus(self.step_pads, self.zero_padding.pads if self.zero_padding else [])

    @property
    def has_free_sizes(self) -> bool:
        """Whether a fix has to hold at other sizes too. A subclassed model does not say."""
        program = self.difference.replay.run.program
        free = program.free_axes if program and self.difference.plan.outline.format > 1 else []
        return free is None or any(axis > 0 for axes in free for axis in axes)

    @property
    def formulas(self) -> list[tuple[str, str]]:
        """Keras's padding as code, if it changes with the size of an axis that is free."""
        window = self.step.window
        if not self.has_free_sizes or self.zero_padding or self.step.padding != "same":
            return []
        formulas = [
            _same(f"x.shape[{axis}]", *both)
            for axis, both in enumerate(zip(window.reach, window.stride, strict=True), 2)
        ]
        return formulas if "x" in str(formulas) else []

    @property
    def torch_pads(self) -> Pads:
        amounts = [] if self.pad is None else list(self.difference.ops[self.pad].kwargs["pad"])
        rank = len(self.window.size)
        before = np.reshape([*amounts, *[0] * 2 * rank][: 2 * rank], (rank, 2))[::-1].tolist()
        return _plus(self.window.torch_pads(self.op), before)

    @property
    def _pads_earlier_in_keras(self) -> bool:
        """Whether a padding layer comes before the step, with other steps but no window between them."""
        plan, tensor = self.difference.plan, (self.zero_padding or self.step).inputs[0]
        while (index := plan.flow.producer.get(tensor)) in self.difference.region:
            step = plan.steps[index]
            if isinstance(step, ZeroPadding | Windowed) or not step.inputs:
                return isinstance(step, ZeroPadding)
            if any(node.kind == "pad" for node in step.nodes):
                return self._pads_earlier_in_torch  # raw code does not show where it pads, so it rules nothing out
            tensor = step.inputs[0]
        return False

    @property
    def _pads_earlier_in_torch(self) -> bool:
        graph, value = self.difference.graph, self.source
        while (index := graph.values[value].op) in self.difference.ops:
            op = graph.ops[index]
            data = [each for each in op.inputs if graph.values[each].varies]
            if op.kind == "pad" or is_of(op, Windowed) or not data:
                return op.kind == "pad"
            value = data[0]
        return False

    def draft(self, rule: str, message: str, fix: object, keras: object, torch: object) -> Draft:
        return self.difference.draft(rule, message, fix, keras, torch, step=self.index, op=self.op)

    def other_setting(self, rule: str, name: str, keras: object, torch: object) -> list[Draft]:
        """A draft for one of the operation's arguments, if its two values differ."""
        message = f"Keras has a {name.replace('_', ' ')} of {keras}, and PyTorch has {torch}"
        return [self.draft(rule, message, SetArguments(self.position, {name: keras}), keras, torch)] * (keras != torch)

    def other_padding(self, fill: str = "", *, by_itself: bool = True) -> list[Draft]:
        """A draft for the amount of padding, if that differs."""
        if self.difference.distance and self._pads_earlier_in_keras != self._pads_earlier_in_torch:
            return []  # the layer's own amounts say nothing then, and to change them would pad twice or not at all
        keras, torch = self.keras_pads, self.torch_pads
        message = (
            f'Keras pads {keras} (padding="{self.step.padding}"; before and after each axis), and PyTorch pads {torch}'
        )
        if not (is_even := all(before == after for before, after in keras)):
            message += "; Keras's padding is asymmetric"
        formulas, replaces = self.formulas, self.pad is not None
        if keras != torch and not formulas and (small := self._one_argument(fill)):
            return [replace(self.draft("padding", message, small, keras, torch), op=self.difference.ops[small.op])]
        fix = Pad(self.position, self.source, keras, fill, by_itself and is_even and not formulas, replaces, formulas)
        return [self.draft("padding", message, fix, keras, torch)] * (keras != torch)

    def _one_argument(self, fill: str) -> SetArguments | None:
        """Where the port has an `F.pad` of its own, one amount is wrong: either that one's or the operation's."""
        if self.pad is None or ((pad := self.difference.ops[self.pad]).scope == self.op.scope and pad.in_module):
            return None
        amounts = for_pad(self.keras_pads)
        if tuple(pad.kwargs["pad"]) == amounts:
            return SetArguments(self.position, {"padding": 0})
        is_filled = not fill or pad.kwargs["value"] == -np.inf
        is_alone = not np.any(self.window.torch_pads(self.op))
        return SetArguments(self.pad, {"pad": amounts}) if is_filled and is_alone and not pad.in_module else None

    def trying(self, drafts: Sequence[Draft], output: int) -> list[Draft]:
        """Try the fixes on this layer alone: from Keras's input to the value `output`, which should be Keras's.

        The rest of the segment is left out, because it may have faults of its own, or sizes that no longer fit.
        """
        if not drafts or len(fixes := fixes_of(drafts)) < len(drafts):
            return list(drafts)
        difference, step, graph = self.difference, self.step, edited(self.difference.graph, fixes)
        given, expected = (difference.tensors[t] for t in ((self.zero_padding or step).inputs[0], step.outputs[0]))
        if not step.has_channels_first:
            given, expected = np.moveaxis(given, -1, 1), np.moveaxis(expected, -1, 1)
        try:
            (result,) = Segment.of(graph, [output], {self.source}).forward(
                lambda start: given if start == self.source else difference.replay.given(start), precise=True
            )
        except CannotRun:
            return list(drafts)
        if result.shape != expected.shape:
            return list(drafts)
        result, links = np.moveaxis(result, 1, -1), difference.plan.pairing.map.by_weight
        if any(link.only == "to torch" for link in links.get(step.weights.get("bias", -1), ())):
            result = result + difference.keras_weight(step.weights["bias"])  # PyTorch has it in a later mean
        return tried(drafts, difference.equal(np.moveaxis(expected, 1, -1), result))


def _same(size: str, reach: int, stride: int) -> tuple[str, str]:
    """What "same" adds before and after an axis, as code.

    >>> _same("n", 3, 2), _same("n", 3, 1)
    (('n % 2', '1'), ('1', '1'))
    """
    if stride == 1 or reach == 1:
        return str((reach - 1) // 2), str(reach // 2)
    if stride == 2:
        varying = f"{reach // 2 - 1} + {size} % 2".removeprefix("0 + ")
        return (varying, str(reach // 2)) if reach % 2 else (str(reach // 2 - 1), varying)
    total = f"{reach - 1} - ({size} - 1) % {stride}"
    total = f"({total})" if reach >= stride else f"max({total}, 0)"
    return f"{total} // 2", f"({total} + 1) // 2"


def _plus(first: Pads, second: Sequence[Sequence[int]]) -> Pads:
    return [(a + c, b + d) for (a, b), (c, d) in zip(first, second, strict=True)] if second else first
