"""The PyTorch code for one stock layer, as advice for a port that lacks it or has another."""

from collections.abc import Sequence
from dataclasses import replace

from parity.program.calls import Program, StockCall
from parity.program.nodes import Ref, substitute
from parity.recording.data import Weight
from parity.translation.code import Unwritable, quoted
from parity.translation.layer import Layer
from parity.translation.lines import Var, channels_at, needed, plain
from parity.translation.registry import translator_of
from parity.translation.writer import Result, Writer


def code_for(call: StockCall, program: Program, weights: Sequence[Weight]) -> str | None:
    """The modules that stand for a layer, without a fused activation. None if there is no short way to say it."""
    translator = translator_of(call)
    if translator is None or not call.inputs:
        return None
    has_free_axes = program.free_axes is None or any(len(axes) > 1 for axes in program.free_axes)
    position = translator.channels if isinstance(translator.channels, int) else None

    def variable(ref: Ref) -> Var:
        shape, dtype = program.values[ref.value].shape, program.values[ref.value].dtype
        free = tuple(axis == 0 or (has_free_axes and axis < len(shape) - 1) for axis in range(len(shape)))
        if position and call.config.get("data_format") != "channels_first":
            return Var(shape, dtype, free, channels_at(position, len(shape)))
        return Var(shape, dtype, free, plain(len(shape)))

    w = Writer("float32", is_keras_2=False)
    w.result = Result([replace(x := variable(Ref(value)), layout=plain(x.rank)) for value in call.outputs], position)
    mask = variable(Ref(call.masks[call.inputs[0]])) if call.inputs[0] in call.masks else None
    x, kwargs = substitute(quoted((call.args[0], call.kwargs)), Ref, variable)
    kwargs = {"mask": mask, **kwargs, "masks": [], "training": (False, True)}
    try:
        result = translator.write(w, Layer(call.kind, quoted(call.config), x, kwargs, call.weights, weights, {}))
    except (Unwritable, LookupError, TypeError):  # the call was not captured for writing, and may lack an argument
        return None
    lines = needed(w.lines, result if isinstance(result, list) else [result])
    codes = [code for line in lines for code in line.modules or [member.constructor for member in line.members]]
    if not codes and len(lines) == 1 and len(lines[0].uses) == 1:
        codes = [lines[0].code]
    texts = [code.source(lambda _: "x") for code in codes]
    return ", then ".join(text for text in texts if not text.startswith("Permute(")) or None
