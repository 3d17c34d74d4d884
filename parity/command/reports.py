"""Where the reports that the flags ask for go, whether they may go there, and writing them."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TextIO

from parity.atomic import atomic_path
from parity.errors import CannotCheck
from parity.project.outputs import require_replaceable_by_report, require_writable
from parity.project.pair import Pair
from parity.project.projects import SETTINGS_FILE
from parity.report.report import Report

_FORMATS = ("json", "junit", "html")
_STATUS = {"match": 0, "mismatch": 1, "error": 2}


def report_files(arguments: Namespace) -> list[Path]:
    return [path for path in _destinations(arguments).values() if isinstance(path, Path)]


def takes_stdout(arguments: Namespace) -> bool:
    """Whether a report in a format for programs goes to standard output."""
    return "-" in _destinations(arguments).values()


def text_stream(arguments: Namespace, out: TextIO) -> TextIO:
    """Where the text for people goes."""
    return sys.stderr if "diff" in arguments or takes_stdout(arguments) else out


def require_outputs(arguments: Namespace, pairs: Sequence[Pair]) -> None:
    """Refuse a report or an `-o` file that cannot be written, or that would replace something else."""
    if list(_destinations(arguments).values()).count("-") > 1:
        raise CannotCheck("Only one report can go to standard output.")
    outputs = report_files(arguments)
    inputs = [path for pair in pairs for path in (*pair.files(), pair.recording, pair.root / SETTINGS_FILE) if path]
    require_writable([*outputs, arguments.output] if "output" in arguments else outputs, inputs)
    for report in outputs:
        require_replaceable_by_report(report)


def publish(reports: Sequence[Report], arguments: Namespace, out: TextIO) -> int:
    """Print and write the reports, and return the exit status."""
    from parity.report import github, text
    from parity.report.wording import printable_lines

    if len(reports) == 1 and reports[0].reason:  # a table of blanks would only hide the cause
        print(f"parity: could not check: {printable_lines(reports[0].reason)}", file=sys.stderr)
    else:
        print(text.render(reports), file=text_stream(arguments, out), flush=True)
    for name, destination in _destinations(arguments).items():
        content = import_module(f"parity.report.{name}").render(reports).encode()
        if destination == "-":
            out.buffer.write(content)
        else:
            with atomic_path(destination) as temporary:
                temporary.write_bytes(content)
    github.publish(reports)
    return max(_STATUS[report.verdict] for report in reports)


def _destinations(arguments: Namespace) -> dict[str, Path | str]:
    return {name: getattr(arguments, name) for name in _FORMATS if name in arguments}
