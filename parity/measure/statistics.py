"""Compare how one training step moves a batch norm's running statistics, and other state that is not trained."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity.layers.norms import BatchNorm
from parity.matching.links import KerasWeights, Link, WeightMap, add_into
from parity.measure.floor import LIMIT, statistic_floor
from parity.measure.replay import Replay
from parity.recording.data import Array, Training
from parity.recording.seeded import rms, sample
from parity.torch_side.evaluate import Segment


@dataclass(frozen=True)
class Moved:
    agrees: bool
    count: int  # of the values behind each statistic
    is_corrected: bool  # whether PyTorch's variance had to be turned from one over n-1 into one over n


def compare(replay: Replay, index: int, paired: WeightMap, recorded: Training, keras: KerasWeights) -> Moved:
    """Judge the step `index`. `paired` is from evaluation mode, since training does not read the statistics."""
    step = replay.run.steps[index]
    assert isinstance(step, BatchNorm)
    given, rate = replay.run.tensors[step.inputs[0]], 1 - step.momentum
    count = given.size // keras(step.weights["mean"]).size
    agrees, is_corrected = True, False
    is_shared = sum(other.weights == step.weights for other in replay.run.steps) > 1  # then its updates pile up
    for role in () if is_shared else ("mean", "variance"):
        for link in (link for link in paired.by_weight.get(step.weights[role], ()) if not link.only):
            old, name = keras(link.weight), link.slot.tensor
            expected = np.asarray(recorded.updates[0].weights[link.weight]) - sample(old).astype(np.float64)
            before, after = np.zeros((2, *old.shape))
            add_into(before, link.pick, link.to_keras(replay.weights(name)))
            add_into(after, link.pick, link.to_keras(_after_one_step(replay, index, name)))
            from_batch = sample(after - step.momentum * before)
            factors = (1.0, (count - 1) / count) if role == "variance" else (1.0,)
            gaps = [rms(from_batch * factor - rate * sample(before) - expected) for factor in factors]
            terms = rms(expected) + rate * rms(given) ** (2 if role == "variance" else 1)
            agrees &= min(gaps) <= LIMIT * statistic_floor(terms, (rms(before) + rms(old)) / 2, replay.plan.epsilon)
            is_corrected |= gaps[-1] < gaps[0]
    return Moved(agrees, count, is_corrected)


def _after_one_step(replay: Replay, step: int, name: str) -> Array:
    """A buffer after the training call, computed from Keras's recorded input."""
    graph, index = replay.graph.copy(), replay.plan.pairing.bindings[step].sites[0].op
    op, target = graph.ops[index], graph.buffers.get(name) or graph.tensors[name]
    if op.kind in BatchNorm.operations:  # it updates the buffer in place, which the graph does not show
        argument = "running_mean" if op.operand("running_mean") == graph.tensors[name] else "running_var"

        def updated(**arguments: object) -> object:
            assert op.call is not None
            op.call(**arguments)
            return arguments[argument]

        graph.ops[index], target = replace(op, call=updated), op.outputs[0]
    return Segment.of(graph, [target], replay.plan.anchors).forward(replay.given)[0]


def other_state(replay: Replay, paired: WeightMap, recorded: Training, keras: KerasWeights) -> Iterator[Link]:
    """The links of the untrained weights outside a batch norm that the step moves otherwise, such as a codebook."""
    in_norms = {index for step in replay.run.steps if isinstance(step, BatchNorm) for index in step.weights.values()}
    for link in paired.links():
        weight, after = replay.plan.outline.weights[link.weight], recorded.updates[0].weights[link.weight]
        is_whole = link.slot.size == weight.size and len(paired.by_weight[link.weight]) == 1
        is_state = not (weight.trainable or link.weight in in_norms or link.only or link.rooted)
        if is_state and is_whole and after is not None and not _moves_alike(replay, link, keras(link.weight), after):
            yield link


def _moves_alike(replay: Replay, link: Link, before: Array, after: Array) -> bool:
    """`after` are Keras's samples. An update that draws numbers or reads unpaired state cannot be judged."""
    graph, name, expected = replay.graph, link.slot.tensor, after - sample(before).astype(np.float64)
    target = graph.final_value(name)
    if target is None or graph.values[target].op is None:
        norms = (op for op in graph.ops if op.kind.endswith("_norm"))  # they write to their statistics unseen
        is_still = rms(expected) <= LIMIT * statistic_floor(0.0, rms(before), replay.plan.epsilon)
        return is_still or any(target in op.inputs for op in norms)
    segment = Segment.of(graph, [target], replay.plan.anchors)
    names = filter(None, (graph.values[start].tensor for start in segment.starts))
    is_random = any("rand" in graph.ops[index].kind for index in segment.ops)
    if is_random or not all(map(replay.plan.pairing.map.has_tensor, set(names) - {name})):
        return True

    def change(*, precise: bool) -> Array:
        moved = np.zeros(before.shape)
        add_into(moved, link.pick, link.to_keras(segment.forward(replay.given, precise=precise)[0]))
        return sample(moved - before)

    exact = change(precise=True)
    floor = statistic_floor(rms(expected) + rms(after), rms(before), replay.plan.epsilon)
    return not rms(exact - expected) > LIMIT * (floor + rms(change(precise=False) - exact))
