"""The one error that means "no verdict", and how messages quote other errors and paths."""

from __future__ import annotations

import os
from collections.abc import Sequence

_START = os.getcwd()  # a pair's code runs in another folder than the user is in
_LONGEST_QUOTE = 400  # characters; TensorFlow's messages can fill a screen


class CannotCheck(Exception):
    """There can be no verdict. The message names the cause and what to do about it."""


class NoTraining(CannotCheck):
    """A model that was given no targets does not train without them. That matters only to a training check."""


class CannotPair(CannotCheck):
    """The weights cannot be paired, or the code cannot be followed. The models themselves may still be run."""

    def __init__(self, cause: str, advice: str = "", layer: str | None = None) -> None:
        self.cause = cause if layer is None else f"at the Keras layer {layer!r}, {cause}"
        super().__init__(f'{self.cause}: {advice}, or copy the weights yourself and check with weights="own"')


def summary(error: BaseException) -> str:
    """Someone else's exception as one short line."""
    text = " ".join(str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").split())
    return f"{type(error).__name__}: {text[:_LONGEST_QUOTE]}" if text else type(error).__name__


def some(names: Sequence[str], most: int = 6) -> str:
    """The first few of these names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def shown(path: os.PathLike[str] | str) -> str:
    """A path as the user would type it."""
    folder, text = _START + os.sep, str(path)
    return text[len(folder) :] if text.startswith(folder) else text
