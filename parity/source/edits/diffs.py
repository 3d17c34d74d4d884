"""Edits as data for a report, and as diffs."""

import difflib
import io
import os
from collections.abc import Iterator

from parity.report.data import SourceEdit, TextSpan
from parity.report.wording import plural, printable, relative
from parity.source.edits.checked import Mended
from parity.source.edits.text import Patch, edited, merged


def as_edit(patch: Patch) -> SourceEdit | None:
    """One span that covers all of a patch. None if the patch changes several files."""
    whole, *others = merged(patch)
    if others:
        return None
    source = whole.source
    after = edited(patch)[source.file].decode(source.encoding)
    lines = ([line.rstrip("\r\n") for line in io.StringIO(text, newline="")] for text in (source.text, after))
    diff = list(difflib.unified_diff(next(lines), next(lines), n=0, lineterm=""))[2:]
    span = TextSpan(*source.position(whole.start), *source.position(whole.end))
    return SourceEdit(source.file, span, whole.text, "\n".join(diff))


def unified(file: str, before: bytes, after: bytes) -> Iterator[bytes]:
    """A diff that `git apply` and `patch -p1` take, with the file's own bytes."""
    name = os.fsencode(relative(file)).lstrip(b"/") + b"\t" * (" " in relative(file))
    lines = (io.BytesIO(data).readlines() for data in (before, after))
    for line in difflib.diff_bytes(difflib.unified_diff, next(lines), next(lines), b"a/" + name, b"b/" + name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def summary(mended: Mended, *, is_saved: bool) -> str:
    """What the edits do, in a line. It is empty if there was no finding."""
    left = sum(len(report.findings) for report in mended.after)
    if not mended.files:
        return "No edit was found that mends a finding without causing another." if left else ""
    files = printable(", ".join(map(relative, mended.files)))
    done, rest = ("Mended", "left") if is_saved else ("--fix would mend", "would be left")
    return f"{done} {plural(mended.count, 'finding')} in {files}; {left or 'none'} {rest}."
