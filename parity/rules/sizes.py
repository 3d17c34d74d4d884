"""A PyTorch layer in the right place, but of another size or type."""

import math

from parity.layers.activation import PReLU
from parity.layers.attention import heads_of
from parity.layers.convolution import Convolution
from parity.layers.kernel import Kernel
from parity.layers.recurrent import Recurrent
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.matching.binding import Pairing
from parity.matching.differences import OtherSize
from parity.matching.sites import Site
from parity.program.graph import Op
from parity.recording.data import Outline
from parity.rules.counterparts import with_code
from parity.rules.draft import Draft
from parity.torch_side.model import TorchModel


def describe(step: Step, site: Site, op: Op, run: SteppedPass, outline: Outline, model: TorchModel) -> Draft:
    """Name the setting that the other size most likely comes from."""
    if isinstance(step, Recurrent) and issubclass(site.family, Recurrent) and site.family is not type(step):
        return other_type(step, op, run, outline)
    if isinstance(step, Kernel) and issubclass(site.family, Kernel) and site.family.is_transposed != step.is_transposed:
        return other_type(step, op, run, outline)
    keras = tuple(outline.weights[next(iter(step.weights.values()))].shape)
    torch = next(iter(site.slots.values())).shape if site.slots else model.tensors[site.tensors[0]].shape
    shapes = f"Keras's weight has the shape {keras}, and PyTorch's has {torch}"
    if heads := heads_of(step):
        total = heads.count * heads.width
        message = (
            f"Keras's key_dim={heads.width} is the width of each head, so its {heads.count} heads project to {total};"
            f" PyTorch divides embed_dim among the heads. {shapes}"
        )
        advice = (
            f"project to {total} with nn.Linear layers and call F.scaled_dot_product_attention;"
            " nn.MultiheadAttention needs num_heads * key_dim == embed_dim"
        )
        return Draft("attention-head-width", message, advice, total, torch[0])
    if isinstance(step, PReLU):
        message = f"Keras's PReLU has {math.prod(keras)} slopes, and PyTorch's has {math.prod(torch)}"
        advice = f"use nn.PReLU(num_parameters={math.prod(keras)})"
        if math.prod(keras) != keras[-1]:  # `nn.PReLU` has one slope for each channel at most
            advice = (
                f"write torch.where(x > 0, x, self.slopes * x), with an nn.Parameter that holds Keras's {keras} slopes"
                " in the axis order of x; or give the Keras layer shared_axes"
            )
        return Draft("layer-width", message, advice, keras, torch)
    if isinstance(step, Convolution) and issubclass(site.family, Convolution):
        if (size := step.window.size) != torch[2:]:
            message = f"Keras has a kernel size of {size}, and PyTorch has {torch[2:]}"
            return Draft("kernel-size", message, f"use kernel_size={size}", size, torch[2:])
        if op.kwargs.get("groups", groups := step.groups(keras)) != groups:
            message = f"Keras convolves in {groups} groups, and PyTorch in {op.kwargs['groups']}"
            return Draft("convolution-groups", message, f"pass groups={groups}", groups, op.kwargs["groups"])
    message = f"the layers have another width or size: {shapes}"
    advice = with_code(f"give the PyTorch layer Keras's sizes, {keras}", step, run, outline)
    return Draft("layer-width", message, advice, keras, torch)


def other_type(step: Step, op: Op, run: SteppedPass, outline: Outline) -> Draft:
    message = f"Keras has a {step.kind} layer, and PyTorch has {op.kind}"
    advice = with_code(f"use the counterpart of {step.kind}", step, run, outline)
    return Draft("layer-type", message, advice, step.kind, op.kind)


def follows_from_input(difference: OtherSize, pairing: Pairing, run: SteppedPass) -> bool:
    """Whether a layer's other size only follows from the other size of its input."""
    assert difference.step is not None and difference.site is not None
    step, site = run.steps[difference.step], difference.site
    source = pairing.graph.values[site.output if site.data is None else site.data]
    if not step.inputs or step.table_rows or source.size == run.tensors[step.inputs[0]].size:
        return False
    sets_width = isinstance(step, Kernel | Recurrent) and step.mixes_channels and not heads_of(step)
    return not sets_width or run.tensors[step.outputs[0]].shape[-1] == site.slots["kernel"].shape[0]
