"""Add to a piece of advice the PyTorch code that `parity port` would write for the layer."""

import re

from parity.layers.attention import heads_of
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.program.calls import StockCall
from parity.recording.data import Outline


def with_code(advice: str, step: Step, run: SteppedPass, outline: Outline) -> str:
    from parity.translation.suggesting import code_for  # imported late, since a match never needs it

    call = next(iter(step.nodes), None)
    if not isinstance(call, StockCall) or run.program is None:
        return advice
    is_part_of_layer = heads_of(step) or (step.kind != call.kind and step.activation)
    if is_part_of_layer or (code := code_for(call, run.program, outline.weights)) is None:
        return advice
    helpers = dict.fromkeys(re.findall(r"(?<![.\w])([A-Za-z]\w+)\(", code))
    return f"{advice}: {code}" + (f" (`parity port` writes {' and '.join(helpers)})" if helpers else "")
