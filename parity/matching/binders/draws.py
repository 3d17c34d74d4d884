"""Give PyTorch the dropout masks and the noise that Keras drew."""

import math
from collections.abc import Iterator

from parity.layers.dropout import Dropout, Noise
from parity.matching.arrangement import Anchor
from parity.matching.binding import Binding, Scene
from parity.matching.differences import OtherDropoutRate, OtherDropoutShape, StructureDifference
from parity.matching.edits import ShareMask, ShareNoise, stand_in
from parity.matching.sites import Site


def noise(step: Noise, site: Site, scene: Scene) -> Iterator[Binding]:
    if site.family is Noise and step.is_drawn_by(scene.op(site)):
        name, shape = stand_in(f"draw {step.drawn}"), scene.sites.graph.values[site.output].shape
        for arrangement in list(scene.aligner.arrangements(step.drawn, shape))[:2]:  # as is, and channels first
            yield Binding([site], edits=[ShareNoise(site.op, name)], borrowed={name: Anchor(step.drawn, arrangement)})


def dropout(step: Dropout, site: Site, scene: Scene) -> Iterator[Binding]:
    if site.family is not Dropout or step.drawn is None:
        return
    if (arrival := scene.arrival(step.inputs[0], site.data)) is None:
        return
    op = scene.op(site)
    differences: list[StructureDifference] = []
    if not math.isclose(op.kwargs["p"], step.drop_rate, rel_tol=1e-6):
        differences.append(OtherDropoutRate(site=site, rate=op.kwargs["p"]))
    if step.torch_draws(op, arrival.arrangement.torch_shape) != math.prod(step.mask_shape):
        differences.append(OtherDropoutShape(site=site, operation=op.kind, drops_channels=step.drops_channels(op)))
    name = stand_in(f"draw {step.outputs[0]}")
    edit, mask = ShareMask(site.op, name, step.drop_rate), Anchor(step.drawn, arrival.arrangement)
    yield Binding([site], differences=differences, edits=[edit], borrowed={name: mask})
