"""Operations that both frameworks have, with conventions that no single argument changes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from parity.program.edits import Expression, InTurn, Redefine, Rewire, SetArguments
from parity.program.nodes import Node
from parity.program.spelling import shortest
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft
from parity.rules.operations import at_call

_RESPONSE_NORM = {"depth_radius": 5, "bias": 1.0, "alpha": 1.0, "beta": 0.5}  # TensorFlow's arguments and defaults


def pixel_shuffle(difference: StepDifference) -> Iterator[Draft]:
    for index, op in difference.ops_named("pixel_shuffle", "pixel_unshuffle"):
        source, result, values = op.inputs[0], op.outputs[0], difference.graph.values
        few, many = sorted(values[value].shape[-3] for value in (source, result))
        is_up = op.kind == "pixel_shuffle"
        code = f"x.unflatten(1, {(many // few, -1) if is_up else (-1, many // few)}).transpose(1, 2).flatten(1, 2)"
        fix = (
            Rewire(source, (index,), Expression(code, {"x": source}), "call it on {}")
            if is_up
            else Redefine(result, Expression(code, {"x": result}), "follow it with {}")
        )
        keras = "depth_to_space" if is_up else "space_to_depth"
        orders = "(row, column, channel)", "(channel, row, column)"
        message = f"the channel order differs: Keras's {keras} has {orders[0]}, and PyTorch's {op.kind} has {orders[1]}"
        yield from difference.mended_by(
            difference.draft("pixel-shuffle", message, fix, *orders, op=at_call(op, source))
        )


def response_norm(difference: StepDifference) -> Iterator[Draft]:
    nodes = difference.nodes_named("lrn", "local_response_normalization")
    for (step, node), (index, op) in zip(nodes, difference.ops_named("local_response_norm"), strict=False):
        radius, bias, alpha, beta = _arguments(node, _RESPONSE_NORM).values()
        size = 2 * int(radius) + 1
        wanted = {"size": size, "alpha": shortest(alpha * size), "beta": shortest(beta), "k": shortest(bias)}
        changed = {name: n for name, n in wanted.items() if not math.isclose(n, op.kwargs[name], rel_tol=1e-6)}
        message = (
            f"TensorFlow's depth_radius={radius} is a window of {size}, and PyTorch divides its alpha by the window,"
            " which TensorFlow does not"
        )
        values = changed, {name: op.kwargs[name] for name in changed}
        draft = difference.draft("response-norm", message, SetArguments(index, changed), *values, step=step, op=op)
        yield from difference.trying(draft) if changed else ()


def stft_frames(difference: StepDifference) -> Iterator[Draft]:
    """`torch.stft` centres each frame on its step and a short window in its frame, and has no window by default."""
    for (step, node), (index, op) in zip(difference.nodes_named("stft"), difference.ops_named("stft"), strict=False):
        is_tensorflow = node.kind.startswith("tf.")
        names = "frame_length frame_step" if is_tensorflow else "sequence_length sequence_stride"
        length, hop, size = _arguments(node, dict.fromkeys([*names.split(), "fft_length"])).values()
        if not (isinstance(length, int) and isinstance(hop, int)):
            continue
        size = size or 2 ** math.ceil(math.log2(length))
        is_centred = not is_tensorflow and bool(node.kwargs.get("center"))
        keras = {"n_fft": size, "hop_length": hop, "win_length": length, "center": is_centred}
        torch = {"n_fft": op.args[1] if len(op.args) > 1 else None, **op.kwargs}
        torch |= {
            "hop_length": torch["hop_length"] or torch["n_fft"] // 4,
            "win_length": torch["win_length"] or torch["n_fft"],
        }
        changed = {name: value for name, value in keras.items() if value != torch[name]}
        is_short = is_tensorflow and length < size
        if not (changed or is_short):
            continue
        fix: object = SetArguments(index, changed)
        was = {name: torch[name] for name in changed}
        message = f"the STFT is framed otherwise: Keras has {_listed(changed)}, and PyTorch {_listed(was)}"
        if is_short:  # the frames then start where TensorFlow's do
            before = (size - length) // 2
            padded = Expression(f"F.pad(x, ({before}, {size - length - before}))", {"x": op.inputs[0]})
            padding = Rewire(op.inputs[0], (index,), padded, "call it on {}")
            fix = InTurn((SetArguments(index, changed), padding)) if changed else padding
            short = f"TensorFlow puts a window of {length} at the start of a frame of {size}, and PyTorch in its middle"
            message = f"{message}; {short}" if changed else f"the STFT is framed otherwise: {short}"
        yield from difference.trying(difference.draft("stft-frames", message, fix, step=step, op=op))


def float_mask(difference: StepDifference) -> Iterator[Draft]:
    """PyTorch's attention adds a mask of floats to the scores, so one of zeros and ones masks nothing."""
    message = "PyTorch adds a float mask to the scores, so its zeros and ones hide nothing; Keras masks by them"
    for _, attention in difference.ops_named("scaled_dot", "baddbmm", "softmax"):
        call = attention.span, attention.scope
        inside = {index: op for index, op in difference.ops.items() if (op.span, op.scope) == call}
        made = {value for op in inside.values() for value in op.outputs}
        for value in dict.fromkeys(value for op in inside.values() for value in op.inputs if value not in made):
            if not (difference.graph.values[value].floating and np.isin(difference.value_of(value), (0, 1)).all()):
                continue
            users = tuple(index for index, op in inside.items() if value in op.inputs)
            for code in ("torch.where(mask > 0, 0.0, -torch.inf)", "torch.where(mask > 0, -torch.inf, 0.0)"):
                fix, op = Rewire(value, users, Expression(code, {"mask": value}), "pass {}"), at_call(attention, value)
                yield from difference.mended_by(
                    difference.draft("attention-mask", message, fix, "masked", "added", op=op)
                )


def _arguments(node: Node, defaults: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments after the first, by name."""
    given = dict(zip(defaults, node.args[1:], strict=False)) | node.kwargs
    return {name: given.get(name, default) for name, default in defaults.items()}


def _listed(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in arguments.items())
