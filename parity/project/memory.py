"""Give freed memory back to the system, so that the other process can have it."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


def released_before_each(results: Iterator[T]) -> Iterator[T]:
    """glibc keeps what the replay of a pass has freed, which is twice a model's weights, while the next is made."""
    while True:
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
        try:
            yield next(results)
        except StopIteration:
            return
