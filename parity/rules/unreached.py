"""Settings that differ where the values agree, because no pass reaches the place in which the settings act.

A distance that is kept above 1e-4 agrees with one kept above 2e-4 until two rows are nearly equal. Extra padding before
a global maximum shows only where the border wins. So the step is run with each side's setting on other inputs.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from parity.layers.window import Windowed
from parity.matching.links import KerasWeights
from parity.measure.passes import Passes
from parity.measure.replay import Replay
from parity.measure.thresholds import Lead
from parity.program.edits import edited
from parity.program.graph import Graph
from parity.program.thresholds import LIMITS
from parity.recording.data import Array
from parity.rules import diagnosis
from parity.rules.difference import StepDifference, tried_fixes
from parity.rules.draft import Draft, Tried
from parity.rules.parting.alignment import Alignment
from parity.rules.parting.changes import constants_of, with_constant
from parity.torch_side.evaluate import CannotRun, Segment

_SEEN = 1e-4  # a change of a result by this share of its size is no rounding
_INPUTS: dict[str, Callable[[Array], Array]] = {
    "alike at all positions": lambda x: np.zeros_like(x) + x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "10,000 times smaller": lambda x: x / 1e4,
    "10,000 times larger": lambda x: x * 1e4,
    "zero": np.zeros_like,
}


def findings(
    replay: Replay, keras: KerasWeights, passes: Passes, limits: list[tuple[int, Lead]]
) -> Iterator[tuple[int, Draft]]:
    """Each with its anchor. `limits` has the port's floors and caps whose constants Keras's step lacks."""
    plan = replay.plan
    anchored = {anchor.tensor for anchor in plan.anchors.values()}
    for value, region in plan.regions.items():
        leads, steps = [lead for at, lead in limits if at == value], (plan.steps[index] for index in region)
        has_window = any(isinstance(step, Windowed) and step.outputs[0] not in anchored for step in steps)
        if leads or has_window:
            difference = StepDifference(replay, value, plan.anchors[value].tensor, None, keras, passes)
            suspects = [diagnosis.geometry(difference), *(_other_limit(difference, lead) for lead in leads)]
            yield from ((value, draft) for drafts in suspects for draft in _borne_out(difference, drafts))


def _other_limit(difference: StepDifference, lead: Lead) -> list[Draft]:
    """Keras holds the same values against another constant."""
    alignment, op = Alignment(difference), difference.graph.ops[lead.op]
    given, made = ({twin for v in ends for twin in alignment.twins.get(v, ())} for ends in (op.inputs, op.outputs))
    nodes = [n for n in alignment.keras.nodes if n.kind in LIMITS and given & {*n.inputs} and made & {*n.outputs}]
    path = next((path for path, item in constants_of(op) if item == lead.threshold), None)
    keras = min(alignment.keras.numbers(nodes), key=lambda number: abs(number - lead.threshold), default=None)
    if path is None or keras is None:
        return []
    fix = Tried(with_constant(lead.op, op, path, lead.threshold, keras).fix)
    message = f"PyTorch's {op.kind} has {lead.threshold:g} where Keras has {keras:g}"
    return [difference.draft("different-constant", message, fix, keras, lead.threshold, op=op)]


def _borne_out(difference: StepDifference, drafts: list[Draft]) -> list[Draft]:
    """The drafts, if the step agrees with Keras's with and without their fixes, and some input tells the two apart."""
    replay, value, fixes = difference.replay, difference.value, tried_fixes(drafts)
    if not (drafts and len(fixes) == len(drafts) and replay.agrees(value) and replay.after(fixes).agrees(value)):
        return []

    def result(graph: Graph, change: Callable[[Array], Array]) -> Array:
        def given(start: int) -> Array:
            return change(replay.given(start)) if start in difference.starts else replay.given(start)

        return Segment.of(graph, [value], replay.plan.anchors).forward(given, precise=True)[0]

    for words, change in _INPUTS.items():
        try:
            torch, keras = result(replay.graph, change), result(edited(replay.graph, fixes), change)
        except CannotRun:
            continue
        if (gap := np.abs(torch - keras).max()) > _SEEN * np.abs(keras).max():
            measured = (
                f"no probe shows it, but the two settings give results {gap:.3g} apart on inputs that are {words}"
            )
            return [replace(draft, measured=measured) for draft in drafts]
    return []
