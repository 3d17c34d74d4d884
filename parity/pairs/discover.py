"""List a project's pairs: its twins, and those under `[tool.parity]`. No model is imported."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from parity.errors import CannotCheck
from parity.pairs.pair import Pair
from parity.pairs.settings import read_settings
from parity.pairs.specs import suggestion

SIDES = ("keras", "torch")


def discover(root: Path, names: Sequence[str] = ()) -> list[Pair]:
    """The named pairs, or all of them by name. Settings under a twin's name are added to that twin."""
    root = root.absolute()
    twins, listed = _twins(root), read_settings(root)
    known = sorted(twins.keys() | listed.keys())
    for name in names:
        if name not in known:
            advice = suggestion(name, known) or f" The pairs are: {', '.join(known) or 'none'}."
            raise CannotCheck(f"There is no pair named {name!r}.{advice}")
    return [Pair(name, root, **twins.get(name, {}) | listed.get(name, {})) for name in dict.fromkeys(names or known)]


def bundled_root() -> Path:
    """Where the bundled twins are: inside an installed package, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "bundled" if (package / "bundled" / "models_keras").is_dir() else package.parent


def _twins(root: Path) -> dict[str, dict[str, Any]]:
    twins: dict[str, dict[str, Any]] = {}
    for side in SIDES:
        for file in (root / f"models_{side}").glob("[!_.]*.py"):
            twins.setdefault(file.stem, {"twin": True})[side] = f"models_{side}/{file.name}:build"
    return twins
