"""Gather what the replays of one pairing show: the worst distance at each step, and the causes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from parity.checks.distances import measure
from parity.checks.floor import Distance
from parity.checks.replay import Plan, Replay
from parity.checks.waivers import Waivers
from parity.errors import CannotCheck
from parity.pairing.flow import only_moves
from parity.recording.data import Array, Outline, Pass
from parity.rules import forward, noise, shapes, structure
from parity.rules.fault import Cause, Fault
from parity.torch_side.evaluate import CannotRun
from parity.torch_side.graph import MOVES
from parity.torch_side.model import TorchModel

_MADE_UP_FOR = ("missing-bias", "missing-scale", "extra-bias", "extra-scale", "dropout-rate", "dropout-in-evaluation")


class Forward:
    def __init__(self, plan: Plan, run: Pass, outline: Outline, model: TorchModel, waivers: Waivers) -> None:
        self._waivers = waivers
        self.plan, pairing = plan, plan.pairing
        self.multiples: dict[int, float] = {}  # by Keras step
        self.errors: dict[int, float] = {}
        self.notes: list[Cause] = []
        self._structural = [*noise.randomness(pairing, run), *noise.precision(pairing, run, outline, model)]
        self._found: dict[int, list[Cause]] = {}  # by anchor
        self._shown: set[int] = set()  # anchors with a conclusive comparison
        self._broken_steps = {cause.step for cause in self._structural if cause.rule == "randomness"}
        self._broken_ops = {index for index, op in enumerate(pairing.graph.ops) if op.name == "random"}
        self._broken_values: set[int | None] = set()
        self._consequences: list[Cause] = []
        for problem, cause in structure.causes(pairing, run, outline, model, training=pairing.graph.loss is not None):
            site, binding = problem.site, pairing.bindings.get(-1 if problem.step is None else problem.step)
            is_supplied = not problem.rule.startswith("missing-") or bool(binding and binding.edits)
            if structure.is_note(problem, model):
                self.notes.append(cause)
                continue
            if (problem.rule in structure.UNCOMPARABLE and not (site and site.kind == "dropout")) or not is_supplied:
                self._broken_steps.add(problem.step)
                self._broken_ops |= {site.op} if site else set()
                self._broken_values |= {site.port, site.output} if site and problem.rule == "layer-order" else set()
            elif cause.rule in _MADE_UP_FOR:
                cause = replace(cause, verified=True)
            follows = problem.rule == "layer-shape" and shapes.follows_from_input(problem, pairing, run)
            # Heads of another width leave none of that attention's projections a counterpart.
            narrow = {run.steps[c.step or 0].layer for c in self._structural if c.rule == "attention-head-width"}
            follows |= run.steps[cause.step or 0].layer in narrow
            (self._consequences if follows else self._structural).append(cause)

    @property
    def is_whole(self) -> bool:
        """Whether every layer has a counterpart that can take its weights."""
        return not (self._broken_steps or self._broken_ops)

    @property
    def causes(self) -> list[Cause]:
        numeric = [cause for causes in self._found.values() for cause in causes]
        failing = {cause.step for cause in numeric}
        found = [replace(c, verified=c.verified and c.step not in failing) for c in self._structural] + numeric
        # A size that only follows from an earlier finding is left out, but never for the sake of a waived one.
        standing = self._waivers.standing(self._consequences, self.plan.steps)
        found += [cause for cause in self._consequences if cause not in standing]
        first = min((cause.step or 0 for cause in self._waivers.standing(found, self.plan.steps)), default=None)
        return found + [cause for cause in standing[:1] if first is None or (cause.step or 0) < first]

    @property
    def faulty_steps(self) -> set[int]:
        """The Keras steps that may be wrong in PyTorch."""
        behind = {index for value in self._found for index in self.plan.regions.get(value, ())}
        return behind | {cause.step for cause in self.causes if cause.step is not None}

    def compare(self, replay: Replay, keras: Callable[[int], Array], *, own: bool = False) -> None:
        """On the user's `own` weights and data the floor is always measured, as the report shows it."""
        try:
            distances = measure(replay, measured=own, known=self._found.keys() | self._excused)
        except CannotRun as error:
            raise CannotCheck(f"a PyTorch step could not be run again on Keras's values: {error}") from error
        self._shown |= replay.dropped | {value for value, distance in distances.items() if distance.conclusive}
        wrong = {self.plan.anchors[value].tensor for value, distance in distances.items() if not distance.agrees}
        for value, distance in distances.items():
            fault = None if distance.agrees else Fault(replay, value, self.plan.anchors[value].tensor, distance, keras)
            if fault and (value in self._excused or self._is_repeat(fault, wrong)):
                self._found.setdefault(value, forward.geometry(fault))
                continue
            # Near zero most functions look alike, so the small probe never overrules another pass.
            is_open = any(cause.rule == "unexplained" for cause in self._found.get(value, ())) and not replay.is_small
            if fault and (value not in self._found or is_open):
                causes = forward.diagnose(fault)
                if not is_open or any(cause.verified for cause in causes):
                    self._found[value] = causes
            self._note(
                self._found[value][0].step
                if fault and self._found[value]
                else self.plan.flow.producer.get(self.plan.anchors[value].tensor),
                distance,
                own=own,
            )
        for ours, tensor in enumerate(replay.run.outputs):
            self._output(replay, ours, tensor, keras)

    def _is_repeat(self, fault: Fault, wrong: set[int]) -> bool:
        """A wrong value that has several users is corrected only where it is compared, and reaches the others."""
        plan = self.plan
        used = {plan.anchors[start].tensor for start in fault.starts}
        if any(
            tensor in wrong - used - {fault.tensor} for index in fault.region for tensor in plan.steps[index].inputs
        ):
            return not self._found.get(fault.value)
        for value in (value for value, causes in self._found.items() if causes and value in plan.segments):
            code = {index for index in plan.segments[value].ops if fault.graph.ops[index].name not in MOVES}
            is_twin = plan.anchors[value].tensor == fault.tensor and plan.segments[value].starts == fault.segment.starts
            if is_twin or (code and code <= set(fault.segment.ops)):
                return not self._found.get(fault.value)
        return False

    def _note(self, step: int | None, distance: Distance, *, own: bool) -> None:
        if step is not None:
            self.multiples[step] = max(self.multiples.get(step, 0.0), distance.multiple)
            if own:
                self.errors[step] = max(self.errors.get(step, 0.0), distance.error)

    @cached_property
    def _excused(self) -> set[int]:
        """The anchors behind a difference in structure, which is reported already."""
        plan, broken = self.plan, self._broken_values
        late = {plan.anchors[value].tensor for value in broken if value in plan.anchors}
        return {
            value
            for value, segment in (() if self.is_whole else plan.segments.items())
            if self._broken_ops.intersection(segment.ops)
            or self._broken_steps.intersection(plan.regions[value])
            or broken.intersection([value, *segment.starts])
            or plan.anchors[value].tensor in late
            or any(late.intersection(plan.steps[index].inputs) for index in plan.regions[value])
        }

    def _output(self, replay: Replay, ours: int, tensor: int, keras: Callable[[int], Array]) -> None:
        """An output that PyTorch lacks, or has in another shape."""
        graph, theirs = replay.graph, self.plan.pairing.outputs.get(ours)
        if theirs is None:
            counts = len(replay.run.outputs), len(graph.outputs)
            message = f"Keras returns {counts[0]} outputs, and PyTorch returns {counts[1]}"
            self._found[~ours] = [
                Cause(
                    "output-count",
                    self.plan.flow.producer.get(tensor),
                    None,
                    message,
                    "return every output",
                    False,
                    *counts,
                )
            ]
        elif (value := graph.outputs[theirs]) not in self.plan.anchors and value not in self._found:
            fault = Fault(replay, value, tensor, None, keras)
            both: dict[str, Any] = {
                "keras_value": replay.run.tensors[tensor].shape,
                "torch_value": graph.values[value].shape,
            }
            message = "the output has the shape {keras_value} in Keras, and {torch_value} in PyTorch".format(**both)
            other = (
                []
                if self._broken_steps.intersection(fault.region)
                else [fault.cause("output-shape", message, "return the same shape", **both)]
            )
            self._found[value] = forward.geometry(fault) or other

    def unproven(self) -> str | None:
        """A layer that no pass could judge, because its rounding floor was too high or its values were not numbers."""
        unshown = self.plan.segments.keys() - self._shown - self.plan.copies - self._excused - self._found.keys()
        regions = (self.plan.regions[value] for value in unshown)
        return next((self.plan.steps[region[-1]].layer for region in sorted(regions) if region), None)

    def hidden(self) -> list[str]:
        """The layers that have no finding, but were only compared together with one that has."""
        plan, causes = self.plan, self.causes
        named = {plan.steps[cause.step].layer for cause in causes if cause.step is not None}
        open_ = self._excused | {v for v, found in self._found.items() if not any(c.verified for c in found)}
        steps = (plan.steps[index] for value in open_ for index in plan.regions.get(value, ()))
        return list(dict.fromkeys(step.layer for step in steps if step.layer not in named and not only_moves(step)))
