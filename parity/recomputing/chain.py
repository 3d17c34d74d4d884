"""Compute the tensors of a pass again, each step from the results of those before it."""

import ast
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.matching.connect import weights_of
from parity.recording.data import Array, Pass, Recording
from parity.source.port.helpers import with_helpers
from parity.torch_side.translated import Translated
from parity.translation.step import Function, Steps


@dataclass(frozen=True, eq=False)
class Producer:
    """One step, with the tensors that it is the first to give."""

    step: Step
    results: list[int]
    known: frozenset[int]  # the values of the program that are there before it


class Chain:
    def __init__(self, run: Pass, recording: Recording, *, is_keras_2: bool) -> None:
        assert run.program is not None
        self.run, self._program = SteppedPass.of(run), run.program
        self._weight = weights_of(run, recording) if run.draws else recording.weight
        self._steps = Steps(
            run.program, recording.outline.weights, is_training=run.kind == "training", is_keras_2=is_keras_2
        )
        self._position = {value: position for position, value in enumerate(run.stored)}
        self._functions: dict[tuple[Producer, str], Function] = {}
        self.producers = list(_producers(self.run))

    def reads(self, producer: Producer) -> list[int]:
        """The tensors that the translation of a step starts from."""
        values = self._function(producer, "float64").reads
        return [self._position[value] for value in values if value not in self._program.weights]

    def translated(
        self, producer: Producer, precision: str = "float64", moved: Callable[[Array], Array] = np.asarray
    ) -> Translated:
        """Each of the layer's weights goes through `moved` first."""
        function = self._function(producer, precision)
        state = {
            member: {key: moved(each.make(*map(self._weight, each.weights))) for key, each in stored.items()}
            for member, stored in function.stored.items()
        }
        helpers = [statement for statement in with_helpers(function.code, set()) if statement not in function.code]
        text = "\n".join(map(ast.unparse, [*helpers, *function.code]))
        return Translated(text, function.data, state, precision)

    def operands(self, producer: Producer, tensor: Callable[[int], Array], precision: str = "float64") -> list[Array]:
        weights, values = self._program.weights, self._function(producer, precision).reads
        return [self._weight(weights[value]) if value in weights else tensor(self._position[value]) for value in values]

    def computed(self, wanted: Container[int], *, rounds: bool) -> list[Array]:
        """The pass's tensors, with the `wanted` ones computed again. Each step runs in float64.

        If it `rounds`, a step starts from the very tensors that the result holds, as a replay of it will. Otherwise
        nothing is rounded on the way, so that every machine finds the same values, even beside a ReLU's corner.
        """
        tensors, unrounded = list(self.run.tensors), dict[int, Array]()
        producers = [producer for producer in self.producers if producer.results[0] in wanted]
        readers = Counter(tensor for producer in producers for tensor in self.reads(producer))

        def latest(tensor: int) -> Array:
            return unrounded.get(tensor, tensors[tensor])

        for producer in producers:
            results = self.translated(producer)(self.operands(producer, latest))
            for tensor, result in zip(producer.results, results, strict=True):
                tensors[tensor] = self.as_recorded(tensor, result)
                if not rounds:
                    unrounded[tensor] = result
            readers.subtract(self.reads(producer))
            for tensor in [tensor for tensor in unrounded if not readers[tensor]]:
                del unrounded[tensor]
        return tensors

    def as_recorded(self, tensor: int, result: Array) -> Array:
        if result.shape != (shape := self._program.values[self.run.stored[tensor]].shape):
            raise ValueError(f"a result has the shape {result.shape}, and not {shape}")
        return np.asarray(result, self.run.tensors[tensor].dtype, order="C")

    def _function(self, producer: Producer, precision: str) -> Function:
        if (producer, precision) not in self._functions:
            results = [self.run.stored[tensor] for tensor in producer.results]
            self._functions[producer, precision] = self._steps.function(results, producer.known, precision)
        return self._functions[producer, precision]


def _producers(run: SteppedPass) -> Iterator[Producer]:
    def values(tensors: Sequence[int] | set[int]) -> frozenset[int]:
        return frozenset(run.stored[tensor] for tensor in tensors)

    made = {tensor for step in run.steps for tensor in step.outputs if tensor not in step.inputs}
    known = values(run.inputs) | values(set(range(len(run.stored))) - made)  # the rest are dropout's masks
    for step in run.steps:
        if results := [tensor for tensor in dict.fromkeys(step.outputs) if run.stored[tensor] not in known]:
            yield Producer(step, results, known)
            known |= values(results)
