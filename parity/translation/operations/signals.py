"""Fourier transforms, and the framing of signals."""

from typing import Any

from parity.translation.code import Unwritable
from parity.translation.lines import Var
from parity.translation.registry import writes
from parity.translation.writer import Writer


def _parts(w: Writer, code: str) -> tuple[Var, Var]:
    """Keras has a complex tensor as its real and its imaginary part."""
    spectrum = w.line(code, dtype="complex64", hint="spectrum")
    return w.line(f"{spectrum}.real"), w.line(f"{spectrum}.imag")


@writes("fft fft2 ifft2")
def fft(w: Writer, kind: str, x: Any) -> tuple[Var, Var]:
    return _parts(w, f"torch.fft.{kind}(torch.complex({w.plain(x[0])}, {w.plain(x[1])}))")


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
    x, (width, hop, size) = w.plain(x), w.sizes([length, step, fft_length])
    if window is None or isinstance(window, str):
        function = {"hann": "torch.hann_window", "hamming": "torch.hamming_window", None: "torch.ones"}[window]
        is_symmetric = window is not None and w.static(length) % 2 == 1  # as TensorFlow's are at an odd length
        window = f"{function}({width}{', periodic=False' * is_symmetric}{w.placed('float')})"
    else:
        window = w.plain(window)
    operands = f"{x}, {size}, {hop}, {width}, {window}"
    return _parts(w, f"torch.stft({operands}, center={bool(center)}, return_complex=True).mT")


@writes(*(f"tf.signal.{name}{rank}" for name in ("fft", "ifft") for rank in ("", "2d", "3d")))
@writes(*(f"tf.signal.{name}{rank}" for name in ("rfft", "irfft") for rank in ("2d", "3d")))
def transform(w: Writer, kind: str, x: Any, fft_length: Any = None) -> Var:
    name = kind.removeprefix("tf.signal.").replace("2d", "2").replace("3d", "n")
    sizes = "" if fft_length is None else f", s={w.sizes(fft_length)}"
    return w.line(f"torch.fft.{name}({w.plain(x)}{sizes}{', dim=(-3, -2, -1)' * kind.endswith('3d')})")


@writes("tf.signal.fftshift tf.signal.ifftshift", channels="same")
def shift(w: Writer, kind: str, x: Any, axes: Any = None) -> Var:
    x, name = w.tensor(x), kind.removeprefix("tf.signal.")
    return w.keeping(f"torch.fft.{name}({x}{'' if axes is None else f', dim={x.dims(w.static(axes))}'})", x)


@writes("extract_sequences tf.signal.frame")
def frames(
    w: Writer, kind: str, x: Any, length: Any, step: Any, pad_end: bool = False, pad_value: Any = 0, axis: int = -1
) -> Var:
    x = w.plain(x)
    moved = "" if axis % x.rank == x.rank - 1 else f".movedim(-1, {axis % x.rank + 1})"
    return w.line(f"{_framed(w, x, length, step, axis, pad_value if pad_end else None)}{moved}")


def _framed(w: Writer, x: Var, length: Any, step: Any, axis: int, pad_value: Any) -> str:
    """With a value to pad with, a frame starts at each step that is inside the signal."""
    length, step = w.operand(length, "length"), w.operand(step, "step")
    if pad_value is not None:
        pads = f"{'0, 0, ' * (x.rank - 1 - axis % x.rank)}0, {length} - 1"
        x = w.line(f"F.pad({x}, ({pads}){f', value={w.operand(pad_value)}' if pad_value else ''})", x)
    return f"{x}.unfold({int(axis)}, {length}, {step})"


def _fft_length(w: Writer, length: Any, given: Any) -> Any:
    """TensorFlow's default is the next power of two."""
    return w.operand(1 << (w.static(length) - 1).bit_length() if given is None else given, "n_fft")


@writes("tf.signal.stft")
def framed_transform(
    w: Writer, kind: str, x: Any, length: Any, step: Any, window: Any, fft_length: Any = None, pad_end: bool = False
) -> Var:
    """`torch.stft` would centre a short window in its frame, where TensorFlow pads it at the end."""
    x = w.plain(x)
    code = _framed(w, x, length, step, -1, 0 if pad_end else None) + ("" if window is None else f" * {w.plain(window)}")
    return w.line(f"torch.fft.rfft({code}, n={_fft_length(w, length, fft_length)})", hint="spectrum")


@writes("tf.signal.inverse_stft")
def inverse_stft(w: Writer, kind: str, x: Any, length: Any, step: Any, window: Any, fft_length: Any = None) -> Var:
    if fft_length is not None and w.static(fft_length) < w.static(length):
        raise Unwritable("with frames longer than the transform")
    code = f"torch.fft.irfft({w.plain(x)}, n={_fft_length(w, length, fft_length)})[..., :{w.operand(length, 'length')}]"
    code += "" if window is None else f" * {w.plain(window)}"
    return w.line(f"overlap_and_add({code}, {w.operand(step, 'step')})")


@writes("tf.signal.overlap_and_add")
def overlap_and_add(w: Writer, kind: str, x: Any, step: Any) -> Var:
    return w.line(f"overlap_and_add({w.plain(x)}, {w.operand(step, 'step')})")


@writes("tf.signal.dct tf.signal.idct")
def dct(w: Writer, kind: str, x: Any, type: int = 2, n: Any = None, axis: int = -1, norm: Any = None) -> Var:
    """The third type is the transpose of the second, where both are orthonormal."""
    is_inverse = (type == 3) != kind.endswith("idct")
    if type not in (2, 3) or n is not None or (is_inverse and not norm):
        raise Unwritable("with these arguments")
    x = w.plain(x)
    return w.line(f"{x} @ dct_matrix({x}{', orthonormal=True' * bool(norm)}){'.T' * is_inverse}")


@writes("tf.signal.mfccs_from_log_mel_spectrograms")
def mfccs(w: Writer, kind: str, x: Any) -> Var:
    x = w.plain(x)
    return w.line(f"{x} @ dct_matrix({x}) / math.sqrt(2 * {x}.shape[-1])")
