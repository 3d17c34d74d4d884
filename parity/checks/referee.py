"""Hold the PyTorch model, run as the user will run it, to what the step-by-step comparison found.

Replay runs a picture of the model, and the picture can be wrong. So the real module's outputs must equal
those of Keras's `predict()`. Where they cannot, because a step differs or is random, they must equal the
picture's. The same goes for the gradients of a real `backward()`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from parity.checks import free_run
from parity.checks.connect import Connection
from parity.checks.floor import Distance
from parity.recording.data import Array
from parity.torch_side import untraced
from parity.torch_side.evaluate import CannotRun, Jitter, Whole
from parity.torch_side.judging import reseed
from parity.torch_side.model import Call, Loss, Weights


@dataclass
class Referee:
    """One batch, on one set of weights. With a loss, the model runs in training mode."""

    connection: Connection
    inputs: Sequence[Array]
    weights: Weights
    loss: Loss | None = None
    targets: Sequence[Array] = ()

    @cached_property
    def traced(self) -> Call:
        self._reseed()
        model, feed = self.connection.model, self.connection.feed
        return model.call(self.inputs, feed, self.weights, loss=self.loss, targets=self.targets)

    def predict(self) -> list[Array]:
        with untraced.holding(self.connection.model, self.weights):
            self._reseed()
            return untraced.predict(self.connection.model, self.inputs, self.connection.feed)

    def gap_to_trace(self, outputs: Sequence[Array], epsilon: float) -> Distance:
        """How far real outputs are from the traced call's, which drew the same random numbers."""

        def jittered(seed: int) -> list[Array]:
            self._reseed()
            try:
                return self._whole(self.weights).forward(Jitter(seed))
            except CannotRun:
                return self.traced.outputs

        return free_run.between(outputs, self.traced.outputs, jittered, epsilon)

    def backward(
        self, seeds: Mapping[int, Array], *, of_inputs: bool = False
    ) -> tuple[list[Array], dict[str | int, Array]]:
        """The outputs and gradients of the real model. `seeds` flow into the outputs where there is no loss."""
        model, loss = self.connection.model, self.loss
        start: Mapping[int, Array] | Callable[..., object] = seeds
        if loss is not None:
            start = lambda result: model.loss(loss, result, self.targets)  # noqa: E731
        with untraced.holding(model, self.weights), self.traced.graph.safe_kernels():
            self._reseed()
            return untraced.differentiate(model, self.inputs, self.connection.feed, start, of_inputs=of_inputs)

    def traced_backward(self, seeds: Mapping[int, Array]) -> dict[str, Array]:
        """The gradients of the picture. It gets the module's own tensors, so that both round alike."""
        model = self.connection.model
        with untraced.holding(model, self.weights):
            self._reseed()
            return self._whole(model.own).backward(seeds, model.parameters())

    def _whole(self, weights: Weights) -> Whole:
        model = self.connection.model
        return Whole(self.traced.graph, model.inputs(self.inputs, self.connection.feed), weights, model.precision)

    def _reseed(self) -> None:
        reseed(self.connection.outline.seed, self.connection.model.device)
