"""Refuse a pair whose mistakes show without loading anything, so that a typo costs no waiting."""

from shlex import quote

from parity.errors import CannotCheck, shown
from parity.project.interpreter import require_interpreter
from parity.project.pair import Pair
from parity.project.specs import locate, locate_code


def require_ready(pair: Pair) -> None:
    require_keras_side(pair)
    if pair.torch is None:
        raise CannotCheck(_side_missing(pair, "torch"))
    locate_code(pair.torch, pair.root)
    for spec in pair.torch_specs:
        locate(spec, pair.root)


def require_keras_side(pair: Pair) -> None:
    if pair.recorded:
        _require_recording(pair)
    else:
        require_keras(pair)


def require_keras(pair: Pair) -> None:
    if pair.keras is None:
        raise CannotCheck(_side_missing(pair, "keras"))
    if pair.keras.lower().endswith(".parity"):
        raise CannotCheck(f"{pair.keras} is already a recording. Give the Keras model itself.")
    for spec in pair.keras_specs:
        locate(spec, pair.root)
    require_interpreter(pair)


def recording_commands(pair: Pair) -> str:
    return f"`parity record {quote(pair.name)}` or `pytest --parity-update`"


def _require_recording(pair: Pair) -> None:
    if pair.recording is None:
        locate(pair.keras or "", pair.root)
        if len(pair.keras_specs) > 1:
            raise CannotCheck(
                "A recording holds its own Keras weights, inputs and targets. "
                "To change them, give them to `parity record`."
            )
    elif not pair.recording.exists():
        raise CannotCheck(
            f"The recording {shown(pair.recording)} is missing. Write it with {recording_commands(pair)}."
        )
    if pair.whose_weights == "torch":
        raise CannotCheck("A recording cannot take PyTorch's weights. Give the Keras model itself.")


def _side_missing(pair: Pair, side: str) -> str:
    if pair.twin:
        return (
            f"models_{side}/{pair.own_name}.py is missing. A twin is two files of the same name; "
            "a file of shared code needs a name that starts with an underscore."
        )
    return f"[tool.parity.pairs.{pair.own_name}] in pyproject.toml has no `{side}` setting."
