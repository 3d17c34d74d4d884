"""Apply a finding's edit as another program would, from the documented fields alone."""

import io
from pathlib import Path


def apply(edit, encoding="utf-8"):
    path, span = Path(edit.file), edit.span
    lines = io.StringIO(path.read_bytes().decode(encoding), newline="").readlines()
    before = "".join(lines[: span.line - 1]) + lines[span.line - 1][: span.column]
    after = lines[span.end_line - 1][span.end_column :] + "".join(lines[span.end_line :])
    path.write_bytes((before + edit.text + after).encode(encoding))
