"""Check one seed's right port and its wrong port, with `parity` and with `allclose`."""

import random
import traceback
from dataclasses import dataclass

import numpy as np
import torch

import parity

from . import faults
from .families import depth_of
from .twin import Twin

TOLERANCES = (1e-5, 1e-3)


@dataclass
class Verdicts:
    """What each judge made of one port."""

    verdict: str  # as in a report, or "crash"
    findings: list[tuple[str, str | None]]  # rule and Keras layer
    multiple: float | None
    text: str
    close: list[bool]  # for each of TOLERANCES


@dataclass
class Trial:
    family: str
    seed: int
    layers: str
    depth: int
    width: int
    kind: str
    rule: str
    places: list[str]
    right: Verdicts
    wrong: Verdicts

    @property
    def caught(self):
        return self.wrong.verdict == "mismatch"

    @property
    def located(self):
        # A layer inside another is named "outer/inner".
        return self.caught and str(self.wrong.findings[0][1]).split("/")[0] in self.places

    @property
    def named(self):
        return self.located and self.wrong.findings[0][0] == self.rule

    @property
    def alone(self):
        return self.named and len(self.wrong.findings) == 1

    def failures(self):
        where = f"{self.family} {self.seed}"
        if self.right.verdict != "match":
            yield f"{where}: the right port got {self.right.verdict} {self.right.findings}"
        if not self.alone:
            planted = f"{self.kind} ({self.rule} at {' or '.join(self.places)})"
            yield f"{where}: {planted} got {self.wrong.verdict} {self.wrong.findings}"


def run(family, seed):
    twin, rng = Twin(family, seed), random.Random(f"{family} {seed} fault")
    fault = faults.choose(twin, rng)
    weights = rng.choice(["keras"] * 8 + ["torch", "own"])
    expected = np.asarray(twin.keras_model(twin.inputs))
    right, wrong = (_judge(twin, twin.torch_model(planted), weights, expected) for planted in (None, fault))
    depth, width = depth_of(twin.plan.nodes[-1]), max(node.width for node in twin.plan.nodes)
    places = sorted(faults.places(twin.plan, fault))
    return Trial(family, seed, twin.describe(), depth, width, fault.kind, fault.rule, places, right, wrong)


def _judge(twin, model, weights, expected):
    """`parity` goes first: unless each side keeps its own weights, it must not find them copied already."""
    if weights == "own" and not model.load(twin.keras_weights()):
        weights = "keras"
    try:
        report = parity.check(twin.keras_model, model, twin.inputs, weights=weights)
        seen = report.verdict, [(f.rule, f.keras_layer) for f in report.findings], report.multiple, str(report)
    except Exception as error:  # a study counts these and goes on
        seen = "error" if isinstance(error, parity.CannotCheck) else "crash", [], None, traceback.format_exc()
    fits = model.load(twin.keras_weights())
    with torch.no_grad():
        output = model.eval()(twin.for_torch(twin.inputs)).numpy()
    return Verdicts(*seen, [fits and np.allclose(output, expected, rtol=t, atol=t) for t in TOLERANCES])
