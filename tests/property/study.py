"""Score `parity` and `allclose` on many random twins, and print the tables of docs/accuracy.md.

python -m tests.property.study --seeds 1000 --layer-seeds 300
python -m tests.property.study --show dense 27
"""

import argparse
import math
import os
import sys
import time
from itertools import groupby

from prettytable import PrettyTable, TableStyle
from rich.console import Console
from rich.progress import track

# Read when NumPy and the frameworks are imported. Threads only slow models this small.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1000, help="how many dense twins")
    parser.add_argument("--layer-seeds", type=int, default=300, help="how many twins with other layers")
    parser.add_argument("--varied-seeds", type=int, default=300, help="how many with a fault that the batch hides")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--show", nargs=2, metavar=("FAMILY", "SEED"), help="print one twin and its two reports")
    options = parser.parse_args()
    os.environ.update(_ENVIRONMENT)
    from . import trial

    if options.show:
        return show(trial.run(options.show[0], int(options.show[1])))
    counts = {"dense": options.seeds, "layers": options.layer_seeds, "varied": options.varied_seeds}
    jobs = [(family, options.first + index) for family, count in counts.items() for index in range(count)]
    started = time.process_time()
    trials = [trial.run(*job) for job in track(jobs, "Checking", console=Console(stderr=True), transient=True)]
    families = {family: list(group) for family, group in groupby(trials, lambda trial: trial.family)}
    failures = [failure for trial in trials for failure in trial.failures()]
    seconds = f"{time.process_time() - started:.0f} s of processor time"
    print(scores(families), by_fault(trials), multiples(families), seconds, "\n".join(failures), sep="\n\n")
    return bool(failures)


def show(trial):
    print(trial.layers, "The right port:", trial.right.text, sep="\n\n")
    print(f"\nThe port with a planted fault ({trial.kind}):", trial.wrong.text, *trial.failures(), sep="\n\n")
    return any(trial.failures())


def scores(families):
    questions = {
        "Right ports": lambda t: True,
        "False alarms: `parity`": lambda t: t.right.verdict == "mismatch",
        "False alarms: `allclose` at 1e-5": lambda t: not t.right.close[0],
        "False alarms: `allclose` at 1e-3": lambda t: not t.right.close[1],
        "No verdict from `parity`": lambda t: t.right.verdict in ("error", "crash"),
        "Wrong ports": lambda t: True,
        "Missed: `parity`": lambda t: t.wrong.verdict == "match",
        "Missed: `allclose` at 1e-5": lambda t: t.wrong.close[0],
        "Missed: `allclose` at 1e-3": lambda t: t.wrong.close[1],
        "No verdict from `parity` on these": lambda t: t.wrong.verdict in ("error", "crash"),
        "First finding at the planted layer": lambda t: t.located,
        "... and with the planted rule": lambda t: t.named,
        "... and no other finding": lambda t: t.alone,
    }
    rows = [[text, *(sum(map(ask, trials)) for trials in families.values())] for text, ask in questions.items()]
    rows.append(["Most Dense layers in a row", *(max(t.depth for t in trials) for trials in families.values())])
    rows.append(["Widest layer", *(max(t.width for t in trials) for trials in families.values())])
    return _table(["Family", *families], rows)


def by_fault(trials):
    def counts(t):
        return [1, t.caught, t.named, *(not close for close in t.wrong.close)]

    groups = groupby(sorted(trials, key=lambda t: (t.rule, t.kind)), lambda t: (t.kind, t.rule))
    rows = [[kind, f"`{rule}`", *map(sum, zip(*map(counts, group), strict=True))] for (kind, rule), group in groups]
    return _table(["Fault", "Rule", "Planted", "Caught", "Layer and rule", "`allclose` 1e-5", "`allclose` 1e-3"], rows)


def multiples(families):
    rows = []
    for family, trials in families.items():
        values = sorted(t.right.multiple for t in trials if t.right.multiple is not None)
        rows.append([family, *(f"{values[math.ceil(share * len(values)) - 1]:.2f}" for share in (0.5, 0.9, 0.99, 1))])
    return _table(["Multiple of the floor, right ports", "Median", "90%", "99%", "Largest"], rows)


def _table(header, rows):
    table = PrettyTable(header)
    table.add_rows(rows)
    table.set_style(TableStyle.MARKDOWN)
    table.align = "l"
    return str(table)


if __name__ == "__main__":
    sys.exit(main())
