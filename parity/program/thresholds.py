"""The constants at which a program changes its behaviour: caps, floors, comparisons and tiny offsets.

The usual probes reach values from a thousandth to a dozen everywhere. A constant outside that range calls for a probe
of its own. The names here are those of both frameworks.

>>> probe_sizes([6.0, 255.0, 300.0, 1e-7, 1e-9, -1e9], with_log=False)
[1e-07, 2400.0]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from parity.program.calls import Call, Program
from parity.program.graph import TracedValue
from parity.program.nodes import Node, Ref, Value, leaves

COMPARISONS = frozenset("greater greater_equal less less_equal equal not_equal gt ge lt le eq ne bucketize".split())
LIMITS = frozenset(
    """clip clamp clamp_min clamp_max maximum minimum fmax fmin hardtanh threshold hardshrink softshrink hard_shrink
    soft_shrink clip_by_norm renorm""".split()
)
_SETTINGS = ("max_value", "threshold", "bin_boundaries")  # of stock Keras layers
_LEAST_REACHED, _MOST_REACHED = 1e-3, 12.0  # by the usual probes
# Real data meets no constant beyond these. It only guards against zero or infinity, or marks a masked score.
_LEAST_MET, _MOST_MET = 0.99e-7, 1e6  # the first is just below Keras's epsilon, which may have been rounded
_LEAST_IN_LOG = 1e-10  # a logarithm shows much smaller ones
_LONGEST = 2048  # a probe is never stretched to pass a larger bound
_BOUNDING = COMPARISONS | LIMITS | {"mod", "remainder", "fmod", "min", "max"}  # what a size may be held against
_BEYOND = 8  # how far past a large constant a probe aims
MOST_VALUES = 64  # a larger array is a table


def thresholds(node: Node, constant: Callable[[int], np.ndarray | None]) -> list[float]:
    """The constants that one node holds its data against. `constant` gives a value's numbers, if it has fixed ones."""
    if isinstance(node, Call):
        return list(map(float, leaves([node.config.get(name) for name in _SETTINGS], (int, float))))
    kind = _plain_kind(node)
    is_offset = kind in ("add", "iadd", "radd")
    if not (is_offset or kind in LIMITS or kind in COMPARISONS or kind in ("max", "min")):
        return []
    arguments = (node.args, node.kwargs)
    numbers = [] if kind in ("max", "min") else [n for n in leaves(arguments, (int, float)) if not isinstance(n, bool)]
    for array in (constant(ref.value) for ref in leaves(arguments, Ref)):
        if array is not None and array.size <= MOST_VALUES and array.dtype.kind in "iuf":
            numbers += array.ravel().tolist()
    return [float(n) for n in numbers if not is_offset or 0 < abs(n) < _LEAST_REACHED]


class KerasThresholds:
    """Gives the thresholds of some of a Keras program's nodes."""

    def __init__(self, program: Program) -> None:
        self._fixed = dict(program.constants)  # and the values that are only a constant in another type
        for node in (node for node in program.all_nodes() if node.kind in ("cast", "array", "copy") and node.args):
            source = self._fixed.get(node.args[0].value) if isinstance(node.args[0], Ref) else node.args[0]
            if isinstance(source, (int, float, np.ndarray)):
                self._fixed[node.outputs[0]] = np.asarray(source)

    def whole_number(self, argument: object) -> int | None:
        """The integer that an argument is, however it was passed."""
        found = self._fixed.get(argument.value) if isinstance(argument, Ref) else argument
        is_whole = isinstance(found, (int, float, np.ndarray)) and np.size(found) == 1 and np.all(np.mod(found, 1) == 0)
        return int(np.asarray(found).item()) if is_whole else None

    def __call__(self, nodes: Iterable[Node]) -> list[float]:
        return [number for node in nodes for number in thresholds(node, self._fixed.get)]


def is_cap(node: Node, threshold: float) -> bool:
    """Whether a node cuts large values off at this threshold, and does not only guard against small ones."""
    return _plain_kind(node) in LIMITS and abs(threshold) > _MOST_REACHED


def _plain_kind(node: Node) -> str:
    """Without its namespace, and without the underscore of an operation in place."""
    return node.kind.rpartition(".")[2].strip("_")


def branches_on_values(nodes: Iterable[Node]) -> bool:
    """Whether Python has asked if one of a Keras program's tensors is true."""
    return any(node.kind == "assume" and node.kwargs["by"] == "value" and type(node.args[1]) is bool for node in nodes)


def has_log(nodes: Iterable[Node]) -> bool:
    return any(node.kind in ("log", "log2", "log10", "log_") for node in nodes)


def is_out_of_reach(threshold: float, with_log: bool) -> bool:
    """Whether real data could cross a threshold that the usual probes may not."""
    is_met = (_LEAST_IN_LOG if with_log else _LEAST_MET) <= abs(threshold) <= _MOST_MET
    return is_met and not _LEAST_REACHED <= abs(threshold) <= _MOST_REACHED


def longest_bound(nodes: Iterable[Node], values: Sequence[Value]) -> int:
    """The largest length at which a program may start to do something else, or 0.

    That is the end of a slice that cuts nothing off yet, or a number that sizes or positions are held against.
    """
    found = [0]
    for node in (node for node in nodes if node.inputs and node.outputs and not isinstance(node, Call)):
        given, kind = values[node.inputs[0]], node.kind.strip("_")
        if kind in ("getitem", "get_item") and given.shape == values[node.outputs[0]].shape:
            bounds = (bound for part in leaves(node.args[1:], slice) for bound in (part.start, part.stop))
            found += [abs(bound) for bound in bounds if isinstance(bound, int) and abs(bound) not in given.shape]
        elif kind in _BOUNDING and _is_size(given):
            found += leaves((node.args, node.kwargs), int)
    return max(bound for bound in found if bound <= _LONGEST)


def _is_size(value: Value) -> bool:
    """Whether a value may be a size or positions. Keras's values do not say if they vary, so only its scalars count."""
    return not value.floating and not (value.varies if isinstance(value, TracedValue) else value.shape)


def is_crossed(threshold: float, values: np.ndarray) -> bool:
    """Whether some values lie on that side of a threshold which is hard to reach."""
    if abs(threshold) < _LEAST_REACHED:
        return bool((np.abs(values) <= _BEYOND * abs(threshold)).any())
    return bool((values / threshold > 1).any())


def probe_sizes(found: Iterable[float], with_log: bool) -> list[float]:
    """The sizes of the probes that these thresholds call for. Those within a factor of a hundred share one."""
    sizes: dict[int, float] = {}
    for size in sorted((abs(n) for n in found if is_out_of_reach(n, with_log)), key=lambda n: abs(math.log(n))):
        sizes[math.floor(math.log10(size) / 2)] = float(f"{size * _BEYOND if size > 1 else size:.3g}")
    return sorted(sizes.values())
