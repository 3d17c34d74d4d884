"""Import the frameworks, and tell one that is missing from one that is installed but broken."""

import traceback
from importlib import import_module

from parity.errors import CannotCheck, summary

TITLES = {"tensorflow": "TensorFlow", "keras": "Keras", "tf_keras": "tf_keras", "torch": "PyTorch"}
_WITHOUT_KERAS = (
    "Install it to run a Keras model, or check against a recording that `parity record` made where it is installed."
)

# A failed import leaves half of a package loaded, so a second attempt fails for another, misleading reason.
_first_failures: dict[str, str] = {}


def require(*names: str) -> None:
    """Import these frameworks, or raise `CannotCheck` with the reason."""
    for name in names:
        if name in _first_failures:
            raise CannotCheck(_first_failures[name])
        try:
            import_module(name)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                advice = "Install it with `pip install torch`." if name == "torch" else _WITHOUT_KERAS
                raise CannotCheck(f"{TITLES[name]} is not installed. {advice}") from error
            _first_failures[name] = import_failure(error) or _failure(name, error)
            raise CannotCheck(_first_failures[name]) from error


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
        f'`python -c "import {name}"` shows the whole error.'
    )


def _chain(error: BaseException) -> list[BaseException]:
    """The error, and then each that led to it."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return chain
