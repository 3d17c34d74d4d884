"""Watch one eager call of a Keras model and write it down as a program. Start at `layer_calls.py`."""

from parity.keras_side.capture.builder import tensors_in
from parity.keras_side.capture.layer_calls import Capture
from parity.keras_side.capture.patches import replaced

__all__ = ["Capture", "replaced", "tensors_in"]
