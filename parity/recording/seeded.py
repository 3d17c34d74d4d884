"""Arrays that both sides can make again from a seed, so that they are never stored.

Only the raw PCG64 stream is used: NumPy keeps it stable between releases, which it
does not promise for its distributions.

>>> uniform((2,), 0, "example").tolist() == uniform((2,), 0, "example").tolist()
True
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import numpy as np

from parity.recording.data import Array, Draw, Sketch

SAMPLES = 1024
PROJECTIONS = 8
_CHUNK = 1024  # values that `rms` adds up in float32
_UNIT_VARIANCE = math.sqrt(3)


def _stream(seed: int, label: str) -> np.random.PCG64:
    return np.random.PCG64([seed % 2**64, zlib.crc32(label.encode())])


def uniform(shape: Sequence[int], seed: int, label: str, bound: float = 1.0) -> Array:
    """float32 values between -bound and bound, none of them zero."""
    size = math.prod(shape)
    values = _stream(seed, label).random_raw(size // 4 + 1).view("<i2")[:size].astype(np.float32)
    values += 0.5
    values *= np.float32(bound / 32768)
    return values.reshape(shape)


def noise(shape: Sequence[int], seed: int, label: str) -> Array:
    """Bell-shaped values of variance one."""
    return np.asarray(uniform((3, *shape), seed, label).sum(axis=0))


def gains(size: int, seed: int, label: str) -> Array:
    """Powers of two from 1/8 to 8, so that one pass covers a wide range."""
    return np.exp2(np.rint(uniform((size,), seed, f"{label} gains", 3.49)))


def probe_weight(draw: Draw, shape: Sequence[int], seed: int, index: int) -> Array:
    label = f"weight {index}"
    if draw.style.startswith(("positive", "signed")):
        values = uniform(shape, seed, label, draw.scale / 2)
        values += np.float32(draw.scale)
    else:
        values = uniform(shape, seed, label, draw.scale * _UNIT_VARIANCE)
    if draw.style.startswith("signed"):
        signs = np.sign(uniform(shape, seed, f"{label} signs")).ravel()
        signs[:1] = -1  # so that even a single number is
        values = np.asarray(values * signs.reshape(shape))
    if draw.style.endswith("spread") and shape:
        values *= gains(shape[-1], seed, label)
    return values


def probe_input(shape: Sequence[int], seed: int, index: int, size: float, *, spread: bool) -> Array:
    scales = gains(shape[-1], seed, "input") if spread and shape else 1
    return np.asarray(noise(shape, seed, f"input {index}") * size * scales)


def cotangent(shape: Sequence[int], seed: int, index: int) -> Array:
    """The gradient that a probe sends back into one output."""
    return uniform(shape, seed, f"output {index}")


def sample_positions(size: int) -> Array:
    """The flat positions that stand for an array: all of them when it is small."""
    if size <= SAMPLES:
        return np.arange(size)
    stride = size // SAMPLES
    offsets = _stream(size, "samples").random_raw(SAMPLES) % np.uint64(stride)
    return np.arange(SAMPLES) * stride + offsets.astype(np.int64)


def sample(array: Array) -> Array:
    return array.flat[sample_positions(array.size)]


def few(array: Array) -> Array:
    """A quarter as many samples, for an array that is sampled again and again."""
    values = sample(array)
    return values[:: math.ceil(4 * len(values) / SAMPLES)]


def sketch(array: Array) -> Sketch:
    """Summarise an array by samples and by projections, which are sums with seeded signs.

    Every element is in one projection, and each is scaled to the size of a typical element. The result is linear
    in `array`, so sketches can be added.

    No matrix product is used: NumPy's threads would fight the frameworks', and their number would change the bits.
    """
    if array.size <= SAMPLES:
        return Sketch(sample(array), np.zeros(0, array.dtype))
    matrix = array.reshape(-1, array.shape[-1])
    matrix = matrix if len(matrix) >= PROJECTIONS else matrix.T
    rows, columns = (np.sign(uniform((size,), 0, axis)) for size, axis in zip(matrix.shape, "rc"))
    bands = zip(np.array_split(rows, PROJECTIONS), np.array_split(matrix, PROJECTIONS))
    sums = [(np.einsum("r,rc->c", signs, band) * columns).sum() / math.sqrt(band.size) for signs, band in bands]
    return Sketch(sample(array), np.array(sums, array.dtype))


def rms(array: Array) -> float:
    flat = array.ravel(order="K")
    if flat.dtype == np.float32 and flat.size > _CHUNK:
        # Short chunks in float32 are several times quicker, and exact enough unless the squares leave its range.
        chunks, rest = flat[: flat.size // _CHUNK * _CHUNK].reshape(-1, _CHUNK), flat[flat.size // _CHUNK * _CHUNK :]
        total = np.einsum("ij,ij->i", chunks, chunks).sum(dtype=np.float64) + np.square(rest, dtype=np.float64).sum()
        if 1e-20 < total < 1e30:
            return math.sqrt(total / flat.size)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / flat.size) if flat.size else 0.0
