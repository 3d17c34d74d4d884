"""Recurrent layers and attention."""

import itertools
from collections.abc import Iterator

import numpy as np

from parity.recording.data import Array
from parity.rules.fault import Cause, Fault


def recurrent(fault: Fault) -> Iterator[Cause]:
    for index, step in fault.steps("LSTM", "GRU", "SimpleRNN"):
        paired = fault.paired_op(index)
        if paired is None:
            continue
        (position, op), settings = paired, step.settings
        is_stock, is_packed = (
            op.name == "recurrent" or op.name.endswith("_cell"),
            op.kwargs.get("batch_sizes") is not None,
        )
        found: list[tuple[str, str, str, str]] = []
        if op.name == "recurrent" and not is_packed:
            flipped = not op.kwargs["batch_first"]
            if _works_with_batch_first(fault, position, flipped):
                message = "the batch and time axes are swapped: PyTorch steps through the batch"
                values = {"keras_value": "batch first", "torch_value": f"batch_first={not flipped}"}
                yield fault.cause(
                    "recurrent-batch-first",
                    message,
                    f"pass batch_first={flipped}",
                    step=index,
                    op=op,
                    verified=True,
                    **values,
                )
                return
        if step.kind == "GRU" and not settings["reset_after"] and is_stock:
            fix = "write the cell by hand, with tanh(x_n + F.linear(r * h, u_n)); or use reset_after=True in Keras"
            found.append(
                (
                    "gru-reset-gate",
                    "applies the reset gate before the recurrent kernel (reset_after=False)",
                    "applies it after",
                    fix,
                )
            )
        ours = settings["activation"], settings.get("recurrent_activation", "sigmoid")
        theirs = "relu" if "relu" in op.kwargs.get("kind", op.name) else "tanh", "sigmoid"
        if is_stock and ours != theirs:
            fix = (
                f'pass nonlinearity="{ours[0]}"'
                if step.kind == "SimpleRNN" and ours[0] in ("relu", "tanh")
                else "write the cell by hand"
            )
            found.append(
                (
                    "recurrent-activation",
                    f"has the activation {ours[0]} and the gate activation {ours[1]}",
                    f"has {theirs[0]} and {theirs[1]}",
                    fix,
                )
            )
        if settings.get("masked") and not is_packed:
            fix = "pack the input with nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)"
            found.append(("mask", "skips masked steps", "reads through the padding", fix))
        elif is_packed and not settings.get("masked"):
            fix = "do not pack the input; or make the mask reach this layer in Keras, where recurrent layers may not pass it on"
            found.append(
                ("mask", "gets no mask here and reads through the padding", "skips it, as its input is packed", fix)
            )
        elif is_packed and settings["return_sequences"] and "backward_kernel" not in step.weights:
            found.append(
                (
                    "mask",
                    "repeats its last output at masked steps",
                    "gives zeros there",
                    "fill the padded steps with the last real output, or mask them later",
                )
            )
        if settings["go_backwards"] and not any(fault.ops("flip")):
            found.append(
                (
                    "recurrent-direction",
                    "reads the sequence backwards (go_backwards=True)",
                    "reads it forwards",
                    "pass x.flip(1)",
                )
            )
        takes_states = len(op.outputs) > 1 and any(op.outputs[1] in other.inputs for _, other in fault.ops(""))
        if op.kwargs.get("bidirectional") and not settings["return_sequences"] and not takes_states and not found:
            ours_state = "joins the final hidden state of each direction"
            theirs_state = "takes one time step of the output, where the backward direction has only just begun"
            found.append(
                (
                    "recurrent-output",
                    ours_state,
                    theirs_state,
                    "use torch.cat([h_n[-2], h_n[-1]], dim=1), not out[:, -1]",
                )
            )
        if not found and op.name == "recurrent" and not settings["return_sequences"]:
            found += _other_output(fault, step.outputs[0], op.outputs)
        for rule, keras, torch, fix in found:
            yield fault.cause(
                rule,
                f"Keras's {step.kind} {keras}, and PyTorch's {torch}",
                fix,
                step=index,
                op=op,
                keras_value=keras,
                torch_value=torch,
            )


def _other_output(fault: Fault, tensor: int, outputs: list[int]) -> list[tuple[str, str, str, str]]:
    expected, state = fault.tensors[tensor], fault.compute(outputs)[1]
    if state.size == expected.size and fault.equal(expected, np.concatenate(list(state), axis=-1)):
        return [("recurrent-output", "returns the last hidden state", "hands on another step or state", "use h_n[-1]")]
    return []


def _works_with_batch_first(fault: Fault, position: int, batch_first: bool) -> bool:
    op = fault.graph.ops[position]

    def call(**arguments: object) -> object:
        batch = arguments["input"].shape[0 if batch_first else 1]  # type: ignore[attr-defined]
        state = [part.new_zeros(len(part), batch, part.shape[-1]) for part in arguments["state"]]  # type: ignore[attr-defined]
        return op.call(**arguments | {"state": state, "batch_first": batch_first})

    return fault.mended({position: type(op)(op.name, call, op.args, op.kwargs, op.outputs, op.place)})


def _attend(parts: list[Array], heads: int, scale: float, *, causal: bool) -> Array:
    query, key, value = (part.reshape(*part.shape[:2], heads, -1).astype(np.float64) for part in parts)
    scores = np.einsum("bqhd,bkhd->bhqk", query, key) * scale
    scores = np.where(np.tri(*scores.shape[-2:], dtype=bool) | (not causal), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), value)).reshape(
        *query.shape[:2], -1
    )


def attention(fault: Fault) -> Iterator[Cause]:
    """Find the heads, scale and mask that give each side's numbers."""
    for index, step in fault.steps("Ops"):
        producers = [(t, fault.plan.flow.producer.get(t)) for t in step.inputs]
        parts = [
            fault.tensors[t] for t, made in producers if made is not None and "heads" in fault.plan.steps[made].settings
        ]
        if (
            "heads" not in step.settings
            or len(parts) != 3
            or fault.anchor.tensor not in step.outputs
            or {p.ndim for p in parts} != {4}
        ):
            continue
        if len({part.shape[2] for part in parts}) > 1:
            continue
        heads, depth = parts[0].shape[2:]
        parts, width = [part[:4] for part in parts], heads * depth
        expected, result = (array[:4].reshape(*parts[0].shape[:2], -1) for array in (fault.expected, fault.result))
        counts = [n for n in dict.fromkeys([heads, *range(1, 65)]) if width % n == 0 and expected.shape[-1] % n == 0]
        options = [
            (n, scale, causal)
            for n in counts
            for scale, causal in itertools.product(
                dict.fromkeys([(width / n) ** -0.5, 1.0, width**-0.5, n / width, (width / n) ** 0.5]), (False, True)
            )
        ]
        ours, theirs = (
            next((o for o in candidates if fault.equal(target, _attend(parts, o[0], o[1], causal=o[2]))), None)
            for target, candidates in ((expected, options[:2]), (result, options))
        )
        op = next((op for _, op in fault.ops("scaled_dot", "softmax")), None)
        if ours and theirs and ours[0] != theirs[0]:
            rule, what, values = "attention-heads", "heads", (ours[0], theirs[0])
            fix = f"use num_heads={heads}, with a head size of {depth}"
        elif ours and theirs and ours[2] == theirs[2]:
            rule, what, values = "attention-scale", "as the scale of the scores", (f"{ours[1]:.4g}", f"{theirs[1]:.4g}")  # type: ignore[assignment]
            fix = f"divide the scores by math.sqrt({depth}), the square root of key_dim"
        elif ours or theirs or len(step.inputs) > 3 or step.settings.get("masked"):
            masks = [
                ("another mask" if side is None else "a causal mask" if side[2] else "no mask")
                for side in (ours, theirs)
            ]
            rule, what, values = "attention-mask", "", tuple(masks)  # type: ignore[assignment]
            fix = "use the same mask; True means attend in Keras, and blocked in nn.MultiheadAttention"
            if (
                theirs is None
                and len(step.inputs) == 3
                and not any(fault.ops("masked_fill", "where", "baddbmm", "tri"))
                and not (op and len(op.inputs) > 3)
                and not ours[2]
            ):  # type: ignore[index]
                continue
        else:
            continue
        message = f"Keras's attention has {values[0]} {what}".rstrip() + f", and PyTorch's has {values[1]}"
        yield fault.cause(
            rule,
            message,
            fix,
            step=index,
            op=op,
            verified=bool(ours and theirs),
            keras_value=values[0],
            torch_value=values[1],
        )
