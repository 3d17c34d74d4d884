"""Dense layers, activations, norms and merges. Each function adds a node and offers its faults."""

import operator
from functools import partial, reduce

import torch
import torch.nn.functional as F
from keras import layers
from torch import nn

from .activations import ACTIVATIONS, STYLES
from .blueprint import Fault, Port

_EPSILONS = (1e-3, 1e-3, 1e-5, 1e-6)


def bare(**tensors):
    """A module that only holds parameters."""
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, None if tensor is None else nn.Parameter(tensor))
    return module


def dense(plan, x, units, activation=None, *, bias=True, rows=lambda kernel: kernel):
    """`rows` reorders the kernel's rows for an input that PyTorch flattens in another order."""
    style = plan.style("module", "module", "functional", "by hand")

    def port(bias=bias, units=units, inputs=x.width):
        if style == "by hand":
            held = bare(weight=torch.randn(inputs, units) / inputs**0.5, bias=torch.zeros(units) if bias else None)
            return Port(
                lambda x: x @ held.weight + held.bias if bias else x @ held.weight,
                held,
                lambda kernel, bias=None: {"weight": rows(kernel), "bias": bias},
            )
        linear = nn.Linear(inputs, units, bias)
        return Port(
            linear if style == "module" else lambda x: F.linear(x, linear.weight, linear.bias),
            linear,
            lambda kernel, bias=None: {"weight": rows(kernel).T, "bias": bias},
        )

    layer = partial(layers.Dense, units, use_bias=bias)
    node = plan.add("dense", (*x.shape[:-1], units), [x], layer, port, writable=True)
    offer_bias(plan, node, bias)
    return activate(plan, node, activation, fusable=True)


def offer_bias(plan, node, bias):
    plan.fault(node, "missing bias" if bias else "extra bias", "missing-bias" if bias else "extra-bias", bias=not bias)


def activate(plan, x, name, *, fusable=False, head=False):
    if name is None:
        return x
    activation, style = ACTIVATIONS[name], plan.style(*STYLES)
    style = "functional" if style == "in place" and not x.writable else style
    if fusable and activation.keras and plan.chance(0.6):
        node, before = x, x.port
        node.layer, node.activated, node.writable = partial(x.layer, activation=activation.keras), True, False
    else:
        node, before = plan.add("activation", x.shape, [x], activation.keras_layer, None, activated=True), _nothing

    def port(function=None, **changes):
        first, function = before(**changes), function or activation.in_torch(style)
        return Port(lambda x: function(first.call(x)), first.module, first.arrange, after=function)

    node.port = port
    for kind, (rule, function) in activation.slips.items():
        plan.fault(node, kind, rule, function=function)
    if head:
        plan.fault(node, "logits for probabilities", "output-logits", function=_same)
    else:
        other = plan.style(*(other for other in ("tanh", "silu", "elu", "softplus") if other != name))
        plan.fault(node, "missing activation", "missing-activation", function=_same)
        plan.fault(node, "other activation", "different-activation", function=ACTIVATIONS[other].in_torch("functional"))
    return node


def _same(x):
    return x


def _nothing():
    return Port(_same)


def norm(plan, x):
    """A norm over the last axis. One over fewer than three values would be almost constant."""
    kinds = [batch_norm] * (len(x.shape) == 1) + [layer_norm, layer_norm, rms_norm] * (x.width > 2)
    return plan.pick(*kinds)(plan, x) if kinds else x


def offer_epsilon(plan, node, epsilon):
    plan.fault(node, "norm epsilon", "norm-epsilon", eps=1e-6 if epsilon == 1e-5 else 1e-5)


def _scale_and_shift(scale, shift=None):
    return {"weight": scale, "bias": shift}


def layer_norm(plan, x):
    epsilon, style = plan.pick(*_EPSILONS), plan.style("module", "functional", "by hand")

    def port(eps=epsilon, style=style, correction=0):
        if style == "module":
            module = nn.LayerNorm(x.width, eps)
            return Port(module, module, _scale_and_shift)
        held = bare(weight=torch.ones(x.width), bias=torch.zeros(x.width))

        def call(x):
            if style == "functional":
                return F.layer_norm(x, x.shape[-1:], held.weight, held.bias, eps)
            variance = x.var(-1, correction=correction, keepdim=True)
            return (x - x.mean(-1, keepdim=True)) / torch.sqrt(variance + eps) * held.weight + held.bias

        return Port(call, held, _scale_and_shift)

    node = plan.add("norm", x.shape, [x], partial(layers.LayerNormalization, epsilon=epsilon), port, writable=True)
    offer_epsilon(plan, node, epsilon)
    plan.fault(node, "n-1 variance", "norm-variance", style="by hand", correction=1)
    plan.faults.append(Fault("missing norm", "missing-layer", {node.name: _nothing}))
    return node


def rms_norm(plan, x):
    epsilon, by_hand = plan.pick(*_EPSILONS), plan.style(False, True)

    def port(eps=epsilon):
        if not by_hand:
            module = nn.RMSNorm(x.width, eps)
            return Port(module, module, _scale_and_shift)
        held = bare(weight=torch.ones(x.width))
        return Port(
            lambda x: held.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)), held, _scale_and_shift
        )

    node = plan.add("norm", x.shape, [x], partial(layers.RMSNormalization, epsilon=epsilon), port)
    offer_epsilon(plan, node, epsilon)
    return node


def batch_norm(plan, x):
    """For PyTorch values with the channels on axis 1."""
    epsilon, functional = plan.pick(*_EPSILONS), plan.style(False, False, True)

    def port(eps=epsilon):
        kind = (nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[len(x.shape) - 1]
        bn = kind(x.width, eps, momentum=0.01)

        def call(x):
            return F.batch_norm(x, bn.running_mean, bn.running_var, bn.weight, bn.bias, bn.training, 0.01, eps)

        names = ("weight", "bias", "running_mean", "running_var")
        return Port(call if functional else bn, bn, lambda *weights: dict(zip(names, weights, strict=True)))

    # A bias before a batch norm folds into its mean, so leaving it out is no fault.
    plan.faults = [fault for fault in plan.faults if not (fault.layer == x.name and fault.rule.endswith("-bias"))]
    layer = partial(layers.BatchNormalization, epsilon=epsilon)
    node = plan.add("norm", x.shape, [x], layer, port, writable=True)
    offer_epsilon(plan, node, epsilon)
    return node


def dropout(plan, x):
    rate = plan.pick(0.1, 0.2, 0.5)

    def port(always=False):
        module = nn.Dropout(rate)
        return Port(lambda x: F.dropout(x, rate)) if always else Port(module, module)

    node = plan.add("dropout", x.shape, [x], partial(layers.Dropout, rate), port, activated=x.activated)
    stuck = {node.name: partial(port, always=True)}
    plan.faults.append(Fault("dropout in evaluation", "dropout-in-evaluation", stuck))
    return node


def _merge(plan, kind, parts, width, layer, port, **rest):
    shape = (*parts[0].shape[:-1], width)
    return plan.add(kind, shape, parts, layer, port, apply=lambda layer, *parts: layer(list(parts)), **rest)


def combine(plan, parts, how):
    """Add or multiply, with PyTorch's operands in any order."""
    order = plan.style_rng.sample(range(len(parts)), len(parts))
    layer, styles = {
        "add": (layers.Add, (operator.add, torch.add)),
        "multiply": (layers.Multiply, (operator.mul, torch.mul)),
    }[how]
    merge = plan.style(*styles)

    def port(merge=merge):
        return Port(lambda *parts: reduce(merge, [parts[index] for index in order]))

    node = _merge(plan, how, parts, parts[0].width, layer, port, writable=True)
    if len(parts) == 2:
        plan.fault(node, "other merge", "merge-operation", merge=operator.mul if how == "add" else operator.add)
    return node


def concatenate(plan, parts, *, distinct, dim=-1):
    """Parts that are not `distinct` can be swapped along with their weights, so their order is no fault."""

    def port(step=1):
        return Port(lambda *parts: torch.cat(parts[::step], dim))

    node = _merge(plan, "concatenate", parts, sum(part.width for part in parts), layers.Concatenate, port)
    if distinct:
        plan.fault(node, "concatenation order", "concatenation-order", step=-1)
    return node


def shortcut(plan, x, branch):
    in_place = [operator.iadd] * branch.writable
    add = plan.style(operator.add, lambda out, x: x + out, *in_place)
    node = _merge(plan, "shortcut", [branch, x], x.width, layers.Add, lambda add=add: Port(add), writable=True)
    plan.fault(node, "missing shortcut", "missing-shortcut", add=lambda out, x: out)
    return node
