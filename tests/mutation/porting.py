"""Write each model's port, its recording and its data into a folder. Only this step needs Keras."""

import keras
import numpy as np

import parity
from tests.mutation.models import MODELS


def prepare(name, folder):
    """Leaves `port.py`, `keras.parity`, `drawn.parity` and `data.npz` in the folder. The port must match."""
    folder.mkdir(parents=True, exist_ok=True)
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    subject = MODELS[name](np.random.default_rng(0))
    report = parity.port(subject.model, folder / "port.py", subject.inputs, targets=subject.targets, force=True)
    assert report.ok, report
    parity.record(subject.model, folder / "keras.parity", subject.inputs, targets=subject.targets)
    arrays = {f"input{n}": each for n, each in enumerate(keras.tree.flatten(subject.inputs))}
    arrays |= {f"free{n}": [size is None for size in each.shape] for n, each in enumerate(subject.model.inputs)}
    arrays["is_padded"] = any(getattr(layer, "mask_zero", False) for layer in subject.model.layers)
    _draw_weights(subject.model)
    parity.record(subject.model, folder / "drawn.parity", subject.inputs)
    np.savez(folder / "data.npz", **arrays, **({} if subject.targets is None else {"targets": subject.targets}))


def _draw_weights(model):
    """No two fresh biases can be told apart, so a second recording has weights that all differ."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        drawn = rng.normal(0, 0.4, weight.shape)
        weight.assign(np.exp(drawn) if weight.name == "moving_variance" else drawn)
