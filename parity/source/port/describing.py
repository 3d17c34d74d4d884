"""Say in a port's docstring what the model takes and returns."""

from collections.abc import Iterable, Sequence

from parity.source.port.names import identifier
from parity.translation.lines import Var

_AXES = {3: ("length",), 4: ("height", "width"), 5: ("length", "height", "width")}  # by rank, the inner ones


def summary(name: str, inputs: Sequence[Var] | None, outputs: Sequence[Var], extras: Iterable[str]) -> list[str]:
    """The first lines. `inputs` is None if `torch_inputs` makes them, and `extras` name what is returned last."""
    name = identifier(name, "")
    taken = "what torch_inputs() makes of Keras's inputs" if inputs is None else " and ".join(map(_input, inputs))
    returned = " and ".join([*map(_shape, outputs), *(f"the {extra.replace('_', ' ')}" for extra in extras)])
    return [f"The Keras model{name and f' {name}'} in PyTorch.", "", f"Takes {taken}.", f"Returns {returned}."]


def _input(x: Var) -> str:
    """Such as "words (batch, length) of integers"."""
    kind = "" if x.is_floating else " of booleans" if x.dtype == "bool" else " of integers"
    return f"{identifier(x.name, '')} {_shape(x)}{kind}".strip()


def _shape(x: Var) -> str:
    """A tensor's axes in PyTorch's order, such as "(batch, 3, height, width)"."""
    words = ("batch", *_AXES.get(x.rank, ("length",) * x.rank), "features")
    sizes = [words[axis] if x.free[axis] else str(x.shape[axis]) for axis in x.layout]
    return f"({', '.join(sizes)}{',' * (x.rank == 1)})"
