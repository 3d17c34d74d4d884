"""Dense layers and convolutions.

Dense           (in, out)             <->  (out, in)
Conv            (*window, in, out)    <->  (out, in, *window)
ConvTranspose   (*window, out, in)    <->  (in, out, *window)
Depthwise       (*window, in, mult)   <->  (in * mult, 1, *window)
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.pairing.binding import Binding, Problem, Scene
from parity.pairing.layouts import custom
from parity.pairing.layouts.operands import REORDERED, input_order, link_optional, ordered
from parity.pairing.links import Link, Pick
from parity.pairing.sites import Site, einsum_matrix
from parity.recording.data import Array, Step


def out_first(kernel: Array) -> Array:
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def _depthwise_out_first(kernel: Array) -> Array:
    return out_first(kernel.reshape(*kernel.shape[:-2], 1, -1))


def canonical(step: Step, shape: list[int]) -> Pick | None:
    if step.kind != "EinsumDense":
        return _depthwise_out_first if "depthwise" in step.weights else out_first
    terms, result = step.settings["equation"].split("->")
    data, kernel = terms.split(",")
    return einsum_matrix(data, kernel, result, tuple(shape))


def shape_after(pick: Pick, shape: list[int]) -> tuple[int, ...]:
    return pick(np.broadcast_to(np.float32(0), shape)).shape


def _fits(shape: tuple[int, ...], site: Site) -> bool:
    """A window of one makes a convolution a dense layer."""
    theirs = site.slots["kernel"].shape
    return shape[:2] == theirs[:2] and [n for n in shape[2:] if n > 1] == [n for n in theirs[2:] if n > 1]


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    weight = step.weights["kernel"]
    pick = canonical(step, scene.weights[weight].shape)
    if pick is None:
        yield from custom.bindings(step, site, scene)
        return
    if site.kind not in (("conv_transpose",) if step.kind.endswith("Transpose") else ("linear", "conv")):
        return
    shape, slot = shape_after(pick, scene.weights[weight].shape), site.slots["kernel"]
    if _fits(shape, site) and scene.map.covers(slot.tensor) and not scene.map.has_weight(weight):
        tied = Problem("tied-weights", site=site, facts={"tied in": "PyTorch"})
        yield _with_bias(Binding([site], [], site.port, site.output, [tied]), step, site, scene, None)
    elif _fits(shape, site):
        columns = input_order(step, site, scene)
        for rows in (None, *scene.aligner.output_orders.get(step.outputs[0], ())):
            how = ("as is" if slot.flipped else "transposed") if len(shape) == 2 else "output channels first"
            how += "" if rows is None and columns is None else f", {REORDERED}"
            how += "" if rows is None else " of units"
            link = Link(weight, _reordered(pick, rows, columns), slot, how)
            yield _with_bias(Binding([site], [link], site.port, site.output), step, site, scene, rows)
    elif len(shape) == 3 and slot.shape == (shape[0], 1, shape[2], shape[1]):  # a sentence, taken for an image
        link = Link(weight, lambda kernel: np.moveaxis(kernel, -1, 0), slot, "input channels as a second axis")
        yield _with_bias(Binding([site], [link], site.port, site.output), step, site, scene, None)
    elif shape[0] == slot.shape[0] and math.prod(shape) == slot.size and 2 in (len(shape), len(slot.shape)):
        for link in _patch_links(weight, pick, shape, site):
            yield _with_bias(Binding([site], [link], None, site.output, speculative=True), step, site, scene, None)
    elif site.kind == "linear" and shape[1:] == slot.shape[1:] and shape[0] > slot.shape[0]:
        yield from _one_for_several(step, pick, shape[0], site, scene)


def _reordered(pick: Pick, rows: Array | None, columns: Array | None) -> Pick:
    everything = slice(None)
    return lambda kernel: pick(kernel)[everything if rows is None else rows][
        :, everything if columns is None else columns
    ]


def _with_bias(binding: Binding, step: Step, site: Site, scene: Scene, rows: Array | None) -> Binding:
    slot = site.slots.get("bias")
    if "bias" in step.weights:
        size = math.prod(scene.weights[step.weights["bias"]].shape)
        if (slot is None or slot.size != size) and (added := scene.sites.added_bias(site, size)):
            binding.sites.append(added[0])
            binding.output, slot = added[0].output, added[1]
        slot = slot if slot and slot.size == size else None
    link_optional(binding, step, "bias", site, slot, scene, rows)
    return binding


def _patch_links(weight: int, pick: Pick, shape: tuple[int, ...], site: Site) -> Iterator[Link]:
    """A convolution whose stride is its window is a dense layer on patches, flattened channels first or last."""
    slot = site.slots["kernel"]
    yield Link(weight, pick, slot, "patches, channels first")
    if len(shape) == 2:
        yield Link(weight, pick, slot.then(lambda kernel: np.moveaxis(kernel, 1, -1)), "patches, channels last")
    else:
        yield Link(weight, lambda kernel: np.moveaxis(pick(kernel), 1, -1), slot, "patches, channels last")


def _one_for_several(step: Step, pick: Pick, width: int, site: Site, scene: Scene) -> Iterator[Binding]:
    """One wide Keras layer that is split afterwards, against a PyTorch layer for each part."""
    source = scene.sites.graph.producer(site.port) if site.port is not None else None
    ports = [scene.sites.graph.ops[i].outputs[0] for i in scene.sites.users.get(source.inputs[0], ())] if source else []
    siblings = [s for p in ports for i in scene.sites.users.get(p, ()) for s in scene.sites.at.get(i, ())]
    siblings = [s for s in siblings if s.kind == "linear" and not scene.map.has_tensor(s.slots["kernel"].tensor)]
    if site not in siblings or sum(s.slots["kernel"].shape[0] for s in siblings) != width:
        return
    binding, start = Binding(siblings, port=site.port), 0
    for part in [site, *(sibling for sibling in siblings if sibling is not site)]:
        rows = np.arange(start, start := start + part.slots["kernel"].shape[0])
        how = f"units {rows[0]} to {rows[-1]}"
        binding.links.append(Link(step.weights["kernel"], _reordered(pick, rows, None), part.slots["kernel"], how))
        if "bias" in step.weights and "bias" in part.slots:
            binding.links.append(Link(step.weights["bias"], ordered(rows), part.slots["bias"], how))
        elif ("bias" in step.weights) != ("bias" in part.slots):
            return
    yield binding


def depthwise(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    """A separable convolution is a depthwise one and then a pointwise one, which has the bias."""
    weight = step.weights["depthwise"]
    if site.kind != "conv" or not _fits(shape_after(_depthwise_out_first, scene.weights[weight].shape), site):
        return
    link = Link(weight, _depthwise_out_first, site.slots["kernel"], "one group a channel")
    if "kernel" not in step.weights:
        yield _with_bias(Binding([site], [link], site.port, site.output), step, site, scene, None)
        return
    pointwise = step.weights["kernel"]
    for later in scene.sites.after(site):
        if later.kind in ("conv", "linear") and _fits(shape_after(out_first, scene.weights[pointwise].shape), later):
            second = Link(pointwise, out_first, later.slots["kernel"], "output channels first")
            binding = Binding([site, later], [link, second], site.port, later.output)
            link_optional(binding, replace(step, weights={}), "bias", site, site.slots.get("bias"), scene)
            yield _with_bias(binding, step, later, scene, None)
