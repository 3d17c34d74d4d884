"""A small user's project, shared by the tests of the runner and of the command."""

KERAS = """
import os, signal, subprocess, sys, time
from pathlib import Path

import keras
import numpy as np


def build():
    print("Keras prints")
    os.write(1, b"Keras's C code prints\\n")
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
        print("PyTorch prints")
        os.write(1, b"PyTorch's C code prints\\n")
        self.hidden, self.scores = nn.Linear(50, 40), nn.Linear(40, 3)

    def forward(self, x):
        assert "tensorflow" not in sys.modules or "pytest" in sys.modules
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
