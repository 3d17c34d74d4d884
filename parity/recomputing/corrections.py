"""Find the values that have to be Keras's own, for its gradients and its loss to belong to a recomputed pass.

A value beside a ReLU's corner may drift to the other side, and another value may win a maximum. One such flip moves
every gradient before it by far more than rounding. Flips are found as places where a step's own gradient jumps, so
nothing here knows which steps have corners.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from parity.layers.kernel import Kernel
from parity.recomputing.chain import Chain, Producer
from parity.recording import seeded
from parity.recording.data import Array, Correction

_LEAST_JUMP = 1e-3  # as a share of a gradient's size
_JUMP_OVER_DRIFT = 100  # a smooth step's gradient moves with the drift, and by less than this many times
_ROUNDS = 4  # after these, all of a step's inputs are Keras's


def corrections(chain: Chain, omitted: Sequence[int], drift: float) -> list[Correction]:
    run, tensors = chain.run, chain.computed(omitted, rounds=False)
    positions: dict[int, list[Array]] = defaultdict(list)

    def correct(tensor: int, where: Array) -> None:
        if tensor in omitted and len(where):
            tensors[tensor].flat[where] = run.tensors[tensor].flat[where]
            positions[tensor].append(where)

    heads = (head.inputs for tensor in run.outputs if (head := run.final_activation(tensor)))
    for tensor in set(run.outputs).union(*heads):  # the loss starts from these
        correct(tensor, np.arange(tensors[tensor].size))
    for producer in reversed(chain.producers):
        if producer.results[0] not in omitted or isinstance(producer.step, Kernel):
            continue
        # A port may take a maximum before the activation, so the values before that have to be right too.
        for result in producer.results:
            for tensor in (n for n in chain.reads(producer) if tensors[n].shape == tensors[result].shape):
                for where in list(positions.get(result, ())):
                    correct(tensor, where)
        jumps = _Jumps(chain, producer, max(_LEAST_JUMP, _JUMP_OVER_DRIFT * drift))
        for turn in range(_ROUNDS + 1):
            if not (found := jumps.at(tensors)):
                break
            for tensor, where in found.items():
                correct(tensor, where if turn < _ROUNDS else np.arange(tensors[tensor].size))
    return [_correction(tensor, run.tensors[tensor], found) for tensor, found in sorted(positions.items())]


def _correction(tensor: int, keras: Array, found: list[Array]) -> Correction:
    where = np.unique(np.concatenate(found))
    if 3 * len(where) > keras.size:  # a value with its position takes three times the room of a value alone
        return Correction(tensor, None, keras)
    return Correction(tensor, where, keras.flat[where])


class _Jumps:
    """Finds where the gradient of one step differs from that at Keras's values, by the share `least` or more."""

    def __init__(self, chain: Chain, producer: Producer, least: float) -> None:
        self._chain, self._producer, self._least, self._step = chain, producer, least, chain.translated(producer)
        noises = (seeded.uniform(chain.run.tensors[n].shape, 0, f"jumps {n}") for n in producer.results)
        self._seeds = [np.asarray(noise + np.sign(noise)) for noise in noises]  # none is small enough to hide a jump
        self._keras = self._gradients(chain.run.tensors)

    def at(self, tensors: list[Array]) -> dict[int, Array]:
        """By input, the flat positions where the step's gradient is not the one at Keras's values."""
        found = {}
        for tensor, gradient in self._gradients(tensors).items():
            keras = self._keras[tensor]
            found[tensor] = np.flatnonzero(np.abs(gradient - keras) > self._least * (seeded.rms(keras) + np.abs(keras)))
        return {tensor: where for tensor, where in found.items() if len(where)}

    def _gradients(self, tensors: list[Array]) -> dict[int, Array]:
        gradients = self._step.gradients(self._chain.operands(self._producer, tensors.__getitem__), self._seeds)
        pairs = zip(self._chain.reads(self._producer), gradients, strict=False)  # the weights come last
        return {tensor: gradient for tensor, gradient in pairs if gradient is not None}
