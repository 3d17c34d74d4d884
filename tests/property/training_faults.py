"""The third family of random twins: right ports of random training recipes, and ports with one fault in training.

python -m tests.property.training_faults --seeds 1000
python -m tests.property.training_faults --first 27 --seeds 1 --show
"""

import argparse
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass

import keras
import torch

import parity
from parity.checks.engine import compare
from parity.checks.options import Options
from parity.keras_side.live import LiveRecording
from tests.recording.held import Held

from . import recipes


def faults(recipe):
    """Each fault that fits a recipe: its name, the rule that should name it, and what it changes."""
    loss, is_stock = recipe["loss"], recipes.Port(recipe).is_stock
    if loss == "huber":
        yield "Huber as half the MSE", "loss-function", {"loss": "half mse"}
        yield "another delta", "loss-setting", {"delta": 2 * recipe["delta"]}
    if loss == "mse":
        yield "a cap on the loss", "loss-function", {"loss": "capped mse"}
    if loss in ("logits", "softmax"):
        yield "a class ignored", "loss-setting", {"ignored": recipe["outputs"] - 1}
    if loss == "ignoring":
        yield "a class not ignored", "loss-setting", {"loss": "logits"}
    if loss == "binary" and recipe["outputs"] > 1:
        yield "probabilities clipped", "loss-clipping", {"floor": 1e-4}
    if recipe["schedule"]:
        yield "a longer schedule", "learning-rate-schedule", {"length": recipe["length"] * 11 // 10}
        if recipe["schedule"] != "warm cosine":
            yield "no schedule", "learning-rate-schedule", {"schedule": None}
        if recipe["schedule"] == "piecewise":
            yield "a boundary off by one", "learning-rate-schedule", {"length": recipe["length"] - 1}
        is_plain = not any(map(recipe.get, ("accumulation", "ema", "decay"))) and recipe["prefers_stock"]
        if (
            recipe["optimizer"] == "SGD"
            and recipe["momentum"]
            and is_plain
            and recipe["schedule"] in ("staircase", "piecewise")
        ):
            yield "the rate outside the momentum", "momentum-schedule", {"is_stock": True}
    elif not (is_stock and recipe["momentum"]):
        yield "a schedule added", "learning-rate-schedule", {"schedule": "staircase"}
    yield "another decay", "weight-decay", {"decay": None if recipe["decay"] else 0.01}
    if recipe["decay"]:
        yield "biases decayed otherwise", "weight-decay", {"spares_biases": not recipe["spares_biases"]}
    if recipe["l2"]:
        yield "no L2", "penalty", {"l2": None}
    if recipe["max_norm"]:
        yield "another constraint", "weight-constraint", {"max_norm": 2 * recipe["max_norm"]}
    yield "a constraint on one side", "weight-constraint", {"max_norm": None if recipe["max_norm"] else 3.0}
    yield "clipping on one side", "gradient-clipping", {"clip": None if recipe["clip"] else "global_clipnorm"}
    if recipe["optimizer"] in ("Adam", "AdamW"):
        yield "AMSGrad on one side", "optimizer-setting", {"amsgrad": not recipe["amsgrad"]}
    if recipe["epsilon"] and recipe["optimizer"] != "Adagrad":  # beside its accumulator of 0.1, no epsilon counts
        yield "another epsilon", "optimizer-epsilon", {"epsilon": recipe["epsilon"] / 10}
    yield "EMA on one side", "weight-averaging", {"ema": None if recipe["ema"] else 0.99}
    yield "other accumulation", "gradient-accumulation", {"accumulation": 2 * (recipe["accumulation"] or 1)}


@dataclass
class Trial:
    seed: int
    recipe: dict
    kind: str
    rule: str
    right: parity.Report
    wrong: parity.Report

    @property
    def counts(self):
        first = self.wrong.findings[0] if self.wrong.findings else None
        return {
            "twins": 1,
            "false alarms": not self.right.ok,
            "missed": self.wrong.ok,
            "named": bool(first and first.rule == self.rule),
            "with a tried fix": bool(first and first.verified),
        }

    def failures(self):
        if not self.right.ok:
            yield f"training {self.seed}: the right port got {[finding.rule for finding in self.right.findings]}"
        if not self.counts["named"]:
            yield f"training {self.seed}: {self.kind} got {[finding.rule for finding in self.wrong.findings]}"


def run(seed):
    rng = random.Random(f"training {seed}")
    recipe = recipes.draw(rng)
    kind, rule, change = rng.choice(list(faults(recipe)))
    keras.utils.set_random_seed(seed)
    torch.manual_seed(seed)
    inputs, targets = recipes.data(recipe, seed)
    recording = Held(LiveRecording(recipes.keras_model(recipe), inputs, targets=targets, seed=seed))
    ports = recipes.Port(recipe), recipes.Port(recipe | change)
    reports = (compare(recording, port.model, Options("keras", port.loss, port.optimizer)).report for port in ports)
    return Trial(seed, recipe, kind, rule, *reports)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1000, help="how many twins")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--show", action="store_true", help="print the recipe and the reports of each failure")
    options = parser.parse_args()
    torch.set_num_threads(1)
    totals, started = Counter(), time.process_time()
    for trial in map(run, range(options.first, options.first + options.seeds)):
        totals.update(trial.counts)
        for failure in trial.failures():
            print(failure, *[trial.recipe, trial.right, trial.wrong] * options.show, sep="\n", flush=True)
    print(*(f"{count:,} {name}" for name, count in totals.items()), f"{time.process_time() - started:.0f} s", sep=", ")
    return bool(totals["false alarms"] or totals["missed"])


if __name__ == "__main__":
    sys.exit(main())
