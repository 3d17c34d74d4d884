"""Embeddings, recurrent layers and attention. Both sides have (batch, time, features)."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn

from .blueprint import Fault, Port


def embedding(plan, ids, width):
    def port(padding_idx=None):
        module = nn.Embedding(plan.vocabulary, width, padding_idx)
        return Port(module, module, lambda table: {"weight": table})

    node = plan.add("embedding", (*ids.shape, width), [ids], partial(layers.Embedding, plan.vocabulary, width), port)
    plan.faults.append(Fault("padding index", "padding-index", {node.name: partial(port, 0)}, gradient_only=True))
    return node


def _recurrent_state(kind, *weights):
    def gates(array):
        if kind != "GRU":
            return array.T
        update, reset, new = np.split(array, 3, axis=-1)
        return np.concatenate([reset, update, new], axis=-1).T

    state = {}
    for suffix, start in zip(("l0", "l0_reverse"), range(0, len(weights), 3), strict=False):
        kernel, recurrent, bias = weights[start : start + 3]
        arrays = (kernel, recurrent, *(bias if kind == "GRU" else (bias, np.zeros_like(bias))))
        for name, array in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), arrays, strict=True):
            state[f"{name}_{suffix}"] = gates(array)
    return state


def recurrent(plan, x, units, *, sequences):
    kind, both = plan.pick("SimpleRNN", "LSTM", "GRU"), plan.chance(0.3)
    backwards = not both and plan.chance(0.2)
    from_output = not both and plan.style(False, True)

    def layer(name):
        make = partial(getattr(layers, kind), units, return_sequences=sequences, go_backwards=backwards)
        return layers.Bidirectional(make(), name=name) if both else make(name=name)

    def port(batch_first=True, flips=backwards, from_output=from_output, views=False, **settings):
        stock = getattr(nn, kind.removeprefix("Simple"))
        module = stock(x.width, units, batch_first=batch_first, bidirectional=both, **settings)

        def call(x):
            output, state = module(x.flip(1) if flips else x)
            if sequences or from_output:
                return output if sequences else output[:, -1]
            hidden = state[0] if kind == "LSTM" else state
            if views:
                return hidden.view(len(x), -1)
            return torch.cat([hidden[0], hidden[1]], 1) if both else hidden[-1]

        return Port(call, module, partial(_recurrent_state, kind))

    shape = (*x.shape[:-1] * sequences, units * (1 + both))
    node = plan.add("recurrent", shape, [x], layer, port, activated=True)
    if sequences or from_output:
        plan.fault(node, "batch and time swapped", "recurrent-batch-first", batch_first=False)
    if kind == "SimpleRNN":
        plan.fault(node, "recurrent activation", "recurrent-activation", nonlinearity="relu")
    if backwards:
        plan.fault(node, "recurrent direction", "recurrent-direction", flips=False)
    if both and not sequences:
        plan.fault(node, "last step for final states", "recurrent-output", from_output=True)
        plan.hide(node, "view of the final states", "value-order", views=True)
    return node


def _attention_state(fused, *weights):
    width = len(weights[0])
    kernels, biases = [w.reshape(width, width).T for w in weights[::2]], [b.ravel() for b in weights[1::2]]
    if fused:
        kernels, biases = ([np.concatenate(parts[:3]), parts[3]] for parts in (kernels, biases))
    return kernels, biases


def attention(plan, x):
    width, causal = x.width, plan.chance(0.4)
    counts = [n for n in (1, 2, 4) if width % n == 0 and width > n]
    heads, style = plan.pick(*counts), plan.style("module", "separate", "fused by hand")
    need_weights = plan.style(False, True)

    def future(x):
        return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)

    def stock(heads, causal):
        module = nn.MultiheadAttention(width, heads, batch_first=True)

        def arrange(*weights):
            kernels, biases = _attention_state(True, *weights)
            names = ("in_proj_weight", "out_proj.weight", "in_proj_bias", "out_proj.bias")
            return dict(zip(names, kernels + biases, strict=True))

        def call(x):
            return module(x, x, x, attn_mask=future(x) if causal else None, need_weights=need_weights)[0]

        return Port(call, module, arrange)

    def port(heads=heads, causal=causal, scale=None):
        if style == "module":
            return stock(heads, causal)
        fused = style != "separate"
        linears = nn.ModuleList(nn.Linear(width, n * width) for n in ((3, 1) if fused else (1, 1, 1, 1)))

        def call(x):
            parts = linears[0](x).chunk(3, -1) if fused else [linear(x) for linear in linears[:3]]
            query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
            if fused:
                scores = query @ key.transpose(-1, -2) * (scale or (width // heads) ** -0.5)
                mixed = (scores.masked_fill(future(x), -torch.inf) if causal else scores).softmax(-1) @ value
            else:
                mixed = F.scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale)
            return linears[-1](mixed.transpose(1, 2).flatten(2))

        def arrange(*weights):
            groups = zip(("weight", "bias"), _attention_state(fused, *weights), strict=True)
            return {f"{index}.{name}": array for name, arrays in groups for index, array in enumerate(arrays)}

        return Port(call, linears, arrange)

    layer = partial(layers.MultiHeadAttention, heads, width // heads)
    node = plan.add("attention", x.shape, [x], layer, port, apply=lambda layer, x: layer(x, x, use_causal_mask=causal))
    plan.fault(node, "attention mask", "attention-mask", causal=not causal)
    if others := [n for n in counts if n != heads]:
        plan.fault(node, "attention heads", "attention-heads", heads=others[0])
    if style != "module":
        plan.fault(node, "attention scale", "attention-scale", scale=width**-0.5 if heads > 1 else 1.0)
    return node
