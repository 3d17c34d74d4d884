"""Arrays that both sides can make again from a seed, so that they are never stored.

Only the raw PCG64 stream is used: NumPy keeps it stable between releases, which it
does not promise for its distributions.

>>> uniform((2,), 0, "example").tolist() == uniform((2,), 0, "example").tolist()
True
"""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from parity.recording.data import Array, Draw, Sketch

SAMPLES = 1024
PROJECTIONS = 8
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
    if draw.style.startswith("positive"):
        values = uniform(shape, seed, label, draw.scale / 2)
        values += np.float32(draw.scale)
    else:
        values = uniform(shape, seed, label, draw.scale * _UNIT_VARIANCE)
    if draw.style.endswith("spread") and shape:
        values *= gains(shape[-1], seed, label)
    return values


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


def sketch(array: Array) -> Sketch:
    """Linear in `array`. Each projection has the size of a typical element."""
    if array.size <= SAMPLES:
        return Sketch(sample(array), np.zeros(0, array.dtype))
    matrix = array.reshape(-1, array.shape[-1])
    rows = np.sign(uniform((PROJECTIONS, matrix.shape[0]), 0, "rows"))
    columns = np.sign(uniform((PROJECTIONS, matrix.shape[1]), 0, "columns"))
    return Sketch(sample(array), ((rows @ matrix) * columns).sum(axis=1) / math.sqrt(array.size))


def rms(array: Array) -> float:
    if not array.size:
        return 0.0
    flat = array.ravel(order="K")
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / flat.size)
