"""The baseline: how one checks `mlp` without parity. It compares the counts, and one batch of outputs."""

from itertools import pairwise

import keras
import numpy as np
import torch

sizes = [784, 128, 64, 10]
original = keras.Sequential([keras.Input(sizes[:1])])
port = torch.nn.Sequential()
for inputs, units in pairwise(sizes):
    is_hidden = units != sizes[-1]
    original.add(dense := keras.layers.Dense(units, "relu" if is_hidden else None))
    port.append(linear := torch.nn.Linear(inputs, units))
    linear.weight.data, linear.bias.data = (torch.tensor(weight.T) for weight in dense.get_weights())
    if is_hidden:
        port.append(torch.nn.ReLU())

batch = np.random.default_rng(0).standard_normal((64, sizes[0]), "float32")
assert original.count_params() == sum(parameter.numel() for parameter in port.parameters())
assert np.allclose(original(batch), port(torch.tensor(batch)).detach(), atol=1e-5)
