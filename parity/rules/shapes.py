"""A PyTorch layer in the right place, but of another size."""

import math

from parity.pairing.binding import Pairing, Problem
from parity.pairing.sites import Site
from parity.recording.data import Outline, Pass, Step
from parity.torch_side.graph import Op
from parity.torch_side.model import TorchModel


def describe(
    step: Step, site: Site, op: Op, outline: Outline, model: TorchModel
) -> tuple[str, str, str, object, object]:
    ours = tuple(outline.weights[next(iter(step.weights.values()))].shape)
    theirs = next(iter(site.slots.values())).shape if site.slots else model.tensors[site.tensors[0]].shape
    shapes = f"Keras's weight has the shape {ours}, and PyTorch's has {theirs}"
    if "heads" in step.settings:
        heads, depth = step.settings["heads"], step.settings["key_dim"]
        message = (
            f"Keras's key_dim={depth} is the width of each head, so its {heads} heads project to {heads * depth};"
            f" PyTorch divides embed_dim among the heads. {shapes}"
        )
        fix = (
            f"project to {heads * depth} with nn.Linear layers and call F.scaled_dot_product_attention;"
            " nn.MultiheadAttention needs num_heads * key_dim == embed_dim"
        )
        return "attention-head-width", message, fix, heads * depth, theirs[0]
    window = tuple(step.settings.get("kernel_size", ()))
    if window and site.kind.startswith("conv") and window != theirs[2:]:
        return (
            "kernel-size",
            f"Keras has a kernel size of {window}, and PyTorch has {theirs[2:]}",
            f"use kernel_size={window}",
            window,
            theirs[2:],
        )
    if step.kind == "PReLU":
        fix = f"use nn.PReLU(num_parameters={math.prod(ours)}), or shared_axes in Keras"
        return (
            "layer-width",
            f"Keras's PReLU has {math.prod(ours)} slopes, and PyTorch's has {math.prod(theirs)}",
            fix,
            ours,
            theirs,
        )
    groups = ours[-2] if "depthwise" in step.weights else step.settings.get("groups", 1)
    if window and op.kwargs.get("groups", groups) != groups:
        message = f"Keras convolves in {groups} groups, and PyTorch in {op.kwargs['groups']}"
        return "convolution-groups", message, f"pass groups={groups}", groups, op.kwargs["groups"]
    return (
        "layer-width",
        f"the layers have another width or size: {shapes}",
        f"give the PyTorch layer Keras's sizes, {ours}",
        ours,
        theirs,
    )


def follows_from_input(problem: Problem, pairing: Pairing, run: Pass) -> bool:
    """Whether a layer's other size only follows from the other size of its input."""
    assert problem.step is not None and problem.site is not None
    step, site, values = run.steps[problem.step], problem.site, pairing.graph.values
    source = site.port if site.port is not None else site.output
    if not step.inputs or "table" in step.weights or values[source].size == run.tensors[step.inputs[0]].size:
        return False
    keeps_width = "kernel" not in step.weights or "heads" in step.settings
    return keeps_width or run.tensors[step.outputs[0]].shape[-1] == site.slots["kernel"].shape[0]
