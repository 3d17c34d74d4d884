"""Two models and the settings to check them with. Nothing is opened until the pair is run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from parity.file_kinds import files_behind
from parity.project.specs import file_of, path_of
from parity.report.data import Side, Weights, reference_side

KERAS_SETTINGS = ("keras", "keras_weights", "inputs", "targets")
TORCH_SETTINGS = ("torch", "torch_weights", "torch_loss", "torch_optimizer", "torch_inputs")


@dataclass(frozen=True)
class Pair:
    """The text fields are SPECs or paths as the user wrote them, relative to `root`."""

    name: str  # "vision/mlp" in a nested project
    root: Path
    keras: str | None = None
    torch: str | None = None
    recording: Path | None = None  # checked in place of `keras`, while that has not changed
    inputs: str | None = None
    targets: str | None = None
    keras_weights: str | None = None
    keras_python: str | None = None  # the interpreter that runs the Keras side
    torch_weights: str | None = None
    torch_loss: str | None = None
    torch_optimizer: str | None = None
    torch_inputs: str | None = None
    torch_logits: bool = False
    weights: Weights | None = None
    reference: str | None = None  # the side that is right
    mapping: tuple[tuple[str, str], ...] = ()
    ignore: tuple[str, ...] = ()
    seed: int = 0
    twin: bool = False  # its two files may also give PARAMETERS, inputs(), targets(), loss() and optimizer()
    unsaved: tuple[tuple[str, bytes], ...] = ()  # texts to run in the place of the files with these real paths

    @property
    def own_name(self) -> str:
        """Its name in its own project."""
        return self.name.rpartition("/")[2]

    @property
    def has_keras_model(self) -> bool:
        """Whether the model itself is named and is still there."""
        file = file_of(self.keras, self.root) if self.keras else None
        return file is not None and file.exists() and file.suffix.lower() != ".parity"

    @property
    def whose_weights(self) -> Weights:
        """A checkpoint that the user names is judged, not overwritten, unless they say otherwise."""
        return self.weights or ("own" if self.torch_weights else "keras")

    @property
    def reference_side(self) -> Side:
        return reference_side(self.reference, self.whose_weights)

    @property
    def recorded(self) -> Path | None:
        """The file that stands in for the Keras model, if there is one."""
        if self.recording is None and self.keras and self.keras.lower().endswith(".parity"):
            return path_of(self.keras, self.root)
        return self.recording

    @property
    def keras_specs(self) -> list[str]:
        return [spec for setting in KERAS_SETTINGS if (spec := getattr(self, setting))]

    @property
    def torch_specs(self) -> list[str]:
        return [spec for setting in TORCH_SETTINGS if (spec := getattr(self, setting))]

    def preferring_model(self) -> Pair:
        """The pair without its recording, if the Keras model itself is still there."""
        return replace(self, recording=None) if self.has_keras_model else self

    def files(self) -> list[Path]:
        """The files that it names, whether or not they exist, with their shards."""
        named = (file for spec in self.keras_specs + self.torch_specs if (file := file_of(spec, self.root)))
        return [each for file in named for each in files_behind(file) or [file]]


def as_saved(pairs: Sequence[Pair]) -> list[Pair]:
    """The pairs with their source files as these are now, so that a later change to one can be noticed."""
    files = (file for pair in pairs for file in pair.files() if file.suffix == ".py" and file.is_file())
    texts = {os.path.realpath(file): file.read_bytes() for file in files}
    return [replace(pair, unsaved=tuple(texts.items())) for pair in pairs]
