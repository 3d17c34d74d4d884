"""What a translation is made of: variables, the modules and tensors that a model holds, and lines of code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from parity.recording.data import Array
from parity.translation.code import Code, Symbol

LineKind = Literal[
    "value",
    "alias",  # it only gives a variable another description, and is not written
    "effect",  # it stays though nothing reads it
    "step",  # its variable stands for one position of a sequence
    "loop",  # it binds such variables
    "repeat",  # it calls each module of a list in turn
    "unwritten",  # it calls `not_ported`
    "preparation",  # it runs outside the model
]
Layout = tuple[int, ...]  # for each axis of a PyTorch tensor, the axis of the Keras tensor that it holds


def plain(rank: int) -> Layout:
    """The layout of a tensor whose axes are in Keras's order."""
    return tuple(range(rank))


def channels_at(position: int, rank: int) -> Layout:
    """
    >>> channels_at(1, 4), channels_at(2, 5)
    ((0, 3, 1, 2), (0, 1, 4, 2, 3))
    """
    return (*range(position), rank - 1, *range(position, rank - 1)) if position < rank else plain(rank)


def kernel_layout(rank: int) -> Layout:
    """Keras has a kernel as (*window, in, out), and PyTorch as (out, in, *window)."""
    return (rank - 1, rank - 2, *range(rank - 2))


def layout_of(kept: Sequence[int]) -> Layout:
    """The layout that is left of another one when only these axes are kept.

    >>> layout_of([0, 3, 2])
    (0, 2, 1)
    """
    return tuple(map(sorted(kept).index, kept))


def is_channels_first(data_format: str | None) -> bool:
    """Keras has a word for it, and TensorFlow spells the axes out, as in "NCHW"."""
    return bool(data_format and data_format.startswith(("channels_first", "NC")))


@dataclass(eq=False, repr=False)
class Var(Symbol):
    """A tensor or a Python number. Its shape is in Keras's order, and is that of one call."""

    shape: tuple[int, ...]
    dtype: str
    free: tuple[bool, ...]  # by axis, whether its size can change
    layout: Layout
    order: Array | None = None  # where it was flattened otherwise: for each feature, its position in Keras
    is_number: bool = False
    is_step: bool = False  # a loop binds it
    known: Any = None  # the value of a number that never changes
    name: str = ""  # the user's
    hint: str = ""  # a name to give it if it needs one
    same_as: "Var | None" = None  # the variable that it is only another description of

    @classmethod
    def of_shape(cls, shape: Sequence[int], dtype: str) -> "Var":
        """A tensor that has no free axis, in Keras's order."""
        return cls(tuple(shape), dtype, (False,) * len(shape), plain(len(shape)))

    @classmethod
    def number(cls, dtype: str = "int") -> "Var":
        return cls((), dtype, (), (), is_number=True)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def original(self) -> "Var":
        return self.same_as or self

    @property
    def is_plain(self) -> bool:
        return self.layout == plain(self.rank)

    @property
    def has_channels_first(self) -> bool:
        return self.rank > 2 and self.layout == channels_at(1, self.rank)

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype

    def dim(self, axis: int) -> int:
        """PyTorch's axis for one of Keras's. It counts from the end where the user did, or where it is the last."""
        dim = self.layout.index(axis % self.rank)
        return dim - self.rank if axis < 0 and (self.is_plain or dim == self.rank - 1) else dim

    def dims(self, axes: int | Sequence[int]) -> int | tuple[int, ...]:
        dims = tuple(map(self.dim, [axes] if isinstance(axes, int) else axes))
        return dims[0] if len(dims) == 1 else dims

    def like(self, **changes: Any) -> "Var":
        """A new variable with this one's shape, type and layout, but for the changes."""
        return replace(self, **{"name": "", "hint": "", "is_step": False, "known": None, "same_as": None, **changes})


@dataclass(frozen=True)
class Stored:
    """How a PyTorch tensor is made of Keras's weights."""

    weights: tuple[int, ...]
    make: Callable[..., Array] = np.asarray


@dataclass(eq=False, repr=False)
class Member(Symbol):
    """A module, a parameter or a buffer."""

    hint: str  # a name to give it if the user gave it none
    name: str = ""  # the user's
    is_attribute: bool = False  # the user's class has it under that name
    constructor: Code = field(default_factory=lambda: Code("None"))
    kind: Literal["module", "parameter", "buffer", "constant"] = "module"
    stored: dict[str, Stored] = field(default_factory=dict)  # by key in its own state dict


@dataclass(eq=False)
class Frame:
    """One call of a model or of a custom layer. The lines that it runs become a `forward`."""

    member: Member
    kind: str  # its class
    is_container: bool  # it is Sequential or functional, and so has no code of the user's
    config: dict[str, Any]
    parameters: dict[Var, str]  # what it was called with, in order, and the names that the user gave those
    guard: bool | None = None  # as for a line
    results: list[Any] = field(default_factory=list)


@dataclass(eq=False)
class Line:
    """One statement: `targets = code`."""

    targets: list[Var]
    code: Code
    modules: tuple[Code, ...] = ()  # the constructors that do the same in an `nn.Sequential`
    name: str = ""  # of the Keras layer, if the user gave it one
    frames: tuple[Frame, ...] = ()
    guard: bool | None = None  # it runs only in training if true, and only outside it if false
    kind: LineKind = "value"
    unpacks: bool = False  # the code gives a tuple, even if there is one target

    @property
    def uses(self) -> list[Var]:
        return [symbol for symbol in self.code.symbols if isinstance(symbol, Var)]

    @property
    def members(self) -> list[Member]:
        return [symbol for symbol in self.code.symbols if isinstance(symbol, Member)]

    @property
    def callee(self) -> Member | None:
        """The module that it calls, if it does nothing else."""
        is_call = self.code.template.startswith("_0(") and self.members[:1] == list(self.code.symbols[:1])
        return self.members[0] if is_call else None

    @property
    def is_link(self) -> bool:
        """Whether it takes one tensor and gives one, as a module in an `nn.Sequential` does."""
        is_module = bool(self.modules) or (self.callee is not None and self.code.template == "_0(_1)")
        return is_module and len(self.uses) == len(self.targets) == 1 and self.guard is None and not self.unpacks


def needed(lines: Sequence[Line], results: Sequence[Var]) -> list[Line]:
    """The lines that the results and the effects depend on, without aliases."""
    for alias in (line for line in lines if line.kind == "alias"):
        (described,), original = alias.targets, alias.uses[0].original
        described.same_as, original.name = original, original.name or described.name
    lines, results = [line for line in lines if line.kind != "alias"], [x.original for x in results]
    for line in (line for line in lines if any(x.same_as for x in line.uses)):
        line.code = Code.of(line.code.text({x: repr(x.original) for x in line.uses}))
    live, kept = set(results), []
    for line in reversed(lines):
        if line.kind == "effect" or live.intersection(line.targets):
            if line.kind == "unwritten":
                line.targets = [target for target in line.targets if target in live]
                line.unpacks = len(line.targets) > 1
            live.update(line.uses)
            kept.append(line)
    return kept[::-1]
