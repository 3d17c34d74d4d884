"""Write a file completely or not at all."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from parity.errors import CannotCheck


def why_not_replaceable(path: Path) -> str | None:
    """The reason to leave what is at `path` alone, if there is one."""
    if not path.exists():
        return None
    if not path.is_file():
        return "it is a folder or a device, not a file"
    # A rename ignores the file's own permissions, and `os.access` allows the superuser anything.
    if not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        return "it is write-protected"
    return None


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a temporary sibling of `path` to write to, which replaces `path` only if the block succeeds.

    The temporary name ends in the given one, because writers pick a format by suffixes such as `.weights.h5`.
    A failure of the file system is raised as `CannotCheck`.
    """
    target = Path(os.path.realpath(path))  # write through a symbolic link, as open() does
    try:
        if reason := why_not_replaceable(target):
            raise CannotCheck(f"cannot write {path}: {reason}")
        temporary = target.with_name(f".{os.urandom(4).hex()}.{Path(path).name}")
        temporary.touch(exist_ok=False)
        try:
            mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
            temporary.chmod(mode | stat.S_IWUSR)  # a private file's new contents are private from the start
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.chmod(mode)  # some writers put a file of their own in its place
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise CannotCheck(f"cannot write {path}: {error.strerror or error}") from error
