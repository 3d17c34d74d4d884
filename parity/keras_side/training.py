"""Record a few real training steps of a compiled model, with its own optimizer."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from parity.blame import blaming
from parity.errors import CannotCheck, NoTraining
from parity.keras_side import draws, initializers, loss_probes, optimizer_probe, own_step, schedules
from parity.keras_side import optimizer as optimizers
from parity.keras_side.capture import Capture, replaced, tensors_in
from parity.keras_side.inputs import Inputs
from parity.keras_side.layers import Index, backing, to_numpy
from parity.keras_side.state import model_kept
from parity.recording import seeded
from parity.recording.data import Array, LossProbe, Outline, Pass, Sketch, Training, Update

_GRADIENT = tf.GradientTape.gradient  # as it is while nothing listens
_STEPS = 3
_PAST_CLIPPING = 100.0  # the size that the last step's gradients are raised to
_NEGLIGIBLE = 1e-5  # beside the largest gradient; rounding leaves this much of one that is zero in mathematics
_MOST_OVERFLOWS = 40  # each halves the loss scale


def sketch_of(gradient: Any, source: Any) -> Sketch:
    """No gradient is a gradient of zero."""
    return seeded.sketch(np.zeros(source.shape, np.float32) if gradient is None else to_numpy(gradient))


def trains_without_targets(model: Any) -> bool:
    """Whether it may: it is compiled with no loss, or has a step of its own."""
    return getattr(model, "optimizer", None) is not None and (not model.loss or own_step.has_own_step(model))


def record_training(
    index: Index, inputs: Inputs, tensors: list[Any], targets: Inputs | None, outline: Outline
) -> Training:
    """Changes the model's weights; the caller restores them."""
    if getattr(index.model, "optimizer", None) is None:
        raise CannotCheck("the training check takes Keras's loss and optimizer from compile(): compile the model")
    given = inputs.packed(tensors)
    if targets is None:
        with blaming("with no targets, the Keras model's train_step", NoTraining):
            try:  # as `fit()` does, this hands a lone array over as it is
                return _record(index, given, given if inputs.form == "one" else (given,), tensors, outline)
            except CannotCheck as error:
                raise NoTraining(str(error)) from error
    arrays = [a.astype(np.float32) if a.dtype == np.float64 != outline.precision else a for a in targets.arrays]
    training = _record(index, given, (given, targets.packed(list(map(tf.constant, arrays)))), tensors, outline)
    names = outline.output_names if set(targets.names) == set(outline.output_names) else targets.names
    if targets.form != "dict":
        return replace(training, targets=arrays)
    return replace(training, targets=[arrays[targets.names.index(name)] for name in names], target_names=list(names))


def _record(index: Index, inputs: Any, data: Any, tensors: list[Any], outline: Outline) -> Training:
    model, stepper = index.model, _Stepper(index, outline.seed)
    metrics = {id(v): (v, v.numpy()) for metric in model.metrics for v in metric.variables}
    try:
        with model_kept(model), optimizers.from_the_start(model):
            updates = [stepper.step(data, tensors, last=turn == _STEPS - 1) for turn in range(_STEPS)]
            settings = {**settings_of(index, stepper.regularisers), **stepper.settings}
        samples = draws.record(model, inputs, stepper.forward)
        rates = schedules.of_model(index)
        probe = optimizer_probe.record(index, outline.seed, data, stepper.weights, _still(updates), stepper.pulls)
    finally:
        for variable in (v for metric in model.metrics for v in metric.variables):
            variable.assign(metrics[id(variable)][1] if id(variable) in metrics else np.zeros(variable.shape))
    return Training(
        stepper.forward, [], updates[0].loss - stepper.penalty, stepper.penalty, updates, settings,
        stepper.loss_probes, probe, rates, initializers.of_model(index), draws=samples,
    )  # fmt: skip


def _still(updates: list[Update]) -> list[int]:
    """The weights that the loss does not move, such as a bias before a batch norm. A port may leave them out."""
    sizes = np.array([[0.0 if g is None else seeded.rms(g) for g in update.gradients] for update in updates]).max(0)
    return np.flatnonzero(sizes < _NEGLIGIBLE * sizes.max()).tolist()


class _Stepper:
    """Runs the model's own `train_step`, and listens where it calls the model, the loss and the optimizer."""

    forward: Pass

    def __init__(self, index: Index, seed: int) -> None:
        self._index, self._seed, self._compute_loss = index, seed, index.model.compute_loss
        self._optimizer = optimizers.unwrapped(index.model.optimizer)
        self.regularisers = _regularisers(index)
        self.penalty = 0.0
        self.weights: list[int] = []  # those that the optimizer is given a gradient for
        self.loss_probes: list[LossProbe] = []
        # "added" is what `add_loss` and the activity regularisers put into the loss.
        self.settings: dict[str, Any] = {"summed_rows": [], "added": 0.0}

    def step(self, data: Any, tensors: list[Any], *, last: bool) -> Update:
        """Take one step. Loss scaling skips a step whose gradients overflow, so such a step is taken again."""
        model = self._index.model
        for _ in range(_MOST_OVERFLOWS if self._optimizer is not model.optimizer else 1):
            statistics = [(backing(v), backing(v).read_value()) for v in model.non_trainable_weights]
            if update := self._attempt(data, tensors, last=last):
                return update
            for variable, value in statistics:
                variable.assign(value)
        raise CannotCheck("the model's train_step never gives finite gradients to the optimizer from compile()")

    def _attempt(self, data: Any, tensors: list[Any], *, last: bool) -> Update | None:
        model, self._first, self._last = self._index.model, not self.weights, last
        self._seen: dict[str, Any] = {}
        self._update = Update(np.nan, schedules.rate(self._optimizer), 1.0, [None] * len(self._index.variables), [])
        self._sketches: list[Sketch | None] = [None] * len(self._index.variables)
        self._watch = ExitStack()
        self._capture = Capture(self._index, self._seed)
        with ExitStack() as stack:
            stack.enter_context(replaced(model, "compute_loss", self._on_loss))
            stack.enter_context(optimizers.intercepted(self._optimizer, self._on_gradients))
            if own_step.has_own_step(model):
                self._heard = stack.enter_context(own_step.listening(model, self._on_own_loss))
            # A later step is watched only so that it has the same dropout masks.
            if self._first or any("keep" in part.settings for part in self.forward.parts):
                stack.enter_context(self._watch).enter_context(self._capture.watching(tensors))
            model.train_step(data)
        if "outputs" not in self._seen:
            raise CannotCheck("the model's train_step neither calls compute_loss nor differentiates a loss")
        if "penalty" not in self._seen:
            return None
        if self._first:
            self.forward.weight_gradients, self.penalty = self._sketches, self._seen.get("penalty", 0.0)
        self._update.weights = [seeded.sample(to_numpy(backing(v))) for v in self._index.variables]
        return self._update

    def _on_loss(self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, **rest: Any) -> Any:
        self._watch.close()
        if not getattr(self._index.model, "_compute_loss_has_training_arg", False):
            rest.pop("training", None)
        loss = self._compute_loss(x, y, y_pred, sample_weight, **rest)
        self._seen["outputs"], self._update.loss = tensors_in(y_pred), float(tf.reduce_sum(loss))

        def change(targets: Any, outputs: Any) -> float:
            probed = self._compute_loss(x, targets, outputs, sample_weight, **rest)
            return float(tf.reduce_sum(probed)) - self._update.loss

        if self._first:
            self.forward = self._capture.result("training", "training", self._seen["outputs"])
            self.loss_probes = loss_probes.record(self._index.model, self.forward, y, y_pred, change, self._seed)
            self._note_added_losses()
        return loss

    def _on_own_loss(self, target: Any) -> None:
        """A `train_step` of the user's is about to differentiate this."""
        self._watch.close()
        loss = sum(float(tf.reduce_sum(term)) for term in tf.nest.flatten(target))
        is_scaled = self._optimizer is not self._index.model.optimizer or getattr(
            self._optimizer, "loss_scale_factor", None
        )
        if "outputs" in self._seen and (is_scaled or loss == self._update.loss):
            return
        if is_scaled or self._heard.result is None:
            raise CannotCheck("the loss of the model's train_step cannot be read: have it call compute_loss")
        self._update.loss, is_new = loss, "outputs" not in self._seen
        self._seen.setdefault("outputs", tensors_in(self._heard.result))
        if self._first:
            self.loss_probes, self.settings["loss"] = [], {"name": "train_step"}
            self.regularisers = self.regularisers if self._heard.reads_losses else {}
        if self._first and is_new:
            self.forward = self._capture.result("training", "training", self._seen["outputs"])
            self.settings["has_own_outputs"] = True

    def _note_added_losses(self) -> None:
        total = sum(float(tf.reduce_sum(term)) for term in self._index.model.losses)
        added = total - self.pulls()[0]
        self.settings["added"] = added if abs(added) > _NEGLIGIBLE * abs(total) else 0.0

    def pulls(self) -> tuple[float, dict[int, Any]]:
        """The weight penalty, and its gradient by weight."""
        sources = {position: backing(self._index.variables[position]) for position in self.regularisers}
        with tf.GradientTape() as tape:
            terms = [self.regularisers[position](source) for position, source in sources.items()]
        found = _GRADIENT(tape, [term for term in terms if tf.is_tensor(term)], sources) if sources else {}
        return sum(map(float, terms), 0.0), {position: pull for position, pull in found.items() if pull is not None}

    def _on_gradients(self, pairs: optimizers.Pairs) -> optimizers.Pairs:
        """Note the gradients on their way to the optimizer, and on the last step make them large."""
        scale = getattr(self._optimizer, "loss_scale_factor", None) or 1
        self._seen["penalty"], pulls = self.pulls()
        plain: dict[int, Array] = {}
        for gradient, variable in (pair for pair in pairs if pair[0] is not None):
            position = self._index.position[id(variable)]
            plain[position] = to_numpy(gradient) / scale - (to_numpy(pulls[position]) if position in pulls else 0)
            if _repeats_rows(gradient):
                self.settings["summed_rows"] = sorted({*self.settings["summed_rows"], position})
        pairs = [(_summed(gradient) if _repeats_rows(gradient) else gradient, variable) for gradient, variable in pairs]
        self.weights = sorted(plain)
        for position, weight in enumerate(self._index.weights):
            if weight.trainable:
                self._sketches[position] = found = sketch_of(plain.get(position), weight)
                self._update.gradients[position] = found.samples
        largest = max((seeded.rms(gradient) for gradient in plain.values()), default=0.0)
        if self._last and 0 < largest < _PAST_CLIPPING:
            self._update.boost = boost = 2.0 ** round(np.log2(_PAST_CLIPPING / largest))
            shares = {id(self._index.variables[position]): share * scale for position, share in plain.items()}
            return [(g if g is None else _boosted(g, boost, shares[id(v)]), v) for g, v in pairs]
        return pairs


def _repeats_rows(gradient: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices) and len(np.unique(gradient.indices)) < len(gradient.indices)


def _summed(gradient: Any) -> Any:
    """One row for each id, as PyTorch has it. Keras would square the rows of a repeated id before it sums them."""
    ids, places = tf.unique(gradient.indices)
    return tf.IndexedSlices(tf.math.unsorted_segment_sum(gradient.values, places, len(ids)), ids, gradient.dense_shape)


def _boosted(gradient: Any, boost: float, plain: Array) -> Any:
    """Only the loss's share grows: a penalty that PyTorch applies in its optimizer cannot."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values * boost, gradient.indices, gradient.dense_shape)
    return gradient + tf.cast(plain * (boost - 1), gradient.dtype)


def _regularisers(index: Index) -> dict[int, Any]:
    """By trainable weight. Keras 3 keeps a regulariser on the weight, and Keras 2 only on the layer."""
    found = initializers.kept_by_layers(index, "regularizer")
    found.update({n: v.regularizer for n, v in enumerate(index.variables) if getattr(v, "regularizer", None)})
    return {
        position: found[position]
        for position, weight in enumerate(index.weights)
        if weight.trainable and position in found
    }


def _loss_settings(loss: Any) -> dict[str, Any]:
    if loss is None:
        return {"name": "add_loss"}
    if isinstance(loss, (list, tuple, dict)):
        return _loss_settings(tf.nest.flatten(loss)[0]) if len(loss) == 1 else {"name": "several losses"}
    if hasattr(loss, "get_config"):
        return {**_scalars(loss.get_config()), "name": type(loss).__name__}
    return {"name": loss if isinstance(loss, str) else getattr(loss, "__name__", "custom")}


def _scalars(config: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in config.items()}
    return {key: value for key, value in plain.items() if isinstance(value, (bool, int, float, str))}


def _constraint_settings(constraint: Any) -> dict[str, Any]:
    name = getattr(constraint, "__name__", type(constraint).__name__)
    if not optimizers.is_stock(type(constraint)):
        return {"name": name}
    return {"name": name, "config": {key: np.asarray(value).tolist() for key, value in constraint.get_config().items()}}


def settings_of(index: Index, regularisers: dict[int, Any] | None = None) -> dict[str, Any]:
    """The loss and the optimizer are None in a model that is not compiled."""
    optimizer = optimizers.unwrapped(getattr(index.model, "optimizer", None))
    regularisers = _regularisers(index) if regularisers is None else regularisers
    return {
        "loss": optimizer and _loss_settings(index.model.loss),
        "optimizer": optimizer and optimizers.settings(optimizer),
        "undecayed": [
            position for position, variable in enumerate(index.variables) if optimizers.spares(optimizer, variable)
        ],
        "regularisers": [
            {"weight": position, "l1": float(getattr(found, "l1", 0)), "l2": float(getattr(found, "l2", 0))}
            for position, found in regularisers.items()
        ],
        "constraints": [
            {"weight": position, **_constraint_settings(variable.constraint)}
            for position, variable in enumerate(index.variables)
            if getattr(variable, "constraint", None) is not None
        ],
        "activity": [index.paths[id(layer)] for layer in index.layers if layer.activity_regularizer is not None],
    }
