"""List a project's pairs: its twins, and those under `[tool.parity]`. No model is imported."""

import os
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

from parity.errors import CannotCheck, shown
from parity.project.pair import KERAS_SETTINGS, Pair
from parity.project.projects import SETTINGS_FILE, projects_above, projects_below
from parity.project.settings import read_settings
from parity.project.specs import suggestion

SIDES = ("keras", "torch")


def discover(start: Path, names: Sequence[str] = ()) -> list[Pair]:
    """The named pairs, or all, of the project that `start` is in and of the projects inside that one."""
    top = _project(start.absolute())
    pairs = pairs_in(top) if top else []
    if top and not (names and set(names) <= {pair.name for pair in pairs}):
        pairs = [pair for root in projects_below(top) for pair in pairs_in(root, top)]
    if not pairs:
        raise CannotCheck(
            f"There are no twins and no [tool.parity] pairs in {start} or above it. Run this in your project, "
            "or give --keras and --torch. `parity check --bundled` checks the twins that ship with the package."
        )
    return _named(pairs, names)


def bundled(names: Sequence[str] = ()) -> list[Pair]:
    """The twins that ship with the package: inside it when it is installed, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    if not (pairs := pairs_in(package / "bundled") or pairs_in(package.parent)):
        raise CannotCheck("There is nothing to check: this installation has no bundled twins.")
    return _named(pairs, names)


def pairs_in(root: Path, top: Path | None = None) -> list[Pair]:
    """One folder's pairs in order. Settings under a twin's name are added to that twin.

    Where `root` lies below `top`, each name starts with the way there, as in "vision/mlp".
    """
    twins, listed = _twins(root), read_settings(root)
    prefix = f"{root.relative_to(top).as_posix()}/" if top and top in root.parents else ""
    pairs = [Pair(prefix + name, root, **twins.get(name, {}) | listed.get(name, {})) for name in sorted(twins | listed)]
    _require_own_recordings(pairs)
    return pairs


def _require_own_recordings(pairs: list[Pair]) -> None:
    """Two ports may share a recording. Two Keras models would each overwrite the other's."""
    keras_side = attrgetter(*KERAS_SETTINGS, "seed")
    writers: dict[str, Pair] = {}
    for pair in pairs:
        if pair.recording and pair.keras:
            first = writers.setdefault(os.path.realpath(pair.recording), pair)
            if keras_side(first) != keras_side(pair):
                raise CannotCheck(
                    f"The pairs {first.name!r} and {pair.name!r} differ on the Keras side, and both name the "
                    f"recording {shown(pair.recording)}. Give each its own."
                )


def _project(start: Path) -> Path | None:
    """The nearest folder with pairs, or else `start` if it is the top of a repository or package.

    Any other folder is not searched downwards: in a home folder that would run strangers' code.
    """
    is_top = any((start / mark).exists() for mark in (".git", SETTINGS_FILE))
    return next(filter(pairs_in, projects_above(start)), start if is_top else None)


def _named(pairs: list[Pair], names: Sequence[str]) -> list[Pair]:
    known = {pair.name: pair for pair in pairs}
    for name in names:
        if name not in known:
            advice = suggestion(name, known) or f" The pairs are: {', '.join(known)}."
            raise CannotCheck(f"There is no pair named {name!r}.{advice}")
    return [known[name] for name in dict.fromkeys(names)] or pairs


def _twins(root: Path) -> dict[str, dict[str, Any]]:
    twins: dict[str, dict[str, Any]] = {}
    for side in SIDES:
        for file in (root / f"models_{side}").glob("[!_.]*.py"):
            twins.setdefault(file.stem, {"twin": True})[side] = f"models_{side}/{file.name}:build"
    return twins
