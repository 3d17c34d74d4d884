"""Recognise an activation by what it computes, however it was written."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from parity.recording.data import Array
from parity.torch_side.arrays import to_array, to_tensor
from parity.torch_side.evaluate import run_code

_TOLERANCE = 5e-6  # enough to recognise a function; whether a fix then agrees is for the rounding floor to say
_FAMILIES = {  # where Keras's name for an activation is not that of its family
    "relu6": "relu",
    "hard_silu": "hardswish",
    "hard_tanh": "hardtanh",
    "exponential": "exp",
}


@dataclass(frozen=True)
class Function:
    """An activation, as the PyTorch code that computes it from `x`."""

    family: str
    code: str
    setting: str = ""  # what sets it apart within its family: "slope", "cap", "axis", "approximation"
    value: str = ""  # that setting, in words

    def __call__(self, array: Array) -> Array:
        return to_array(run_code(self.code, x=to_tensor(array).double()))

    def __str__(self) -> str:
        return f"{self.family} ({self.value})" if self.value else self.family


IDENTITY = Function("linear", "x")
_IN_TORCH = "tanh sigmoid exp abs square sin"
_IN_FUNCTIONAL = "selu silu mish softplus softsign hardswish hardtanh logsigmoid tanhshrink softshrink hardshrink"
_FIXED = [
    IDENTITY,
    Function("relu", "F.relu(x)", "cap"),
    Function("gelu", "F.gelu(x)", "approximation", "exact"),
    Function("gelu", 'F.gelu(x, approximate="tanh")', "approximation", "tanh approximation"),
    Function("gelu", "x * torch.sigmoid(1.702 * x)", "approximation", "sigmoid approximation"),
    Function("hard_sigmoid", "F.hardsigmoid(x)", "slope", "x/6 + 0.5"),
    Function("hard_sigmoid", "(0.2 * x + 0.5).clamp(0, 1)", "slope", "0.2x + 0.5"),
    *(Function(name, f"torch.{name}(x)") for name in _IN_TORCH.split()),
    *(Function(name, f"F.{name}(x)") for name in _IN_FUNCTIONAL.split()),
    Function("squareplus", "(x + torch.sqrt(x * x + 4)) / 2"),
]


def _with_number(n: float) -> Iterator[Function]:
    if not math.isfinite(n):
        return
    if n > 0:
        yield Function("relu", "F.relu6(x)" if n == 6 else f"x.clamp(0, {n:g})", "cap", f"capped at {n:g}")
        yield Function("clip", f"x.clamp(-{n:g}, {n:g})", "cap", f"at {n:g}")
        yield Function("elu", f"F.elu(x, {n:g})", "slope", f"alpha {n:g}")
        yield Function("softplus", f"F.softplus(x, {n:g})", "slope", f"beta {n:g}")
        yield Function("relu", f"F.threshold(x, {n:g}, 0.0)", "threshold", f"threshold {n:g}")
    yield Function("leaky_relu", f"F.leaky_relu(x, {n:g})", "slope", f"slope {n:g}")


def _along(axis: int) -> Iterator[Function]:
    yield Function("softmax", f"x.softmax(dim={axis})", "axis", f"axis {axis}")
    yield Function("log_softmax", f"x.log_softmax(dim={axis})", "axis", f"axis {axis}")
    yield Function("l2_normalize", f"F.normalize(x, dim={axis})", "axis", f"axis {axis}")


def identify(
    given: Array,
    result: Array,
    numbers: Iterable[float] = (),
    *,
    named: str = "",
    settings: Iterable[float] = (),
    also: Sequence[tuple[Array, Array]] = (),
) -> Function | None:
    """The simplest known function that takes `given` to `result`, and fits the pairs in `also`.

    `numbers` are constants seen in the code. On a narrow range many functions look alike, so one that is
    `named` in Keras's terms comes first, with its `settings`, such as a cap that the values never reach.
    """
    x, y = to_tensor(given).double(), to_tensor(result).double()
    if x.shape != y.shape or not x.numel() or not (x.isfinite().all() and y.isfinite().all()):
        return None
    lowest = int(x.argmin())
    seen = [float(f"{n:.6g}") for n in (y.max(), y.flatten()[lowest] / x.flatten()[lowest])]
    family = _FAMILIES.get(named, named)
    candidates = [
        *(option for n in settings for option in _with_number(n) if option.family == family),
        *_FIXED,
        *(option for n in dict.fromkeys([1.0, *numbers, *seen]) for option in _with_number(n)),
        *(option for axis in reversed(range(x.dim())) for option in _along(axis)),
    ]

    def fits(option: Function, x: Tensor, y: Tensor) -> bool:
        return bool(((run_code(option.code, x=x) - y).abs() <= _TOLERANCE * (y.abs() + 0.2)).all())

    start = x.flatten()[:1024], y.flatten()[:1024]
    likeliest = sorted(candidates, key=lambda option: option.family != family)
    pairs = [(x, y), *((to_tensor(a).double(), to_tensor(b).double()) for a, b in also)]
    plausible = (option for option in likeliest if option.setting == "axis" or fits(option, *start))
    return next((option for option in plausible if all(fits(option, *pair) for pair in pairs)), None)
