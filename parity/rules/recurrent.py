"""Recurrent layers that step, gate or mask otherwise."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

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
            fix = (
                "pack the input with nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True,"
                " enforce_sorted=False)"
            )
            found.append(("mask", "skips masked steps", "reads through the padding", fix))
        elif is_packed and not settings.get("masked"):
            fix = (
                "do not pack the input; or make the mask reach this layer in Keras, where recurrent layers may not pass"
                " it on"
            )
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

    return fault.mended({position: replace(op, call=call)})


def stacked_state(fault: Fault) -> Iterator[Cause]:
    for index, op in fault.ops("_by_layer"):
        if len(op.args) > 1 and fault.mended({index: replace(op, args=op.args[::-1])}):
            message = "PyTorch takes the hidden state of the first of its stacked layers, and Keras that of the last"
            yield fault.cause(
                "recurrent-output",
                message,
                "use h_n[-1]",
                op=op,
                verified=True,
                keras_value="last layer",
                torch_value="first layer",
            )
