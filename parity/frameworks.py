"""Import the frameworks, and tell one that is missing from one that is installed but broken."""

from __future__ import annotations

import re
import sys
import traceback
from importlib import import_module
from types import ModuleType

from parity.errors import CannotCheck, shown, summary

TITLES = {"tensorflow": "TensorFlow", "keras": "Keras", "tf_keras": "tf_keras", "torch": "PyTorch"}
_WITHOUT_KERAS = (
    "Give an interpreter that has it with --keras-python, or check against a recording that `parity record` made."
)
_OLDEST_KERAS = (2, 10)  # up to 2.15, TensorFlow and Keras have the same numbers

# A failed import leaves half of a package loaded, so a second attempt fails for another, misleading reason.
_first_failures: dict[str, str] = {}


def require(*names: str) -> None:
    """Import these frameworks, or raise `CannotCheck` with the reason."""
    for name in names:
        if name in _first_failures:
            raise CannotCheck(_first_failures[name])
        try:
            module = import_module(name)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                advice = "Install it with `pip install torch`." if name == "torch" else _WITHOUT_KERAS
                raise CannotCheck(f"{TITLES[name]} is not installed for {shown(sys.executable)}. {advice}") from error
            _first_failures[name] = import_failure(error) or _failure(name, error)
            raise CannotCheck(_first_failures[name]) from error
        if not hasattr(module, "__version__"):  # an uninstall can leave an empty folder, which Python imports
            raise CannotCheck(f"{TITLES[name]} is not installed for {shown(sys.executable)}: only its folder is there.")
        if name != "torch" and version_of(module) < _OLDEST_KERAS:
            raise CannotCheck(
                f"{shown(sys.executable)} has {TITLES[name]} {module.__version__}, and parity needs 2.10 or later. "
                'Save the model there with model.save("model.h5"), and check that file in a newer environment.'
            )


def version_of(module: ModuleType) -> tuple[int, ...]:
    """The first two numbers of a package's version."""
    return tuple(map(int, re.findall(r"\d+", module.__version__)[:2]))


def import_failure(error: BaseException) -> str | None:
    """What to report if this error arose while a framework was being imported, whoever imported it."""
    for each in reversed(_chain(error)):
        frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__) if frame.f_code.co_name == "<module>"]
        for frame in reversed(frames):  # the frameworks import one another, and the innermost is the broken one
            if (name := frame.f_globals.get("__name__")) in TITLES:
                return _first_failures.setdefault(name, _failure(name, each))
    return None


def _failure(name: str, error: BaseException) -> str:
    causes = dict.fromkeys(map(summary, (error, _chain(error)[-1])))
    return (
        f"{TITLES[name]} is installed, but fails to import: {', after '.join(causes)}\n"
        f'`{shown(sys.executable)} -c "import {name}"` shows the whole error.'
    )


def _chain(error: BaseException) -> list[BaseException]:
    """The error, and then each that led to it."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return chain
