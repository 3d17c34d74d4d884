"""Start the worker in this process's interpreter, or in the one that a pair names with `keras_python`.

Another interpreter is lent this package's source and nothing else, and is left exactly as it was.
"""

from __future__ import annotations

import os
import re
import site
import sys
import sysconfig
from pathlib import Path
from typing import IO

from parity.errors import CannotCheck, shown
from parity.project.pair import Pair
from parity.project.specs import path_of

OLDEST_PYTHON = (3, 8)
_PACKAGE = Path(__file__).parents[1]

# Any version of Python can run this. The greeting ends whatever a wrapper script or `sitecustomize` has printed.
_GREET = f"""
import sys
sys.stdout.write("\\nparity worker on Python %d.%d\\n" % sys.version_info[:2])
sys.stdout.flush()
if sys.version_info < {OLDEST_PYTHON}:
    sys.exit()
"""
_GREETING = re.compile(rb"parity worker on Python (\d+)\.(\d+)\s*")
_IN_SAME_INTERPRETER = """
sys.path[:] = sys.argv[1:]
from parity.project.serve import main
main(is_same_interpreter=True)
"""
# The package is loaded by its file, since the folder that holds it is our site-packages.
_IN_OTHER_INTERPRETER = """
sys.path[:] = filter(None, sys.path)
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("parity", sys.argv[1])
sys.modules["parity"] = module_from_spec(spec)
spec.loader.exec_module(sys.modules["parity"])
from parity.project.serve import main
main(is_same_interpreter=False)
"""


def interpreter_of(pair: Pair) -> Path | None:
    """None stands for this process's. A link is not followed: that would lead out of a virtual environment."""
    if pair.keras_python is None:
        return None
    path = path_of(pair.keras_python, pair.root).absolute()
    inside = (path / name for name in ("bin/python", "Scripts/python.exe", "python.exe"))
    return next(filter(os.path.lexists, inside), path)


def require_interpreter(pair: Pair) -> None:
    path = interpreter_of(pair)
    if path is not None and not (os.path.isfile(path) and os.access(path, os.X_OK)):
        fault = "is a broken link" if os.path.islink(path) else "does not exist"
        raise CannotCheck(
            f"{shown(path)} {'is not a program' if os.path.exists(path) else fault}. "
            "--keras-python takes the path of an interpreter that has TensorFlow, such as old-env/bin/python."
        )


def command(python: Path | None) -> list[str]:
    if python is None:
        return [sys.executable, "-c", _GREET + _IN_SAME_INTERPRETER, *sys.path]
    return [str(python), "-c", _GREET + _IN_OTHER_INTERPRETER, str(_PACKAGE / "__init__.py")]


def variables(python: Path | None) -> dict[str, str]:
    """The environment variables. Another interpreter keeps the user's PYTHONPATH, but none of our libraries."""
    if python is None:
        return dict(os.environ)
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    own_libraries = {Path(folder).resolve() for folder in libraries}
    entries = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    outside = (entry for entry in entries if own_libraries.isdisjoint([entry, *entry.parents]))
    kept = [str(entry) for entry in outside if entry != _PACKAGE.parent]
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
    return {**inherited, "PYTHONPATH": os.pathsep.join(kept), "PYTHONDONTWRITEBYTECODE": "1"}


def greeting(output: IO[bytes]) -> tuple[int, int] | None:
    """Read as far as the greeting, and return its version of Python. None if the output ends without one."""
    found = next(filter(None, map(_GREETING.fullmatch, output)), None)
    return (int(found[1]), int(found[2])) if found else None
