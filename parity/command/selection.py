"""Turn the command line into the pairs that it asks for."""

from argparse import Namespace
from dataclasses import fields, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from parity.errors import CannotCheck
from parity.project.discover import bundled, discover
from parity.project.pair import KERAS_SETTINGS, TORCH_SETTINGS, Pair
from parity.project.specs import file_of, resolve

_FROM_KERAS = ("port", "record")  # the commands that need no PyTorch model
_PATH_SETTINGS = (*KERAS_SETTINGS, *TORCH_SETTINGS, "keras_python")


def select(arguments: Namespace) -> list[Pair]:
    given = {field.name: getattr(arguments, field.name) for field in fields(Pair) if field.name in arguments}
    if "keras" in given or "torch" in given:
        if arguments.names or "bundled" in arguments:
            raise CannotCheck(
                f"Give either {'NAMEs' if arguments.names else '--bundled'} or --keras and --torch, not both."
            )
        if "keras" not in given or ("torch" not in given and arguments.command not in _FROM_KERAS):
            raise CannotCheck(f"--{'torch' if 'keras' in given else 'keras'} is missing. A pair needs both models.")
        return [_with_flags(Pair(_name(given.get("torch") or given["keras"]), Path.cwd()), given)]
    if arguments.command != "check" and len(arguments.names) != 1:
        models = "--keras" if arguments.command in _FROM_KERAS else "--keras and --torch"
        raise CannotCheck(f"`parity {arguments.command}` needs {models}, or the NAME of one pair.")

    pairs = bundled(arguments.names) if "bundled" in arguments else discover(Path.cwd(), arguments.names)
    return [_with_flags(pair, given) for pair in pairs]


def _with_flags(pair: Pair, given: dict[str, Any]) -> Pair:
    """Flags replace a pair's settings, but add to its waivers and its mapping."""
    if pair.recording and given.keys() & set(KERAS_SETTINGS):
        pair = replace(pair, recording=None)  # the recording was made without them, so only the model can answer
    if pair.root != Path.cwd():
        given = given | {key: _absolute_spec(given[key]) for key in _PATH_SETTINGS if key in given}
    added: dict[str, Any] = {key: (*getattr(pair, key), *given.get(key, ())) for key in ("ignore", "mapping")}
    return replace(pair, **given | added)


def _name(spec: str) -> str:
    return resolve(spec, Path.cwd()).stem


def _absolute_spec(spec: str) -> str:
    """A flag's SPEC, written so that it means the same in any folder."""
    here = Path.cwd()
    found, file = resolve(spec, here), file_of(spec, here)
    if isinstance(found, Path):
        return str(found)
    if isinstance(found.source, str) and not PathFinder.find_spec(found.source.partition(".")[0], [str(here)]):
        return spec  # a module of the project's, or an installed one
    return f"{file}:{found.name}" if file else spec
