"""Recurrent layers that step, gate or mask otherwise."""

from collections.abc import Iterator

import numpy as np

from parity.layers.recurrent import Recurrent, runs_whole_sequence
from parity.program.edits import Expression, SetArguments
from parity.program.graph import Op
from parity.rules.difference import StepDifference, tried_in_turn
from parity.rules.draft import Draft
from parity.rules.operations import is_of

Contrast = tuple[str, str, str, str]  # the rule, what Keras's layer does, what PyTorch's does, and the advice


def recurrent(difference: StepDifference) -> Iterator[Draft]:
    for index, step, position, op in difference.paired(Recurrent):
        if runs_whole_sequence(op) and not _is_packed(op):
            fix = SetArguments(position, {"batch_first": not op.kwargs["batch_first"]})
            message = "the batch and time axes are swapped: PyTorch steps through the batch"
            values = "batch first", f"batch_first={op.kwargs['batch_first']}"
            draft = difference.draft("recurrent-batch-first", message, fix, *values, step=index, op=op)
            if found := difference.mended_by(draft):
                yield from found
                return
        masks = [] if difference.ops_named("where") else _other_mask(step, op)  # a loop may skip steps by itself
        contrasts = [*_other_cell(step, op), *masks, *_other_direction(difference, step)]
        for rule, keras, torch, advice in contrasts or _other_output(difference, step, op):
            message = f"Keras's {step.kind} {keras}, and PyTorch's {torch}"
            yield difference.draft(rule, message, advice, keras, torch, step=index, op=op)


@tried_in_turn
def stacked_state(difference: StepDifference) -> Iterator[Draft]:
    """The state of the first of several stacked layers, taken for that of the last."""
    for _, stack in difference.ops_named("stacked_states"):
        states, directions = stack.outputs[0], difference.graph.values[stack.inputs[0]].shape[0]
        for op in (op for op in difference.ops.values() if len(stack.inputs) > 1 and states in op.inputs):
            message = "PyTorch takes the hidden state of the first of its stacked layers, and Keras that of the last"
            value, code = op.outputs[0], "h_n[-1]"
            if directions == 2:  # the two directions are joined next
                value, code = difference.value, "torch.cat([h_n[-2], h_n[-1]], dim=1)"
            fix = difference.replacing(value, Expression(code, {"h_n": states}))
            yield difference.draft("recurrent-output", message, fix, "last layer", "first layer", op=stack)


def _is_packed(op: Op) -> bool:
    return op.kwargs.get("batch_sizes") is not None


def _other_cell(step: Recurrent, op: Op) -> Iterator[Contrast]:
    """Settings that no stock PyTorch module has."""
    if not is_of(op, Recurrent):
        return
    if step.resets_before_kernel:
        keras = "applies the reset gate before the recurrent kernel (reset_after=False)"
        advice = "write the cell by hand, with tanh(x_n + F.linear(r * h, u_n)); or use reset_after=True in Keras"
        yield "gru-reset-gate", keras, "applies it after", advice
    if step.activations != step.torch_activations(op):
        keras = "has the activation {} and the gate activation {}".format(*step.activations)
        advice = (
            f'pass nonlinearity="{step.torch_nonlinearity}"' if step.torch_nonlinearity else "write the cell by hand"
        )
        yield "recurrent-activation", keras, "has {} and {}".format(*step.torch_activations(op)), advice


def _other_mask(step: Recurrent, op: Op) -> Iterator[Contrast]:
    if step.is_masked and not _is_packed(op):
        advice = (
            "pack the input with nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)"
        )
        yield "mask", "skips masked steps", "reads through the padding", advice
    elif _is_packed(op) and not step.is_masked:
        advice = (
            "do not pack the input; or make the mask reach this layer in Keras, where recurrent layers may not pass"
            " it on"
        )
        yield "mask", "gets no mask here and reads through the padding", "skips it, as its input is packed", advice
    elif _is_packed(op) and step.returns_sequences and len(step.directions) == 1:
        advice = "fill the padded steps with the last real output, or mask them later"
        yield "mask", "repeats its last output at masked steps", "gives zeros there", advice


def _other_direction(difference: StepDifference, step: Recurrent) -> Iterator[Contrast]:
    if step.goes_backwards and not difference.ops_named("flip"):
        keras = "reads the sequence backwards (go_backwards=True)"
        yield "recurrent-direction", keras, "reads it forwards", "pass x.flip(1)"


def _other_output(difference: StepDifference, step: Recurrent, op: Op) -> Iterator[Contrast]:
    """The layers agree, but PyTorch hands on something else than the last state."""
    if step.returns_sequences or not runs_whole_sequence(op) or difference.is_rearranged:
        return
    takes_states = any(op.outputs[1] in other.inputs for other in difference.ops.values())
    if op.kwargs["bidirectional"] and not takes_states:
        torch = "takes one time step of the output, where the backward direction has only just begun"
        advice = "use torch.cat([h_n[-2], h_n[-1]], dim=1), not out[:, -1]"
        yield "recurrent-output", "joins the final hidden state of each direction", torch, advice
        return
    expected, state = difference.tensors[step.outputs[0]], difference.compute(op.outputs)[1]
    if state.size == expected.size and difference.equal(expected, np.concatenate(list(state), axis=-1)):
        yield "recurrent-output", "returns the last hidden state", "hands on another step or state", "use h_n[-1]"
