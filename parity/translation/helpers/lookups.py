import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def count_ids(ids: Tensor, size: int) -> Tensor:
    """How often each id occurs along the last axis. Those out of range count for nothing."""
    counts = torch.zeros(*ids.shape[:-1], size, device=ids.device)
    return counts.scatter_add(-1, ids.clamp(0, size - 1), ((ids >= 0) & (ids < size)).to(counts.dtype))


class IntegerLookup(nn.Module):
    """Numbers the known values, after the mask and the buckets for unknown ones."""

    values: Tensor
    places: Tensor

    def __init__(self, values: Sequence[int], unknown: int = 1, mask: int | None = None, mask_id: int = 0) -> None:
        super().__init__()
        self.unknown, self.mask, self.mask_id = unknown, mask, mask_id
        ordered, places = torch.tensor(values).sort()
        self.register_buffer("values", ordered, persistent=False)
        self.register_buffer("places", places, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        near = torch.searchsorted(self.values, x.contiguous()).clamp(max=len(self.values) - 1)
        bucket = x % self.unknown if self.unknown else -1
        ids = torch.where(self.values[near] == x, self.places[near] + self.unknown, bucket)
        return ids if self.mask is None else torch.where(x == self.mask, self.mask_id, ids + 1 + self.mask_id)


def each_string(values: Any, change: Callable[[Any], Any]) -> Any:
    """Change each string of an array or of nested lists."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, list):
        return [each_string(value, change) for value in values]
    return change(values.decode() if isinstance(values, bytes) else values)


def look_up(strings: Any, tokens: Sequence[str], first_id: int, unknown: Any, special: Any = ()) -> Tensor:
    """The id of each string. `unknown` gives that of a string which is no token."""
    ids = {token: first_id + n for n, token in enumerate(tokens)} | dict(special)
    return torch.tensor(each_string(strings, lambda s: ids[s] if s in ids or not unknown else unknown(s)))


def tokenize(
    texts: Any, lower: bool = True, strip: bool = True, split: str | None = "whitespace", ngrams: Sequence[int] = (1,)
) -> list[list[str]]:
    """TensorFlow lowers, strips and splits by ASCII alone."""
    capitals, marks = string.ascii_uppercase * lower, string.punctuation * strip
    table, rows = str.maketrans(capitals, capitals.lower(), marks), []
    for text in each_string(texts, lambda text: text.translate(table)):
        text = text if isinstance(text, str) else text[0]
        words = list(text) if split else [text]
        if split == "whitespace":
            words = [word.decode() for word in text.encode().split()]
        spans = ((at, at + n) for n in ngrams for at in range(len(words) - n + 1))
        rows.append([" ".join(words[start:end]) for start, end in spans])
    return rows


def vectorize(
    rows: list[list[str]], tokens: Sequence[str], first_id: int, length: int | None = None, padding: int = 0
) -> Tensor:
    """Each row's ids, cut or padded. The id before the first is for unknown words."""
    ids = {token: first_id + n for n, token in enumerate(tokens)}
    length = max(map(len, rows)) if length is None else length
    known = ([ids.get(word, first_id - 1) for word in row] for row in rows)
    return torch.tensor([(row + [padding] * length)[:length] for row in known]).long()


def hash_values(values: Any, bins: int, mask: Any = None) -> Tensor:
    """Keras's Hashing. With a mask value, that has bin 0 to itself."""
    first = int(mask is not None)
    return torch.tensor(each_string(values, lambda v: 0 if v == mask else first + fingerprint(str(v)) % (bins - first)))


def fingerprint(text: str) -> int:
    """FarmHash's Fingerprint64, which TensorFlow hashes with, for up to 64 bytes."""
    data, k0, k1, k2 = text.encode(), 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
    size, whole = len(data), 2**64
    factor = k2 + 2 * size

    def read(start: int, count: int = 8) -> int:
        return int.from_bytes(data[start:][:count], "little")

    def turn(value: int, bits: int) -> int:
        return value % whole >> bits | value << 64 - bits

    def stir(value: int) -> int:
        return value % whole ^ value % whole >> 47

    def join(u: int, v: int) -> int:
        return stir((v ^ stir((u ^ v) * factor)) * factor) * factor % whole

    if size > 64:
        raise NotImplementedError("the hash of a string of more than 64 bytes")
    if size > 16:
        a, b, c = read(0) * (k1 if size <= 32 else k2), read(8), read(-8) * factor
        y = turn(a + b, 43) + turn(c, 30) + read(-16) * k2
        z = join(y, a + turn(b + k2, 18) + c)
        if size <= 32:
            return z
        e, f, g = read(16) * factor, read(24), (y + read(-32)) * factor
        return join(turn(e + f, 43) + turn(g, 30) + (z + read(-24)) * factor, e + turn(f + a, 18) + g)
    if size >= 8:
        a, b = read(0) + k2, read(-8)
        return join(turn(b, 37) * factor + a, (turn(a, 25) + b) * factor)
    if size >= 4:
        return join(size + (read(0, 4) << 3), read(-4, 4))
    if size:
        return stir((data[0] + (data[size // 2] << 8)) * k2 ^ (size + (data[-1] << 2)) * k0) * k2 % whole
    return k2
