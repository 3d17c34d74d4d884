"""Run the PyTorch model as the user will, to hold it to what the step-by-step comparison found.

A replay runs the traced graph, and a trace can be wrong. So the real module's outputs must equal
those of Keras's `predict()`, and those of the trace on the same seed. The same goes for the gradients of a
real `backward()`. The real calls are in `torch_side/untraced.py`, which knows nothing of tracing or pairing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from parity.errors import CannotCheck
from parity.matching.connect import Connection
from parity.measure import whole_call
from parity.measure.floor import Distance, epsilon_of
from parity.recording.data import Array
from parity.torch_side import untraced
from parity.torch_side.evaluate import CannotRun, Jitter, Whole
from parity.torch_side.judging import reseed, safe_kernels
from parity.torch_side.model import Call, Loss, TorchWeights


@dataclass
class Referee:
    """One batch, on one set of weights. With a loss, the model runs in training mode."""

    connection: Connection
    inputs: Sequence[Array]
    weights: TorchWeights
    loss: Loss | None = None
    targets: Sequence[Array] = ()

    @cached_property
    def traced(self) -> Call:
        self._reseed()
        model, feed = self.connection.model, self.connection.feed
        return model.call(self.inputs, feed, self.weights, loss=self.loss, targets=self.targets)

    @property
    def is_in_half_precision(self) -> bool:
        return any(value.dtype.endswith("float16") for value in self.traced.graph.values)

    def predict(self) -> list[Array]:
        with untraced.holding(self.connection.model, self.weights):
            self._reseed()
            return untraced.predict(self.connection.model, self.inputs, self.connection.feed)

    def predict_after(self, batches: Sequence[Sequence[Array]]) -> list[list[Array] | CannotCheck]:
        """Call the model on this batch, and then on each of those. Returns their outputs, or why a call failed."""
        with untraced.holding(self.connection.model, self.weights):
            self._reseed()
            _, *later = untraced.predict_in_turn(self.connection.model, [self.inputs, *batches], self.connection.feed)
            return later

    def stored_by_call(self) -> list[tuple[str, str]]:
        with untraced.holding(self.connection.model, self.weights):
            return untraced.stored_by_call(self.connection.model, self.inputs, self.connection.feed)

    def backward(self, seeds: Mapping[int, Array], *, of_inputs: bool = False) -> untraced.Backward:
        """A real backward pass. Without a loss, `seeds` are the gradients of the outputs."""
        model = self.connection.model
        start = seeds if self.loss is None else partial(model.loss, self.loss, targets=self.targets)
        with untraced.holding(model, self.weights), safe_kernels(self.connection.pairing.graph):
            self._reseed()
            return untraced.differentiate(model, self.inputs, self.connection.feed, start, of_inputs=of_inputs)

    def distance_to_trace(self, outputs: Sequence[Array]) -> Distance:
        """How far real outputs are from the traced call's, which drew the same random numbers."""

        def jittered(jitter: Jitter) -> list[Array]:
            self._reseed()
            try:
                return self._whole(self.weights).forward(jitter)
            except CannotRun:
                return self.traced.outputs

        epsilon = epsilon_of(*(value.dtype for value in self.traced.graph.values))
        return whole_call.against_trace(outputs, self.traced.outputs, jittered, epsilon)

    def traced_gradients(self, seeds: Mapping[int, Array], *, precise: bool = False) -> dict[str, Array]:
        """The gradients of the traced graph. It gets the module's own tensors, so that both round alike."""
        model = self.connection.model
        with untraced.holding(model, self.weights):
            self._reseed()
            whole = self._whole(model.own)
            return (replace(whole, precision="float64") if precise else whole).backward(seeds, model.parameters())

    def _whole(self, weights: TorchWeights) -> Whole:
        model = self.connection.model
        return Whole(self.traced.graph, model.inputs(self.inputs, self.connection.feed), weights, model.precision)

    def _reseed(self) -> None:
        reseed(self.connection.outline.seed, self.connection.model.device)
