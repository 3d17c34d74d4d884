"""Settings that differ where the values agree, because no pass reaches the place in which the settings act.

A distance that is kept above 1e-4 agrees with a plain one until two rows are nearly equal. Extra padding before a
global maximum shows only where the border wins. So the port is run with and without Keras's setting on other inputs.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import replace

import numpy as np

from parity.layers.window import Windowed
from parity.matching.links import KerasWeights
from parity.measure.passes import Passes
from parity.measure.replay import Replay
from parity.program.edits import Expression, Fix, edited
from parity.program.graph import Graph
from parity.program.nodes import Node
from parity.program.spelling import spell
from parity.program.thresholds import LIMITS, KerasThresholds
from parity.recording.data import Array
from parity.rules import diagnosis
from parity.rules.difference import StepDifference, tried_fixes
from parity.rules.draft import Draft, Tried
from parity.rules.parting.alignment import Alignment
from parity.rules.parting.candidates import constants_of, with_constant
from parity.rules.parting.transcription import tidied
from parity.torch_side.evaluate import CannotRun, Segment

_SEEN = 1e-4  # a change of a result by this share of its size is no rounding
_INPUTS: dict[str, Callable[[Array], Array]] = {  # ids and masks stay valid
    "all equal": lambda x: np.full_like(x, x.max()),
    "all zero": lambda x: x * 0 if x.dtype.kind == "f" else x,
}


def findings(
    replay: Replay, keras: KerasWeights, passes: Passes, with_thresholds: Container[int]
) -> Iterator[tuple[int, Draft]]:
    """Each finding with its anchor. The anchors `with_thresholds` have a constant that the probes may not cross."""
    plan = replay.plan
    for value, region in plan.regions.items():
        steps = (plan.steps[index] for index in region)
        has_window = any(isinstance(step, Windowed) and step.outputs[0] not in plan.anchored for step in steps)
        if has_window or value in with_thresholds:
            difference = StepDifference(replay, value, plan.anchors[value].tensor, None, keras, passes)
            for drafts in (diagnosis.geometry(difference), *_other_limits(difference)):
                yield from ((value, draft) for draft in _borne_out(difference, drafts))


def _other_limits(difference: StepDifference) -> Iterator[list[Draft]]:
    """Keras's floors and caps whose constants the port does not have."""

    def is_lacking(number: float) -> bool:
        return not np.isclose(difference.numbers, number, atol=0).any()

    program, steps = difference.replay.run.program, (difference.plan.steps[index] for index in difference.region)
    nodes = [node for step in steps for node in step.all_nodes() if node.kind in LIMITS]
    if not (program and nodes and any(map(is_lacking, KerasThresholds(program)(nodes)))):
        return
    alignment = Alignment(difference)
    for node in (node for node in alignment.keras.nodes if node.kind in LIMITS and len(node.inputs) == 1):
        if lacking := list(filter(is_lacking, alignment.keras.numbers([node]))):
            yield _as_in_keras(alignment, node, lacking[0])


def _as_in_keras(alignment: Alignment, node: Node, keras: float) -> list[Draft]:
    """Give Keras's constant to the port's limit on the same values, or else add Keras's limit."""
    difference, graph = alignment.difference, alignment.graph
    alike = sorted(value for value, in_keras in alignment.alike.items() if node.inputs[0] in in_keras)
    for index, op in difference.ops.items():
        numbers = [(path, item) for path, item in constants_of(op) if type(item) in (int, float)]
        if op.kind.strip("_") in LIMITS and op.inputs[0] in alike and numbers:
            path, torch = min(numbers, key=lambda each: abs(each[1] - keras))
            fix: Fix = with_constant(index, op, path, torch, keras).fix
            message = f"PyTorch's {op.kind} has {torch:g} where Keras has {keras:g}"
            return [difference.draft("different-constant", message, Tried(fix), keras, torch, op=op)]
    if not (alike and (code := spell(node, lambda _: "x"))):
        return []
    code = tidied(code)
    fix = difference.replacing(alike[0], Expression(code, {"x": alike[0]}), "add {}")
    message, before = f"Keras computes {code} here, and PyTorch does not", graph.producer(alike[0])
    return [difference.draft("missing-operation", message, Tried(fix), code, "nothing", op=before)]


def _borne_out(difference: StepDifference, drafts: list[Draft]) -> list[Draft]:
    """The drafts, if the step agrees with Keras's with and without their fixes, and some input tells the two apart.

    The whole port is run, so it meets only values that a user could meet, and may make up for a setting later on.
    """
    replay, value, fixes = difference.replay, difference.value, tried_fixes(drafts)
    if not (drafts and len(fixes) == len(drafts) and replay.agrees(value) and replay.after(fixes).agrees(value)):
        return []
    inputs = {each for each in replay.graph.inputs if each in replay.plan.anchors}

    def result(graph: Graph, change: Callable[[Array], Array]) -> Array:
        def given(start: int) -> Array:
            return change(replay.given(start)) if start in inputs else replay.given(start)

        outputs = Segment.of(graph, graph.outputs, inputs).forward(given, precise=True)
        return np.concatenate([output.ravel() for output in outputs])

    for words, change in _INPUTS.items():
        try:
            torch, keras = result(replay.graph, change), result(edited(replay.graph, fixes), change)
        except CannotRun:
            continue
        if np.isfinite(keras).all() and not np.allclose(torch, keras, 0, _SEEN * np.abs(keras).max()):
            measured = f"no probe shows it, but the port's outputs change with this fix on inputs that are {words}"
            return [replace(draft, measured=measured) for draft in drafts]
    return []
