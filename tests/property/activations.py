"""Activations in Keras, the ways people write them in PyTorch, and the ways they get them wrong."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from keras import activations, layers
from torch import nn


@dataclass(frozen=True)
class Activation:
    keras: str | Callable | None  # what a layer's `activation` takes; None if it needs its own layer
    styles: dict[str, Callable]  # the module style is a class, or makes one
    slips: dict[str, tuple[str, Callable]] = field(default_factory=dict)  # kind of fault: (rule, function)
    layer: Callable | None = None

    def keras_layer(self, name):
        return self.layer(name=name) if self.layer else layers.Activation(self.keras, name=name)

    def in_torch(self, style):
        function = self.styles.get(style, self.styles["functional"])
        return function() if style == "module" else function


def erf_gelu(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def approximate_gelu(x):
    return activations.gelu(x, approximate=True)


def _styles(module, functional, in_place=None, by_hand=None):
    return {
        "module": module,
        "functional": functional,
        "in place": in_place or functional,
        "by hand": by_hand or functional,
    }


def _leaky(slope, keras, layer=None):
    return Activation(
        keras,
        _styles(
            partial(nn.LeakyReLU, slope),
            partial(F.leaky_relu, negative_slope=slope),
            lambda x: F.leaky_relu_(x, slope),
            lambda x: torch.where(x > 0, x, slope * x),
        ),
        {"leaky ReLU slope": ("activation-slope", F.leaky_relu)},
        layer,
    )


ACTIVATIONS = {
    "relu": Activation(
        "relu",
        _styles(nn.ReLU, F.relu, torch.relu_, lambda x: x.clamp(min=0)),
        {"ReLU cap": ("activation-cap", F.relu6)},
        layers.ReLU,
    ),
    "relu6": Activation(
        "relu6",
        _styles(nn.ReLU6, F.relu6, partial(F.relu6, inplace=True), lambda x: x.clamp(0, 6)),
        {"ReLU cap": ("activation-cap", F.relu)},
        partial(layers.ReLU, max_value=6.0),
    ),
    "leaky function": _leaky(0.2, "leaky_relu"),
    "leaky layer": _leaky(0.3, None, layers.LeakyReLU),
    "gelu": Activation(
        "gelu",
        _styles(nn.GELU, F.gelu, by_hand=erf_gelu),
        {"GELU approximation": ("activation-approximation", partial(F.gelu, approximate="tanh"))},
    ),
    "tanh gelu": Activation(
        approximate_gelu,
        _styles(partial(nn.GELU, "tanh"), partial(F.gelu, approximate="tanh"), by_hand=tanh_gelu),
        {"GELU approximation": ("activation-approximation", erf_gelu)},
    ),
    "tanh": Activation("tanh", _styles(nn.Tanh, torch.tanh, torch.tanh_)),
    "sigmoid": Activation("sigmoid", _styles(nn.Sigmoid, torch.sigmoid, torch.sigmoid_)),
    "silu": Activation("silu", _styles(nn.SiLU, F.silu, partial(F.silu, inplace=True), lambda x: x * x.sigmoid())),
    "elu": Activation("elu", _styles(nn.ELU, F.elu, F.elu_)),
    "selu": Activation("selu", _styles(nn.SELU, F.selu, F.selu_)),
    "softplus": Activation("softplus", _styles(nn.Softplus, F.softplus)),
    "mish": Activation("mish", _styles(nn.Mish, F.mish, by_hand=lambda x: x * F.softplus(x).tanh())),
    "hard swish": Activation("hard_silu", _styles(nn.Hardswish, F.hardswish, by_hand=lambda x: x * F.relu6(x + 3) / 6)),
    "softmax": Activation(
        "softmax",
        _styles(partial(nn.Softmax, -1), partial(F.softmax, dim=-1)),
        {"softmax axis": ("activation-axis", partial(F.softmax, dim=0))},
    ),
}
HIDDEN = [name for name in ACTIVATIONS if name != "softmax"]
STYLES = ("module", "functional", "in place", "by hand")
