"""Where two learning-rate schedules part, after the steps that were really taken."""

import math
from collections.abc import Iterator

from parity.measure.rates import RateDifference, Rates
from parity.measure.updates import Trial, Updates
from parity.rules import notes
from parity.rules.draft import Draft

_ADVICE = "return a scheduler from torch_optimizer that gives Keras's rates; it is stepped after each batch"


def findings(updates: Updates, trial: Trial, rates: Rates) -> tuple[list[Draft], list[Draft]]:
    """The finding, if there is one, and the notes."""
    if not updates.recorded.schedules:
        is_plain = trial.optimizer.is_stock and trial.optimizer.has_constant_rate
        return list(_in_older_recording(updates)) if is_plain else [], []
    remarks = [notes.not_compared(f"the learning rate to its end, as {rates.unfollowed}")] if rates.unfollowed else []
    if later := rates.after_the_end:
        message = f"Keras's schedule ends at step {later.schedule.end:,}, and they part after it: {_words(later)}"
        remarks.append(Draft("after-the-schedule", message, "", f"{later.keras:.6g}", f"{later.torch:.6g}"))
    if (found := rates.difference) is None:
        return [], remarks
    if found.step < len(trial.losses) and not trial.differences and not trial.optimizer.is_known:
        return [], [
            notes.not_compared("the later learning rates, as the optimizer's groups do not hold the rate in use")
        ]
    values = f"{found.keras:.6g}", f"{found.torch:.6g}"
    measured = "learning rate at step {:,}: keras {}, torch {}".format(found.step, *values)
    message = f"the schedules differ: {_words(found)}"
    return [Draft("learning-rate-schedule", message, _ADVICE, *values, measured=measured)], remarks


def _words(found: RateDifference) -> str:
    return (
        f"after {found.step:,} steps Keras's {found.schedule.name} rate is {found.keras:.6g}, and PyTorch's is"
        f" {found.torch:.6g}"
    )


def _in_older_recording(updates: Updates) -> Iterator[Draft]:
    """An older recording has Keras's rate at only a few later steps, so it can judge only a constant rate."""
    schedule, first = updates.recorded.settings.get("schedule") or {}, updates.recorded.updates[0].rate
    for step, rate in schedule.get("rates", ()):
        if not math.isclose(rate, first, rel_tol=1e-4):
            message = (
                f"Keras's {schedule['name']} schedule has changed the learning rate to {rate:.4g} by step {step:,}, and"
                f" PyTorch's stays at {first:.4g}"
            )
            yield Draft("learning-rate-schedule", message, _ADVICE, f"{rate:.4g}", f"{first:.4g}")
            return
