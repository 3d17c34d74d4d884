"""Judge whether two optimizers changed a weight alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from parity.matching.links import WeightMap
from parity.measure.floor import LIMIT, Distance, rate_tolerance, update_floor
from parity.recording.data import Array, Outline, Training
from parity.recording.seeded import rms, sample_positions
from parity.torch_side.optimizing import Stepper

Rates = Mapping[int, list[float]]  # by step, the rate of each PyTorch group


@dataclass(frozen=True)
class UpdateDifference:
    step: int  # a probe's stages are numbered on from the real steps
    stage: str | None
    weight: int
    distance: Distance
    ratio: float  # the size of PyTorch's update over Keras's


@dataclass(frozen=True)
class Change:
    """What happened to a weight's samples."""

    values: Array
    size: float  # of the weight itself
    left: float = 0.0  # its size afterwards
    most: float = math.inf  # of the update that rounding counts for: a constraint shrinks a weight's errors with it

    @classmethod
    def of(cls, before: Array, after: Array) -> "Change":
        return cls(after.astype(np.float64) - before, max(rms(before), left := rms(after)), left)


class Judge:
    def __init__(self, recorded: Training, outline: Outline, paired: WeightMap) -> None:
        self._outline, self._map = outline, paired
        self._slowest = max(recorded.settings["optimizer"].get(key, 0.0) for key in ("beta_1", "beta_2", "rho"))
        changing = (schedule for schedule in recorded.schedules if len(schedule.steps) > 1)
        self._schedules = {index: schedule for schedule in changing for index in schedule.weights}

    def slack(self, index: int, stepper: Stepper, rates: Rates) -> float:
        """The share by which the rates differ, where they count as equal beside the peak, as 0 and 1e-9 do.

        It is infinite if they part after the schedule's end, where nothing is asked of the port.
        """
        groups = (stepper.group_of.get(link.slot.tensor) for link in self._map.by_weight[index])
        group, schedule = next((group for group in groups if group is not None), None), self._schedules.get(index)
        if group is None or schedule is None or not rates:
            return 0.0
        keras = np.interp(list(rates), schedule.steps, schedule.rates)
        torch = np.array([each[group] for each in rates.values()])
        gaps = np.abs(keras - torch)
        if gaps.max() <= rate_tolerance(keras.max(), max(schedule.rates), max(rates)):
            return float(gaps.sum() / (np.maximum(keras, torch).sum() or 1.0))
        return math.inf if schedule.end is not None and max(rates) > schedule.end else 0.0

    def difference(
        self, step: int, stage: str | None, index: int, keras: Change, torch: Change, epsilon: float, slack: float
    ) -> UpdateDifference | None:
        if not np.isfinite(keras.values).all():  # Keras has diverged, and shows nothing more
            return None
        sizes, shape = (rms(keras.values), rms(torch.values)), self._outline.weights[index].shape
        floor = update_floor(min(sizes[0], keras.most), keras.size, self._slowest, epsilon)
        floor += 3 * slack * max(sizes) / LIMIT if slack and math.isfinite(sizes[1]) else 0.0
        errors = np.nan_to_num(np.abs(keras.values - torch.values), nan=np.inf)
        if (multiple := rms(errors) / floor) <= LIMIT:
            return None
        worst = int(errors.argmax())
        where = tuple(map(int, np.unravel_index(sample_positions(math.prod(shape))[worst], shape)))
        distance = Distance(float(errors[worst]), multiple, True, where, keras.values[worst], torch.values[worst])
        return UpdateDifference(step, stage, index, distance, sizes[1] / (sizes[0] or 1e-30))
