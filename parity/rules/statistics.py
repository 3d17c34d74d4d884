"""How one training step moves a batch norm's running statistics."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from parity.checks.floor import LIMIT
from parity.checks.replay import Replay
from parity.pairing.links import WeightMap, add_into
from parity.recording.data import Array, Training
from parity.recording.seeded import rms, sample
from parity.rules.fault import Cause
from parity.rules.notes import momentum
from parity.torch_side.evaluate import Segment

_OF_THE_UPDATE = 1e-5


def _after_one_step(replay: Replay, index: int, name: str) -> Array:
    """A buffer after the training call, computed from Keras's recorded input."""
    graph, op = replay.graph, replay.graph.ops[index]
    if op.name != "batch_norm":
        return Segment.of(graph, [graph.buffers.get(name) or graph.tensors[name]], replay.plan.anchors).forward(
            replay.given
        )[0]
    argument = "running_mean" if op.operand("running_mean") == graph.tensors[name] else "running_var"

    def updated(**arguments: object) -> object:
        op.call(**arguments)
        return arguments[argument]

    segment = Segment.of(graph, op.outputs, replay.plan.anchors)
    return segment.patched({index: replace(op, call=updated)}).forward(replay.given)[0]


def causes(
    replay: Replay, paired: WeightMap, recorded: Training, keras: Callable[[int], Array], faulty: set[int]
) -> Iterator[tuple[Cause, bool]]:
    """Each cause, and whether it is only a note. `paired` is from evaluation mode, where the statistics are read."""
    pairing, run = replay.plan.pairing, replay.run
    for index, binding in pairing.bindings.items():
        step, op = run.steps[index], pairing.graph.ops[binding.sites[0].op]
        if step.kind != "BatchNormalization" or not step.settings.get("trainable"):
            continue
        rate = 1 - step.settings["momentum"]
        their_rate = op.kwargs.get("momentum", rate)
        count = run.tensors[step.inputs[0]].size // keras(step.weights["mean"]).size
        is_shared = sum(other.weights == step.weights for other in run.steps) > 1  # its updates pile up
        agrees, corrected = True, False
        for link in (link for role in ("mean", "variance") for link in paired.by_weight.get(step.weights[role], ())):
            if is_shared or link.only:
                continue
            old, name = keras(link.weight), link.slot.tensor
            ours = np.asarray(recorded.updates[0].weights[link.weight]) - sample(old).astype(np.float64)
            before, after = np.zeros((2, *old.shape))
            add_into(before, link.pick, link.to_keras(replay.weights(name)))
            add_into(after, link.pick, link.to_keras(_after_one_step(replay, binding.sites[0].op, name)))
            # What the batch added, with PyTorch's momentum and its n-1 taken out and Keras's put in.
            batch = sample(after - (1 - their_rate) * before) / (their_rate or math.inf)
            factors = (1.0, (count - 1) / count) if link.weight == step.weights["variance"] else (1.0,)
            size = rate * rms(run.tensors[step.inputs[0]]) ** len(factors)
            rounding = replay.plan.epsilon * rms(before) * max(rate / (their_rate or 1), 1)
            gaps = [rms(rate * (batch * factor - sample(before)) - ours) for factor in factors]
            agrees &= min(gaps) <= LIMIT * (
                _OF_THE_UPDATE * (rms(ours) + size) + rounding + replay.plan.epsilon * rms(old)
            )
            corrected |= gaps[-1] < gaps[0]
        if "momentum" in op.kwargs and (cause := momentum(index, op, step.settings["momentum"])):
            yield replace(cause, verified=agrees), False
        elif not agrees and index not in faulty:
            message = (
                f"the running statistics move otherwise in a training step; Keras's momentum={1 - rate:g} weighs the"
                " old ones"
            )
            yield (
                Cause(
                    "running-statistics",
                    index,
                    op.place,
                    message,
                    f"update them as {1 - rate:g} * old + {rate:.6g} * batch",
                ),
                False,
            )
        elif corrected:
            message = (
                f"PyTorch's running variance divides by n-1 and Keras's by n (here {count}); no setting changes this,"
                " and the check corrects for it"
            )
            yield Cause("running-variance", index, op.place, message, "", False, "n", "n-1"), True
