"""Work out how the PyTorch model takes Keras's inputs, and pair the two on the first probe."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from parity.checks.options import Options
from parity.errors import CannotCheck
from parity.pairing.binding import Binding, Pairing
from parity.pairing.board import CHANNELS_FIRST
from parity.pairing.flow import Flow, only_moves
from parity.pairing.pair import pair
from parity.recording import seeded
from parity.recording.data import Array, Outline, Pass, Recording
from parity.torch_side.feeding import Feed
from parity.torch_side.graph import Graph
from parity.torch_side.model import TorchModel

Keras = Callable[[int], Array]

_MOST_FEEDS = 8
_CACHED_VALUES = 4_000_000


@dataclass
class Connection:
    recording: Recording
    outline: Outline
    model: TorchModel
    feed: Feed
    pairing: Pairing
    path: list[tuple[str, list[int]]]  # of the trace, before it was edited
    unsettled: Sequence[int] = ()  # Keras weights that equal their tensors only at the values they now have

    def in_torch(self, keras: Keras) -> Callable[[str], Array]:
        """PyTorch's tensors when they hold these Keras weights."""
        return lambda name: self.pairing.map.torch_tensor(name, keras, self.model.own)

    def in_keras(self) -> list[Array]:
        """Keras's weights when they hold PyTorch's."""

        def own(name: str) -> Array:
            shape = self.pairing.map.by_tensor[name][0].slot.tensor_shape
            return self.model.own(name) if name in self.model.tensors else np.zeros(shape, np.float32)

        return [
            self.pairing.map.keras_weight(index, weight.shape, own)
            if self.pairing.map.has_weight(index)
            else self.recording.weight(index)
            for index, weight in enumerate(self.outline.weights)
        ]

    def edited(self, graph: Graph) -> bool:
        """Make a new trace comparable, unless it took other branches than the first."""
        if graph.path() != self.path:
            return False
        for edit in self.pairing.edits:
            edit(graph)
        return True


def weights_of(run: Pass, recording: Recording) -> Keras:
    """A probe's weights, made again from its seed. A small model's are kept."""
    weights = recording.outline.weights
    is_small = sum(int(np.prod(weight.shape)) for weight in weights) < _CACHED_VALUES

    @lru_cache(maxsize=None if is_small else 4)
    def weight(index: int) -> Array:
        draw = run.draws[index]
        return (
            recording.weight(index)
            if draw is None
            else seeded.probe_weight(draw, weights[index].shape, run.seed, index)
        )

    return weight


def inputs_of(run: Pass) -> list[Array]:
    return [run.tensors[tensor] for tensor in run.inputs]


def connected(recording: Recording, model: TorchModel, options: Options) -> tuple[Connection, Iterator[Pass]]:
    """Pair the models, and return that with the probes, of which the first is the one that they were paired on.

    Probes leave some weights alone, such as a `Normalization`'s. Its fresh variance of one could as well be
    a deviation. So where PyTorch's values are to go into such weights, they are drawn too, and paired again.
    """
    probes = recording.probes()
    first = next(probes)
    connection = _connect(recording, model, first, options)
    kept = [i for i, draw in enumerate(first.draws) if draw is None and connection.pairing.map.has_weight(i)]
    if kept and options.weights == "torch":
        probes, trouble = recording.probes(kept), connection.pairing.trouble
        connection = _connect(recording, model, first := next(probes), options)
        connection.unsettled = kept if connection.pairing.trouble > trouble else ()
    return connection, _starting_with([first], probes)


def _starting_with(first: list[Pass], rest: Iterator[Pass]) -> Iterator[Pass]:
    yield first.pop()  # so that it is not kept in memory while the rest are read
    yield from rest


def _connect(recording: Recording, model: TorchModel, probe: Pass, options: Options) -> Connection:
    outline, keras, pins = recording.outline, weights_of(probe, recording), dict(options.mapping or {})
    _check_pins(pins, probe, model)
    _check_weights_seen(probe, outline)
    best: Connection | None = None
    errors: list[str] = []
    for feed in _feeds(probe, outline):
        try:
            built = model.built(inputs_of(probe), feed)
            graph = built.call(inputs_of(probe), feed).graph
        except CannotCheck as error:
            errors.append(str(error))
            continue
        if feed.moved and not any(op.name.startswith(CHANNELS_FIRST) for op in graph.ops):
            continue
        if options.torch_logits:
            feed = _with_heads(feed, probe, outline, graph)
            graph = built.call(inputs_of(probe), feed).graph
        path = graph.path()
        preferred = _equal_already(recording, built) if options.weights == "own" else None
        pairing = pair(graph, feed, built, probe, outline, keras, pins=pins, preferred=preferred)
        if best is None or pairing.trouble < best.pairing.trouble:
            best = Connection(recording, outline, built, feed, pairing, path)
        if not pairing.trouble:
            break
    if best is None:
        raise CannotCheck("\nWith channels first, ".join(errors[:2]))
    return best


def _feeds(probe: Pass, outline: Outline) -> Iterator[Feed]:
    """The inputs as they are, then with the channel axis of images and sequences moved."""
    movable = [index for index, array in enumerate(inputs_of(probe)) if array.ndim > 2 and array.dtype.kind in "fu"]
    subsets = (moved for count in range(len(movable), 0, -1) for moved in itertools.combinations(movable, count))
    for moved in itertools.islice(itertools.chain([()], subsets), _MOST_FEEDS):
        yield Feed(outline.input_names if outline.inputs_by_name else None, moved)


def _with_heads(feed: Feed, probe: Pass, outline: Outline, graph: Graph) -> Feed:
    """Finish PyTorch's logits with Keras's final softmax or sigmoid, so that all the rest is as usual."""
    flow, heads, axes = Flow(probe), {}, {}
    for position, (name, tensor) in enumerate(zip(outline.output_names, probe.outputs, strict=True)):
        last = tensor
        while last in flow.producer and only_moves(step := probe.steps[flow.producer[last]]) and step.inputs:
            last = step.inputs[0]
        if last not in flow.producer:
            continue
        words = [step.settings.get("activation", step.kind), *step.settings.get("ops", ())[-1:]]
        head = next((word.lower() for word in words if word.lower() in ("softmax", "sigmoid")), None)
        index = graph.output_names.index(name) if name in (graph.output_names or ()) else position  # type: ignore[union-attr]
        if head and index < len(graph.outputs):
            shape = graph.values[graph.outputs[index]].shape
            is_first = len(shape) > 2 and (
                shape != probe.tensors[tensor].shape or (feed.moved and len(set(shape[1:])) == 1)
            )
            heads[index], axes[index] = head, 1 if is_first else -1
    if not heads:
        raise CannotCheck("torch_logits is set, but the Keras model does not end in a softmax or a sigmoid")
    return replace(feed, heads=heads, head_axes=axes)


def _equal_already(recording: Recording, model: TorchModel) -> Callable[[Binding], bool]:
    """Where branches could be paired either way, weights that were copied by hand say which way was meant."""

    def equal(binding: Binding) -> bool:
        links = [link for link in binding.links if not link.only and link.slot.tensor in model.tensors]
        return all(
            np.allclose(k.to_torch(recording.weight(k.weight)), k.slot.pick(model.own(k.slot.tensor)), 1e-2, 0)
            for k in links[:2]
        )

    return equal


def _check_weights_seen(probe: Pass, outline: Outline) -> None:
    """A weight that has a gradient takes part, even if no step showed how."""
    seen = {weight for index in Flow(probe).upstream(probe.outputs) for weight in probe.steps[index].weights.values()}
    for index, gradient in enumerate(probe.weight_gradients):
        if index not in seen and gradient is not None and gradient.samples.any():
            raise CannotCheck(
                f"the Keras layer {outline.weights[index].layer!r} uses its weights where they cannot be followed, "
                "so it cannot be paired: write it with stock layers, or check the parts before and after it"
            )


def _check_pins(pins: Mapping[str, str], probe: Pass, model: TorchModel) -> None:
    modules = {name for name, _ in model.module.named_modules()} | set(model.tensors)
    for layer, module in pins.items():
        if not any(f"{step.layer}/".startswith(f"{layer}/") for step in probe.steps):
            raise CannotCheck(f"mapping names the Keras layer {layer!r}, which the model never calls")
        if module not in modules:
            raise CannotCheck(f"mapping names the PyTorch module {module!r}, which the model does not have")
