"""What each subcommand does. Each writes its result to `out` and returns the exit status."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TextIO

from parity.command.explain import explain
from parity.command.progress import progress
from parity.command.reports import publish, report_files, require_outputs, takes_stdout, text_stream
from parity.command.selection import select
from parity.errors import CannotCheck, shown
from parity.project.outputs import converted_from
from parity.project.pair import Pair
from parity.project.porting import port_request
from parity.project.runner import Runner
from parity.report.report import Report


def perform(arguments: Namespace, out: TextIO) -> int:
    if arguments.command == "explain":
        print(explain(arguments.rule), file=out)
        return 0
    actions = {"check": _check, "port": _port, "convert": _convert, "record": _record}
    return actions[arguments.command](arguments, out)


def _check(arguments: Namespace, out: TextIO) -> int:
    pairs = select(arguments)
    require_outputs(arguments, pairs)
    if "diff" in arguments or "fix" in arguments:
        return _mend(pairs, arguments, out)
    if "watch" in arguments:
        _watch(arguments, out)
    with progress() as show, Runner(show) as runner:
        reports = runner.check_all(pairs)
    return publish(reports, arguments, out)


def _watch(arguments: Namespace, out: TextIO) -> NoReturn:
    if not hasattr(os, "fork"):
        raise CannotCheck("--watch forks a process for each check, which this system cannot do. Run it under WSL.")
    from parity.project.watch.loop import Watcher

    def publish_again(reports: Sequence[Report]) -> None:
        try:
            require_outputs(arguments, watcher.pairs)
            publish(reports, arguments, out)
        except CannotCheck as error:
            print(f"parity: {error}", file=sys.stderr)
        out.flush()

    streams = [Path(f"/dev/fd/{stream.fileno()}") for stream in (out, sys.stderr)]  # either may lead to a file
    with closing(Watcher(lambda: select(arguments), [*report_files(arguments), *streams], progress)) as watcher:
        watcher.run(publish_again)


def _mend(pairs: Sequence[Pair], arguments: Namespace, out: TextIO) -> int:
    if "bundled" in arguments:
        raise CannotCheck("The bundled twins are part of the package, and are never edited.")
    if "diff" in arguments and takes_stdout(arguments):
        raise CannotCheck("The diff goes to standard output, so give the report a file.")
    with progress() as show, Runner(show) as runner:
        mended = runner.mend(pairs)
    from parity.source.edits import diffs, saving

    if "fix" in arguments:
        saving.save(mended.files)
    status = publish(mended.after if "fix" in arguments else mended.before, arguments, out)
    if "diff" in arguments:
        out.buffer.writelines(line for file, texts in mended.files.items() for line in diffs.unified(file, *texts))
        out.flush()
    if summary := diffs.summary(mended, is_saved="fix" in arguments):
        print(f"\n{summary}", file=text_stream(arguments, out))
    return status


def _port(arguments: Namespace, out: TextIO) -> int:
    (pair,) = select(arguments)
    request = port_request(pair, vars(arguments).get("output"), force="force" in arguments)
    require_outputs(arguments, [replace(pair, torch=None, torch_weights=None)])
    with progress() as show, Runner(show) as runner:
        ported = runner.port(pair, request)
    status = publish([ported.report], arguments, out)
    names = ", ".join(map(shown, ported.files))
    print(f"\nWrote {names}. To check again:\n  {ported.command}", file=text_stream(arguments, out))
    return status


def _convert(arguments: Namespace, out: TextIO) -> int:
    (pair,), output = select(arguments), arguments.output
    direction = converted_from(output)
    if getattr(arguments, "weights", direction) != direction:
        raise CannotCheck(f"Writing {output.name} means --weights {direction}, not --weights {arguments.weights}.")
    if direction == "keras" and "torch_weights" in arguments and "weights" not in arguments:
        raise CannotCheck(
            f"{output.name} would get Keras's weights, not those of {arguments.torch_weights}. To convert that "
            "checkpoint, write a .keras or .weights.h5 file. To replace its weights, add --weights keras."
        )
    require_outputs(arguments, [pair])
    with progress() as show, Runner(show) as runner:
        report = runner.convert(pair, output, force="force" in arguments)
    status = publish([report], arguments, out)
    if report.ok:
        print(f"\nWrote {shown(output)}.", file=text_stream(arguments, out))
    else:
        print(f"\n{shown(output)} was not written.", file=sys.stderr)
    return status


def _record(arguments: Namespace, out: TextIO) -> int:
    (pair,) = select(arguments)
    if "output" in arguments:
        output = arguments.output
        if output.suffix != ".parity":
            raise CannotCheck(f"A recording is known by its suffix, so name it {output.stem}.parity.")
    elif output := pair.recording:
        output.parent.mkdir(parents=True, exist_ok=True)
    else:
        raise CannotCheck("Say where to write the recording, with -o FILE.parity.")
    with progress() as show, Runner(show) as runner:
        is_written = runner.record(pair, output)
    named = f"{shown(output)} ({output.stat().st_size / 1e6:,.2f} MB)"
    result = f"Wrote {named}" if is_written else f"{named} is up to date"
    print(f"{result}. It holds the model's weights and the inputs given.", file=out)
    return 0
