"""Turn the command line into the pairs that it asks for."""

import sys
from argparse import Namespace
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from parity.errors import CannotCheck
from parity.pairs.discover import bundled_root, discover
from parity.pairs.pair import Pair
from parity.pairs.specs import Code, resolve

_SPECS = ("inputs", "targets", "keras_weights", "torch_weights", "torch_loss", "torch_optimizer")


def select(arguments: Namespace) -> list[Pair]:
    given = {field.name: getattr(arguments, field.name) for field in fields(Pair) if field.name in arguments}
    if "keras" in given or "torch" in given:
        if arguments.names:
            raise CannotCheck("Give either NAMEs or --keras and --torch, not both.")
        if "keras" not in given or ("torch" not in given and arguments.command != "record"):
            raise CannotCheck(f"--{'torch' if 'keras' in given else 'keras'} is missing. A pair needs both models.")
        return [_with_flags(Pair(_name(given.get("torch") or given["keras"]), Path.cwd()), given)]
    if arguments.command != "check" and len(arguments.names) != 1:
        models = "--keras" if arguments.command == "record" else "--keras and --torch"
        raise CannotCheck(f"`parity {arguments.command}` needs {models}, or the NAME of one pair.")

    root = Path.cwd()
    if not discover(root):
        root = bundled_root()
        if not arguments.names:  # run in the wrong folder, a pass would otherwise look like the project's own
            print("This folder has no twins and no [tool.parity] pairs: checking the bundled twins.", file=sys.stderr)
        given |= {key: _from_here(given[key]) for key in _SPECS if key in given}
    if not (pairs := discover(root, arguments.names)):
        raise CannotCheck("There is nothing to check: this installation has no bundled twins.")
    return [_with_flags(pair, given) for pair in pairs]


def _with_flags(pair: Pair, given: dict[str, Any]) -> Pair:
    """Flags replace a pair's settings, but add to its waivers and its mapping."""
    if pair.recording and given.keys() & {"inputs", "targets", "keras_weights"}:
        pair = replace(pair, recording=None)  # the recording was made without them, so only the model can answer
    added: dict[str, Any] = {key: (*getattr(pair, key), *given.get(key, ())) for key in ("ignore", "mapping")}
    return replace(pair, **given | added)


def _name(spec: str) -> str:
    found = resolve(spec, Path.cwd())
    source = found.source if isinstance(found, Code) else found
    return source.stem if isinstance(source, Path) else source.rpartition(".")[2]


def _from_here(spec: str) -> str:
    found = resolve(spec, Path.cwd())
    return f"{found.source}:{found.name}" if isinstance(found, Code) else str(found)
