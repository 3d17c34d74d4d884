"""Tell whether a file or a folder has changed since it was stamped."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from pathlib import Path
from typing import NamedTuple

_COARSEST_CLOCK = 2  # seconds: on some file systems, two saves this close together get the same time
_MOST_HASHED_BYTES = 2**24
_FOLDER = "folder"
_SCRATCH_STARTS = (".", "#", "__pycache__", "events.out.tfevents", "nohup.out")
_SCRATCH_ENDS = ("~", ".swp", ".swx", ".tmp", ".bak", ".orig", ".log", "___jb_tmp___", "___jb_old___")


class Stamp(NamedTuple):
    status: str  # empty if nothing is there
    digest: str = ""  # of a folder's names, or of a file so new that it could change again and keep its status


def stamp(path: str, *, lists_folder: bool = True) -> Stamp:
    """Without `lists_folder`, a folder has changed only if it is gone or is another folder."""
    status, is_new = _status(path)
    needs_digest = lists_folder if status.startswith(_FOLDER) else is_new
    return Stamp(status, _digest(path) if needs_digest else "")


def has_changed(path: str, then: Stamp) -> bool:
    return _status(path)[0] != then.status or bool(then.digest and _digest(path) != then.digest)


def is_scratch(name: str) -> bool:
    """Whether this is the name of a hidden file, a log, or an editor's own file."""
    return name.startswith(_SCRATCH_STARTS) or name.endswith(_SCRATCH_ENDS)


def _status(path: str) -> tuple[str, bool]:
    """The status, and whether the file is too new to be known by that alone."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return "", False
    if stat.S_ISDIR(found.st_mode):  # its time moves whenever an editor saves by renaming
        return f"{_FOLDER} {found.st_ino}", False
    if not stat.S_ISREG(found.st_mode):
        return "special", False
    is_new = time.time() - found.st_ctime < _COARSEST_CLOCK and found.st_size <= _MOST_HASHED_BYTES
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}", is_new


def _digest(path: str) -> str:
    try:
        if os.path.isdir(path):
            content = os.fsencode("/".join(sorted(name for name in os.listdir(path) if not is_scratch(name))))
        else:
            content = Path(path).read_bytes()
    except OSError:
        return ""
    return hashlib.sha256(content).hexdigest()
