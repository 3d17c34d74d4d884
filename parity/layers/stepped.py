"""A pass together with its steps, each as a member of its family."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np

from parity.layers import family_of_kind
from parity.layers.step import Step
from parity.program.walks import Flow
from parity.recording.data import Array, Pass


@dataclass
class SteppedPass(Pass):
    steps: list[Step] = field(default_factory=list)

    @classmethod
    def of(cls, run: Pass) -> SteppedPass:
        steps = [family_of_kind(part.kind)(**vars(part)) for part in run.parts]
        if program := run.program:
            # Indices and flags that are kept as weights are constants of the code, with nothing to pair.
            indices = {weight for value, weight in program.weights.items() if not program.values[value].floating}
            for step in steps:
                step.weights = {role: weight for role, weight in step.weights.items() if weight not in indices}
        return cls(**{each.name: getattr(run, each.name) for each in fields(Pass)}, steps=steps)

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.steps)

    @property
    def input_arrays(self) -> list[Array]:
        return [self.tensors[tensor] for tensor in self.inputs]

    @property
    def output_arrays(self) -> list[Array]:
        return [self.tensors[tensor] for tensor in self.outputs]

    def used_weights(self) -> set[int]:
        """The weights of the steps that lead to an output."""
        return {weight for index in self.flow.upstream(self.outputs) for weight in self.steps[index].weights.values()}

    def without_values(self) -> SteppedPass:
        """The steps and the shapes alone, which take no memory to keep."""
        blanks = [np.broadcast_to(np.zeros((), t.dtype), t.shape) for t in self.tensors]
        return replace(self, tensors=blanks, predicted=[], corrected=[])

    def final_activation(self, tensor: int) -> Step | None:
        """The softmax or sigmoid that an output comes from, with nothing after it but moves."""
        while tensor in self.flow.producer:
            step = self.steps[self.flow.producer[tensor]]
            if not (step.only_moves and step.inputs):
                return step if step.activation in ("softmax", "sigmoid") else None
            tensor = step.inputs[0]
        return None

    def scores(self, position: int) -> Array:
        """An output as it was before its final softmax or sigmoid, or as it is if it has neither."""
        output, head = self.output_arrays[position], self.final_activation(self.outputs[position])
        if head is None:
            return output
        if len(head.description) == 1:
            return self.tensors[head.inputs[0]].reshape(output.shape)
        # Raw code computed the scores within the same step, so they are not stored. The clip keeps them finite.
        shares = np.clip(output.astype(np.float64), 1e-38, 1 - 1e-16)
        return np.asarray(np.log(shares if head.activation == "softmax" else shares / (1 - shares)), output.dtype)
