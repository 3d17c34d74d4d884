"""What the tables of cases share, and what holds for every written port."""

import subprocess

import numpy as np
from ruff.__main__ import find_ruff_bin

import parity

# Keras runs a recurrent layer one step at a time, and the check calls it a dozen times, also at twice the length.
FEW_STEPS = 3


class Cases(dict):
    """By name, a function that returns a model, and after it any inputs and targets."""

    def add(self, build):
        self[build.__name__] = build
        return build


def numbers(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def ids(limit, *shape):
    return np.random.default_rng(0).integers(1, limit, shape).astype("int32")


def assert_written(path, model, inputs=None, targets=None, **options):
    report = parity.port(model, path, inputs, targets=targets, **options)

    assert report.ok, f"{report}\n{path.read_text()}"
    assert (report.training is None) == (targets is None)
    for command in (["check"], ["format", "--check"]):
        ruff = subprocess.run([find_ruff_bin(), *command, "--isolated", "--no-cache", path], capture_output=True)
        assert ruff.returncode == 0, ruff.stdout.decode()
