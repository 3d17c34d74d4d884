"""Why a training step moves a batch norm's running statistics otherwise."""

import math

from parity.layers.norms import BatchNorm
from parity.matching.links import Link
from parity.measure.replay import Replay
from parity.measure.statistics import Moved
from parity.program.edits import SetArguments
from parity.program.graph import Op
from parity.rules.draft import Draft


def momentum(index: int, step: BatchNorm, position: int, op: Op) -> Draft | None:
    """A draft if the operation has a momentum, and that is not Keras's in PyTorch's terms."""
    wanted, torch = float(f"{1 - step.momentum:.6g}"), op.kwargs.get("momentum")
    if torch is None or math.isclose(wanted, torch, rel_tol=1e-4):
        return None
    message = (
        f"Keras's momentum={step.momentum:g} weighs the old statistics, so PyTorch needs {wanted:g}, the weight of the"
        f" new ones; it has {torch:g}"
    )
    return Draft(
        "norm-momentum", message, SetArguments(position, {"momentum": wanted}), step.momentum, torch, index, op
    )


def other_update(index: int, step: BatchNorm, op: Op) -> Draft:
    message = (
        f"the running statistics move otherwise in a training step; Keras's momentum={step.momentum:g} weighs the old"
        " ones"
    )
    advice = f"update them as {step.momentum:g} * old + {1 - step.momentum:.6g} * batch"
    return Draft("running-statistics", message, advice, step=index, op=op)


def other_state(replay: Replay, link: Link) -> Draft:
    graph, name, weight = replay.graph, link.slot.tensor, replay.plan.outline.weights[link.weight]
    after = graph.final_value(name)
    op = None if after is None else graph.producer(after)
    message = f"a training step moves {name} otherwise than Keras's {weight.path}" + ("" if op else ": not at all")
    return Draft("running-statistics", message, "update it as Keras's layer does", layer=weight.layer, op=op)


def corrected_variance(index: int, op: Op, moved: Moved) -> Draft:
    """A note: the two sides agree once this is allowed for."""
    message = (
        f"PyTorch's running variance divides by n-1 and Keras's by n (here {moved.count}); no setting changes this,"
        " and the check corrects for it"
    )
    return Draft("running-variance", message, "", "n", "n-1", index, op)
