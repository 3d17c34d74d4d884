"""Run the mutation study, and print the tables of docs/accuracy.md.

python -m tests.mutation.study --seed 1 --count 2000
"""

import argparse
import dataclasses
import json
import random
import tempfile
import time
from pathlib import Path

from tests.mutation import tables
from tests.mutation.trial import Port, Result


def ports(folder, names=()):
    """A folder that is already filled is used as it is."""
    from tests.mutation.models import MODELS
    from tests.mutation.porting import prepare

    for name in names or MODELS:
        if not (folder / name / "data.npz").exists():
            prepare(name, folder / name)
        yield Port(folder / name)


def sample(ports, seed, count):
    """Mutants that run, each with its port, in a random order; and how many that raise were passed over."""
    every = [(port, mutant) for port in ports for mutant in port.mutants]
    random.Random(seed).shuffle(every)
    chosen, raising = [], 0
    for port, mutant in every:
        if len(chosen) == count:
            break
        if port.oracle.runs(mutant.text):
            chosen.append((port, mutant))
        else:
            raising += 1
    return chosen, raising


def read(log):
    return [Result(**json.loads(line)) for line in log.read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description="Check and mend mechanical mutants of the ports that parity writes.")
    parser.add_argument("models", nargs="*", help="by default, all of them")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=2000, help="how many mutants that run")
    parser.add_argument("--folder", type=Path, help="keep the ports here, and each result as a line of SEED.jsonl")
    options, start = parser.parse_args(), time.process_time()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).absolute()
        chosen, raising = sample(list(ports(folder, options.models)), options.seed, options.count)
        log = folder / f"{options.seed}.jsonl"
        with log.open("w") as lines:
            for port, mutant in chosen:
                print(json.dumps(dataclasses.asdict(port.judged(mutant))), file=lines, flush=True)
        print(tables.written(read(log)))
    print(f"\n{raising} more mutants raised on the given batch. It took {time.process_time() - start:.0f} CPU seconds.")


if __name__ == "__main__":
    main()
