"""Record a few real training steps of a compiled model, on a fresh copy of its optimizer."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import tensorflow as tf

from parity.errors import CannotCheck
from parity.keras_side.capture import Capture, replaced, tensors_in
from parity.keras_side.inputs import Inputs
from parity.keras_side.layers import Index, backing, to_numpy
from parity.recording import seeded
from parity.recording.data import Array, Outline, Pass, Sketch, Training, Update

_STEPS = 4
_PAST_CLIPPING = 100.0  # the size that the last step's gradients are raised to
_LATER_STEPS = (10, 30, 100, 300, 1000, 3000, 10_000, 100_000)  # where a schedule's rate is noted


def sketch_of(gradient: Any, source: Any) -> Sketch:
    """No gradient is a gradient of zero."""
    return seeded.sketch(np.zeros(source.shape, np.float32) if gradient is None else to_numpy(gradient))


def record_training(index: Index, inputs: Inputs, tensors: list[Any], targets: Inputs, outline: Outline) -> Training:
    """Changes the model's weights; the caller restores them."""
    model = index.model
    if getattr(model, "optimizer", None) is None:
        raise CannotCheck("the training check takes Keras's loss and optimizer from compile(): compile the model")
    arrays = [a.astype(np.float32) if a.dtype == np.float64 != outline.precision else a for a in targets.arrays]
    data = inputs.packed(tensors), targets.packed([tf.constant(array) for array in arrays])
    if targets.form == "dict" and set(targets.names) == set(outline.output_names):
        arrays = [arrays[targets.names.index(name)] for name in outline.output_names]
    original = getattr(model.optimizer, "inner_optimizer", model.optimizer)  # loss scaling cancels out
    stepper = _Stepper(index, type(original).from_config(original.get_config()), outline.seed)
    metrics = {id(v): (v, v.numpy()) for metric in model.metrics for v in metric.variables}
    try:
        updates = [stepper.step(data, tensors, last=turn == _STEPS - 1) for turn in range(_STEPS)]
    finally:
        for variable in (v for metric in model.metrics for v in metric.variables):
            variable.assign(metrics[id(variable)][1] if id(variable) in metrics else np.zeros(variable.shape))
    settings = _settings(index, original) | {"repeated_rows": stepper.repeated_rows}
    return Training(stepper.forward, arrays, updates[0].loss - stepper.penalty, stepper.penalty, updates, settings)


class _Stepper:
    """Runs the model's own `train_step`, and listens where it calls the model, the loss and the optimizer."""

    forward: Pass

    def __init__(self, index: Index, optimizer: Any, seed: int) -> None:
        self._index, self._optimizer, self._seed = index, optimizer, seed
        self._apply, self._compute_loss = optimizer.apply_gradients, index.model.compute_loss
        self._regularisers = [(index.variables[position], found) for position, found in _regularisers(index).items()]
        self.penalty = 0.0
        self.repeated_rows: list[int] = []

    def step(self, data: Any, tensors: list[Any], *, last: bool) -> Update:
        model, first = self._index.model, not hasattr(self, "forward")
        self._last = last
        self._seen: dict[str, Any] = {}
        self._update = Update(np.nan, float(_rate(self._optimizer)), 1.0, [None] * len(self._index.variables), [])
        self._sketches: list[Sketch | None] = [None] * len(self._index.variables)
        self._watch = ExitStack()
        capture = Capture(self._index, self._seed)
        with ExitStack() as stack:
            stack.enter_context(replaced(model, "optimizer", self._optimizer))
            stack.enter_context(replaced(model, "compute_loss", self._on_loss))
            stack.enter_context(replaced(self._optimizer, "apply_gradients", self._on_gradients))
            stack.enter_context(self._watch).enter_context(capture.watching(tensors))
            model.train_step(data)
        if "outputs" not in self._seen:
            raise CannotCheck("the model's train_step never calls compute_loss, so its loss cannot be read")
        if first:
            self.forward = capture.result("training", self._seen["outputs"])
            self.forward.weight_gradients, self.penalty = self._sketches, self._seen.get("penalty", 0.0)
        self._update.weights = [seeded.sample(to_numpy(backing(v))) for v in self._index.variables]
        return self._update

    def _on_loss(self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, **rest: Any) -> Any:
        self._watch.close()
        if not getattr(self._index.model, "_compute_loss_has_training_arg", False):
            rest.pop("training", None)
        loss = self._compute_loss(x, y, y_pred, sample_weight, **rest)
        self._seen["outputs"], self._update.loss = tensors_in(y_pred), float(tf.reduce_sum(loss))
        return loss

    def _on_gradients(self, pairs: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
        with tf.GradientTape() as tape:
            penalty = sum((regulariser(backing(v)) for v, regulariser in self._regularisers), 0.0)
        sources = {self._index.position[id(v)]: backing(v) for v, _ in self._regularisers}
        pulls = tape.gradient(penalty, sources) if sources else {}
        self._seen["penalty"] = float(penalty)
        plain: dict[int, Array] = {}
        for gradient, variable in pairs:
            position = self._index.position[id(variable)]
            plain[position] = to_numpy(gradient) - (to_numpy(pulls[position]) if position in pulls else 0)
            if isinstance(gradient, tf.IndexedSlices) and len(np.unique(gradient.indices)) < len(gradient.indices):
                self.repeated_rows = sorted({*self.repeated_rows, position})
        for position, weight in enumerate(self._index.weights):
            if weight.trainable:
                self._sketches[position] = found = sketch_of(plain.get(position), weight)
                self._update.gradients[position] = found.samples
        largest = max((seeded.rms(gradient) for gradient in plain.values()), default=0.0)
        if self._last and 0 < largest < _PAST_CLIPPING:
            self._update.boost = boost = 2.0 ** round(np.log2(_PAST_CLIPPING / largest))
            pairs = [(_boosted(g, boost, plain[self._index.position[id(v)]]), v) for g, v in pairs]
        return self._apply(pairs, *args, **kwargs)


def _boosted(gradient: Any, boost: float, plain: Array) -> Any:
    """Only the loss's share grows: a penalty that PyTorch applies in its optimizer cannot."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values * boost, gradient.indices, gradient.dense_shape)
    return gradient + tf.cast(plain * (boost - 1), gradient.dtype)


def _rate(optimizer: Any) -> Any:
    rate = getattr(optimizer, "_learning_rate", optimizer.learning_rate)
    return rate(optimizer.iterations) if callable(rate) else np.asarray(rate)


def _regularisers(index: Index) -> dict[int, Any]:
    """By trainable weight. Keras 3 keeps a regulariser on the weight, and Keras 2 only on the layer."""
    found = {position: getattr(variable, "regularizer", None) for position, variable in enumerate(index.variables)}
    for layer in index.layers:
        for name, weight in vars(layer).items():
            if (position := index.position.get(id(weight))) is not None and not found[position]:
                stem = name if name == "kernel" else name.removesuffix("_kernel")
                found[position] = getattr(layer, f"{stem}_regularizer", None)
    return {
        position: found[position]
        for position, weight in enumerate(index.weights)
        if weight.trainable and found[position]
    }


def _loss_settings(loss: Any) -> dict[str, Any]:
    if isinstance(loss, list | tuple | dict):
        return _loss_settings(tf.nest.flatten(loss)[0]) if len(loss) == 1 else {"name": "several losses"}
    if hasattr(loss, "get_config"):
        return _scalars(loss.get_config()) | {"name": type(loss).__name__}
    return {"name": loss if isinstance(loss, str) else getattr(loss, "__name__", "custom")}


def _scalars(config: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in config.items()}
    return {key: value for key, value in plain.items() if isinstance(value, bool | int | float | str)}


def _settings(index: Index, optimizer: Any) -> dict[str, Any]:
    rate = getattr(optimizer, "_learning_rate", None)
    schedule = (
        {"name": type(rate).__name__, "rates": [[n, float(rate(n))] for n in _LATER_STEPS]} if callable(rate) else None
    )
    return {
        "loss": _loss_settings(index.model.loss),
        "optimizer": _scalars(optimizer.get_config()) | {"name": type(optimizer).__name__},
        "schedule": schedule,
        "regularisers": [
            {"weight": position, "l1": float(getattr(found, "l1", 0)), "l2": float(getattr(found, "l2", 0))}
            for position, found in _regularisers(index).items()
        ],
        "constraints": [
            {"weight": position, "name": type(variable.constraint).__name__}
            for position, variable in enumerate(index.variables)
            if getattr(variable, "constraint", None) is not None
        ],
        "activity": [index.paths[id(layer)] for layer in index.layers if layer.activity_regularizer is not None],
    }
