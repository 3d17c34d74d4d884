"""Randomness in training that cannot be replayed: augmentation that the port leaves out, and draws of its own."""

from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from parity.checks.referee import Referee
from parity.errors import CannotCheck
from parity.layers.dropout import is_augmentation
from parity.layers.stepped import SteppedPass
from parity.matching.binding import Pairing
from parity.matching.differences import ExtraDraw, MissingDraw
from parity.measure import draws
from parity.measure.floor import epsilon_of
from parity.program.graph import Graph, Op
from parity.recording.data import Training
from parity.recording.seeded import few
from parity.rules import rounding
from parity.rules.draft import Draft
from parity.torch_side import untraced

RULES = ("randomness", "dropout-rate")  # those that name a draw which only one side seems to make


def without_augmentation(run: SteppedPass) -> tuple[SteppedPass, list[str]]:
    """The pass from its augmented inputs on, and the layers that were cut off."""
    inputs, steps, layers = list(run.inputs), [], []
    for step in run.steps:
        is_leading = len(step.inputs) == 1 and step.inputs[0] in inputs and len(run.flow.users[step.inputs[0]]) == 1
        if is_leading and is_augmentation(step) and len(step.outputs) == 1:
            inputs[inputs.index(step.inputs[0])] = step.outputs[0]
            layers.append(step.layer)
        else:
            steps.append(step)
    return replace(run, inputs=inputs, steps=steps), layers


def may_augment(graph: Graph) -> bool:
    """Whether the port draws numbers before it reads a weight."""
    before = takewhile(lambda op: all(graph.values[value].tensor is None for value in op.inputs), graph.ops)
    return any(op.kind in ("random", "rand", "rand_like") for op in before)


def augmentation_note(layers: list[str]) -> Draft:
    message = (
        f"Keras augments its batches in {', '.join(layers)}, and the port does not: it was given Keras's augmented"
        " values"
    )
    return Draft("augmentation", message, "do the same in the data pipeline", layer=layers[0])


@dataclass(frozen=True)
class Unshared:
    """The draws of a training call that have no counterpart which can be given the same numbers."""

    steps: list[int]
    ops: list[Op]
    run: SteppedPass

    @classmethod
    def of(cls, pairing: Pairing, run: SteppedPass) -> "Unshared":
        hidden = (index for index, step in enumerate(run.steps) if step.has_hidden_draws)
        missing = (each.step or 0 for each in pairing.differences if isinstance(each, MissingDraw))
        extra = (each.site.op for each in pairing.differences if isinstance(each, ExtraDraw) and each.site)
        ops = [pairing.graph.ops[index] for index in (*rounding.hidden_draws(pairing.graph), *extra)]
        # Plain dropouts that do not pair up are in different places, which the ordinary findings say.
        is_plain = not rounding.cannot_share(pairing, run)
        steps = sorted({*hidden, *missing})
        if is_plain:
            steps, ops = [index for index in steps if cls._augments(run, index)], []
        return cls(steps, ops, run)

    @staticmethod
    def _augments(run: SteppedPass, index: int) -> bool:
        """Whether a step augments data that no weight has touched, as after a `Rescaling`."""
        before = run.flow.upstream(run.steps[index].inputs)
        is_trained = any(run.steps[each].weights and run.steps[each].kind != "Normalization" for each in before)
        return is_augmentation(run.steps[index]) and not is_trained

    def names(self, draft: Draft) -> bool:
        """Whether a finding says no more than that one of these draws has no counterpart."""
        is_at_one = draft.op is not None and any(draft.op.outputs == op.outputs for op in self.ops)
        return draft.rule in RULES and (draft.step in self.steps or is_at_one)

    def compare(self, referee: Referee, recorded: Training, pairing: Pairing) -> tuple[list[Draft], list[Draft]]:
        """The findings and the notes."""
        layers = list(dict.fromkeys(self.run.steps[index].layer for index in self.steps))
        if not self.ops:
            return [], [augmentation_note(layers)]
        drawing = [index for index in self.steps if not is_augmentation(self.run.steps[index])]
        if len(drawing) > len(self.ops):
            message = f"Keras draws in {len(drawing)} places ({', '.join(layers)}), and PyTorch in {len(self.ops)}"
            return [Draft("randomness", message, "add the missing dropout or noise", step=drawing[-1])], []
        is_augmented = any(map(is_augmentation, SteppedPass.of(recorded.forward).steps))
        if is_augmented and not may_augment(pairing.graph):
            raise CannotCheck(
                f"the draws of the Keras layer {layers[-1]!r} can only be compared by the statistics of the outputs,"
                " which Keras's augmentation changes: check the model without its augmentation layers"
            )
        if not recorded.draws:
            raise CannotCheck(
                f"PyTorch cannot be given the draws of the Keras layer {layers[0]!r}, and there are no samples of"
                " Keras's outputs to compare: draw with F.dropout, rand or randn as Keras does, or record again"
                " with fewer rows"
            )
        connection, count = referee.connection, len(recorded.draws[0])
        with untraced.holding(connection.model, referee.weights):
            calls = list(untraced.in_training(connection.model, referee.inputs, connection.feed, count))
        found = []
        for position, index in pairing.outputs.items():
            layout = pairing.anchors[pairing.graph.outputs[index]].arrangement
            torch = np.array([few(layout.to_keras(outputs[index])) for outputs in calls])
            found.append(draws.compare(recorded.draws[position], torch, epsilon_of(connection.outline.precision)))
        worst = max(found, key=lambda statistic: statistic.standard_errors)
        values = f"{worst.keras:.4g}", f"{worst.torch:.4g}"
        measured = f"{worst.name} of the outputs over {count} draws: keras {values[0]}, torch {values[1]}"
        measured += f", {worst.standard_errors:.1f} standard errors apart"
        draft = Draft("", "", "", *values, self.steps[0], self.ops[0], measured=measured)
        if worst.agrees:
            message = (
                f"the draws in {', '.join(layers)} cannot be shared, so only the means and the spread of the outputs"
                " were compared for them, which can miss a small difference in a rate; the gradients through them were"
                " compared in evaluation mode"
            )
            return [], [replace(draft, rule="draws-not-shared", message=message)]
        message = f"both sides draw random numbers here, and the {worst.name} of their outputs differs"
        return [replace(draft, rule="randomness", message=message, fix="draw with Keras's rate, shape and scale")], []
