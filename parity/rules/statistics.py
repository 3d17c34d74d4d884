"""How one training step moves a batch norm's running statistics."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from parity.checks.floor import LIMIT
from parity.checks.replay import Replay
from parity.recording.data import Array, Training
from parity.recording.seeded import rms, sample
from parity.rules.fault import Cause
from parity.rules.notes import momentum

_OF_THE_UPDATE = 1e-5


def causes(
    replay: Replay, recorded: Training, buffers: Mapping[str, Array], keras: Callable[[int], Array], *, spoiled: bool
) -> Iterator[tuple[Cause, bool]]:
    """Each cause, and whether it is only a note. `spoiled`: a forward fault has changed the batches that PyTorch saw."""
    pairing, run = replay.plan.pairing, replay.run
    for index, binding in pairing.bindings.items():
        step, op = run.steps[index], pairing.graph.ops[binding.sites[0].op]
        if step.kind != "BatchNormalization" or not step.settings.get("trainable"):
            continue
        rate = 1 - step.settings["momentum"]
        their_rate = op.kwargs.get("momentum", rate)
        count = run.tensors[step.inputs[0]].size // keras(step.weights["mean"]).size
        calls = sum(other.weights == step.weights for other in run.steps)
        agrees, corrected = True, False
        for link in (link for link in binding.links if link.weight in (step.weights["mean"], step.weights["variance"])):
            old, name = sample(keras(link.weight)).astype(np.float64), link.slot.tensor
            ours = recorded.updates[0].weights[link.weight] - old
            before, after = (
                sample(
                    pairing.map.keras_weight(
                        link.weight,
                        keras(link.weight).shape,
                        lambda n, t=t, name=name: t if n == name else replay.weights(n),
                    )
                )  # type: ignore[misc]
                for t in (replay.weights(name), buffers.get(name, replay.weights(name)))
            )
            # What the batch added, with PyTorch's momentum and its n-1 taken out and Keras's put in.
            kept = (1 - their_rate) ** calls
            batch = (after.astype(np.float64) - kept * before) / ((1 - kept) or math.inf)
            factors = (1.0, (count - 1) / count) if link.weight == step.weights["variance"] else (1.0,)
            spread = math.sqrt(rms(run.tensors[step.inputs[0]]) ** (2 * len(factors)))
            floor = _OF_THE_UPDATE * (rms(ours) + rate * spread) + replay.plan.epsilon * rms(old) * max(
                rate / (their_rate or 1), 1
            )
            gaps = [rms((1 - (1 - rate) ** calls) * (batch * factor - before) - ours) for factor in factors]
            agrees &= min(gaps) <= LIMIT * floor
            corrected |= gaps[-1] < gaps[0]
        if "momentum" in op.kwargs and (cause := momentum(index, op, step.settings["momentum"])):
            yield replace(cause, verified=agrees), False
        elif not agrees and not spoiled:
            message = f"the running statistics move otherwise in a training step; Keras's momentum={1 - rate:g} weighs the old ones"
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
            message = f"PyTorch's running variance divides by n-1 and Keras's by n (here {count}); no setting changes this, and the check corrects for it"
            yield Cause("running-variance", index, op.place, message, "", False, "n", "n-1"), True
