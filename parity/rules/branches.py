"""A whole call differs though no step does. Often the port has then taken a branch that was not compared."""

from dataclasses import replace

from parity.layers.stepped import SteppedPass
from parity.measure.floor import Distance
from parity.measure.plan import Plan
from parity.program.graph import Graph
from parity.rules.draft import Draft
from parity.rules.places import step_before


def whole_call(plan: Plan, run: SteppedPass, traced: Graph, distance: Distance) -> Draft:
    """`traced` is PyTorch's call on this pass."""
    source = f"the {run.name}" if run.draws else "your data"
    message = f"no single step differs, but the outputs of a whole call do, on {source}"
    advice = "look for code that depends on the values or the batch size"
    draft = Draft("end-to-end", message, advice, step=len(plan.steps) - 1, measured=str(distance))
    pairs = zip(plan.pairing.graph.branches, traced.branches, strict=False)
    if (op := next((paired.op for paired, taken in pairs if paired.answer != taken.answer), None)) is None:
        return draft
    return replace(
        draft,
        message=f"{message}, where PyTorch takes another branch",
        fix="compare this condition, and the code behind it, with Keras's",
        step=step_before(plan.pairing, plan.run, op.inputs[0]),
        op=op,
    )
