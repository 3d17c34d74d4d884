"""Recurrent layers: a stock module where it is exact, and otherwise a cell in a loop.

Keras has one bias where PyTorch has two, except in a GRU. The second is frozen at zero, so that the sum trains at
Keras's rate.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity.layers import family_of_kind
from parity.layers.kernel import out_first
from parity.layers.recurrent import Recurrent
from parity.layers.step import each_rank
from parity.program.nodes import leaves
from parity.recording.data import Array
from parity.translation import activations, windows
from parity.translation.code import Unwritable, arguments, filled
from parity.translation.layer import Layer
from parity.translation.lines import Member, Stored, Var, channels_at, plain
from parity.translation.registry import writes
from parity.translation.stock.convolution import window_of
from parity.translation.writer import Writer

_SIZES = "(input_size, hidden_size, bias=True)"
_MERGES = {"concat": "torch.cat([{}, {}], dim={dim})", "sum": "{} + {}", "mul": "{} * {}", "ave": "({} + {}) / 2"}


@dataclass
class _Ran:
    """One direction's results."""

    sequence: Var
    states: list[Var]
    last: Var | None = None  # the last output, where it is not the first state

    def output(self, layer: Layer) -> Var:
        return self.sequence if layer["return_sequences"] else self.last or self.states[0]


def _family(layer: Layer) -> str:
    return "ConvLSTM" if layer.kind.startswith("Conv") else next(k for k in ("LSTM", "GRU", "RNN") if k in layer.kind)


def _stored(layer: Layer, suffix: str = "") -> dict[str, Stored | None]:
    family = family_of_kind(layer.kind)
    assert issubclass(family, Recurrent)
    order = family.gate_orders[0]

    def gates(weight: Array) -> Array:
        parts = np.split(weight, len(order), axis=-1)
        return np.concatenate([parts[gate] for gate in order], axis=-1)

    kernels = {"weight_ih": "kernel", "weight_hh": "recurrent_kernel"}
    stored = {key: layer.stored(role, lambda kernel: out_first(gates(kernel))) for key, role in kernels.items()}
    if layer.has("bias") and len(layer.shape("bias")) == 2:
        stored["bias_ih"] = layer.stored("bias", lambda bias: gates(bias[0]))
        stored["bias_hh"] = layer.stored("bias", lambda bias: gates(bias[1]))
    else:
        stored["bias_ih"] = layer.stored("bias", gates)
    return {key + suffix: each for key, each in stored.items()}


def _activations(layer: Layer) -> tuple[str, str]:
    """Those of the state and of the gates."""
    gate = layer.function("recurrent_activation") if layer["recurrent_activation"] else "sigmoid"
    return layer.function("activation"), gate


def _has_stock_cell(layer: Layer) -> bool:
    family, (state, gate) = _family(layer), _activations(layer)
    is_usual = gate == "sigmoid" and (state == "tanh" or (family == "RNN" and state == "relu"))
    return is_usual and family != "ConvLSTM" and layer["reset_after"] is not False and not _drops(layer)


def _drops(layer: Layer) -> bool:
    return bool(layer["dropout"] or layer["recurrent_dropout"]) and layer.mode is not False


def _stock(layer: Layer, kind: str, options: str = "") -> str:
    sizes = layer.shape("kernel")[0], layer.shape("recurrent_kernel")[0], layer.has("bias")
    options = ", nonlinearity='relu'" * (_activations(layer)[0] == "relu") + options
    constructor = filled(f"nn.{kind}{_SIZES}", *sizes, more=options)
    return f"one_bias({constructor})" if layer.has("bias") and _family(layer) != "GRU" else constructor


def _cell(w: Writer, layer: Layer, x: Var, part: str = "") -> Member:
    family, (state, gate) = _family(layer), _activations(layer)
    if _has_stock_cell(layer):
        return layer.module(family.lower(), _stock(layer, f"{family}Cell"), _stored(layer), part)
    options = f", activation={activations.function_of(w, state)}" * (state != "tanh")
    options += f", gate_activation={activations.function_of(w, gate)}" * (gate != "sigmoid")
    sizes = layer.shape("kernel")[-2], layer.shape("recurrent_kernel")[-2]
    if family == "ConvLSTM":
        window = window_of(layer)
        frame = Var(x.shape[1:], x.dtype, x.free[1:], tuple(axis - 1 for axis in (1, *x.layout[2:])))
        pads = windows.fixed_pads(window, layer["padding"], windows.spatial_sizes(frame, window))
        is_even = pads and all(before == after for before, after in pads)
        if not (is_even or set(window.stride) == {1}):
            raise Unwritable("with uneven padding and strides")
        padding = [before for before, _ in pads or ()] if is_even else "same"
        signature = "(in_channels, channels, kernel_size, stride=1, padding=0, dilation=1, bias=True)"
        settings = *sizes, window.size, window.stride, padding, window.dilation, layer.has("bias")
        constructor = filled(f"ConvLSTMCell{len(window.size)}d{signature}", *settings, more=options)
    else:
        kind = "ResetFirstGRUCell" if family == "GRU" and not layer["reset_after"] else f"{family}Cell"
        constructor = filled(f"{kind}{_SIZES}", *sizes, layer.has("bias"), more=options)
    return layer.module(family.lower(), constructor, _stored(layer), part)


def _stepping(layer: Layer, cell: Member) -> str:
    """What the loop calls at each step."""
    if not _drops(layer):
        return f"{cell}"
    if layer.mode or layer["reset_after"] is False:
        raise Unwritable("with this dropout")
    has_masks_by_gate = layer["implementation"] == 1 or layer["recurrent_dropout"] or _family(layer) == "ConvLSTM"
    count = {"GRU": 3, "RNN": 1}.get(_family(layer), 4) if has_masks_by_gate else 1
    rates = layer["dropout"], layer["recurrent_dropout"]
    return f"with_dropout({cell}, {arguments('dropout=0.0, recurrent_dropout=0.0, masks=1', *rates, count)})"


def _state(states: list[Var]) -> str:
    return f"{states[0]}" if len(states) == 1 else f"({states[0]}, {states[1]})"


def _parts(w: Writer, layer: Layer, state: Var) -> list[Var]:
    """An LSTM's state is a pair."""
    state.hint = "state"
    if "LSTM" not in layer.kind:
        return [state]
    return [w.line(f"{state}[{n}]", state, hint=hint) for n, hint in enumerate("hc")]


def mask_options(w: Writer, layer: Layer, mask: Var | None) -> str:
    """The keywords with which a helper's loop skips masked steps."""
    return f", mask={w.flags(mask)}" + ", zeros=True" * bool(layer["zero_output_for_mask"]) if mask else ""


def _likes(layer: Layer, x: Var, out: Var) -> tuple[Var, Var]:
    """What a direction's sequence and its state are like."""
    units, is_first = layer.shape("recurrent_kernel")[-2], layer["data_format"] == "channels_first"
    spatial = out.shape[out.rank - x.rank + 3 :] if is_first else out.shape[out.rank - x.rank + 2 : -1]
    shape = (x.shape[0], units, *spatial) if is_first else (x.shape[0], *spatial, units)
    state = Var(shape, x.dtype, (x.free[0], *x.free[2:]), (0, *(axis - 1 for axis in x.layout[2:])))
    return x.like(shape=(*x.shape[:2], *shape[1:])), state


def _looped(w: Writer, layer: Layer, x: Var, states: list[Var], part: str = "", *, is_reversed: bool = False) -> _Ran:
    """One direction as a cell in a loop."""
    (sequence, state), mask = _likes(layer, x, w.out), next(leaves(layer.kwargs.get("mask"), Var), None)
    options = f", {_state([w.arranged(each, state.layout) for each in states])}" if states else ""
    options += mask_options(w, layer, mask) + ", reverse=True" * is_reversed
    step = _stepping(layer, _cell(w, layer, x, part))
    loop = layer.module("state", "Stateful()", part=f"{part}_state".lstrip("_")) if layer["stateful"] else "unroll"
    sequence, final = w.several(f"{loop}({step}, {x}{options})", [sequence, state])
    parts = _parts(w, layer, final)
    # The first state is the last output, unless a masked step has zeroed that or an initial state stands in for it.
    is_apart = mask and (layer["zero_output_for_mask"] or states)
    return _Ran(sequence, parts, w.line(f"{sequence}[:, {0 if is_reversed else -1}]", state) if is_apart else None)


def _whole(w: Writer, layers: list[Layer], x: Var, states: list[Var]) -> tuple[Var, list[list[Var]]]:
    """One stock module for one or both directions. Returns the sequence, and the states of each direction."""
    first, count = layers[0], 2 if "LSTM" in layers[0].kind else 1
    stored = _stored(first, "_l0") | (_stored(layers[1], "_l0_reverse") if len(layers) > 1 else {})
    constructor = _stock(first, _family(first), ", batch_first=True" + ", bidirectional=True" * (len(layers) > 1))
    module, (sequence, state) = first.module(_family(first).lower(), constructor, stored), _likes(first, x, w.out)
    given = [states[n::count] for n in range(count)] if states else []
    initial = [
        w.stacked.get(tuple(each)) or w.line(f"{each[0]}[None]" if len(each) == 1 else f"torch.stack({each})", state)
        for each in given
    ]
    sequence.shape = (*sequence.shape[:-1], sequence.shape[-1] * len(layers))
    sequence, final = w.several(f"{module}({x}{f', {_state(initial)}' if initial else ''})", [sequence, state])
    stacks = _parts(w, first, final)  # each has a first axis for the directions
    finals = [[w.line(f"{stack}[{turn}]", state, hint=stack.hint) for stack in stacks] for turn in range(len(layers))]
    w.stacked |= zip(zip(*finals, strict=True), stacks, strict=True)
    return sequence, finals


def _operands(w: Writer, layer: Layer, inner: Layer) -> tuple[Var, list[Var]]:
    x, *states = leaves((layer.x, layer.kwargs.get("initial_state")), Var)
    if inner["time_major"]:
        raise Unwritable("with time_major")
    is_moved = _family(inner) == "ConvLSTM" and inner["data_format"] != "channels_first"
    return w.arranged(w.floating(x), channels_at(2, x.rank) if is_moved else plain(x.rank)), states


def _is_stock(layer: Layer) -> bool:
    return _has_stock_cell(layer) and not layer["stateful"] and not any(leaves(layer.kwargs.get("mask"), Var))


@writes("LSTM GRU SimpleRNN RNN")
@writes(*each_rank("ConvLSTM{}D"), channels=2)
def recurrent(w: Writer, layer: Layer) -> Any:
    layer = _as_its_cell(layer)
    x, states = _operands(w, layer, layer)
    if _is_stock(layer):
        sequence, (finals,) = _whole(w, [layer], w.line(f"{x}.flip(1)", x) if layer["go_backwards"] else x, states)
        ran = _Ran(sequence, finals)
    else:
        ran = _looped(w, layer, x, states, is_reversed=layer["go_backwards"])
        if layer["go_backwards"]:  # Keras returns the outputs in the order in which it made them
            ran.sequence = w.line(f"{ran.sequence}.flip(1)", ran.sequence)
    return [ran.output(layer), *ran.states] if layer["return_state"] else ran.output(layer)


def _as_its_cell(layer: Layer) -> Layer:
    """An `RNN` around a stock cell is the layer that the cell belongs to."""
    if layer.kind != "RNN":
        return layer
    cell = layer.wrapped("cell")
    return replace(cell, kind=cell.kind.removesuffix("Cell"), config=cell.config | layer.config)


@writes("Bidirectional")
def bidirectional(w: Writer, layer: Layer) -> Any:
    forward = _as_its_cell(layer.wrapped("layer"))
    backward = _as_its_cell(layer.wrapped("backward_layer" if layer["backward_layer"] else "layer", is_backward=True))
    x, states = _operands(w, layer, forward)
    halves, mode = (states[: len(states) // 2], states[len(states) // 2 :]), layer["merge_mode"]
    has_sequences, is_joined = forward["return_sequences"], False
    if forward["go_backwards"]:
        raise Unwritable("whose first layer goes backwards")
    if _is_stock(forward) and _is_stock(backward) and _stock(forward, forward.kind) == _stock(backward, backward.kind):
        sequence, finals = _whole(w, [forward, backward], x, states)
        is_joined = has_sequences and mode == "concat"
        outputs = [each[0] for each in finals]
        if has_sequences:
            outputs = w.several(f"{sequence}.chunk(2, dim=-1)", [_likes(forward, x, w.out)[0]] * 2)
    else:
        for each in (forward, backward):
            each.config["zero_output_for_mask"] = has_sequences
        runs = [
            _looped(w, forward, x, halves[0], "forward"),
            _looped(w, backward, x, halves[1], "backward", is_reversed=True),
        ]
        outputs = [ran.output(forward) for ran in runs]
        finals = [ran.states for ran in runs]
    if mode:
        code = _MERGES[mode].format(*outputs, dim=outputs[0].dim(-1))
        outputs = [sequence if is_joined else w.line(code, layout=outputs[0].layout)]
    results = [*outputs, *finals[0], *finals[1]] if forward["return_state"] else outputs
    return results if len(results) > 1 else results[0]


@writes("LSTMCell GRUCell SimpleRNNCell")
def cell(w: Writer, layer: Layer) -> list[Var]:
    if _drops(layer):
        raise Unwritable("with dropout")
    x = w.plain(w.floating(layer.x))
    states = [w.plain(each) for each in leaves(layer.kwargs["states"], (Var, np.ndarray))]
    call = f"{_cell(w, layer, x)}({x}, {_state(states)})"
    new = w.several(call, states) if len(states) == 2 else [w.line(call)]
    for state, hint in zip(new, "hc", strict=False):
        state.hint = hint
    return [new[0], *new]
