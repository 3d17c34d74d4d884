"""The stock parts of a Keras model: the classes and functions that a saved file may name.

A loader imports the module that a file names and calls what it finds there, so everything here is an allow list.
A name is looked up only among the modules that Keras has already imported, and so the look-up runs no code.
"""

from __future__ import annotations

import inspect
import re
import sys
from functools import lru_cache
from typing import Any

from parity.keras_side.libraries import package_of

_STOCK_CLASS = re.compile(
    r"""(tf_)?keras\.(src\.)?
    (?!layers\.core\.lambda_layer|layers\.rnn\.(legacy_)?cell_wrappers)  # these hold Python bytecode
    (
        (activations|applications|constraints|dtype_policies|initializers|layers|losses|metrics|mixed_precision|ops
            |optimizers|premade_models|quantizers|random|regularizers|utils\.feature_space)\..*
      | (engine|models)\.\w+\.(Functional|Model|Sequential|InputLayer|Layer|AddLoss|AddMetric|TensorFlowOpLayer)
    )
    | tensorflow\.python\.ops\.init_ops(_v2)?\.\w+""",
    re.VERBOSE,
)
# Keras 2 takes TensorFlow's own, such as `tf.random_normal_initializer`.
_INITIALIZER_MODULES = ("tensorflow.python.ops.init_ops", "tensorflow.python.ops.init_ops_v2")
_FUNCTION_NAMESPACES = ("activations", "losses", "metrics", "ops")
LOADERS = ("get", "serialize", "deserialize")  # each namespace has these beside its formulas


def is_stock_class(library: Any, name: str, module: object) -> bool:
    """Whether the name means a stock class, in this module if the file gives one."""
    if module is not None:
        return _is_stock(_member(library, module, name))
    # Keras 2 also knows its own classes by names such as "BatchNormalizationV2" and "Custom>Adam".
    return re.sub("V[12]$", "", name) in _classes(library) or _is_stock(library.utils.get_registered_object(name))


def is_stock_function(library: Any, name: str, module: object) -> bool:
    """Whether the name means a stock activation, loss, metric or `keras.ops` function."""
    if module == "builtins":  # Keras's way to say "look among my own", after which Keras 2 tries Python's
        return any(is_stock_function(library, name, f"keras.{each}") for each in ("activations", "losses", "metrics"))
    found = _member(library, module, name)
    public = (vars(getattr(library, each)).values() for each in _FUNCTION_NAMESPACES if hasattr(library, each))
    return inspect.isfunction(found) and name not in LOADERS and any(found is f for each in public for f in each)


@lru_cache(maxsize=None)
def _classes(library: Any) -> frozenset[str]:
    """The names of the stock classes, with their aliases."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{package_of(library)}.")]
    return frozenset(name for module in modules for name, item in vars(module).items() if _is_stock(item))


def _is_stock(item: Any) -> bool:
    return (
        issubclass(type(item), type)  # `isinstance` would wake a lazy module
        and _STOCK_CLASS.fullmatch(f"{item.__module__}.{item.__name__}") is not None
        and hasattr(item, "from_config")
    )


def _member(library: Any, module: object, name: str) -> object:
    package, dot, rest = str(module).partition(".")
    if package in ("keras", package_of(library)):  # Keras 2's files call it "keras" as well
        # In some releases of Keras 3, the public modules are known only by their names under `keras.api`.
        found = sys.modules.get(package_of(library) + dot + rest) or sys.modules.get(
            f"{package_of(library)}.api.{rest}"
        )
    else:
        found = sys.modules.get(str(module)) if module in _INITIALIZER_MODULES else None
    return vars(found).get(name) if found else None
