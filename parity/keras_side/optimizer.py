"""Use a compiled model's own optimizer from its first step, and put it back afterwards.

A copy made from `get_config()` would not do: that leaves out which weights are spared from decay, and a
user's own schedule may have no configuration at all. Serves Keras 3, Keras 2 and Keras 2's legacy optimizers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, List, Tuple

import numpy as np

from parity.keras_side.capture import replaced
from parity.keras_side.layers import backing
from parity.keras_side.state import values_kept

Pairs = List[Tuple[Any, Any]]  # each gradient with its variable

_SETTINGS = """
    momentum nesterov beta_1 beta_2 rho epsilon amsgrad centered initial_accumulator_value weight_decay
    clipnorm global_clipnorm clipvalue use_ema ema_momentum ema_overwrite_frequency gradient_accumulation_steps
"""
# With these attributes an optimizer takes itself for one that has never stepped, and makes its state anew.
_NEVER_STEPPED: dict[str, Callable[[], Any]] = {
    "built": bool,
    "_built": bool,
    "_slots": dict,
    "_weights": list,
    "_m_cache": type(None),
    "_trainable_variables_indices": dict,
}


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside loss scaling, which gets the true gradients."""
    return getattr(optimizer, "inner_optimizer", optimizer)


@contextmanager
def from_the_start(model: Any) -> Iterator[None]:
    """Set each of the model's optimizers back to step 0, where the port's starts, until the block ends."""
    with ExitStack() as stack:
        for optimizer in _optimizers_in(model, {}).values():
            stack.enter_context(_attributes_kept(optimizer))
            state = vars(optimizer)
            held = [*state.values(), *getattr(state.get("_loss_scale"), "_weights", {}).values()]
            stack.enter_context(values_kept([v for v in held if hasattr(v, "assign") and hasattr(v, "dtype")]))
            state.update({name: empty() for name, empty in _NEVER_STEPPED.items() if name in state})
            if state.get("_iterations") is not None:
                backing(state["_iterations"]).assign(0)
        yield


def _optimizers_in(owner: Any, found: dict[int, Any]) -> dict[int, Any]:
    """The optimizers among an object's attributes, and those inside them, by id."""
    for value in list(vars(owner).values()):
        for item in value if isinstance(value, list) else [value]:
            if hasattr(type(item), "apply_gradients") and id(item) not in found:
                found[id(item)] = item
                _optimizers_in(item, found)
    return found


@contextmanager
def _attributes_kept(optimizer: Any) -> Iterator[None]:
    """Building adds attributes and grows the lists that keep track of variables, so it gets copies to work on."""
    state = vars(optimizer)
    saved = dict(state)
    state.update({name: kind(v) for name, v in saved.items() for kind in (dict, list, set) if isinstance(v, kind)})
    if "_tracker" in state:
        state["_tracker"] = type(saved["_tracker"])({"variables": (saved["_tracker"].config["variables"][0], [])})
    try:
        yield
    finally:
        state.clear()
        state.update(saved)


@contextmanager
def intercepted(optimizer: Any, change: Callable[[Pairs], Pairs]) -> Iterator[None]:
    """Pass the gradients through `change`, by whichever method they reach the optimizer."""
    apply_gradients, apply = optimizer.apply_gradients, getattr(optimizer, "apply", None)
    is_inside = False  # one of the two methods calls the other

    def once(pairs: Any, call: Callable[[Pairs], Any]) -> Any:
        nonlocal is_inside
        was_inside, is_inside = is_inside, True
        try:
            return call(list(pairs) if was_inside else change(list(pairs)))
        finally:
            is_inside = was_inside

    def on_apply_gradients(grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        return once(grads_and_vars, lambda pairs: apply_gradients(pairs, *args, **kwargs))

    def on_apply(grads: Any, trainable_variables: Any = None) -> Any:
        variables = trainable_variables or optimizer._trainable_variables
        assert apply is not None
        return once(zip(grads, variables), lambda pairs: apply([g for g, _ in pairs], variables))

    with ExitStack() as stack:
        stack.enter_context(replaced(optimizer, "apply_gradients", on_apply_gradients))
        if apply is not None:
            stack.enter_context(replaced(optimizer, "apply", on_apply))
        yield


def settings(optimizer: Any) -> dict[str, Any]:
    values: dict[str, Any] = {name: getattr(optimizer, name, None) for name in _SETTINGS.split()}
    if "_initial_accumulator_value" in vars(optimizer):  # a legacy Adagrad's name for it
        values["initial_accumulator_value"] = optimizer._initial_accumulator_value
    plain = {name: value.numpy() if hasattr(value, "numpy") else value for name, value in values.items()}
    plain = {name: float(str(value)) if isinstance(value, np.floating) else value for name, value in plain.items()}
    numbers = {name: value for name, value in plain.items() if isinstance(value, (bool, int, float))}
    if not numbers.get("use_ema"):
        numbers = {name: value for name, value in numbers.items() if "ema" not in name}
    elif not hasattr(optimizer, "apply"):  # Keras 2
        numbers["ema_from_start"] = True
    if "_hyper" in vars(optimizer):  # the default up to Keras 2.10, with other formulas
        numbers["legacy"] = True
    return {**numbers, "name": type(optimizer).__name__, "is_stock": is_stock(type(optimizer))}


def is_stock(code: Any) -> bool:
    """Whether a class or a function is Keras's own."""
    return getattr(code, "__module__", "").partition(".")[0] in ("keras", "tf_keras")


def spares(optimizer: Any, variable: Any) -> bool:
    """Whether `exclude_from_weight_decay` names this weight."""
    if not getattr(optimizer, "weight_decay", None):
        return False
    if hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return bool(optimizer._is_excluded_from_weight_decay(variable))
    return hasattr(optimizer, "_use_weight_decay") and not optimizer._use_weight_decay(variable)
