"""The stages in which both optimizers are probed, and their seeded weights and gradients.

Real training leaves many settings idle for a long time. Each stage puts one kind of them to work at once.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from parity.recording import seeded
from parity.recording.data import Array, Stage

TINY = "tiny gradients"  # epsilon, and a constraint's lower bound
LARGE_WEIGHTS = "large weights"  # decay, penalties and constraints
LARGE = "large gradients"  # clipping
FALLING = "falling gradients"  # how the large ones are remembered
LONG = "a long run"  # what acts only now and then
LATE = "the step after a long run"  # what builds up slowly
RATE_CHANGE = "a change of the rate"  # whether the momentum holds the rate
END = "the end of training"  # weight averaging


def planned(steps: int, *, starts_at_zero: bool, clips: bool, long: int) -> list[Stage]:
    """`steps` make one update. A rate that starts at zero shows nothing until the second.

    Keras's steps are slow, so the later stages need a reason: clipping, or `long` updates until a setting has acted.
    """
    stages = [Stage(TINY, 1e-3, 1e-6, steps * (1 + starts_at_zero)), Stage(LARGE_WEIGHTS, 1e3, 1e-2, steps)]
    if clips or long:
        stages += [Stage(LARGE, 1.0, 1e4, steps), Stage(FALLING, None, 1.0, steps)]
    if long:
        stages += [Stage(LONG, None, 1e-3, steps * long), Stage(LATE, None, 1e-3, steps)]
    return [*stages, Stage(END, None, 0.0, 0)]


def weight(stage: Stage, shape: Sequence[int], seed: int, index: int) -> Array:
    return seeded.uniform(shape, seed, f"{stage.name}: weight {index}", stage.weights or 0.0)


def gradient(stage: Stage, turn: int, shape: Sequence[int], seed: int, index: int) -> Array:
    values = seeded.uniform(shape, seed, f"{stage.name}: gradient {turn} of {index}", stage.gradients)
    # Clipping would cut large and falling gradients to one size, so half of the falling ones are zero.
    return np.asarray(np.maximum(values, 0)) if stage.name == FALLING else values
