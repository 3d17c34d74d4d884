"""Normalisation with another epsilon, variance or grouping."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity.recording.data import Array, Step
from parity.rules.fault import Cause, Fault
from parity.torch_side.graph import Op, Ref, substitute
from parity.torch_side.stock import NORMS

_COMMON_EPSILONS = (0.0, 1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-3)


def stock(fault: Fault) -> Iterator[Cause]:
    for (index, step), (position, op) in zip(fault.steps("Normalization"), fault.ops(*NORMS), strict=False):
        if "epsilon" not in step.settings or "eps" not in op.kwargs:
            continue
        ours, theirs, changes, causes = step.settings["epsilon"], op.kwargs["eps"], {}, []
        if not math.isclose(ours, theirs, rel_tol=1e-6):
            changes["eps"] = ours
            causes.append(_epsilon(fault, index, op, ours, theirs))
        groups = step.settings.get("groups")
        groups = fault.tensors[step.inputs[0]].shape[-1] if groups == -1 else groups
        if groups and op.kwargs.get("num_groups", groups) != groups:
            changes["num_groups"] = groups
            message = f"Keras normalises in {groups} groups, and PyTorch in {op.kwargs['num_groups']}"
            values = {"keras_value": groups, "torch_value": op.kwargs["num_groups"]}
            causes.append(fault.cause("norm-groups", message, f"pass num_groups={groups}", step=index, op=op, **values))
        if op.name == "batch_norm" and op.kwargs["training"] != (
            fault.graph.loss is not None and step.settings.get("trainable")
        ):
            changes["training"] = not op.kwargs["training"]
            causes.append(_mode(fault, index, op))
        verified = bool(changes) and fault.mended({position: op.with_arguments(**changes)})
        yield from (replace(cause, verified=verified) for cause in causes)
        if not verified and _kind_of(step, fault) != (found := _kind_in_torch(op, fault)):
            message = f"Keras takes its statistics {_kind_of(step, fault)}, and PyTorch's {op.name} takes them {found}"
            fix = "use the same kind of norm, and move the normalised axis to where PyTorch expects it"
            yield fault.cause("norm-axis", message, fix, step=index, op=op, keras_value=step.kind, torch_value=op.name)


def against_custom(fault: Fault) -> Iterator[Cause]:
    """A stock PyTorch norm where Keras has custom code, whose epsilon is not on record."""
    for (position, op), epsilon in itertools.product(fault.ops(*NORMS), _COMMON_EPSILONS):
        if (
            "eps" in op.kwargs
            and not any(fault.steps("Normalization"))
            and fault.mended({position: op.with_arguments(eps=epsilon)})
        ):
            yield replace(_epsilon(fault, fault.step, op, epsilon, op.kwargs["eps"]), verified=True)
            return


def _kind_of(step: Step, fault: Fault) -> str:
    if step.kind in ("BatchNormalization", "GroupNormalization"):
        return "per channel" if step.kind == "BatchNormalization" else "per group"
    shape = fault.tensors[step.inputs[0]].shape
    return f"over {math.prod(shape[axis] for axis in _axes(step))} values"


def _kind_in_torch(op: Op, fault: Fault) -> str:
    if "normalized_shape" in op.kwargs:
        return f"over {math.prod(np.atleast_1d(op.kwargs['normalized_shape']))} values"
    return "per channel" if op.name == "batch_norm" else "per group"


def _epsilon(fault: Fault, step: int | None, op: Op | None, ours: float, theirs: float) -> Cause:
    message = f"Keras has epsilon={ours:g}, and PyTorch has eps={theirs:g}"
    return fault.cause(
        "norm-epsilon",
        message,
        f"use eps={ours:g}",
        step=step,
        op=op,
        keras_value=f"{ours:g}",
        torch_value=f"{theirs:g}",
    )


def _mode(fault: Fault, step: int, op: Op) -> Cause:
    batch, moving = "the batch's statistics", "the moving statistics"
    ours, theirs = (moving, batch) if op.kwargs["training"] else (batch, moving)
    fix = "pass training=self.training"
    if fault.graph.loss is not None and op.kwargs["training"]:
        fix = "a frozen Keras batch norm stays in inference mode: override train() to keep this module in eval()"
    message = f"Keras's batch norm uses {ours} here, and PyTorch's uses {theirs}"
    return fault.cause("norm-mode", message, fix, step=step, op=op, keras_value=ours, torch_value=theirs)


def _axes(step: Step) -> tuple[int, ...]:
    return tuple(np.atleast_1d(step.settings.get("axis", -1)).tolist())


@dataclass(frozen=True)
class _Formula:
    epsilon: float
    correction: int = 0
    outside: bool = False  # epsilon is added to the deviation, not to the variance
    centred: bool = True
    offset: float = 0.0  # added to the scale

    def apply(self, x: Array, weights: dict[str, Array], axes: tuple[int, ...]) -> Array:
        if "mean" in weights:
            x, variance = x - weights["mean"], weights["variance"]
        else:
            x = x - x.mean(axes, keepdims=True) * self.centred
            variance = (x * x).sum(axes, keepdims=True) / max(math.prod(x.shape[a] for a in axes) - self.correction, 1)
        deviation = np.sqrt(variance) + self.epsilon if self.outside else np.sqrt(variance + self.epsilon)
        return np.asarray(x / deviation * (weights.get("scale", 1.0) + self.offset) + weights.get("shift", 0.0))


def hand_written(fault: Fault) -> Iterator[Cause]:
    """Find the formula that gives PyTorch's numbers, and name how it differs from Keras's."""
    for index, step in fault.steps("LayerNormalization", "RMSNormalization", "BatchNormalization"):
        x = fault.tensors[step.inputs[0]].astype(np.float64)
        if fault.result.shape != x.shape or _axes(step) not in ((-1,), (x.ndim - 1,)):
            continue
        weights = {role: fault.keras_weight(weight).astype(np.float64) for role, weight in step.weights.items()}
        ours = _Formula(step.settings["epsilon"], centred=step.kind != "RMSNormalization")
        epsilons = dict.fromkeys([*(n for n in fault.numbers if 0 < n < 0.2), ours.epsilon, *_COMMON_EPSILONS])
        options = itertools.product((0.0, 1.0), (ours.centred, not ours.centred), (0, 1), (False, True), epsilons)
        formulas = [
            _Formula(epsilon, correction, outside, centred, offset)
            for offset, centred, correction, outside, epsilon in options
        ]
        rows, result = (array.reshape(-1, x.shape[-1])[:64] for array in (x, fault.result))
        theirs = min(
            formulas,
            key=lambda formula: float(
                np.nan_to_num(np.abs(formula.apply(rows, weights, (-1,)) - result).max(), nan=np.inf)
            ),
        )
        if theirs != ours and fault.equal(theirs.apply(rows, weights, (-1,)), result):
            patches = {i: _rewritten(op, ours, theirs) for i, op in fault.ops("")}
            verified = fault.mended(patches)
            yield from (replace(cause, verified=verified) for cause in _differences(fault, index, ours, theirs))


def _rewritten(op: Op, ours: _Formula, theirs: _Formula) -> Op:
    args, kwargs = substitute((op.args, op.kwargs), float, lambda n: ours.epsilon if n == theirs.epsilon else n)
    if op.name in ("var", "std", "var_mean", "std_mean"):
        dims = [arg for arg in args if not isinstance(arg, bool | Ref)]
        kwargs = {key: value for key, value in kwargs.items() if key != "unbiased"} | {"correction": 0}
        kwargs |= {"keepdim": args[3]} if len(args) > 3 else {}
        args = (*args[:1], *dims)
    return replace(op, args=args, kwargs=kwargs)


def _differences(fault: Fault, step: int, ours: _Formula, theirs: _Formula) -> Iterator[Cause]:
    if theirs.correction:
        op = next((op for _, op in fault.ops("var", "std")), None)
        message = "Keras divides the variance by n, and PyTorch by n-1, the unbiased default of var() and std()"
        yield fault.cause(
            "norm-variance", message, "pass correction=0", step=step, op=op, keras_value="n", torch_value="n-1"
        )
    if theirs.outside:
        message = "Keras adds epsilon to the variance, inside the square root, and PyTorch adds it outside"
        fix = f"divide by torch.sqrt(variance + {ours.epsilon:g})"
        yield fault.cause(
            "norm-epsilon-placement", message, fix, step=step, keras_value="sqrt(v + eps)", torch_value="sqrt(v) + eps"
        )
    elif theirs.epsilon != ours.epsilon:
        op = next(
            (op for _, op in fault.ops("") if theirs.epsilon in [a for a in op.args if isinstance(a, float)]), None
        )
        yield _epsilon(fault, step, op, ours.epsilon, theirs.epsilon)
    if theirs.centred != ours.centred:
        sides = ("Keras", "PyTorch") if ours.centred else ("PyTorch", "Keras")
        message = f"{sides[0]} subtracts the mean, as a layer norm does, and {sides[1]} does not, as in an RMS norm"
        yield fault.cause(
            "norm-formula", message, "subtract the mean" if ours.centred else "do not subtract the mean", step=step
        )
    if theirs.offset:
        yield fault.cause(
            "norm-formula",
            "PyTorch multiplies by 1 + weight, and Keras by the weight",
            "multiply by the weight",
            step=step,
        )


def absent(fault: Fault) -> Iterator[Cause]:
    """A layer without trained weights, where PyTorch computes nothing at all."""
    if fault.step in fault.region and not any(
        op.name not in ("port", "view", "flatten", "reshape") for _, op in fault.ops("")
    ):
        step = fault.plan.steps[fault.step]
        if step.kind not in ("Ops", "Custom"):
            message = f"Keras has a {step.kind} layer here, and PyTorch has nothing"
            yield fault.cause(
                "missing-layer", message, f"port the {step.kind} layer", keras_value=step.kind, torch_value="nothing"
            )
