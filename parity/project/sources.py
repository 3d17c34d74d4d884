"""Tell whether a recording was made from the files that its pair names today. None of them is imported."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from parity.blame import is_users
from parity.errors import CannotCheck, shown
from parity.file_kinds import CHECKPOINT_SUFFIX, MODEL_LIMIT, Kind, files_behind, kind_of
from parity.project.pair import KERAS_SETTINGS, Pair
from parity.project.readiness import recording_commands
from parity.project.specs import Member, file_of, resolve
from parity.recording.contents import Source

_OPENED = "opened "  # before the path of a file that no setting names


def sources_of(pair: Pair, opened: Iterable[str] = ()) -> dict[str, Source]:
    """What the Keras side's settings name and their code `opened`, in a form that is the same in every checkout."""
    specs = {setting: getattr(pair, setting) for setting in KERAS_SETTINGS}
    named = {setting: _source(spec, pair.root) for setting, spec in specs.items() if spec}
    known = {each.resolve() for file in pair.files() for each in files_behind(file)} | {pair.recording}
    files, root = {Path(file).resolve() for file in opened if is_users(file)} - known, pair.root.resolve()
    paths = sorted(file.relative_to(root).as_posix() for file in files if root in file.parents)
    return named | {_OPENED + path: Source(path, _digest(root / path)) for path in paths}


def require_fresh(pair: Pair, recorded: dict[str, Source]) -> None:
    """Refuse a recording that is out of date. A file that has been deleted has not changed."""
    if not (pair.recording and pair.keras and recorded):
        return
    now = sources_of(pair)
    changes = [change for key in KERAS_SETTINGS if (change := _change(key, recorded.get(key), now.get(key)))]
    opened = ((pair.root / source.name, source) for key, source in recorded.items() if key.startswith(_OPENED))
    changes += [f"{then.name} has changed" for file, then in opened if file.is_file() and _digest(file) != then.sha256]
    if changes:
        raise CannotCheck(
            f"The recording {shown(pair.recording)} is out of date: {'; '.join(changes)}. "
            f"Renew it with {recording_commands(pair)}."
        )


def has_weights_from_code(recorded: dict[str, Source]) -> bool:
    """Whether the recorded model was built by code, and was given no file of weights."""
    return "keras" in recorded and ":" in recorded["keras"].name and "keras_weights" not in recorded


def _change(setting: str, then: Source | None, now: Source | None) -> str | None:
    before, after = (source.name if source else "not set" for source in (then, now))
    if before != after:
        return f"`{setting}` was {before} and is now {after}"
    if then and now and then.sha256 and now.sha256 and then.sha256 != now.sha256:
        return f"the file of `{setting}` ({after}) has changed"
    return None


def _source(spec: str, root: Path) -> Source:
    found, file = resolve(spec, root), file_of(spec, root)
    if isinstance(found, Path):
        name = found.name.removesuffix(CHECKPOINT_SUFFIX)  # once it is deleted, a prefix no longer leads to its index
    else:
        name = f"{found.source.name if isinstance(found, Member) else found.stem}:{found.name}"
    digests = [_digest(each) for each in (files_behind(file) if file else ()) if each.is_file()]
    whole = hashlib.sha256(" ".join(digests).encode()).hexdigest() if len(digests) > 1 else next(iter(digests), None)
    return Source(name, whole)


def _digest(file: Path) -> str:
    """A hash that git's ways of checking a file out do not change."""
    kind = kind_of(file, MODEL_LIMIT)
    if kind is Kind.LFS_POINTER and (pointer := re.search(rb"oid sha256:(\w+)", file.read_bytes())):
        return pointer[1].decode()
    if kind in (Kind.JSON, Kind.TEXT) or file.suffix.lower() == ".py":
        return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
