"""Two models and the settings to check them with. Nothing is opened until the pair is run."""

from dataclasses import dataclass
from pathlib import Path

from parity.pairs.specs import Code, resolve
from parity.report.data import Weights


@dataclass(frozen=True)
class Pair:
    """The text fields are SPECs or paths as the user wrote them, relative to `root`."""

    name: str
    root: Path
    keras: str | None = None
    torch: str | None = None
    recording: Path | None = None  # checked in place of `keras`, which then serves only to write it
    inputs: str | None = None
    targets: str | None = None
    keras_weights: str | None = None
    torch_weights: str | None = None
    torch_loss: str | None = None
    torch_optimizer: str | None = None
    torch_logits: bool = False
    weights: Weights | None = None
    mapping: tuple[tuple[str, str], ...] = ()
    ignore: tuple[str, ...] = ()
    seed: int = 0
    twin: bool = False  # its two files may also give PARAMETERS, inputs(), targets(), loss() and optimizer()

    @property
    def whose_weights(self) -> Weights:
        """A checkpoint that the user names is judged, not overwritten, unless they say otherwise."""
        return self.weights or ("own" if self.torch_weights else "keras")

    @property
    def recorded(self) -> Path | None:
        """The file that stands in for the Keras model, if there is one."""
        if self.recording is None and self.keras and self.keras.lower().endswith(".parity"):
            return self.root / Path(self.keras).expanduser()
        return self.recording

    @property
    def keras_specs(self) -> list[str]:
        return [spec for spec in (self.keras, self.keras_weights, self.inputs, self.targets) if spec]

    @property
    def torch_specs(self) -> list[str]:
        return [spec for spec in (self.torch, self.torch_weights, self.torch_loss, self.torch_optimizer) if spec]

    def files(self) -> list[Path]:
        """The files that it names, whether or not they exist."""
        found = [resolve(spec, self.root) for spec in self.keras_specs + self.torch_specs]
        sources = [each.source if isinstance(each, Code) else each for each in found]
        return [source for source in sources if isinstance(source, Path)]
