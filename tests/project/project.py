"""A small user's project, shared by the tests of the runner and of the command."""

KERAS = """
import os, signal, subprocess, sys, time
from pathlib import Path

import keras
import numpy as np


def build():
    layers = [keras.layers.Dense(40, activation="tanh"), keras.layers.Dense(3, name="scores")]
    model = keras.Sequential([keras.Input((50,)), *layers])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def inputs():
    return np.random.normal(size=(6, 50))


def targets():
    return np.random.normal(size=(6, 3))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.scores = keras.layers.Dense(40, activation="tanh"), keras.layers.Dense(3)

    def call(self, x):
        return self.scores(self.hidden(x))


def of_words():
    print("Keras prints")
    os.write(1, b"Keras's C code prints\\n")
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"])
    return keras.Sequential([keras.Input((), dtype="string"), lookup, keras.layers.Embedding(3, 2)])


def large():
    return keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(4_100_000, 4)])


def legacy_too_late():
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    from tensorflow import keras

    return keras.Sequential([keras.Input((50,)), keras.layers.Dense(3)])


def raises():
    raise ValueError("no such backbone")


def exits():
    sys.exit(1)


def asks():
    input()


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def stalls():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("stalled", os.getpid(), child.pid, flush=True)
    time.sleep(600)
"""

TORCH = """
import os, sys

import torch
from torch import nn

from parity.optim import SGD


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.scores = nn.Linear(50, 40), nn.Linear(40, 3)

    def forward(self, x):
        return self.scores(self.hidden(x).tanh())


class Wrong(Net):
    def forward(self, x):
        return self.scores(self.hidden(x).relu())


class Exits(Net):
    def forward(self, x):
        sys.exit(1)


class Interrupted(Net):
    def forward(self, x):
        raise KeyboardInterrupt


def of_words():
    print("PyTorch prints")
    os.write(1, b"PyTorch's C code prints\\n")
    return nn.Embedding(3, 2)


def ids(words):
    assert "tensorflow" not in sys.modules
    return torch.tensor([{"a": 1, "b": 2}.get(word, 0) for word in words])


def loss(output, target):
    return (output - target).square().mean()


def make_loss():
    return loss


def optimizer(parameters):
    return SGD(parameters, lr=0.1)
"""

KERAS_DEFAULTS = """
import tensorflow as tf

for library in filter(None, [keras, sys.modules.get("tf_keras")]):
    assert (library.backend.image_data_format(), library.backend.epsilon()) == ("channels_last", 1e-7)
assert tf.executing_eagerly() and not hasattr(tf.constant(1), "astype")
assert "UNITS" not in os.environ and os.path.exists("port.py")
"""

# One worker makes all of these settings, and shows that each alone would have been noticed.
KERAS_MEDDLING = """
import tensorflow as tf
import tf_keras

from parity.keras_side.settings import settings

for setting in [
    "keras.config.set_image_data_format('channels_first')",
    "keras.config.set_dtype_policy('float64')",
    "keras.config.set_floatx('float64')",
    "keras.config.set_epsilon(0.1)",
    "keras.utils.get_custom_objects()['tanh'] = keras.activations.relu",
    "tf_keras.backend.set_image_data_format('channels_first')",
    "tf.experimental.numpy.experimental_enable_numpy_behavior()",
    "tf.compat.v1.disable_eager_execution()",
]:
    before = settings()
    exec(setting)
    assert settings() != before, setting

build = lambda: None
"""

TORCH_MEDDLING = """
import warnings

import numpy as np

torch.set_default_dtype(torch.float64)
torch.set_default_device("meta")
torch.set_grad_enabled(False)
torch.set_autocast_enabled("cpu", True)
torch.set_float32_matmul_precision("medium")
torch.use_deterministic_algorithms(True)
torch.backends.mkldnn.enabled = torch.backends.cudnn.allow_tf32 = False
torch.backends.fp32_precision = "tf32"
torch.backends.mha.set_fastpath_enabled(False)
nn.modules.module.register_module_forward_hook(lambda module, inputs, output: 2 * output)
torch.backends.opt_einsum.enabled = False
torch.serialization.add_safe_globals([range])
torch.__future__.set_swap_module_params_on_conversion(True)
np.seterr(all="raise")
warnings.simplefilter("error")
os.environ["UNITS"] = "7"
os.chdir("..")
"""


def write(root):
    (root / "model.py").write_text(KERAS)
    (root / "port.py").write_text(TORCH)
    return root
