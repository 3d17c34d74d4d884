"""The fix for each finding in Keras's terms, for when PyTorch is the reference.

A rule measures both sides, so what Keras should have is the draft's PyTorch value.
"""

import ast
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from parity.layers.code import RawCode
from parity.layers.moves import ZeroPadding
from parity.layers.norms import Norm
from parity.layers.step import Step
from parity.layers.window import Windowed
from parity.measure.plan import Plan
from parity.program.nodes import leaves
from parity.rules.draft import Draft
from parity.rules.places import step_before
from parity.source.edits import templates
from parity.source.edits.templates import Verbatim, literal


@dataclass(frozen=True)
class KerasFix:
    step: Step
    settings: Mapping[str, Any] = field(default_factory=dict)
    kind: str = ""  # another class, with the same arguments
    instead: str | None = None  # the code of another layer, or "" for none
    before: str = ""  # the code of a layer to add
    after: str = ""
    numbers: tuple[float, float] | None = None  # a constant in raw code, and the one to write there
    functions: tuple[str, str] | None = None  # the same for a function

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={literal(value)}" for name, value in self.settings.items())
        parts = [
            self.kind and f"use layers.{self.kind}",
            self.before and f"put {self.before} before it",
            settings and f"use {settings}",
            self.after and f'add {self.after} after "{self.step.layer}"',
            self.instead is not None and (f"use {self.instead}" if self.instead else "remove it"),
            self.numbers and f"use {self.numbers[1]!r} in place of {self.numbers[0]!r}",
            self.functions and f"use {self.functions[1]} in place of {self.functions[0]}",
        ]
        return ", and ".join(part for part in parts if part)


@dataclass(frozen=True)
class _Case:
    """A draft, with the Keras step that it is about."""

    draft: Draft
    step: Step
    plan: Plan

    @property
    def torch(self) -> Any:
        return self.draft.torch

    @property
    def arguments(self) -> Mapping[str, Any]:
        return self.draft.op.kwargs if self.draft.op else {}

    def setting(self, **settings: Any) -> KerasFix | None:
        """A fix that sets these, if the layer has such settings."""
        return KerasFix(self.step, settings) if settings.keys() <= self.step.settings.keys() else None

    def before_torch(self) -> Step | None:
        """The Keras step whose result PyTorch's operation takes."""
        op = self.draft.op
        index = step_before(self.plan.pairing, self.plan.run, op.outputs[0]) if op else None
        return None if index is None else self.plan.steps[index]


def keras_fix(draft: Draft, plan: Plan) -> KerasFix | None:
    if draft.step is None or (make := _FIXES.get(draft.rule)) is None:
        return None
    return make(_Case(draft, plan.steps[draft.step], plan))


def _epsilon(case: _Case) -> KerasFix | None:
    numbers = float(str(case.draft.keras)), float(case.torch)
    return case.setting(epsilon=numbers[1]) if isinstance(case.step, Norm) else KerasFix(case.step, numbers=numbers)


def _padding(case: _Case) -> KerasFix | None:
    """PyTorch's padding is Keras's "valid" after a padding layer. Only at a stride of one is it "same" at any size."""
    step, steps = case.step, case.plan.steps
    if not isinstance(step, Windowed) or "Transpose" in step.kind or not isinstance(case.torch, list):
        return None
    pads = tuple(map(tuple, case.torch))
    amounts = pads[0][0] if len({n for pair in pads for n in pair}) == 1 else pads[0] if len(pads) == 1 else pads
    if (layer := next((s for s in steps if isinstance(s, ZeroPadding) and s.outputs == step.inputs), None)) is not None:
        return KerasFix(layer, {"padding": amounts}) if step.padding == "valid" else None
    if amounts == 0:
        return case.setting(padding="valid")
    if set(step.window.stride) == {1} and case.torch == step.window.keras_pads("same", step.window.reach):
        return case.setting(padding="same")
    settings = {} if step.padding == "valid" else {"padding": "valid"}
    return KerasFix(step, settings, before=f"layers.ZeroPadding{len(pads)}D({amounts})")


def _counted_padding(case: _Case) -> KerasFix | None:
    """Keras's average never counts its own padding, but does count that of a padding layer."""
    if not (isinstance(step := case.step, Windowed) and case.arguments.get("count_include_pad")):
        return None
    padding = f"layers.ZeroPadding{len(step.window.size)}D({case.arguments['padding']})"
    return KerasFix(step, {"padding": "valid"}, before=padding)


def _pooling(case: _Case) -> KerasFix | None:
    step, names = case.step, {"maximum": "Max", "average": "Average"}
    if case.torch not in names:
        return None
    size = {"pool_size": step.window.size} if isinstance(step, Windowed) else {}  # an average has no default
    return KerasFix(step, size, kind=step.kind.replace(names[str(case.draft.keras)], names[case.torch]))


def _bias_or_scale(case: _Case) -> KerasFix | None:
    has_it, what = case.draft.rule.startswith("extra"), case.draft.rule.partition("-")[2]
    name = "scale" if what == "scale" else "center" if isinstance(case.step, Norm) else "use_bias"
    return case.setting(**{name: has_it})


def _dropout(case: _Case) -> KerasFix | None:
    if case.draft.keras:
        return case.setting(rate=case.torch) if case.torch else KerasFix(case.step, instead="")
    rate = case.arguments.get("p")
    return KerasFix(case.step, after=f"layers.Dropout({rate})") if rate else None


def _width(case: _Case) -> KerasFix | None:
    if not (isinstance(case.torch, tuple) and case.torch and (rows := case.torch[0])):
        return None
    return case.setting(units=rows) if case.step.kind == "Dense" else case.setting(filters=rows)


def _heads(case: _Case) -> KerasFix:
    total = case.step.settings["heads"] * case.step.settings["key_dim"]
    return KerasFix(case.step, {"num_heads": case.torch, "key_dim": total // case.torch})


def _constant(case: _Case) -> KerasFix | None:
    """Put PyTorch's constant in the place of Keras's, if Keras has that very number in its code or settings."""
    old: Any = case.draft.keras
    step = case.step
    if type(old) not in (int, float) or type(case.torch) not in (int, float):
        return None
    if not isinstance(step, RawCode):
        names = [name for name, value in step.settings.items() if type(value) is float and value == old]
        return KerasFix(step, {names[0]: case.torch}) if len(names) == 1 else None
    numbers = (number for node in step.all_nodes() for number in leaves((node.args, node.kwargs), (int, float)))
    return KerasFix(step, numbers=(old, case.torch)) if old in numbers else None


def _function(case: _Case, name: str | None = None) -> KerasFix | None:
    """Raw code calls another function of the same arguments."""
    old, new = (_FUNCTIONS.get(str(each), str(each)) for each in (case.draft.keras, name or case.torch))
    is_called = isinstance(case.step, RawCode) and any(node.kind == old for node in case.step.all_nodes())
    return KerasFix(case.step, functions=(old, new)) if is_called and new.isidentifier() else None


def _factor(case: _Case) -> KerasFix | None:
    """Scale the factor that Keras has here, or else add one."""
    if (fix := _constant(case)) or not (case.draft.keras and case.torch):
        return fix
    factor = float(case.torch) / float(str(case.draft.keras))
    if isinstance(case.torch, int | float) and case.draft.op and "div" in case.draft.op.kind:
        factor = 1 / factor  # the two values are divisors
    if isinstance(scale := case.step.settings.get("scale"), float) and case.step.kind == "Rescaling":
        return case.setting(scale=_rounded(scale * factor))
    for node in case.step.all_nodes():
        numbers = [each for each in node.args if type(each) in (int, float)]
        if numbers and node.kind in ("multiply", "divide"):
            new = numbers[0] * factor if node.kind == "multiply" else numbers[0] / factor
            return KerasFix(case.step, numbers=(numbers[0], _rounded(new)))
    step = case.before_torch()
    return KerasFix(step, after=f"layers.Rescaling({_rounded(factor)})") if step and factor != 1 else None


def _rounded(number: float) -> float:
    """Without the digits that only come from fitting."""
    short = float(f"{number:.4g}")
    return short if math.isclose(short, number, rel_tol=2e-6) else float(f"{number:.7g}")


def _activation(case: _Case) -> KerasFix | None:
    code = getattr(case.torch, "code", f"F.{case.torch}(x)" if str(case.torch) in _ACTIVATIONS else None)
    if code is None or (found := _in_keras(code)) is None:
        return None
    (name, layer), step = found, case.step
    if case.draft.rule.startswith("extra"):
        if (before := case.before_torch()) is None:
            return None
        is_free = before.settings.get("activation") == "linear" and before.kind != "Activation"
        return KerasFix(before, {"activation": name}) if name and is_free else KerasFix(before, after=layer)
    if isinstance(step, RawCode):
        return _function(case, name) if name not in ("", "linear") else None
    is_own_layer = not any(other.layer == step.layer and other is not step for other in case.plan.steps)
    if "activation" in step.settings and (not is_own_layer or (name and name != "linear")):
        return KerasFix(step, {"activation": None if name == "linear" else name or Verbatim(layer)})
    if layer.startswith("layers.LeakyReLU") and step.kind == "LeakyReLU":
        slope = ast.literal_eval(templates.parsed(layer).args[0])
        return case.setting(negative_slope=slope) or case.setting(alpha=slope)  # the latter in Keras 2
    return KerasFix(step, instead="" if name == "linear" else layer)


def _in_keras(code: str) -> tuple[str, str] | None:
    """A PyTorch activation as the name that Keras knows it by, if there is one, and as a layer."""
    call = templates.parsed(code)
    if isinstance(call, ast.Name):
        return "linear", ""
    name, numbers = getattr(getattr(call, "func", None), "attr", ""), []
    for given in (*getattr(call, "args", ()), *(each.value for each in getattr(call, "keywords", ()))):
        with suppress(ValueError):
            numbers.append(ast.literal_eval(given))
    match name, numbers:
        case "gelu", ["tanh"]:
            return "", "layers.Activation(lambda x: keras.activations.gelu(x, approximate=True))"
        case "leaky_relu", [slope]:
            return "", f"layers.LeakyReLU({slope})"
        case "clamp", [0, cap] if code.startswith("x."):
            return "", f"layers.ReLU(max_value={cap})"
        case "threshold", [threshold, 0]:
            return "", f"layers.ReLU(threshold={threshold})"
        case "elu", [alpha] if alpha != 1:
            return "", f"layers.ELU({alpha})"
        case ("softmax" | "log_softmax" | "elu", _) | ("softplus", [1]) | (_, []) if name in _ACTIVATIONS:
            known_as = _ACTIVATIONS[name]
            return known_as, "layers.ReLU()" if name == "relu" else f'layers.Activation("{known_as}")'
    return None


_ACTIVATIONS = {
    **{name: name for name in "relu relu6 gelu elu selu silu mish tanh sigmoid softplus softsign".split()},
    **{"softmax": "softmax", "log_softmax": "log_softmax", "exp": "exponential", "logsigmoid": "log_sigmoid"},
    **{"hardswish": "hard_silu", "hardsigmoid": "hard_sigmoid", "hardtanh": "hard_tanh"},
    **{"tanhshrink": "tanh_shrink", "softshrink": "soft_shrink", "hardshrink": "hard_shrink"},
}
_FUNCTIONS = {"amax": "max", "amin": "min"}
_FIXES: dict[str, Callable[[_Case], KerasFix | None]] = {
    "norm-epsilon": _epsilon,
    "norm-momentum": lambda case: case.setting(momentum=float(f"{1 - case.torch:.6g}")),
    "norm-groups": lambda case: case.setting(groups=case.torch),
    "stride": lambda case: case.setting(strides=case.torch),
    "dilation": lambda case: case.setting(dilation_rate=case.torch),
    "kernel-size": lambda case: case.setting(kernel_size=case.torch),
    "convolution-groups": lambda case: case.setting(groups=case.torch),
    "padding": _padding,
    "pooling-window": lambda case: case.setting(pool_size=case.torch),
    "pooling-padding": _counted_padding,
    "pooling-type": _pooling,
    "interpolation": lambda case: (
        None if case.arguments.get("align_corners") else case.setting(interpolation=case.arguments.get("mode"))
    ),
    "gru-reset-gate": lambda case: case.setting(reset_after=True),
    "recurrent-activation": lambda case: (
        case.setting(activation="relu")
        if case.draft.op and "relu" in case.draft.op.kind
        else case.setting(activation="tanh", recurrent_activation="sigmoid") or case.setting(activation="tanh")
    ),
    "recurrent-direction": lambda case: case.setting(go_backwards=False) if case.draft.keras != 2 else None,
    "attention-heads": _heads,
    "dropout-rate": _dropout,
    "layer-width": _width,
    "missing-layer": lambda case: KerasFix(case.step, instead="") if case.torch == "nothing" else None,
    "constant-factor": _factor,
    "different-constant": _constant,
    "different-operation": _function,
    "extra-operation": lambda case: _activation(case) if hasattr(case.torch, "code") else None,  # a clamp
    **dict.fromkeys(("missing-bias", "extra-bias", "missing-scale", "extra-scale"), _bias_or_scale),
    **dict.fromkeys(("missing-activation", "extra-activation", "different-activation"), _activation),
    **dict.fromkeys(("activation-slope", "activation-cap", "activation-approximation"), _activation),
}
