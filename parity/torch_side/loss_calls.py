"""Call the user's real loss on made-up outputs and targets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from parity.blame import blaming
from parity.recording.data import Array
from parity.torch_side import untraced
from parity.torch_side.arrays import to_tensor
from parity.torch_side.feeding import Feed, tensors_in
from parity.torch_side.model import Loss, TorchModel, TorchWeights

LossAt = Callable[[Mapping[int, Array], Sequence[Array]], float]  # takes some outputs by position, and the targets


@contextmanager
def after_a_call(
    model: TorchModel, weights: TorchWeights, inputs: Sequence[Array], feed: Feed, loss: Loss
) -> Iterator[LossAt]:
    """Call the model once, so that the loss finds whatever else it reads, and then overwrite the outputs in place."""
    with untraced.holding(model, weights), model.calling(training=True):
        with blaming("the PyTorch model"):
            result = model.result(inputs, feed)
        outputs = tensors_in(result)
        real = [output.detach().clone() for output in outputs]

        def loss_at(given: Mapping[int, Array], targets: Sequence[Array]) -> float:
            for position, output in enumerate(outputs):  # all of them, since a loss may write to its arguments
                values = to_tensor(given[position]).reshape(output.shape) if position in given else real[position]
                output.data = torch.empty_like(real[position]).copy_(values)
            with torch.no_grad():
                return float(model.loss(loss, result, targets))

        yield loss_at
