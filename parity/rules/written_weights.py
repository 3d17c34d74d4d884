"""A port that writes to a weight in its call, where Keras does not.

Such a write usually stands for a constraint, which no single call of Keras's shows. To take it out would make the step
agree and spoil the training, so the advice is only in words.
"""

from collections.abc import Iterator
from dataclasses import replace

from parity.program.edits import Fix, Remove
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft

_AFTER_THE_UPDATE = "into optimizer.register_step_post_hook, or into the constraint of a group in parity.optim"


def undoing(difference: StepDifference) -> list[Fix]:
    """The edits after which the step reads its weights as they were before the call."""
    return [Remove(index, 0, "the write") for _, index in _writes(difference)]


def findings(difference: StepDifference) -> Iterator[Draft]:
    """One for each weight that is written to, at its last write."""
    for name, index in dict(sorted(_writes(difference))).items():
        message = f"PyTorch changes the weight {name} in each call, and Keras "
        if constraint := _constraint(difference, name):
            message += f"applies its constraint {constraint} only after each update"
            advice = f"move the write out of forward(), {_AFTER_THE_UPDATE}"
        else:
            message += "does not"
            advice = f"take the write out of forward(); if it stands for a constraint, move it {_AFTER_THE_UPDATE}"
        draft = difference.draft("written-weight", message, advice, op=difference.ops[index])
        yield replace(draft, is_shown=True)


def _writes(difference: StepDifference) -> Iterator[tuple[str, int]]:
    """The name of the tensor and the position of the operation, for each write that only PyTorch has."""
    graph, program = difference.graph, difference.replay.run.program
    assignments = (node for node in (program.effects if program else ()) if node.kind.startswith("assign"))
    assigned = {program.weights.get(node.inputs[0]) for node in assignments if program}
    for name, value in graph.written.items():
        if assigned.isdisjoint(_keras_weights(difference, name)):
            while (index := graph.values[value].op) is not None and graph.ops[index].kind == "overwrite":
                if index in difference.ops:
                    yield name, index
                value = graph.ops[index].inputs[0]


def _keras_weights(difference: StepDifference, name: str) -> set[int]:
    return {link.weight for link in difference.plan.pairing.map.by_tensor.get(name, ())}


def _constraint(difference: StepDifference, name: str) -> str | None:
    """The name of the constraint that a stock layer's settings have for the weights in this tensor."""
    plan, weights = difference.plan, _keras_weights(difference, name)
    own = ((step, plan.outline.weights[w].name) for step in plan.steps for w in weights & {*step.weights.values()})
    settings = (step.settings.get(f"{weight.split('/')[-1]}_constraint") for step, weight in own)
    return next(filter(None, settings), None)
