"""The weights that raw code reads: a custom layer's own, and those that it takes out of a stock layer."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from parity.program.calls import Program, StockCall
from parity.recording.blueprint import Blueprint
from parity.recording.data import TRUNCATED, Array, Initial, Weight
from parity.translation.code import Code, Setting, Unwritable, from_float32, rounded_to
from parity.translation.lines import Member, Stored, Var, kernel_layout
from parity.translation.writer import Writer

# The stock layers whose weights keep their values in PyTorch, with the attribute for each role.
_ATTRIBUTES = {"kernel": "weight", "table": "weight", "scale": "weight", "bias": "bias", "shift": "bias"}
_READABLE = ("Dense", "Embedding", "Conv1D", "Conv2D", "Conv3D", "LayerNormalization", "BatchNormalization")


class RawWeights:
    """Weights are referred to by their positions in the model. `values` gives the present values of one."""

    def __init__(self, weights: Sequence[Weight], values: Callable[[int], Array], blueprint: Blueprint) -> None:
        self.weights, self._values, self._blueprint = weights, values, blueprint
        self._own: dict[int, Member] = {}
        self._in_layers: dict[int, tuple[str, str, dict[str, Member]]] = {}

    def expect(self, program: Program, modules: dict[str, dict[str, Member]]) -> None:
        """Note which stock layer has each weight. Raw code may read it before that layer is first called."""
        for node in program.all_nodes():
            if isinstance(node, StockCall):
                self._in_layers |= {n: (node.kind, role, modules[node.scope]) for role, n in node.weights.items()}

    def read(self, position: int, w: Writer, *, as_own: bool = False) -> Var:
        """A variable for a weight. With `as_own` it is a bare parameter, since its layer could not be written."""
        weight = self.weights[position]
        like = Var.of_shape(weight.shape, weight.dtype)
        if as_own or position not in self._in_layers:
            return w.shared(f"{self._member(position, w)}", like)
        kind, role, modules = self._in_layers[position]
        if kind not in _READABLE or role not in _ATTRIBUTES:
            raise Unwritable(f"on a weight inside {kind}")
        layout = kernel_layout(like.rank) if role == "kernel" else like.layout
        return w.shared(f"{modules.setdefault('', Member(''))}.{_ATTRIBUTES[role]}", like, layout=layout)

    def _member(self, position: int, w: Writer) -> Member:
        if position not in self._own:
            weight, name = self.weights[position], self._blueprint.names.weights[position]
            code, stored = self._initial(position, w), {"": Stored((position,))}
            is_trained = weight.trainable and "float" in weight.dtype
            constructor = Code.of(f"nn.Parameter({code})" if is_trained else code)
            self._own[position] = Member(
                "weight", name, bool(name), constructor, "parameter" if is_trained else "buffer", stored
            )
        return self._own[position]

    def _initial(self, position: int, w: Writer) -> str:
        """Code that draws a weight as Keras does. Where that is not known, it is drawn like the present values."""
        weight, values = self.weights[position], self._values(position)
        shape, sizes = tuple(w.sizes(weight.shape)), w.shape(weight.shape)
        if not weight.trainable and np.ptp(values.astype(float)):  # nothing else says what it should hold
            return f"torch.tensor({w.values(values, self._blueprint.names.weights[position] or 'weight')})"
        initial = self._blueprint.initial[position] or _like(values)
        mean, deviation = rounded_to(4, initial.mean), rounded_to(4, initial.deviation)
        if initial.kind == "constant":
            typed = "" if "float" in weight.dtype else f", dtype={w.dtype(weight.dtype)}"
            value = Setting("initial", from_float32(initial.mean))
            simple = {0.0: f"torch.zeros({sizes}{typed})", 1.0: f"torch.ones({sizes}{typed})"}
            return simple.get(initial.mean, f"torch.full({shape}, {value}{typed})")
        if initial.kind == "orthogonal":
            return f"nn.init.orthogonal_(torch.empty({sizes}), gain={Setting('gain', initial.gain, 1.0)})"
        if initial.kind == "uniform":
            if len(shape) == 2 and not mean and math.isclose(initial.deviation, math.sqrt(2 / sum(weight.shape))):
                return f"nn.init.xavier_uniform_(torch.empty({sizes}))"
            limit = Setting("limit", rounded_to(4, initial.deviation * math.sqrt(3)))
            return f"torch.empty({sizes}).uniform_(-{limit}, {limit})" + (f" + {mean}" if mean else "")
        if initial.kind == "truncated":
            draw, deviation = f"nn.init.trunc_normal_(torch.empty({sizes}))", rounded_to(3, deviation / TRUNCATED)
        else:
            draw = f"torch.randn({sizes})"
        return draw + (f" * {Setting('std', deviation)}" if deviation != 1 else "") + (f" + {mean}" if mean else "")


def _like(values: Array) -> Initial:
    if not np.ptp(values.astype(float)):
        return Initial("constant", float(values.flat[0]), 0.0)
    deviation = rounded_to(1, values.std())
    return Initial("normal", rounded_to(1, values.mean()) if abs(values.mean()) > deviation else 0.0, deviation)
