"""Run `python -m MODULE` in a process of its own, forked from one that has already imported PyTorch and pytest."""

import gc
import multiprocessing
import os
import resource
import runpy
import sys
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import TemporaryDirectory

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["pytest", "torch"])  # not parity, which notes the current folder as it is imported


def run_module(folder, module, *arguments, largest_file=None):
    """It gets this process's environment. `largest_file` limits the bytes in each file that it writes."""
    command = [module, *map(str, arguments)]
    with TemporaryDirectory() as scratch:
        outputs = [Path(scratch, name) for name in ("stdout", "stderr")]
        process = _SERVER.Process(target=_main, args=(folder, command, dict(os.environ), outputs, largest_file))
        process.start()
        try:
            process.join(120)
        finally:
            process.kill()
            process.join()
        return CompletedProcess(command, process.exitcode, *(output.read_text() for output in outputs))


def _main(folder, command, environment, outputs, largest_file):
    gc.freeze()  # or each collection would walk all of PyTorch
    for descriptor, output in enumerate(outputs, 1):
        with output.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
        sys.dont_write_bytecode = True  # Python would keep a cut-off cache file
    sys.argv[:] = command
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)
