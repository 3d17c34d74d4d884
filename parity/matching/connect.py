"""Work out how the PyTorch model takes Keras's inputs, and pair the two models on the first probe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from parity.errors import CannotCheck, CannotPair
from parity.layers.stepped import SteppedPass
from parity.matching import scores
from parity.matching.binding import Binding, Pairing
from parity.matching.choose import Preference
from parity.matching.feeds import feeds, with_final_activations
from parity.matching.layouts import is_convolutional
from parity.matching.leftovers import require_proven_differences
from parity.matching.links import KerasWeights, Link
from parity.matching.pair import pair
from parity.matching.pins import require_known
from parity.program.graph import Graph
from parity.recording import seeded
from parity.recording.data import Array, Outline, Pass, Recording
from parity.report.data import Weights
from parity.torch_side.feeding import Feed
from parity.torch_side.model import TorchModel, TorchWeights

# A model with fewer values than this keeps all the weights of the pass at hand, in place of making them again.
_KEPT_IN_KERAS_LAYOUT = 4_000_000
_KEPT_IN_TORCH_LAYOUT = 32_000_000  # these are read far more often
_RECENT = 8  # the weights that a larger model keeps
_MOST_BRANCHES = 8


@dataclass(frozen=True)
class Connection:
    """Two models, and how they correspond."""

    recording: Recording
    model: TorchModel
    feed: Feed
    pairing: Pairing
    path: list[tuple[str, list[int]]]  # that of the trace which was paired, before any edit
    unsettled: Sequence[int] = ()  # Keras weights that equal their tensors only at the values that they now have

    @property
    def outline(self) -> Outline:
        return self.recording.outline

    def in_torch(self, keras: KerasWeights) -> TorchWeights:
        """PyTorch's tensors when they hold these Keras weights."""
        tensor = partial(self.pairing.map.torch_tensor, keras=keras, own=self.model.own)
        return lru_cache(None if self.outline.size < _KEPT_IN_TORCH_LAYOUT else _RECENT)(tensor)

    def in_keras(self) -> list[Array]:
        """Keras's weights when they hold PyTorch's. One that is not paired keeps its own values."""
        weights = self.pairing.map

        def own(name: str) -> Array:
            if name in self.model.tensors:
                return self.model.own(name)
            return np.zeros(weights.by_tensor[name][0].slot.tensor_shape, np.float32)  # a bias that PyTorch lacks

        return [
            weights.keras_weight(index, weight.shape, own)
            if weights.has_weight(index)
            else self.recording.weight(index)
            for index, weight in enumerate(self.outline.weights)
        ]


def weights_of(run: Pass, recording: Recording) -> KerasWeights:
    """A probe's weights, made again from its seed."""
    outline = recording.outline

    @lru_cache(None if outline.size < _KEPT_IN_KERAS_LAYOUT else _RECENT)
    def weight(index: int) -> Array:
        if (draw := run.draws[index]) is None:
            return recording.weight(index)
        return seeded.probe_weight(draw, outline.weights[index].shape, run.seed, index)

    return weight


def connect(
    recording: Recording, model: TorchModel, whose: Weights, pins: Mapping[str, str], *, logits: bool = False
) -> tuple[Connection, Iterator[SteppedPass]]:
    """Pair the models. Also returns the probes, of which the first is the one that they were paired on.

    Probes leave some weights alone, such as a `Normalization`'s. Its fresh variance of one could as well be
    a deviation. So where PyTorch's values are to go into such weights, they are drawn too, and paired again.
    """
    probes = map(SteppedPass.of, recording.probes())
    first = next(probes)
    require_known(pins, first, model)
    _require_followed_weights(first, recording.outline)
    connection = _best(recording, model, first, whose, pins, logits)
    require_proven_differences(connection.pairing, first, recording.outline, connection.model)
    kept = [index for index, draw in enumerate(first.draws) if not draw and connection.pairing.map.has_weight(index)]
    if kept and whose == "torch":
        probes, trouble = map(SteppedPass.of, recording.probes(kept)), connection.pairing.trouble
        connection = _best(recording, model, first := next(probes), whose, pins, logits)
        connection = replace(connection, unsettled=kept if connection.pairing.trouble > trouble else ())
    return connection, _starting_with([first], probes)


def paired_again(connection: Connection, run: SteppedPass, pins: Mapping[str, str]) -> Connection:
    """The connection for a probe on other inputs. It keeps to the same links where the values leave a choice."""
    return _paired_with(_traced(connection, run), connection, run, pins)


def _paired_with(graph: Graph, connection: Connection, run: SteppedPass, pins: Mapping[str, str]) -> Connection:
    keras, before = weights_of(run, connection.recording), {link.key for link in connection.pairing.map.links()}
    pairing = pair(
        graph, connection.feed, connection.model, run, connection.outline, keras,
        pins=pins, preferred=lambda binding: all(link.key in before for link in binding.links),
    )  # fmt: skip
    return replace(connection, pairing=pairing, path=graph.path())


def _on_probe_weights(connection: Connection, graph: Graph, probe: SteppedPass, pins: Mapping[str, str]) -> Connection:
    """Pair again if the port takes another path on the probe's weights than in `graph`, which ran on its own.

    A wrong branch spoils the pairing behind it, so each turn may settle only one.
    """
    for _ in range(_MOST_BRANCHES if graph.follows_data else 0):
        try:
            again = _traced(connection, probe)
        except CannotCheck:  # the port may check its values, and the earlier trace still serves
            break
        if again.path() == graph.path() and again.shapes() == graph.shapes():
            break
        graph, connection = again, _paired_with(again, connection, probe, pins)
    return connection


def _traced(connection: Connection, probe: SteppedPass) -> Graph:
    weights = connection.in_torch(weights_of(probe, connection.recording))
    return connection.model.call(probe.input_arrays, connection.feed, weights).graph


def _starting_with(first: list[SteppedPass], rest: Iterator[SteppedPass]) -> Iterator[SteppedPass]:
    yield first.pop()  # so that it is not kept in memory while the rest are read
    yield from rest


def _best(
    recording: Recording, model: TorchModel, probe: SteppedPass, whose: Weights, pins: Mapping[str, str], logits: bool
) -> Connection:
    """Try each way to feed the model, and keep the one whose pairing has the least trouble."""
    outline, keras, inputs = recording.outline, weights_of(probe, recording), probe.input_arrays
    best: Connection | None = None
    errors: list[CannotCheck] = []
    for feed in feeds(probe, outline, model):
        try:
            built = model.built(inputs, feed)
            graph = built.call(inputs, feed).graph
        except CannotPair:
            raise
        except CannotCheck as error:
            errors.append(error)
            continue
        if feed.moved and not is_convolutional(graph):
            continue
        if logits:
            feed = with_final_activations(feed, probe, outline, graph)
            graph = built.call(inputs, feed).graph
        preferred = _copied_already(recording, built) if whose == "own" else None
        pairing = pair(graph, feed, built, probe, outline, keras, pins=pins, preferred=preferred)
        connection = _on_probe_weights(Connection(recording, built, feed, pairing, graph.path()), graph, probe, pins)
        if best is None or connection.pairing.trouble < best.pairing.trouble:
            best = connection
        if not best.pairing.trouble:
            break
    if best is None:
        raise CannotCheck("\nWith channels first, ".join(map(str, errors[:2]))) from errors[0].__cause__
    return best


def _copied_already(recording: Recording, model: TorchModel) -> Preference:
    """Where branches could be paired either way, weights that were copied by hand say which way was meant."""

    def is_copied(link: Link) -> bool:
        keras, torch = link.to_torch(recording.weight(link.weight)), link.slot.pick(model.own(link.slot.tensor))
        return np.allclose(keras, torch, scores.COPIED, 0)

    def holds_the_weights(binding: Binding) -> bool:
        links = [link for link in binding.links if not link.only and link.slot.tensor in model.tensors]
        return all(map(is_copied, links[:2]))  # two are enough to tell one layer from another

    return holds_the_weights


def _require_followed_weights(probe: SteppedPass, outline: Outline) -> None:
    """A weight that has a gradient takes part, even if no step showed how."""
    used = probe.used_weights()
    for index, gradient in enumerate(probe.weight_gradients):
        if index not in used and gradient is not None and gradient.samples.any():
            cause = "the weights are used where they cannot be followed"
            raise CannotPair(cause, "write it with stock layers", outline.weights[index].layer)
