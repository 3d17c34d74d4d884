"""Dropout masks and noise. Equal seeds draw different numbers, so PyTorch is given Keras's draw."""

import math
from collections.abc import Iterator
from functools import partial

from parity.pairing import edits
from parity.pairing.align import Anchor
from parity.pairing.binding import Binding, Problem, Scene
from parity.pairing.layouts.operands import stand_in
from parity.pairing.sites import NOISE, Site
from parity.recording.data import Step


def bindings(step: Step, site: Site, scene: Scene) -> Iterator[Binding]:
    op, shape = scene.sites.graph.ops[site.op], scene.sites.graph.values[site.output].shape
    drawn, name = step.settings.get("keep", step.outputs[0]), stand_in(f"draw {step.outputs[0]}")
    if math.prod(shape) != scene.run.tensors[drawn].size:
        return
    if site.kind == "noise" and NOISE[op.name] == step.settings.get("noise"):
        for arrangement in list(scene.aligner.arrangements(drawn, shape))[:2]:
            edit = partial(edits.share_draw, site.op, name, None)
            yield Binding([site], edits=[edit], borrowed={name: Anchor(drawn, arrangement)})
    elif site.kind == "dropout" and step.kind != "Noise" and (arrival := scene.arrival(step.inputs[0], site.port)):
        rate, problems = step.settings["rate"], []
        if not math.isclose(op.kwargs["p"], rate, rel_tol=1e-6):
            problems.append(Problem("dropout-rate", site=site, facts={"rate": op.kwargs["p"]}))
        draws = math.prod(shape if op.name == "dropout" else shape[: 2 if len(shape) > 2 else 1])
        if draws != math.prod(step.settings["shape"]):
            problems.append(Problem("dropout-shape", site=site, facts={"name": op.name}))
        edit = partial(edits.share_draw, site.op, name, rate)
        yield Binding([site], problems=problems, edits=[edit], borrowed={name: Anchor(drawn, arrival.arrangement)})
