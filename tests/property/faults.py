"""Choose one fault for a twin, and prove without `parity` that it changes what the twin computes."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from .blueprint import Fault
from .hidden_faults import is_exposed

_WEIGHTED = ("dense", "norm", "conv", "transposed", "recurrent", "attention", "embedding")
# Nearly every model offers these, and they would crowd out the rest.
_EVERYWHERE = ("frozen", "detach", "constant factor", "extra activation", "missing bias")
_EVERYWHERE += ("built-in batch size", "state between calls", "bare squeeze", "high cap")
_COMMON = ("missing activation", "other activation", "logits for probabilities", "softmax axis")
_FLOAT64_ROUNDING = 1e-9


def choose(twin, rng):
    """A kind of fault, and then a place for it. Draws again if the fault has no effect."""
    offered = twin.plan.faults + ([] if twin.hides else list(_general(twin.plan, rng)))
    while True:
        kinds = sorted({fault.kind for fault in offered})
        (kind,) = rng.choices(kinds, [0.15 if k in _EVERYWHERE else 0.3 if k in _COMMON else 1 for k in kinds])
        fault = rng.choice([fault for fault in offered if fault.kind == kind])
        if (is_exposed if twin.hides else has_effect)(twin, fault):
            return fault
        offered.remove(fault)


def places(plan, fault):
    """The Keras layers at which the fault is rightly reported."""
    node = next(node for node in plan.nodes if node.name == fault.layer)
    nodes = node.mirrors or [node]
    return {node.name for node in nodes + [user for node in nodes for user in plan.users(node) if fault.between]}


def _general(plan, rng):
    for node in plan.nodes:
        if not node.name.startswith(_WEIGHTED):
            continue
        users = plan.users(node)
        yield Fault("frozen", "frozen", {node.name: partial(_frozen, node)}, gradient_only=True)
        if users:
            yield _after(node, "detach", "gradient-stopped", lambda x: x.detach(), gradient_only=True)
        factor = rng.choice([0.5, 2**0.5, 1.01])
        yield _after(node, "constant factor", "constant-factor", lambda x, factor=factor: x * factor)
        if not node.activated and not any(user.activated for user in users):
            yield _after(node, "extra activation", "extra-activation", rng.choice([torch.relu, torch.tanh]))


def _frozen(node):
    port = node.port()
    port.module.requires_grad_(False)
    return port


def _after(node, kind, rule, function, **rest):
    def port():
        right = node.port()
        # The copy keeps a later in-place operation away from a result that backward needs.
        return replace(right, call=lambda *inputs: function(right.call(*inputs)).clone())

    return Fault(kind, rule, {node.name: port}, between=True, **rest)


def has_effect(twin, fault):
    """Whether the right and the wrong port differ in float64, on equal random weights."""
    right, wrong = twin.torch_model().double().eval(), twin.torch_model(fault).double().eval()
    rng = np.random.default_rng(0)
    for gain, scale in ((1, 1), (3, 10), (1, 0.01)):
        weights, inputs = twin.random_weights(rng, gain), twin.for_torch(twin.random_inputs(rng, scale))
        inputs = inputs.double() if inputs.is_floating_point() else inputs
        right.load(weights)
        if not wrong.load(weights):
            return True
        first, second = (_observed(model, inputs, fault) for model in (right, wrong))
        if (first - second).abs().max() > _FLOAT64_ROUNDING * first.abs().max():
            return True
    return False


def _observed(model, inputs, fault):
    """The output, or the gradients of the layer at fault."""
    # Asking for the input's gradient too avoids a crash in PyTorch 2.13's group norm on channels-last memory.
    wanted = [inputs.requires_grad_()] if inputs.is_floating_point() else []
    output = model(inputs)
    if not fault.gradient_only:
        return output.detach()
    model.zero_grad()
    parameters = list(model.ports[fault.layer].module.parameters())
    wanted += [parameter for parameter in parameters if parameter.requires_grad]
    if wanted and output.requires_grad:
        output.square().sum().backward(inputs=wanted)
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).ravel() for p in parameters])
