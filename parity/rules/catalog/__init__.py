"""Every rule and note that a report can name. `parity explain` and docs/rules.md are both made from this.

Each TOML file here is one section. An entry's `port` is a diff, which gives both the wrong port and the right one.
The examples set variables that are named after the arguments of `parity.check`, and the tests run them all.
"""

import tomllib
from dataclasses import dataclass
from importlib.resources import files

IMPORTS = """\
import keras
import numpy as np
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn

import parity
import parity.optim
"""

_FILES = (
    "activations",
    "norms",
    "structure",
    "connections",
    "windows",
    "sequences",
    "weights",
    "gradients",
    "training",
    "losses",
    "optimizers",
    "whole",
    "notes",
)


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    explanation: str
    keras: str = ""
    port: str = ""  # each line starts with "- " (wrong), "+ " (right) or two spaces (both)
    is_note: bool = False

    @property
    def wrong(self) -> str:
        """Empty where there is nothing to change, as for most notes."""
        return "" if self._without("+") == self.right else self._without("+")

    @property
    def right(self) -> str:
        return self._without("-")

    def _without(self, sign: str) -> str:
        return "\n".join(line[2:] for line in self.port.splitlines() if not line.startswith(sign))


def _section(name: str) -> tuple[str, list[Rule]]:
    entries = tomllib.loads(files(__name__).joinpath(f"{name}.toml").read_text(encoding="utf-8"))
    return entries.pop("title"), [Rule(rule, **fields) for rule, fields in entries.items()]


SECTIONS: dict[str, list[Rule]] = dict(map(_section, _FILES))
RULES: dict[str, Rule] = {rule.name: rule for rules in SECTIONS.values() for rule in rules}
