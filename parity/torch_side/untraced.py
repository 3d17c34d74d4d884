"""Run the user's module as the user will: with no tracer, and with the weights really in it.

This is the PyTorch half of the referee. A trace is only a picture of a model. It turns fused paths off,
and has no gradient hooks. So nothing here may use the tracer, its graph or the pairing.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from parity.blame import blaming
from parity.errors import CannotCheck
from parity.recording.data import Array
from parity.torch_side.arrays import to_array, to_tensor
from parity.torch_side.feeding import Feed, names_in
from parity.torch_side.model import TorchModel, TorchWeights
from parity.torch_side.patches import safe_group_norm
from parity.torch_side.state import attributes_kept, stored, tensors_kept


class BackwardError(Exception):
    """The model runs under `no_grad()`, but raises when it is differentiated."""


@dataclass(frozen=True)
class Backward:
    outputs: list[Array]
    gradients: dict[str | int, Array]  # by the name of a parameter, or the position of an input
    buffers: dict[str, Array]  # afterwards


@contextmanager
def holding(model: TorchModel, weights: TorchWeights) -> Iterator[None]:
    """Put the weights into the module in place, as `load_state_dict` does, until the block ends."""
    with tensors_kept([*model.module.parameters(), *model.module.buffers()]), attributes_kept(model.module):
        model.assign((name, weights(name)) for name in model.tensors)
        yield


def predict(model: TorchModel, inputs: Sequence[Array], feed: Feed) -> list[Array]:
    """The outputs under `eval()` and `no_grad()`."""
    return predict_by_name(model, inputs, feed)[0]


def predict_by_name(model: TorchModel, inputs: Sequence[Array], feed: Feed) -> tuple[list[Array], list[str]]:
    """Like `predict`, but also gives the name of each output if the model returns a dict."""
    with model.calling(training=False), torch.no_grad(), blaming("the PyTorch model, under eval() and no_grad(),"):
        result = model.result(inputs, feed)
        return _arrays(feed.outputs(result)), names_in(result)


def predict_in_float64(model: TorchModel, inputs: Sequence[Array], feed: Feed) -> list[Array] | None:
    """The outputs of a copy of the model in float64, or None if it cannot be copied or run so."""
    try:
        with blaming("a copy of the PyTorch model"):
            precise = TorchModel(copy.deepcopy(model.module).double())
        return predict(precise, inputs, feed)
    except CannotCheck:
        return None


def predict_in_turn(
    model: TorchModel, batches: Sequence[Sequence[Array]], feed: Feed
) -> Iterator[list[Array] | CannotCheck]:
    """The outputs of one call after another, or why a call failed. What each call leaves behind stays for the next."""
    with model.calling(training=False), torch.no_grad():
        for inputs in batches:
            try:
                with blaming("PyTorch"):
                    outputs = feed.outputs(model.result(inputs, feed))
                yield _arrays(outputs)
            except CannotCheck as error:
                yield error


def stored_by_call(model: TorchModel, inputs: Sequence[Array], feed: Feed) -> list[tuple[str, str]]:
    """The attributes and buffers that a call changes, each as its module and its name."""
    with model.calling(training=False), torch.no_grad(), blaming("the PyTorch model"):
        before = stored(model.module)
        model.result(inputs, feed)
        return [place for place, mark in stored(model.module).items() if before.get(place) != mark]


def in_training(model: TorchModel, inputs: Sequence[Array], feed: Feed, calls: int) -> Iterator[list[Array]]:
    """The outputs of several calls in training mode, each with its own random numbers."""
    with model.calling(training=True), torch.no_grad(), blaming("the PyTorch model"):
        for _ in range(calls):
            yield _arrays(feed.outputs(model.result(inputs, feed)))


def differentiate(
    model: TorchModel, inputs: Sequence[Array], feed: Feed, seeds: Mapping[int, Array] | Callable[..., object],
    *, of_inputs: bool = False,
) -> Backward:  # fmt: skip
    """Call the model, and then `backward()`.

    `seeds` is the gradient to send into each output, or a loss, which puts the model in training mode.
    Inputs get a gradient only on request, because they have none in training and some code acts on that.
    """
    parameters, leaves = model.parameters(), model.inputs(inputs, feed)
    for parameter in parameters.values():
        parameter.grad = None
    given = [leaf.requires_grad_().clone() if of_inputs and leaf.is_floating_point() else leaf for leaf in leaves]
    with model.calling(training=callable(seeds)), safe_group_norm(), blaming("a real backward()", BackwardError):
        result = feed.call(model.module, given)
        outputs = feed.outputs(result)
        arrays = _arrays(outputs)
        if callable(seeds):
            total = seeds(result)
        else:
            total = sum((outputs[i] * to_tensor(seed).to(outputs[i])).sum() for i, seed in seeds.items())
        if isinstance(total, Tensor) and total.requires_grad:
            total.backward()
        buffers = {name: to_array(buffer.clone()) for name, buffer in model.module.named_buffers()}
        sources: list[tuple[str | int, Tensor]] = [*parameters.items(), *enumerate(leaves)]
        return Backward(arrays, {key: to_array(t.grad.to_dense()) for key, t in sources if t.grad is not None}, buffers)


def _arrays(outputs: Sequence[Tensor]) -> list[Array]:
    """Copies, since a later call may write to the same memory."""
    return [to_array(output.detach().clone()) for output in outputs]
