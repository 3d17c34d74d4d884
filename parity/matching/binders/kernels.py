"""Bind dense layers and convolutions. Either can stand for the other where they compute the same thing."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.layers.convolution import Convolution, DepthwiseConvolution
from parity.layers.dense import Dense
from parity.layers.kernel import Kernel, out_first
from parity.matching.arrangement import squeezed
from parity.matching.binders import loose
from parity.matching.binders.biases import added_biases
from parity.matching.binders.operands import REORDERED, how_stored, input_order, link_optional, reordered
from parity.matching.binding import Binding, Scene
from parity.matching.differences import TiedWeights
from parity.matching.links import Link, Pick, shape_after
from parity.matching.sites import Site
from parity.recording.data import Array


def bindings(step: Kernel, site: Site, scene: Scene) -> Iterator[Binding]:
    weight = step.weights["kernel"]
    pick = step.rearrangement(scene.shape(weight))
    if pick is None:
        yield from loose.bindings(step, site, scene)
        return
    if not issubclass(site.family, Kernel):
        return
    shape, slot = shape_after(pick, scene.shape(weight)), site.slots["kernel"]
    if site.family.is_transposed != step.is_transposed:
        if _fits((shape[1], shape[0], *shape[2:]), site):
            link = Link(weight, _mirrored(pick), slot, "mirrored, with the channel axes exchanged")
            yield _with_bias(Binding([site], [link], site.data, site.output, speculative=True), step, site, scene)
    elif _fits(shape, site) and scene.map.covers(slot.tensor) and not scene.map.has_weight(weight):
        tied = TiedWeights(site=site, in_keras=False)
        yield _with_bias(Binding([site], [], site.data, site.output, [tied]), step, site, scene)
    elif _fits(shape, site):
        columns = input_order(step, site, scene)
        orders = scene.aligner.output_orders.get(step.outputs[0], ())  # of the last axis, which may be one head's
        for rows in (None, *(order for order in orders if len(order) == shape[0])):
            how = how_stored(slot, has_window=len(shape) > 2)
            how += "" if rows is None and columns is None else f", {REORDERED}"
            how += "" if rows is None else " of units"
            link = Link(weight, reordered(pick, rows, columns), slot, how)
            yield _with_bias(Binding([site], [link], site.data, site.output), step, site, scene, rows)
    elif len(shape) == 3 and slot.shape == (shape[0], 1, shape[2], shape[1]):  # a sentence, taken for an image
        link = Link(weight, lambda kernel: np.moveaxis(kernel, -1, 0), slot, "input channels as a second axis")
        yield _with_bias(Binding([site], [link], site.data, site.output), step, site, scene)
    elif shape[0] == slot.shape[0] and math.prod(shape) == slot.size and 2 in (len(shape), len(slot.shape)):
        for link in _patch_links(weight, pick, shape, site):
            yield _with_bias(Binding([site], [link], None, site.output, speculative=True), step, site, scene)


def depthwise(step: DepthwiseConvolution, site: Site, scene: Scene) -> Iterator[Binding]:
    """A separable convolution also takes the pointwise one that follows, which has the bias."""
    weight, pick = step.weights["depthwise"], step.depthwise_out_first
    if site.family is not Convolution or not _fits(shape_after(pick, scene.shape(weight)), site):
        return
    link = Link(weight, pick, site.slots["kernel"], "one group a channel")
    if (pointwise := step.weights.get("kernel")) is None:
        yield _with_bias(Binding([site], [link], site.data, site.output), step, site, scene)
        return
    for later in scene.sites.after(site):
        if later.family in (Convolution, Dense) and _fits(shape_after(out_first, scene.shape(pointwise)), later):
            second = Link(pointwise, out_first, later.slots["kernel"], "output channels first")
            binding = Binding([site, later], [link, second], site.data, later.output)
            link_optional(binding, "bias", None, site.slots.get("bias"), site, scene)
            yield _with_bias(binding, step, later, scene)


def _fits(shape: tuple[int, ...], site: Site) -> bool:
    """Whether a kernel has the site's shape. Window axes of length one do not count."""
    wanted = site.slots["kernel"].shape
    return shape[:2] == wanted[:2] and squeezed(shape[2:]) == squeezed(wanted[2:])


def _mirrored(pick: Pick) -> Pick:
    """At a stride of one, a transposed convolution is a plain one with this kernel, and the other way round."""
    return lambda kernel: np.flip(pick(kernel).swapaxes(0, 1), tuple(range(2, kernel.ndim)))


def _with_bias(binding: Binding, step: Kernel, site: Site, scene: Scene, rows: Array | None = None) -> Binding:
    slot, weight = site.slots.get("bias"), step.weights.get("bias")
    if weight is None or (slot and slot.size == scene.size(weight)):
        link_optional(binding, "bias", weight, slot, site, scene, rows)
        return binding
    added = next(iter(added_biases(site, scene.size(weight), scene)), None)
    link_optional(binding, "bias", weight, added.slot if added else None, site, scene, rows)
    if added is None:
        return binding
    binding.sites.append(added.site)
    if added.is_direct:
        return replace(binding, output=added.site.output)
    if not scene.map.is_free(added.slot):
        binding.links[-1] = binding.links[-1].as_merged_bias()
    return replace(binding, output=None, is_guess=True)  # PyTorch never has this layer's result by itself


def _patch_links(weight: int, pick: Pick, shape: tuple[int, ...], site: Site) -> Iterator[Link]:
    """A convolution whose stride is its window is a dense layer on patches, flattened channels first or last."""
    slot = site.slots["kernel"]
    yield Link(weight, pick, slot, "patches, channels first")
    if len(shape) == 2:
        yield Link(weight, pick, slot.then(lambda kernel: np.moveaxis(kernel, 1, -1)), "patches, channels last")
    else:
        yield Link(weight, lambda kernel: np.moveaxis(pick(kernel), 1, -1), slot, "patches, channels last")
