"""Have TensorFlow run each eager operation as a plain kernel.

By default it wraps each in a function of its own, and optimises that function on first use. For a small model this
takes as long as all the rest of a recording.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context

_is_on = False  # TensorFlow has no way to ask


@contextmanager
def direct_kernels() -> Iterator[None]:
    """It does nothing before TensorFlow has started, since a model's code may still want to configure its threads."""
    global _is_on
    if _is_on or (handle := context.context()._context_handle) is None:
        yield
        return
    _is_on = True
    pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(handle, False)
    try:
        yield
    finally:
        _is_on = False
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(handle, context.run_eager_op_as_function_enabled())
