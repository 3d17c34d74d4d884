"""Run an example whose variables are named after the arguments of `parity.check`."""

import inspect
import runpy
import symtable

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


def check_file(path, *code):
    """Save the example with its call of `parity.check`, so that findings have lines and edits, and run it."""
    if code:
        symbols = symtable.symtable("\n".join(code), "example", "exec").get_symbols()
        names = {symbol.get_name() for symbol in symbols if symbol.is_assigned()}
        arguments = (f"{name}={name}" for name in inspect.signature(parity.check).parameters if name in names)
        path.write_text("\n".join([IMPORTS, *code, f"report = parity.check({', '.join(arguments)})\n"]))
    seed()
    return runpy.run_path(str(path))["report"]


def check(*code):
    variables = run(*code)
    return parity.check(
        **{key: variables[key] for key in inspect.signature(parity.check).parameters.keys() & variables}
    )
