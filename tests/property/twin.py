"""Build both models of a blueprint, and copy weights between them without `parity`."""

import math
import random

import keras
import numpy as np
import torch
from torch import nn

from .families import FAMILIES


class Twin:
    def __init__(self, family, seed):
        self.seed, self.plan = seed, FAMILIES[family](seed)
        draw, rng = random.Random(f"{family} {seed} data"), np.random.default_rng(seed)
        self.batch, self.signed = draw.choice([2, 4, 8, 16]), draw.random() < 0.7
        self.hides = family == "varied"
        self.batch = self.plan.rows = draw.choice([1, self.batch]) if self.hides else self.batch
        self.scale = draw.choice([0.01, 0.1, 1, 1, 1, 10, 255])
        self.inputs = self.random_inputs(rng, self.scale)

        keras.utils.set_random_seed(seed)
        self.layers = {node.name: node.layer(name=node.name) for node in self.plan.nodes}
        if draw.random() < 0.15:
            self.keras_model = Subclassed(self._forward, draw.sample(list(self.layers.values()), len(self.layers)))
            self.keras_model(self.inputs)
            self.plan.is_free = not self.plan.counts["flatten"]
        else:
            shape, fixed = self.plan.input.shape, not self.plan.vocabulary
            shape = (None,) * (len(shape) - fixed) + shape[len(shape) - fixed :] if self.plan.is_free else shape
            x = keras.Input(shape, dtype=self.inputs.dtype.name)
            self.keras_model = keras.Model(x, self._forward(x))
        # Fresh weights have zero biases and norms that do almost nothing; trained ones do not.
        if draw.random() < 0.5:
            for name, weights in self.random_weights(rng).items():
                self.layers[name].set_weights(weights)

    def _forward(self, x):
        values = {self.plan.input: x}
        for node in self.plan.nodes:
            values[node] = node.apply(self.layers[node.name], *(values[source] for source in node.sources))
        return values[self.plan.nodes[-1]]

    def describe(self):
        lines = [f"input {self.inputs.shape}, of scale {self.scale}"]
        for node in self.plan.nodes:
            layer, sources = self.layers[node.name], ", ".join(source.name for source in node.sources)
            activation = getattr(getattr(layer, "activation", None), "__name__", "")
            lines.append(f"{node.name} = {type(layer).__name__}({sources}) -> {node.shape} {activation}".rstrip())
        return "\n".join(lines)

    def torch_model(self, fault=None):
        torch.manual_seed(self.seed)
        return Ported(self.plan, fault.ports if fault else {}, random.Random(self.seed))

    def keras_weights(self):
        return {name: layer.get_weights() for name, layer in self.layers.items()}

    def random_weights(self, rng, gain=1):
        return {name: [_random_weight(rng, w, gain) for w in layer.weights] for name, layer in self.layers.items()}

    def random_inputs(self, rng, scale):
        shape = (self.batch, *self.plan.input.shape)
        if self.plan.vocabulary:
            ids = rng.integers(self.plan.vocabulary, size=shape, dtype="int32")
            if self.hides:
                return np.maximum(ids, 1)
            ids[0, -1] = 0  # without it, a planted padding_idx=0 has no effect on the data, and is only a note
            return ids
        return ((rng.normal(size=shape) if self.signed else rng.random(shape)) * scale).astype("float32")

    def for_torch(self, inputs):
        return torch.tensor(inputs).movedim(-1, 1).contiguous() if self.plan.channels_first else torch.tensor(inputs)


def _random_weight(rng, weight, gain):
    shape = tuple(weight.shape)
    if weight.name in ("gamma", "scale", "moving_variance"):
        return (rng.uniform(0.5, 1.5, shape) * (1 if weight.name == "moving_variance" else gain)).astype("float32")
    spread = math.prod(shape[:-1]) ** -0.5 if "kernel" in weight.name else 0.3
    return rng.standard_normal(shape, "float32") * np.float32(gain * spread)


class Subclassed(keras.Model):
    def __init__(self, forward, parts):
        super().__init__()
        self.forward, self.parts = forward, parts

    def call(self, x):
        return self.forward(x)


class Ported(nn.Module):
    """Declares its modules in a random order, under names that say nothing, and runs branches in a random order."""

    def __init__(self, plan, replaced, rng):
        super().__init__()
        self.first, self.last, self.order = plan.input, plan.nodes[-1], _call_order(plan, rng)
        self.ports = {node.name: replaced.get(node.name, node.port)() for node in plan.nodes}
        parts = [part for port in self.ports.values() for part in (port.module, port.after)]
        modules = [part for part in parts if isinstance(part, nn.Module)]
        for index, module in enumerate(rng.sample(modules, len(modules))):
            self.add_module(f"m{index}", module)

    def forward(self, x):
        values = {self.first: x}
        for node in self.order:
            values[node] = self.ports[node.name].call(*(values[source] for source in node.sources))
        return values[self.last]

    def load(self, weights):
        """Copy each Keras weight that has a place here. False if one has another shape."""
        for name, port in self.ports.items():
            state = port.module.state_dict() if port.module else {}
            for key, array in port.arrange(*weights[name]).items():
                if key in state and array is not None:
                    if state[key].shape != array.shape:
                        return False
                    state[key].copy_(torch.from_numpy(array))
        return True


def _call_order(plan, rng):
    done = [plan.input]
    while ready := [node for node in plan.nodes if node not in done and all(s in done for s in node.sources)]:
        done.append(rng.choice(ready))
    return done[1:]
