"""Compare the learning rates over the whole schedule."""

from dataclasses import dataclass

import numpy as np

from parity.measure.floor import rate_tolerance
from parity.measure.updates import Updates
from parity.recording.data import Schedule
from parity.torch_side.optimizing import Factory, Stepper, stepping
from parity.torch_side.rates import Unfollowed, Walk, last_step, named_steps

ENDLESS = 100_000  # how far a schedule without an end is compared
_FARTHEST = 1_000_000
_BESIDE_A_CONSTANT = {*range(64), *np.geomspace(64, ENDLESS, 96).round().astype(int).tolist()}


@dataclass(frozen=True)
class RateDifference:
    schedule: Schedule
    step: int  # counted from 0
    keras: float
    torch: float


@dataclass
class Rates:
    difference: RateDifference | None = None
    after_the_end: RateDifference | None = None
    unfollowed: str | None = None  # why PyTorch's rate could not be read to the end


def compare(updates: Updates, factory: Factory) -> Rates:
    result = Rates()
    for schedule in updates.recorded.schedules:
        tensors = {link.slot.tensor for index in schedule.weights for link in updates.map.by_weight.get(index, ())}
        with stepping(updates.model, updates.loss.replay.weights, factory) as stepper:
            trained = tensors & stepper.group_of.keys() & updates.probing.tensors
            try:
                found = _first_difference(schedule, stepper, sorted({stepper.group_of[name] for name in trained}))
            except Unfollowed as error:
                result.unfollowed = str(error)
                continue
        if found and found.step <= _horizon(schedule, stepper):
            result.difference = result.difference or found
        else:
            result.after_the_end = result.after_the_end or found
    return result


def _horizon(schedule: Schedule, stepper: Stepper) -> int:
    return max([ENDLESS if schedule.end is None else schedule.end, *named_steps(stepper)])


def _first_difference(schedule: Schedule, stepper: Stepper, groups: list[int]) -> RateDifference | None:
    """Rates that differ from the start are a finding already, so only their course is compared here."""
    if len(schedule.steps) == 1 and stepper.has_constant_rate:
        return None
    peak = max(map(abs, schedule.rates))
    scales: dict[int, float] = {}
    walk = Walk(stepper, is_scheduled=len(set(schedule.rates)) > 1)
    for step, keras in _known_rates(schedule, stepper):
        rates = walk.at(step)
        for group in groups:
            torch = min(rates[group], key=lambda rate: abs(rate - keras * scales.get(group, 1.0)))
            if step == 0 and keras and torch and abs(torch - keras) > rate_tolerance(keras, peak, step):
                scales[group] = torch / keras
            if abs(torch / scales.get(group, 1.0) - keras) > rate_tolerance(keras, peak, step):
                return RateDifference(schedule, step, keras, torch)
    return None


def _known_rates(schedule: Schedule, stepper: Stepper) -> list[tuple[int, float]]:
    """Keras's rate at the recorded steps, and around those that PyTorch names where it is flat."""
    known = dict(zip(schedule.steps, schedule.rates, strict=True))
    wanted = {step + offset for step in named_steps(stepper) for offset in (-1, 0, 1)} | _BESIDE_A_CONSTANT
    for step in wanted - known.keys():
        after = int(np.searchsorted(schedule.steps, step))
        if len(schedule.steps) == 1 or (
            0 < after < len(schedule.steps) and np.ptp(schedule.rates[after - 1 : after + 1]) == 0
        ):
            known[step] = schedule.rates[after - 1]
    last = min(max(_horizon(schedule, stepper), ENDLESS), last_step(stepper) or _FARTHEST)
    return [(step, known[step]) for step in sorted(known) if 0 <= step <= last]
