"""The command's process: its exit status, its signals, and who may write to standard output."""

import atexit
import os
import signal
import sys
import warnings
from contextlib import suppress
from typing import NoReturn, TextIO

from parity.command.arguments import parser
from parity.errors import CannotCheck

COULD_NOT_CHECK = 2


class Terminated(KeyboardInterrupt):
    """SIGTERM, which gets the same clean-up as Ctrl-C."""


def main() -> NoReturn:
    arguments = parser().parse_args()  # --help and a wrong flag end here, before anything else is imported
    status = COULD_NOT_CHECK  # Python's own status for a crash is 1, which would read as a mismatch
    try:
        _prepare_process()
        from parity.blame import ending
        from parity.command.actions import perform

        with ending("parity"), _take_stdout() as out:
            status = perform(arguments, out)
    except KeyboardInterrupt as interruption:
        status = 128 + (signal.SIGTERM if isinstance(interruption, Terminated) else signal.SIGINT)
        print("parity: interrupted", file=sys.stderr)
    except BaseException as error:
        status = COULD_NOT_CHECK
        if not isinstance(error.__cause__, BrokenPipeError):  # the reader has gone, as `head` does
            print(f"parity: {error if isinstance(error, CannotCheck) else repr(error)}", file=sys.stderr)
    finally:
        _exit(status)


def _prepare_process() -> None:
    # Read when NumPy and PyTorch load. Idle threads that spin would take the cores that the worker needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if not os.isatty(0):  # a model that asks for input would wait for ever in CI
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
    signal.signal(signal.SIGTERM, _terminate)
    warnings.formatwarning = lambda message, *place, **source: f"warning: {message}\n"


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def _take_stdout() -> TextIO:
    """Keep standard output for the report. Whatever a model prints, from Python or from C, goes to standard error."""
    out = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")  # noqa: SIM115
    os.dup2(2, 1)
    return out


def _exit(status: int) -> NoReturn:
    """Run the exit handlers, but skip tearing PyTorch down object by object, which takes as long as a check."""
    try:
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(status)
