"""Where the port's fresh weights are not drawn as Keras's are. That matters only when training from scratch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.errors import some
from parity.matching.connect import Connection
from parity.matching.differences import MissingOperand
from parity.recording.data import Array, Initial, Training
from parity.recording.seeded import rms, sample
from parity.rules.draft import Draft, Tried
from parity.torch_side.initializing import Initialize

_ALIKE = 0.1  # deviations whose logs are this close train alike
_FEWEST_VALUES = 8  # fewer say nothing about a distribution
_ERRORS = 5  # standard errors that a sample may be off by, so that weights which are drawn alike get no note
_ERRORS_OF_LOG = 3.5  # the same for the log of a deviation, whose standard error is 0.7 / sqrt(n)
_ZERO = Initial("constant", 0.0, 0.0)


@dataclass(frozen=True)
class _Unlike:
    weight: int
    keras: Initial
    mean: float
    deviation: float


def note(connection: Connection, recorded: Training) -> Iterator[Draft]:
    paired, weights = connection.pairing.map, connection.outline.weights
    lacking = {each.weight for each in connection.pairing.differences if isinstance(each, MissingOperand)}
    wanted = {n: each for n, each in enumerate(recorded.initial) if each and paired.has_weight(n) and n not in lacking}
    unlike = list(_unlike(connection, wanted))
    if not unlike or all(_is_copied(connection, each.weight) for each in unlike):
        return
    first = next((each for each in unlike if each.keras.deviation), unlike[0])
    paths = [weights[each.weight].path for each in unlike]
    message = (
        f"the initial weights of {some(paths, 3)} are not drawn as Keras's, so training from scratch differs:"
        f" {weights[first.weight].path} has a mean of {first.keras.mean:.3g} and a deviation of"
        f" {first.keras.deviation:.3g} in Keras, and {first.mean:.3g} and {first.deviation:.3g} in PyTorch"
    )
    links = (link for each in unlike for link in paired.by_weight[each.weight] if link.only != "to torch")
    by_tensor = {link.slot.tensor: _ZERO if link.only else wanted[link.weight] for link in links}
    lines = Initialize.one_by_one({n: each for n, each in by_tensor.items() if n in connection.model.parameters()})
    fixes = (
        fix
        for fix in (Initialize(), lines)
        if fix.passes(connection.model, lambda: not any(_unlike(connection, wanted)))
    )
    fix = next(map(Tried, fixes), "start from Keras's fresh weights, with parity.copy_weights")
    yield Draft("initial-weights", message, fix, f"{first.keras.deviation:.3g}", f"{first.deviation:.3g}")


def _in_port(connection: Connection, weight: int) -> Array:
    shape = connection.outline.weights[weight].shape
    return sample(connection.pairing.map.keras_weight(weight, shape, connection.model.own)).astype(np.float64)


def _is_copied(connection: Connection, weight: int) -> bool:
    """The bounds are loose, since a copy may have gone through half precision."""
    return np.allclose(_in_port(connection, weight), sample(connection.recording.weight(weight)), rtol=1e-2, atol=1e-6)


def _unlike(connection: Connection, wanted: dict[int, Initial]) -> Iterator[_Unlike]:
    for weight, keras in wanted.items():
        values = _in_port(connection, weight)
        mean, spread, root = float(values.mean()), rms(values - keras.mean), math.sqrt(values.size)
        if not keras.deviation:
            is_alike = spread <= 1e-3 * abs(keras.mean)
        elif keras.kind == "forget gate":
            is_alike = bool(np.isin(values, (0, 1)).all()) and abs(mean - keras.mean) < keras.mean / 2
        elif values.size < _FEWEST_VALUES:
            is_alike = spread <= _ERRORS * keras.deviation
        else:
            is_centred = abs(mean - keras.mean) <= _ERRORS * keras.deviation / root
            is_as_wide = spread > 0 and abs(math.log(spread / keras.deviation)) <= _ALIKE + _ERRORS_OF_LOG / root
            is_alike = is_centred and is_as_wide
        if not is_alike:
            yield _Unlike(weight, keras, mean, float(values.std()))
