"""Listen to a `train_step` of the user's, which may call its layers and compute its loss in any way.

Its loss is what it differentiates. Its output is the result of the last layer or model that it calls before that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from parity.errors import CannotCheck
from parity.keras_side.capture import replaced
from parity.keras_side.libraries import library_of
from parity.keras_side.optimizer import is_stock

_NO_CALL = "the Keras model has no call()"
_ADVICE = "give it a call() that returns what the port does"


@dataclass
class Heard:
    result: Any = None
    reads_losses: bool = False  # whether the regularisers and `add_loss` are part of its loss
    is_done: bool = False


class _Stop(BaseException):
    """Ends a step before it changes anything. The user's `except Exception` must not catch it."""


def has_own_step(model: Any) -> bool:
    return hasattr(model, "train_step") and not is_stock(type(model).train_step)


def only_trains(model: Any) -> bool:
    """Whether a model has a `train_step` of its own and no `call`, as a VAE often does."""
    if not (has_own_step(model) and is_stock(type(model).predict_step)):
        return False
    return type(model).call is library_of(model).Model.call


@contextmanager
def listening(model: Any, on_loss: Callable[[Any], None], *, in_inference: bool = False) -> Iterator[Heard]:
    """`on_loss` gets the loss, just before it is differentiated by the weights."""
    layer, heard, depth = library_of(model).layers.Layer, Heard(), 0
    call, gradient, losses = layer.__call__, tf.GradientTape.gradient, layer.losses

    def on_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        if in_inference and kwargs.get("training"):
            kwargs["training"] = False
        try:
            result = call(self, *args, **kwargs)
        finally:
            depth -= 1
        if not (depth or heard.is_done or hasattr(self, "update_state")):  # in Keras 2, a metric is a layer
            heard.result = result
        return result

    def on_gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if not heard.is_done and all(hasattr(source, "assign") for source in tf.nest.flatten(sources)):
            heard.is_done = True
            on_loss(target)
        return gradient(tape, target, sources, *args, **kwargs)

    def on_losses(self: Any) -> Any:
        heard.reads_losses |= not heard.is_done
        return losses.fget(self)

    with ExitStack() as stack:
        stack.enter_context(replaced(layer, "__call__", on_call))
        stack.enter_context(replaced(layer, "losses", property(on_losses)))
        stack.enter_context(replaced(tf.GradientTape, "gradient", on_gradient))
        yield heard


def forward(model: Any, inputs: Any) -> dict[str, Any]:
    """The call of a model that only trains: its step up to the loss, with each layer in inference mode.

    The result has a name and no position, so that the port may return it among other values, in any order.
    """

    def stop(_: Any) -> None:
        raise _Stop

    with listening(model, stop, in_inference=True) as heard:
        try:
            model.train_step(inputs)
        except _Stop:
            if heard.result is not None:
                return {"output": tf.nest.flatten(heard.result)[0]}
        except Exception as error:
            raise CannotCheck(
                f"{_NO_CALL}, and its train_step fails on the inputs alone ({error}): {_ADVICE}"
            ) from error
    raise CannotCheck(f"{_NO_CALL}, and its train_step shows no forward pass: {_ADVICE}")
