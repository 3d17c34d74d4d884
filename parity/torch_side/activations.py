"""Recognise an activation by what it computes, however it was written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from parity.recording.data import Array
from parity.torch_side.arrays import to_array, to_tensor

_TOLERANCE = 5e-6
_FAMILIES = {
    "relu6": "relu",
    "leakyrelu": "leaky_relu",
    "hard_silu": "hardswish",
    "hard_tanh": "hardtanh",
    "exponential": "exp",
}


@dataclass(frozen=True)
class Activation:
    family: str
    setting: str  # what sets it apart within its family: "slope", "cap", "axis", "approximation"
    value: str
    code: str
    function: Callable[[Tensor], Tensor]

    def __call__(self, array: Array) -> Array:
        return to_array(self.function(to_tensor(array).double()))

    def __str__(self) -> str:
        return f"{self.family} ({self.value})" if self.value else self.family


def _plain(name: str, code: str, function: Callable[[Tensor], Tensor]) -> Activation:
    return Activation(name, "", "", code, function)


IDENTITY = _plain("linear", "x", lambda x: x)
_FIXED = [
    IDENTITY,
    Activation("relu", "cap", "", "F.relu(x)", F.relu),
    Activation("gelu", "approximation", "exact", "F.gelu(x)", F.gelu),
    Activation(
        "gelu",
        "approximation",
        "tanh approximation",
        'F.gelu(x, approximate="tanh")',
        lambda x: F.gelu(x, approximate="tanh"),
    ),
    Activation(
        "gelu",
        "approximation",
        "sigmoid approximation",
        "x * torch.sigmoid(1.702 * x)",
        lambda x: x * (1.702 * x).sigmoid(),
    ),
    Activation("hard_sigmoid", "slope", "x/6 + 0.5", "F.hardsigmoid(x)", F.hardsigmoid),
    Activation(
        "hard_sigmoid", "slope", "0.2x + 0.5", "(0.2 * x + 0.5).clamp(0, 1)", lambda x: (0.2 * x + 0.5).clamp(0, 1)
    ),
    *(
        _plain(name, f"torch.{name}(x)", getattr(torch, name))
        for name in ("tanh", "sigmoid", "exp", "abs", "square", "sin")
    ),
    *(
        _plain(name, f"F.{name}(x)", getattr(F, name))
        for name in (
            "selu",
            "silu",
            "mish",
            "softplus",
            "softsign",
            "hardswish",
            "hardtanh",
            "logsigmoid",
            "tanhshrink",
            "softshrink",
            "hardshrink",
        )
    ),
    _plain("squareplus", "(x + torch.sqrt(x * x + 4)) / 2", lambda x: (x + (x * x + 4).sqrt()) / 2),
]


def _with_number(n: float) -> Iterator[Activation]:
    code = "F.relu6(x)" if n == 6 else f"x.clamp(0, {n:g})"
    if n > 0:
        yield Activation("relu", "cap", f"capped at {n:g}", code, lambda x: x.clamp(0, n))
        yield Activation("clip", "cap", f"at {n:g}", f"x.clamp(-{n:g}, {n:g})", lambda x: x.clamp(-n, n))
        yield Activation("elu", "slope", f"alpha {n:g}", f"F.elu(x, {n:g})", lambda x: F.elu(x, n))
        yield Activation("softplus", "slope", f"beta {n:g}", f"F.softplus(x, {n:g})", lambda x: F.softplus(x, n))
        yield Activation(
            "relu", "threshold", f"threshold {n:g}", f"F.threshold(x, {n:g}, 0.0)", lambda x: F.threshold(x, n, 0.0)
        )
    yield Activation("leaky_relu", "slope", f"slope {n:g}", f"F.leaky_relu(x, {n:g})", lambda x: F.leaky_relu(x, n))


def _along(axis: int) -> Iterator[Activation]:
    yield Activation("softmax", "axis", f"axis {axis}", f"x.softmax(dim={axis})", lambda x: x.softmax(axis))
    yield Activation("log_softmax", "axis", f"axis {axis}", f"x.log_softmax(dim={axis})", lambda x: x.log_softmax(axis))
    yield Activation(
        "l2_normalize", "axis", f"axis {axis}", f"F.normalize(x, dim={axis})", lambda x: F.normalize(x, dim=axis)
    )


def identify(
    given: Array,
    result: Array,
    numbers: Iterable[float] = (),
    *,
    named: str = "",
    settings: Iterable[float] = (),
    also: Sequence[tuple[Array, Array]] = (),
) -> Activation | None:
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

    def fits(option: Activation, x: Tensor, y: Tensor) -> bool:
        return bool(((option.function(x) - y).abs() <= _TOLERANCE * (y.abs() + 0.2)).all())

    start = x.flatten()[:1024], y.flatten()[:1024]
    likeliest = sorted(candidates, key=lambda option: option.family != family)
    pairs = [(x, y), *((to_tensor(a).double(), to_tensor(b).double()) for a, b in also)]
    plausible = (option for option in likeliest if option.setting == "axis" or fits(option, *start))
    return next((option for option in plausible if all(fits(option, *pair) for pair in pairs)), None)
