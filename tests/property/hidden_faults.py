"""Faults that the given batch hides. Each is proved without `parity`, on some other call that Keras takes."""

from dataclasses import replace

import numpy as np
import torch

from .blueprint import Fault

_FLOAT64_ROUNDING = 1e-9


def offered(plan):
    """These come beside the faults for one size only, which the layers offer themselves."""
    for node in plan.nodes:
        kind = node.name.rpartition("_")[0]
        if kind == "dense" and len(node.shape) == 1:
            yield _after(node, "bare squeeze", "fixed-size", lambda: lambda x: x.squeeze())
        if kind in ("dense", "conv", "recurrent", "attention"):
            yield _after(node, "built-in batch size", "fixed-size", lambda: _one_batch_size(plan.rows))
            yield Fault("state between calls", "kept-state", {node.name: lambda node=node: _echoing(node.port())})
        if kind in ("dense", "conv") and not node.activated:
            yield _after(node, "high cap", "extra-operation", lambda: lambda x: x.clamp(max=3000.0))
        if kind == "norm":
            yield Fault(
                "positive scale assumed", "extra-operation", {node.name: lambda node=node: _unsigned(node.port())}
            )
        if kind == "embedding":
            yield Fault("padding id masked", "mask", {node.name: lambda node=node: _masking(node.port())}, between=True)


def _after(node, kind, rule, make):
    def port():
        right, function = node.port(), make()
        return replace(right, call=lambda *inputs: function(right.call(*inputs)).clone())

    return Fault(kind, rule, {node.name: port}, between=True)


def _one_batch_size(rows):
    return lambda x: x.reshape(rows, *x.shape[1:])


def _echoing(port):
    def call(*inputs):
        result = port.call(*inputs)
        earlier, port.module.last = getattr(port.module, "last", 0.0), result.detach().mean()
        return result + earlier

    return replace(port, call=call)


def _unsigned(port):
    def call(x):
        name, scale = next(port.module.named_parameters())
        return torch.func.functional_call(_Calling(port), {f"module.{name}": scale.abs()}, x)

    return replace(port, call=call)


class _Calling(torch.nn.Module):
    def __init__(self, port):
        super().__init__()
        self.module, self.port = port.module, port

    def forward(self, x):
        return self.port.call(x)


def _masking(port):
    return replace(port, call=lambda ids: port.call(ids) * (ids != 0)[..., None])


def is_exposed(twin, fault):
    """Whether the wrong port equals the right one on the given batch, but not on some other call."""
    rng = np.random.default_rng(0)
    weights = twin.random_weights(rng)
    signed = {
        name: [w * (-1 if w.ndim == 1 and not i else 1) for i, w in enumerate(ws)] for name, ws in weights.items()
    }
    given = twin.random_inputs(rng, 1)
    calls = [[given[:1]], [np.concatenate([given, twin.random_inputs(rng, 1)])], [given, given]]
    calls += [[given * 0]] if twin.plan.vocabulary else []
    if twin.plan.is_free:
        axes = range(1, given.ndim - (not twin.plan.vocabulary))
        calls.append([np.pad(given, [(0, int(axis in axes)) for axis in range(given.ndim)], "edge")])
    trials = [*((weights, call) for call in calls), (signed, [given]), (twin.random_weights(rng, 1e4), [given])]
    return not _differs(twin, fault, weights, [given]) and any(_differs(twin, fault, *trial) for trial in trials)


def _differs(twin, fault, weights, batches):
    results = []
    for model in (twin.torch_model().double().eval(), twin.torch_model(fault).double().eval()):
        model.load(weights)
        try:
            with torch.no_grad():
                tensors = map(twin.for_torch, batches)
                results.append([model(x.double() if x.is_floating_point() else x) for x in tensors][-1])
        except (RuntimeError, IndexError, ValueError):
            return bool(results)
    right, wrong = results
    return right.shape != wrong.shape or bool((right - wrong).abs().max() > _FLOAT64_ROUNDING * right.abs().max())
