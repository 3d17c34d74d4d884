"""Each activation as a function and as a module, by the formulas of Keras 3.16."""

from typing import Any

from parity.translation.code import Setting, Unwritable, arguments
from parity.translation.lines import Var
from parity.translation.writer import Writer

_PLAIN = {
    "relu": ("F.relu", "ReLU"),
    "relu6": ("F.relu6", "ReLU6"),
    "sigmoid": ("torch.sigmoid", "Sigmoid"),
    "tanh": ("torch.tanh", "Tanh"),
    "gelu": ("F.gelu", "GELU"),
    "silu": ("F.silu", "SiLU"),
    "swish": ("F.silu", "SiLU"),
    "selu": ("F.selu", "SELU"),
    "elu": ("F.elu", "ELU"),
    "celu": ("F.celu", "CELU"),
    "mish": ("F.mish", "Mish"),
    "softplus": ("F.softplus", "Softplus"),
    "softsign": ("F.softsign", "Softsign"),
    "log_sigmoid": ("F.logsigmoid", "LogSigmoid"),
    "hard_sigmoid": ("F.hardsigmoid", "Hardsigmoid"),
    "hard_silu": ("F.hardswish", "Hardswish"),
    "hard_swish": ("F.hardswish", "Hardswish"),
    "hard_tanh": ("F.hardtanh", "Hardtanh"),
    "hard_shrink": ("F.hardshrink", "Hardshrink"),
    "soft_shrink": ("F.softshrink", "Softshrink"),
    "tanh_shrink": ("F.tanhshrink", "Tanhshrink"),
    "exponential": ("torch.exp", None),
    "sparse_plus": ("sparse_plus", None),
    "sparse_sigmoid": ("sparse_sigmoid", None),
    "squareplus": ("squareplus", None),
}
_ALONG_AXIS = {
    "softmax": ("{x}.softmax(dim={dim})", "Softmax"),
    "log_softmax": ("{x}.log_softmax(dim={dim})", "LogSoftmax"),
    "glu": ("F.glu({x}, dim={dim})", "GLU"),
    "sparsemax": ("sparsemax({x}, dim={dim})", None),
}
# These have one setting, which is given with PyTorch's name and default.
_SETTINGS = {
    "leaky_relu": "negative_slope=0.01",
    "elu": "alpha=1.0",
    "celu": "alpha=1.0",
    "hard_shrink": "lambd=0.5",
    "soft_shrink": "lambd=0.5",
}
_KERAS_SLOPE = 0.2  # of a leaky ReLU that is given by name
NAMES = (*_PLAIN, *_ALONG_AXIS, "leaky_relu")


def function_of(w: Writer, name: str) -> str:
    """An activation as something to call, which a recurrent cell can be given."""
    if name == "hard_sigmoid" and w.is_keras_2:
        return "keras_2_hard_sigmoid"
    if name not in (*_PLAIN, "linear"):
        raise Unwritable(f"with the activation {name}")
    return "nn.Identity()" if name == "linear" else _PLAIN[name][0]


def activated(w: Writer, x: Any, name: str, axis: Any = -1) -> Var:
    x = w.floating(x)
    if name == "linear":
        return x
    if name == "leaky_relu":
        return with_setting(w, x, name, _KERAS_SLOPE)
    if name in _ALONG_AXIS:
        (function, module), axes = _ALONG_AXIS[name], [-1] if axis is None else axis
        if not isinstance(dim := x.dims(axes), int):
            logs = w.keeping(f"{x} - {x}.logsumexp({dim}, keepdim=True)", x)
            return logs if name == "log_softmax" else w.keeping(f"{logs}.exp()", x)
        return w.keeping(function.format(x=x, dim=dim), x, f"nn.{module}(dim={dim})" if module else "")
    function = function_of(w, name)
    has_module = _PLAIN[name][1] and function == _PLAIN[name][0]
    return w.keeping(f"{function}({x})", x, f"nn.{_PLAIN[name][1]}()" if has_module else "")


def with_setting(w: Writer, x: Any, name: str, value: Any) -> Var:
    function, module = ("F.leaky_relu", "LeakyReLU") if name == "leaky_relu" else _PLAIN[name]
    x, setting = w.floating(x), arguments(_SETTINGS[name], value)
    return w.keeping(f"{function}({x}, {setting})", x, f"nn.{module}({setting})")


def rectified(w: Writer, x: Any, slope: float, cap: float | None, threshold: float) -> Var:
    """Keras's `ReLU` with all its settings."""
    if not threshold and cap is None:
        return with_setting(w, x, "leaky_relu", slope) if slope else activated(w, x, "relu")
    if not (threshold or slope) and cap == 6:
        return activated(w, x, "relu6")
    x, limit, start = w.floating(x), Setting("cap", cap), Setting("threshold", threshold)
    if not slope and not threshold:
        return w.keeping(f"F.hardtanh({x}, 0.0, {limit})", x, f"nn.Hardtanh(0.0, {limit})")
    if not slope and cap is None:
        return w.keeping(f"F.threshold({x}, {start}, 0.0)", x, f"nn.Threshold({start}, 0.0)")
    code = f"F.threshold({x}, {start}, 0.0)" + (f".clamp(0.0, {limit})" if cap is not None else "")
    return w.keeping(code + (f" - {Setting('slope', slope)} * F.relu({start} - {x})" if slope else ""), x)
