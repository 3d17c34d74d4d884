"""Run the user's Keras model, and put back whatever that changes."""

from __future__ import annotations

import logging
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from parity.blame import blaming
from parity.errors import CannotCheck
from parity.keras_side.direct_kernels import direct_kernels
from parity.keras_side.layers import backing, to_numpy

_KERAS = ("keras.", "tf_keras.")


@contextmanager
def running() -> Iterator[None]:
    """Run the user's code quietly and in full precision, with global state kept and its errors explained."""
    settings, logger = tf.config.experimental, logging.getLogger("tensorflow")
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(setattr, logger, "disabled", logger.disabled)
        stack.callback(settings.enable_tensor_float_32_execution, settings.tensor_float_32_execution_enabled())
        stack.enter_context(direct_kernels())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        logger.disabled = True
        settings.enable_tensor_float_32_execution(False)  # on a GPU, TF32 rounds as much as a wrong GELU is off
        with blaming("the Keras model"):
            yield


@contextmanager
def values_kept(variables: list[Any]) -> Iterator[None]:
    """Put the variables' values back afterwards. A read shares a variable's buffer, so keeping one copies nothing."""
    with direct_kernels():
        saved = [(backing(variable), backing(variable).read_value()) for variable in variables]
        try:
            yield
        finally:
            for variable, value in saved:
                tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


@contextmanager
def model_kept(model: Any) -> Iterator[None]:
    """Put back the weights and the states. Even a plain call may assign to a trainable weight."""
    try:
        variables = list(model.variables)
    except ValueError:  # Keras 2 will not list the weights of a model that has a part which was never called
        variables = [
            w for layer in model._flatten_layers() for w in (*layer._trainable_weights, *layer._non_trainable_weights)
        ]
    for layer in model._flatten_layers():
        if getattr(layer, "stateful", False):
            variables += [state for state in tf.nest.flatten(getattr(layer, "states", None)) if state is not None]
    try:
        with values_kept([variable for variable in variables if hasattr(variable, "shape")]):  # not a vocabulary
            yield
    finally:
        refresh(model)


@contextmanager
def attributes_kept(model: Any) -> Iterator[Callable[[], bool]]:
    """Put back the numbers and tensors that a call stores on the user's layers. Yields a test of whether it did."""
    layers = (
        layer for layer in model._flatten_layers() if layer.built and not type(layer).__module__.startswith(_KERAS)
    )
    saved = [(vars(layer), name, value) for layer in layers for name, value in vars(layer).items() if _is_plain(value)]

    def changed() -> list[tuple[dict[str, Any], str, Any]]:
        return [
            (held, name, old) for held, name, old in saved if held.get(name) is not old and _is_plain(held.get(name))
        ]

    try:
        yield lambda: any(not isinstance(old, bool) for _, _, old in changed())
    finally:
        for held, name, old in changed():
            held[name] = old


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, (int, float, np.ndarray, tf.Tensor))


def refresh(model: Any) -> None:
    """Make `Normalization` layers read their statistics again, since each computes with a copy."""
    for layer in model._flatten_layers():
        if hasattr(layer, "adapt_mean"):
            layer.finalize_state()


def require_refreshed(model: Any) -> None:
    """After `set_weights`, a `Normalization` still computes with its old statistics, so two models are in one."""
    for layer in (layer for layer in model._flatten_layers() if hasattr(layer, "adapt_mean")):
        copies = (layer.mean, layer.adapt_mean), (layer.variance, layer.adapt_variance)
        if not all(np.array_equal(to_numpy(a).flat, to_numpy(tf.cast(b, a.dtype)).flat, True) for a, b in copies):
            raise CannotCheck(
                f"the Keras layer {layer.name!r} computes with other statistics than its weights hold:"
                " call its finalize_state() after setting them"
            )
