"""Write the edited files."""

from collections.abc import Mapping
from pathlib import Path

from parity.atomic import atomic_path, why_not_replaceable
from parity.errors import CannotCheck, shown


def save(files: Mapping[str, tuple[bytes, bytes]]) -> None:
    """Each file has what it held and what it should hold. The edits were checked together, so it is all or none."""
    for path, (before, _) in ((Path(file), texts) for file, texts in files.items()):
        if not path.is_file() or path.read_bytes() != before:
            raise CannotCheck(f"{shown(path)} has changed during the check, so nothing was edited. Run it again.")
        if reason := why_not_replaceable(path):
            raise CannotCheck(f"Cannot edit {shown(path)}: {reason}. Nothing was edited; --diff prints the edits.")
    for file, (_, after) in files.items():
        with atomic_path(file) as temporary:
            temporary.write_bytes(after)
