"""Call the user's real loss on made-up outputs and targets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from parity.blame import blaming
from parity.recording.data import Array
from parity.torch_side import untraced
from parity.torch_side.arrays import to_tensor
from parity.torch_side.feeding import Feed, tensors_in
from parity.torch_side.model import Loss, TorchModel, TorchWeights

# It takes some outputs by position, the targets, and how many times the batch is repeated.
LossAt = Callable[[Mapping[int, Array], Sequence[Array], int], float]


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

        def loss_at(given: Mapping[int, Array], targets: Sequence[Array], times: int) -> float:
            for position, output in enumerate(outputs):  # all of them, since a loss may write to its arguments
                values = real[position].clone()
                if position in given:
                    values.copy_(to_tensor(given[position]).reshape(values.shape))
                output.data = torch.cat([values] * times) if times > 1 else values
            repeated = [np.concatenate([target] * times) for target in targets] if times > 1 else targets
            with torch.no_grad():
                return float(model.loss(loss, result, repeated))

        yield loss_at
