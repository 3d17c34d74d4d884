"""What a translator writes with: it adds lines, and turns operands into tensors in the layout that it needs."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.program.nodes import substitute
from parity.recording.data import Array
from parity.translation.code import Code, Setting, Text, Unwritable, filled
from parity.translation.lines import Frame, Layout, Line, Member, Var, channels_at, plain

_MOST_WRITTEN_OUT = 6  # a constant with more values is kept apart from the code that reads it


@dataclass
class Result:
    """What the node that is being translated gives, and what its users would like."""

    values: list[Var] = field(default_factory=list)  # with Keras's shapes
    channels: int | None = None  # where they want the channel axis
    takes_any_order: bool = False
    image: tuple[int, ...] | None = None  # the shape that they give its features
    name: str = ""  # of the layer, if the user gave it one


class Writer:
    def __init__(self, precision: str, *, is_keras_2: bool) -> None:
        self.precision, self.is_keras_2 = precision, is_keras_2
        self.lines: list[Line] = []
        self.losses: list[Var] = []  # what the model adds to its loss
        self.data: dict[str, dict[str, Any]] = {"constants": {}, "vocabulary": {}}  # what goes into files, by name
        self.frames: tuple[Frame, ...] = ()
        self.inputs: list[Var] = []
        self.guard: bool | None = None
        self.result = Result()
        self.zero_padded: dict[Var, tuple[Var, list[tuple[int, int]]]] = {}  # what a tensor was padded from
        self.measured: dict[Var, list[Any]] = {}  # the sizes that were last taken of a tensor, by axis
        self.stacked: dict[tuple[Var, ...], Var] = {}  # for recurrent states, the tensor that they were taken out of
        self.folded: dict[Var, Var] = {}  # for a sequence, the same with its steps as rows
        self.folded_sizes: dict[Var, Var] = {}  # for such rows, how many sequences they are
        self._is_preparing = False
        self._shared: dict[tuple[Any, ...], Var] = {}
        self._constants: dict[tuple[Any, ...], Member] = {}

    # Lines.

    @property
    def out(self) -> Var:
        return self.result.values[0]

    @property
    def wished(self) -> Layout:
        """The layout that the users of the result would like."""
        position = self.result.channels
        return plain(self.out.rank) if position is None else channels_at(position, self.out.rank)

    def line(self, code: str, like: Var | None = None, *modules: str, **traits: Any) -> Var:
        """Add a line. Its result is like the node's first or like another variable, but for `traits`."""
        result = (like or self.out).like(**traits)
        self.add([result], code, modules=tuple(map(Code.of, modules)))
        return result

    def keeping(self, code: str, x: Var, *modules: str) -> Var:
        """Add a line whose result is the node's, and is laid out as `x` is."""
        return self.line(code, None, *modules, layout=x.layout, order=x.order)

    def several(self, code: str, like: Sequence[Var] | None = None, **traits: Any) -> list[Var]:
        results = [each.like(**traits) for each in (self.result.values if like is None else like)]
        self.add(results, code, unpacks=True)
        return results

    def number(self, code: str, known: Any = None, dtype: str = "int", hint: str = "") -> Var:
        return self.line(code, Var((), dtype, (), (), is_number=True), known=known, hint=hint)

    def add(self, targets: list[Var], code: str, **fields: Any) -> None:
        place = {"role": "preparation"} if self._is_preparing else {"frames": self.frames, "guard": self.guard}
        self.lines.append(Line(targets, Code.of(code), name=self.result.name, **place | fields))

    def shared(self, code: str, like: Var, *modules: str, **traits: Any) -> Var:
        """Like `line`, but the same code is written once in a call."""
        key = code, self.frames, self.guard, self._is_preparing
        if key not in self._shared:
            self._shared[key] = self.line(code, like, *modules, **traits)
            self.lines[-1].name = ""
        return self._shared[key]

    def renamed(self, x: Var, **traits: Any) -> Var:
        """The node's result, where it is a tensor that is there already, but has other axes in Keras."""
        result = self.out.like(**traits, hint=x.hint)
        self.add([result], f"{x}", role="alias")
        return result

    def take_back(self, count: int) -> None:
        """Keep only the first lines, after a translation that failed half way."""
        dropped = {target for line in self.lines[count:] for target in line.targets}
        self.lines[count:] = []
        self._shared = {key: result for key, result in self._shared.items() if result not in dropped}

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Lines that read strings go into `torch_inputs`."""
        before, self._is_preparing = self._is_preparing, True
        try:
            yield
        finally:
            self._is_preparing = before

    # Operands. Each is a variable, a constant array, a Python constant, or a list of those.

    def tensor(self, x: Any) -> Var:
        if isinstance(x, Var) and not x.is_number:
            return x
        if isinstance(x, list | tuple) and any(isinstance(item, Var) and not item.is_number for item in x):
            parts = [self.plain(item) for item in x]
            shape, free = (len(x), *parts[0].shape), (False, *parts[0].free)
            return self.line(f"torch.stack({parts})", Var(shape, parts[0].dtype, free, plain(len(shape))))
        sample = np.array(substitute(x, Var, lambda number: 0.5 if number.is_floating else 0))
        if sample.dtype.kind not in "biuf":
            raise Unwritable("on something that is no tensor")
        like = Var(sample.shape, sample.dtype.name, (False,) * sample.ndim, plain(sample.ndim))
        if isinstance(x, np.ndarray) and x.ndim:
            return self.shared(f"{self.constant(x)}", like)
        return self.line(f"torch.tensor({self.operand(x)}{self.placed(like.dtype)})", like)

    def plain(self, x: Any) -> Var:
        """A tensor with its axes in Keras's order."""
        x = self.tensor(x)
        return self.arranged(x, plain(x.rank))

    def floating(self, x: Any) -> Var:
        x = self.tensor(x)
        return x if x.is_floating else self.shared(f"{x}.{self.float}()", x, dtype=self.precision)

    def ids(self, x: Any) -> Var:
        x = self.plain(x)
        return x if "int" in x.dtype and x.dtype != "uint8" else self.shared(f"{x}.long()", x, dtype="int64")

    def flags(self, x: Any) -> Var:
        x = self.tensor(x)
        return x if x.dtype == "bool" else self.shared(f"{x}.bool()", x, dtype="bool", hint=x.hint)

    def channels_first(self, x: Any, data_format: str | None = None) -> Var:
        x = self.floating(x)
        return self.arranged(x, plain(x.rank) if data_format in ("channels_first", "NCHW") else channels_at(1, x.rank))

    def arranged(self, x: Var, layout: Layout) -> Var:
        dims = tuple(x.layout.index(axis) for axis in layout)
        moved = [dim for position, dim in enumerate(dims) if dim != position]
        if not moved:
            return x
        code = (
            f"{x}.T"
            if x.rank == 2
            else f"{x}.transpose{moved[1], moved[0]}"
            if len(moved) == 2
            else f"{x}.permute{dims}"
        )
        return self.shared(code, x, f"Permute{dims}", layout=layout, hint=x.hint)

    def operand(self, x: Any, role: str = "value") -> Any:
        """What stands for an operand in code. Numbers stay numbers."""
        if isinstance(x, np.ndarray):
            x = _short(x).tolist() if x.ndim == 0 else self.tensor(x)
        if isinstance(x, list | tuple):
            return type(x)(self.operand(item, role) for item in x)
        if isinstance(x, int | float) and not isinstance(x, bool):
            return Setting(role, x)
        if x is None or isinstance(x, Var | bool | Text | complex):
            return x
        raise Unwritable("with an argument that is no tensor and no number")

    def sizes(self, x: Any) -> list[Any]:
        """A shape, as the numbers that stand for it in code."""
        if isinstance(x, Var) and not x.is_number and x.rank:
            raise Unwritable("with a shape that is computed as a tensor")
        items = x.tolist() if isinstance(x, np.ndarray) else x
        items = [item.tolist() if isinstance(item, np.ndarray) else item for item in _listed(items)]
        return [n if n in (-1, 0, 1) else self.operand(n, "size") for n in items]

    def static(self, x: Any) -> Any:
        """The Python value of an argument that has to be the same in every call."""
        if isinstance(x, list | tuple):
            return [self.static(item) for item in x]
        if isinstance(x, Var) and x.known is None:
            raise Unwritable("with an argument that is computed")
        return x.known if isinstance(x, Var) else _short(x).tolist() if isinstance(x, np.ndarray) else x

    def size(self, x: Var, axis: int) -> Var:
        like = Var((), "int", (), (), is_number=True)
        hint = "batch" if x.free[axis] and axis % x.rank == 0 else "length" if x.free[axis] else "size"
        dim = -1 if x.dim(axis) == x.rank - 1 and x.rank > 2 else x.layout.index(axis % x.rank)
        size = self.shared(f"{x}.shape[{dim}]", like, known=None if x.free[axis] else x.shape[axis], hint=hint)
        self.measured.setdefault(x, [None] * x.rank)[axis] = size
        return size

    # New tensors.

    @property
    def float(self) -> str:
        return "double" if self.precision == "float64" else "float"

    def dtype(self, dtype: str) -> str:
        """Every float has the model's precision, and every index is a long."""
        return "torch." + (self.float if "float" in dtype else dtype if dtype in ("bool", "uint8") else "long")

    def placed(self, dtype: str, natural: str | None = None) -> str:
        """The keywords that give a new tensor its device, and its type where PyTorch would choose another."""
        wanted, natural = self.dtype(dtype), self.dtype(natural or dtype)
        keywords = f", dtype={wanted}" if wanted != natural or wanted == "torch.double" else ""
        near = (x for frame in reversed(self.frames) for x in frame.parameters)
        source = next((x for x in (*near, *self.inputs) if not x.is_number and x.dtype != "string"), None)
        return keywords if source is None or self._is_preparing else f"{keywords}, device={source}.device"

    def constant(self, array: Array, hint: str = "constant") -> Member:
        """A buffer that is part of the code, and so is not saved with the weights."""
        key = array.tobytes(), array.shape, array.dtype, self.frames and self.frames[-1].member
        if key not in self._constants:
            dtype = f", dtype={self.dtype(array.dtype.name)}" if self.precision == "float64" or not array.size else ""
            code = _formula(array, dtype) or f"torch.tensor({self.values(array, hint)}{dtype})"
            self._constants[key] = Member(hint, constructor=Code.of(code), kind="constant")
        return self._constants[key]

    def values(self, array: Array, hint: str) -> str:
        """Code for nested lists of these values."""
        if array.size <= _MOST_WRITTEN_OUT and np.isfinite(array).all():
            return repr(Setting(hint, _short(array).tolist()))
        return self.filed("constants", hint, _short(array).tolist())

    def filed(self, file: str, hint: str, content: Any) -> str:
        """Code that reads this from a file beside the port."""
        held, hint = self.data[file], re.sub(r"\W", "_", hint)
        names = (name for n in range(len(held) + 1) for name in [f"{hint}_{n + 1}" if n else hint])
        name = next(name for name in names if held.get(name, content) == content)
        held[name] = content
        return f"{file.upper()}[{Setting('key', str(name))}]"


def pad_module(pads: Sequence[int], value: float = 0) -> str:
    rank = len(pads) // 2
    return (
        filled(f"nn.ConstantPad{rank}d(padding, value)", pads, value)
        if value
        else filled(f"nn.ZeroPad{rank}d(padding)", pads)
    )


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def _short(array: Array) -> Array:
    """Float32 values with the fewest digits that still give them."""
    return array.astype(str).astype(float) if array.dtype == np.float32 else array


def _formula(array: Array, dtype: str) -> str | None:
    """An expression for a large constant that has a simple pattern."""
    if array.size <= _MOST_WRITTEN_OUT:
        return None
    first, is_float = _short(array.flat[0:1]).item(), array.dtype.kind == "f"
    if (array == first).all() and math.isfinite(first):
        return f"torch.full({array.shape}, {first}{dtype})"
    if np.array_equal(array, np.arange(array.size)):
        return f"torch.arange({float(array.size) if is_float else array.size}{dtype})"
    for triangle in ("tril", "triu") if array.ndim > 1 else ():
        for diagonal in (0, 1, -1):
            if np.array_equal(array, getattr(np, triangle)(np.ones(array.shape), diagonal)):
                typed = dtype if is_float else f", dtype=torch.{'bool' if array.dtype == bool else 'long'}"
                return f"torch.ones({array.shape}{typed}).{triangle}({diagonal or ''})"
    return None
