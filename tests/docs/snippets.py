"""Run an example whose variables are named after the arguments of `parity.check`."""

import inspect

import keras
import torch

import parity
from parity.rules.catalog import IMPORTS


def seed():
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)


def run(*code):
    seed()
    variables = {}
    exec("\n".join([IMPORTS, *code]), variables)
    return variables


def check(*code):
    variables = run(*code)
    return parity.check(
        **{key: variables[key] for key in inspect.signature(parity.check).parameters.keys() & variables}
    )
