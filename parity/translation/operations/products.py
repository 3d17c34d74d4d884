"""Matrix products and linear algebra."""

from typing import Any

from parity.translation.code import Text, Unwritable, commas
from parity.translation.lines import Var
from parity.translation.registry import writes
from parity.translation.writer import Writer, listed

_FUNCTIONS = {
    **{name: f"torch.linalg.{name}" for name in ("inv", "det", "solve")},
    **{f"tf.linalg.{name}": f"torch.linalg.{name}" for name in ("inv", "det", "solve", "cholesky", "cross")},
    **{name: f"torch.{name}" for name in ("outer", "inner", "kron", "vdot", "cdist", "logdet")},
    "tf.linalg.expm": "torch.linalg.matrix_exp",
    "tf.linalg.logdet": "torch.logdet",
    "tf.linalg.adjoint": "torch.adjoint",
    "tf.linalg.eigvalsh": "torch.linalg.eigvalsh",
    "corrcoef": "torch.corrcoef",
}


@writes("matmul")
def matmul(w: Writer, kind: str, a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Var:
    def operand(x: Any, is_transposed: bool) -> Var:
        x = w.floating(x) if w.out.is_floating else w.tensor(x)
        return w.arranged(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if is_transposed else w.plain(x)

    return w.line(f"{operand(a, transpose_a)} @ {operand(b, transpose_b)}")


@writes("dot")
def dot(w: Writer, kind: str, a: Any, b: Any) -> Var:
    a, b = w.plain(a), w.plain(b)
    if not (a.rank and b.rank):
        return w.line(f"{a} * {b}")
    return w.line(f"{a} @ {b}" if b.rank < 3 else f"torch.tensordot({a}, {b}, ([-1], [-2]))")


@writes("tensordot")
def tensordot(w: Writer, kind: str, a: Any, b: Any, axes: Any = 2) -> Var:
    a, b, axes = w.plain(a), w.plain(b), w.static(axes)
    dims = axes if isinstance(axes, int) else tuple(map(listed, axes))
    is_product = b.rank < 3 and (dims == 1 or dims in (([a.rank - 1], [0]), ([-1], [0])))
    return w.line(f"{a} @ {b}" if is_product else f"torch.tensordot({a}, {b}, dims={dims})")


@writes("einsum kernel.einsum")
def einsum(w: Writer, kind: str, first: Any, *rest: Any, equation: Any = None, **_: Any) -> Var:
    """A weight that PyTorch holds with its axes in another order has its letters in that order."""
    equation, operands = (equation, first) if equation else (first, rest)
    tensors = [w.floating(x) if w.out.is_floating else w.tensor(x) for x in operands]
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    tensors = [x if arrow and len(term) == x.rank else w.plain(x) for x, term in zip(tensors, terms, strict=True)]
    terms = [
        term if x.is_plain else "".join(term[axis] for axis in x.layout) for x, term in zip(tensors, terms, strict=True)
    ]
    return w.line(f"torch.einsum({Text(','.join(terms) + arrow + result)}, {commas(tensors)})")


@writes("tf.linalg.matvec")
def matvec(w: Writer, kind: str, a: Any, b: Any, transpose_a: bool = False, adjoint_a: bool = False, **_: Any) -> Var:
    return w.line(f"({w.plain(a)}{'.mT' * (transpose_a or adjoint_a)} @ {w.plain(b)}.unsqueeze(-1)).squeeze(-1)")


@writes(*_FUNCTIONS)
def function(w: Writer, kind: str, *operands: Any, adjoint: bool = False) -> Var:
    if adjoint:
        raise Unwritable("of the adjoint")
    return w.line(f"{_FUNCTIONS[kind]}({commas(map(w.plain, operands))})")


@writes("cross")
def cross(w: Writer, kind: str, a: Any, b: Any, axis: Any = None, **_: Any) -> Var:
    return w.line(f"torch.linalg.cross({w.plain(a)}, {w.plain(b)}, dim={-1 if axis is None else int(axis)})")


@writes("trace tf.linalg.trace")
def trace(w: Writer, kind: str, x: Any, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Var:
    return w.line(f"{w.plain(x)}.diagonal({int(offset)}, {int(axis1)}, {int(axis2)}).sum(-1)")


@writes("slogdet tf.linalg.slogdet eigh tf.linalg.eigh")
def pair(w: Writer, kind: str, x: Any) -> tuple[Var, ...]:
    return tuple(w.several(f"torch.linalg.{kind.rpartition('.')[2]}({w.plain(x)})"))


@writes("cholesky")
def cholesky(w: Writer, kind: str, x: Any, upper: bool = False) -> Var:
    return w.line(f"torch.linalg.cholesky({w.plain(x)}){'.mH' * bool(upper)}")


@writes("tf.linalg.cholesky_solve")
def cholesky_solve(w: Writer, kind: str, factor: Any, b: Any) -> Var:
    return w.line(f"torch.cholesky_solve({w.plain(b)}, {w.plain(factor)})")


@writes("solve_triangular tf.linalg.triangular_solve")
def solve_triangular(w: Writer, kind: str, a: Any, b: Any, lower: bool, adjoint: bool = False) -> Var:
    a, b = w.plain(a), w.plain(b)
    column, back = (".unsqueeze(-1)", ".squeeze(-1)") if kind == "solve_triangular" and b.rank < a.rank else ("", "")
    operands = f"{a}{'.mH' * bool(adjoint)}, {b}{column}"
    return w.line(f"torch.linalg.solve_triangular({operands}, upper={bool(lower) == bool(adjoint)}){back}")


@writes("pinv tf.linalg.pinv")
def pinv(w: Writer, kind: str, x: Any, rcond: Any = None, validate_args: bool = False) -> Var:
    return w.line(f"torch.linalg.pinv({w.plain(x)}{'' if rcond is None else f', rtol={w.operand(rcond)}'})")


@writes("matrix_power")
def matrix_power(w: Writer, kind: str, x: Any, n: Any) -> Var:
    return w.line(f"torch.linalg.matrix_power({w.plain(x)}, {w.operand(n, 'power')})")


@writes("svd tf.linalg.svd")
def svd(w: Writer, kind: str, x: Any, full_matrices: bool, compute_uv: bool) -> Any:
    """TensorFlow has the values first, and V where Keras and PyTorch have its transpose."""
    if not compute_uv:
        return w.line(f"torch.linalg.svdvals({w.plain(x)})")
    code = f"torch.linalg.svd({w.plain(x)}, full_matrices={bool(full_matrices)})"
    if kind == "svd":
        return tuple(w.several(code))
    values, left, right = w.result.values
    u, s, vh = w.several(code, [left, values, right])
    return s, u, w.line(f"{vh}.mH", right)


@writes("qr tf.linalg.qr")
def qr(w: Writer, kind: str, x: Any, mode: str = "reduced", full_matrices: bool = False) -> tuple[Var, ...]:
    option = ", mode='complete'" * (full_matrices or mode == "complete")
    return tuple(w.several(f"torch.linalg.qr({w.plain(x)}{option})"))
