"""Read the pairs that a project lists in its pyproject.toml.

```toml
[tool.parity.pairs.classifier]
keras = "saved/classifier.keras"
torch = "port.py:Classifier"
ignore = ["norm-epsilon:bn"]
```
"""

import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, get_args

from parity.errors import CannotCheck, shown
from parity.project.projects import SETTINGS_FILE
from parity.project.specs import path_of, suggestion
from parity.report.data import Weights

SEEDS = range(2**32)  # what NumPy's global generator takes


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != ""


_FILES = ("recording", "keras_weights", "keras_python", "torch_weights")
_SPECS = ("keras", "torch", "inputs", "targets", "torch_loss", "torch_optimizer", "torch_inputs")
_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(_SPECS, ("a SPEC in quotes", _is_text)),
    **dict.fromkeys(_FILES, ("a path in quotes", _is_text)),
    "torch_logits": ("true or false", lambda value: isinstance(value, bool)),
    "weights": ('"keras", "torch" or "own"', lambda value: value in get_args(Weights)),
    "reference": ('"keras" or "torch"', lambda value: value in ("keras", "torch")),
    "mapping": (
        'a table such as { dense = "body.0" }',
        lambda value: isinstance(value, dict) and all(isinstance(each, str) for each in value.values()),
    ),
    "ignore": (
        'a list such as ["norm-epsilon"]',
        lambda value: isinstance(value, list) and all(map(_is_text, value)),
    ),
    "seed": (f"a whole number from 0 to {SEEDS[-1]}", lambda value: type(value) is int and value in SEEDS),
}


def read_settings(root: Path) -> dict[str, dict[str, Any]]:
    """For each listed pair, the fields of `Pair` that it sets."""
    path = root / SETTINGS_FILE
    if not path.is_file():
        return {}
    try:
        return _pairs(tomllib.loads(path.read_text(encoding="utf-8-sig")), root)
    except (ValueError, OSError) as error:
        raise CannotCheck(f"{shown(path)} cannot be read: {error}") from error


def _pairs(document: dict[str, Any], root: Path) -> dict[str, dict[str, Any]]:
    section = _table(_table(document.get("tool", {}), "tool").get("parity", {}), "tool.parity")
    _refuse_unknown(section, ["pairs"], "tool.parity", " Each pair has its own table, [tool.parity.pairs.NAME].")
    pairs = _table(section.get("pairs", {}), "tool.parity.pairs")
    for name in pairs:
        if "/" in name:
            raise ValueError(f"the pair {name!r} needs a name with no slash, which marks a nested project's pair.")
    return {name: _fields(table, f"tool.parity.pairs.{name}", root) for name, table in pairs.items()}


def _fields(table: object, where: str, root: Path) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for written, value in _table(table, where).items():
        key = written.replace("-", "_")  # the keyword's spelling or the flag's
        _refuse_unknown([key], _EXPECTED, where, f" The settings are {', '.join(_EXPECTED)}.")
        expected, fits = _EXPECTED[key]
        if key in fields:
            raise ValueError(f"[{where}] sets {key} twice.")
        if not fits(value):
            raise ValueError(f"in [{where}], {written} must be {expected}, not {value!r}.")
        fields[key] = value
    if "recording" in fields:
        fields["recording"] = path_of(fields["recording"], root)
    return fields | {"mapping": tuple(fields.get("mapping", {}).items()), "ignore": tuple(fields.get("ignore", ()))}


def _table(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a table. Write each pair as [tool.parity.pairs.NAME].")
    return value


def _refuse_unknown(keys: Collection[str], known: Collection[str], where: str, advice: str) -> None:
    for key in keys:
        if key not in known:
            raise ValueError(f"[{where}] has an unknown setting {key!r}.{suggestion(key, known) or advice}")
