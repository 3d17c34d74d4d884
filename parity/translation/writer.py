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
from parity.translation.code import Code, Setting, Text, Unwritable, commas
from parity.translation.lines import Frame, Layout, Line, Member, Var, channels_at, is_channels_first, plain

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
    """The lines so far, and the place at which the next one goes: its calls, its mode and its node."""

    def __init__(self, precision: str, *, is_keras_2: bool) -> None:
        self.precision, self.is_keras_2 = precision, is_keras_2
        self.lines: list[Line] = []
        self.losses: list[Var] = []  # what the model adds to its loss
        self.data: dict[str, dict[str, Any]] = {"constants": {}, "vocabulary": {}}  # what goes into files, by name
        self.frames: tuple[Frame, ...] = ()
        self.inputs: list[Var] = []
        self.guard: bool | None = None
        self.result = Result()
        # With these, a translator reaches back to a tensor that is there already, and writes no line to undo another.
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
        """What the node's first result is like in Keras."""
        return self.result.values[0]

    @property
    def wished(self) -> Layout:
        """The layout that the users of the result would like."""
        position = self.result.channels
        return plain(self.out.rank) if position is None else channels_at(position, self.out.rank)

    def line(self, code: str, like: Var | None = None, *modules: str, **traits: Any) -> Var:
        """Add a line. Its result is like the node's first or like another variable, but for `traits`.

        `modules` are the constructors that do the same in an `nn.Sequential`. Empty ones are left out.
        """
        result = (like or self.out).like(**traits)
        self.add([result], code, modules=tuple(Code.of(module) for module in modules if module))
        return result

    def keeping(self, code: str, x: Var, *modules: str) -> Var:
        """Add a line whose result is the node's, and is laid out as `x` is."""
        return self.line(code, None, *modules, layout=x.layout, order=x.order)

    def several(self, code: str, like: Sequence[Var] | None = None, **traits: Any) -> list[Var]:
        """Add a line that gives a tuple. Its results are like the node's, or like other variables."""
        results = [each.like(**traits) for each in (self.result.values if like is None else like)]
        self.add(results, code, unpacks=True)
        return results

    def number(self, code: str, known: Any = None, dtype: str = "int") -> Var:
        return self.line(code, Var.number(dtype), known=known)

    def step(self, like: Var, hint: str) -> Var:
        """A variable that a loop binds. Whatever is computed from it moves into the loop's line."""
        x = like.like(hint=hint, is_step=True)
        self.add([x], "None", kind="step")
        return x

    def add(self, targets: list[Var], code: str, **fields: Any) -> None:
        place = {"kind": "preparation"} if self._is_preparing else {"frames": self.frames, "guard": self.guard}
        self.lines.append(Line(targets, Code.of(code), name=self.result.name, **place | fields))

    def shared(self, code: str, like: Var, *modules: str, **traits: Any) -> Var:
        """Like `line`, but the same code is written once in a call."""
        key = code, self.frames, self.guard, self._is_preparing
        if key not in self._shared:
            self._shared[key] = self.line(code, like, *modules, **traits)
            self.lines[-1].name = ""
        return self._shared[key]

    def effect_once(self, code: str) -> None:
        """Add a line that only checks something, unless this call has it already."""
        place = Code.of(code), self.frames, self.guard
        if not any((line.code, line.frames, line.guard) == place for line in self.lines):
            self.add([], code, kind="effect")

    def renamed(self, x: Var, **traits: Any) -> Var:
        """The node's result, where it is a tensor that is there already, but has other axes in Keras."""
        result = self.out.like(**traits, hint=x.hint)
        self.add([result], f"{x}", kind="alias")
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
        like = Var.of_shape(sample.shape, sample.dtype.name)
        if isinstance(x, np.ndarray) and x.ndim:
            return self.shared(f"{self.constant(x)}", like)
        return self.line(f"torch.tensor({self.operand(x)}{self.placed(like.dtype)})", like)

    def plain(self, x: Any) -> Var:
        """A tensor with its axes in Keras's order."""
        x = self.tensor(x)
        return self.arranged(x, plain(x.rank))

    def floating(self, x: Any) -> Var:
        x = self.tensor(x)
        return x if x.is_floating else self.shared(f"{x}.{self.cast_method('float')}()", x, dtype=self.precision)

    def ids(self, x: Any) -> Var:
        """A tensor that PyTorch can index with. It would take bytes for a mask."""
        x = self.plain(x)
        return x if "int" in x.dtype and x.dtype != "uint8" else self.shared(f"{x}.long()", x, dtype="int64")

    def flags(self, x: Any) -> Var:
        x = self.tensor(x)
        return x if x.dtype == "bool" else self.shared(f"{x}.bool()", x, dtype="bool", hint=x.hint)

    def channels_first(self, x: Any, data_format: str | None = None) -> Var:
        x = self.floating(x)
        return self.arranged(x, plain(x.rank) if is_channels_first(data_format) else channels_at(1, x.rank))

    def arranged(self, x: Var, layout: Layout) -> Var:
        """The same tensor in this layout."""
        dims = tuple(x.layout.index(axis) for axis in layout)
        moved = sorted(dim for position, dim in enumerate(dims) if dim != position)
        if not moved:
            return x
        method = f"transpose{tuple(moved)}" if len(moved) == 2 else f"permute{dims}"
        return self.shared(f"{x}.{'T' if x.rank == 2 else method}", x, f"Permute{dims}", layout=layout, hint=x.hint)

    def operand(self, x: Any, meaning: str = "value") -> Any:
        """What stands for an operand in code. Numbers stay numbers."""
        if isinstance(x, np.ndarray):
            x = _short(x).tolist() if x.ndim == 0 else self.tensor(x)
        if isinstance(x, list | tuple):
            return type(x)(self.operand(item, meaning) for item in x)
        if isinstance(x, int | float) and not isinstance(x, bool):
            return Setting(meaning, x)
        if x is None or isinstance(x, Var | bool | Text | complex):
            return x
        raise Unwritable("with an argument that is no tensor and no number")

    def sizes(self, x: Any) -> list[Any]:
        """A shape, as the numbers that stand for it in code. A size of -1, 0 or 1 is never a setting."""
        if isinstance(x, Var) and not x.is_number and x.rank:
            raise Unwritable("with a shape that is computed as a tensor")
        items = substitute(x, np.ndarray, np.ndarray.tolist)
        return [n if n in (-1, 0, 1) else self.operand(n, "size") for n in listed(items)]

    def shape(self, x: Any) -> str:
        """A shape as the arguments of `torch.zeros`."""
        return commas(self.sizes(x)) or "()"

    def static(self, x: Any) -> Any:
        """The Python value of an argument that has to be the same in every call."""
        if isinstance(x, list | tuple):
            return [self.static(item) for item in x]
        if isinstance(x, Var) and x.known is None:
            raise Unwritable("with an argument that is computed")
        return x.known if isinstance(x, Var) else _short(x).tolist() if isinstance(x, np.ndarray) else x

    def size(self, x: Var, axis: int) -> Var:
        """The size of one of Keras's axes."""
        hint = "batch" if x.free[axis] and axis % x.rank == 0 else "length" if x.free[axis] else "size"
        dim = -1 if x.dim(axis) == x.rank - 1 and x.rank > 2 else x.layout.index(axis % x.rank)
        size = self.shared(f"{x}.shape[{dim}]", Var.number(), known=None if x.free[axis] else x.shape[axis], hint=hint)
        self.measured.setdefault(x, [None] * x.rank)[axis] = size
        return size

    # New tensors.

    def dtype(self, dtype: str) -> str:
        """Every float has the model's precision, and every index is a long."""
        if "float" in dtype:
            return "torch.double" if self.precision == "float64" else "torch.float"
        return f"torch.{dtype}" if dtype in ("bool", "uint8") else "torch.long"

    def cast_method(self, dtype: str) -> str:
        return self.dtype(dtype).removeprefix("torch.").replace("uint8", "byte")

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
        names = (f"{hint}_{n + 1}" if n else hint for n in range(len(held) + 1))
        name = next(name for name in names if held.get(name, content) == content)
        held[name] = content
        return f"{file.upper()}[{Setting('key', str(name))}]"


def listed(items: Any) -> list[Any]:
    """An argument that is one item or several, as a list."""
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
