"""Matrix products, linear algebra and Fourier transforms."""

from typing import Any

from parity.translation.code import Text, Unwritable
from parity.translation.lines import Var
from parity.translation.registry import writes
from parity.translation.writer import Writer

_FUNCTIONS = {
    **{name: f"torch.linalg.{name}" for name in ("inv", "det", "solve", "logdet")},
    **{f"tf.linalg.{name}": f"torch.linalg.{name}" for name in ("inv", "det", "solve", "cholesky", "cross")},
    **{name: f"torch.{name}" for name in ("outer", "inner", "kron", "vdot", "cdist", "logdet")},
    **{f"tf.signal.{name}": f"torch.fft.{name.removesuffix('d')}" for name in ("fft", "ifft", "fft2d", "ifft2d")},
    "tf.linalg.expm": "torch.linalg.matrix_exp",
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
    return w.line(
        f"{a} * {b}"
        if not (a.rank and b.rank)
        else f"{a} @ {b}"
        if b.rank < 3
        else f"torch.tensordot({a}, {b}, ([-1], [-2]))"
    )


@writes("tensordot")
def tensordot(w: Writer, kind: str, a: Any, b: Any, axes: Any = 2) -> Var:
    a, b, axes = w.plain(a), w.plain(b), w.static(axes)
    dims = axes if isinstance(axes, int) else tuple(each if isinstance(each, list) else [each] for each in axes)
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
    return w.line(f"torch.einsum({Text(','.join(terms) + arrow + result)}, {', '.join(map(repr, tensors))})")


@writes("tf.linalg.matvec")
def matvec(w: Writer, kind: str, a: Any, b: Any, transpose_a: bool = False, adjoint_a: bool = False, **_: Any) -> Var:
    return w.line(f"({w.plain(a)}{'.mT' * (transpose_a or adjoint_a)} @ {w.plain(b)}.unsqueeze(-1)).squeeze(-1)")


@writes(*_FUNCTIONS)
def function(w: Writer, kind: str, *operands: Any, adjoint: bool = False) -> Var:
    if adjoint:
        raise Unwritable("of the adjoint")
    return w.line(f"{_FUNCTIONS[kind]}({', '.join(repr(w.plain(x)) for x in operands)})")


@writes("cross")
def cross(w: Writer, kind: str, a: Any, b: Any, axis: Any = None, **_: Any) -> Var:
    return w.line(f"torch.linalg.cross({w.plain(a)}, {w.plain(b)}, dim={-1 if axis is None else int(axis)})")


@writes("trace tf.linalg.trace")
def trace(w: Writer, kind: str, x: Any, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Var:
    return w.line(f"{w.plain(x)}.diagonal({int(offset)}, {int(axis1)}, {int(axis2)}).sum(-1)")


def _parts(w: Writer, code: str) -> tuple[Var, Var]:
    """Keras has a complex tensor as its real and its imaginary part."""
    spectrum = w.line(code, dtype="complex64", hint="spectrum")
    return w.line(f"{spectrum}.real"), w.line(f"{spectrum}.imag")


@writes("fft fft2 ifft2")
def fft(w: Writer, kind: str, x: Any) -> tuple[Var, Var]:
    name = {"fft": "fft", "fft2": "fft2", "ifft2": "ifft2"}[kind]
    return _parts(w, f"torch.fft.{name}(torch.complex({w.plain(x[0])}, {w.plain(x[1])}))")


@writes("rfft tf.signal.rfft")
def rfft(w: Writer, kind: str, x: Any, fft_length: Any = None) -> Any:
    code = f"torch.fft.rfft({w.plain(x)}{f', n={w.sizes(fft_length)[0]}' if fft_length is not None else ''})"
    return _parts(w, code) if kind == "rfft" else w.line(code)


@writes("irfft tf.signal.irfft")
def irfft(w: Writer, kind: str, x: Any, fft_length: Any = None) -> Var:
    spectrum = f"torch.complex({w.plain(x[0])}, {w.plain(x[1])})" if kind == "irfft" else w.plain(x)
    return w.line(f"torch.fft.irfft({spectrum}{f', n={w.sizes(fft_length)[0]}' if fft_length is not None else ''})")


@writes("stft")
def stft(
    w: Writer, kind: str, x: Any, length: Any, step: Any, fft_length: Any, window: Any = "hann", center: bool = True
) -> Any:
    x, (length, step, size) = w.plain(x), w.sizes([length, step, fft_length])
    windows = {"hann": "torch.hann_window", "hamming": "torch.hamming_window", None: "torch.ones"}
    shape = (
        f"{windows[window]}({length}{w.placed('float')})"
        if not isinstance(window, Var) and window in windows
        else w.plain(window)
    )
    return _parts(
        w, f"torch.stft({x}, {size}, {step}, {length}, {shape}, center={bool(center)}, return_complex=True).mT"
    )
