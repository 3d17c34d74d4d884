"""The Python interface. The frameworks are imported only when a function needs them."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity import frameworks
from parity.checks.options import Options
from parity.errors import CannotCheck
from parity.program.nodes import Span
from parity.program.origins import open_calls
from parity.recording.data import Recording
from parity.report.data import Finding, Side, Weights, reference_side
from parity.report.report import Report
from parity.report.wording import relative
from parity.source.edits.reading import given_as
from parity.source.edits.text import Files
from parity.source.port.request import Request, require_room

if TYPE_CHECKING:
    from parity.checks.engine import Outcome
    from parity.keras_side.live import LiveRecording


def check(
    keras_model: Any,
    torch_model: Any,
    inputs: Any = None,
    *,
    weights: Weights = "keras",
    targets: Any = None,
    torch_loss: Callable[[Any, Any], Any] | None = None,
    torch_optimizer: Callable[[Any], Any] | None = None,
    torch_logits: bool = False,
    torch_inputs: Callable[[Any], Any] | None = None,
    mapping: Mapping[str, str] | None = None,
    ignore: Sequence[str] = (),
    seed: int = 0,
    reference: Side | None = None,
) -> Report:
    """Show that two models compute the same thing, or say where they differ, why, and what to change.

    Both models and the global random states are left as they were. Raises `CannotCheck` when
    there can be no verdict.

    Args:
        keras_model: A Keras 3 or `tf_keras` model, or the path of a recording.
        torch_model: A `torch.nn.Module`.
        inputs: An array, or a list or dict of arrays, as Keras takes them. Made up when left out.
        weights: Whose weights both sides run on: "keras", "torch", or "own" for each its own.
        targets: With the next two, adds the training check. Keras's side comes from `compile()`.
        torch_loss: `(output, target) -> scalar`.
        torch_optimizer: `(parameters) -> Optimizer`, or a scheduler around one.
        torch_logits: PyTorch returns the scores before Keras's final softmax or sigmoid.
        torch_inputs: From Keras's inputs to PyTorch's argument, tuple of arguments or dict of keywords.
        mapping: `{keras layer: torch module}`, to pin part of the pairing.
        ignore: Rules to waive, each as "rule" or "rule:layer".
        seed: For the probes and made-up inputs.
        reference: The side that is right, "keras" or "torch". Lines and fixes are for the other one.
            By default it is the side whose weights are used, or Keras if each has its own.
    """
    frameworks.require("torch")
    from parity.checks.engine import compare
    from parity.source.edits.offers import for_port
    from parity.source.edits.torch_port import TorchPort

    if targets is not None and (torch_loss is None or torch_optimizer is None):
        raise CannotCheck("the training check needs all of targets, torch_loss and torch_optimizer")
    waivers = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    options = Options(weights, torch_loss, torch_optimizer, torch_logits, mapping, waivers, torch_inputs)
    file = relative(os.fspath(keras_model)) if isinstance(keras_model, str | os.PathLike) else None
    side = reference_side(reference, weights)

    def compared() -> "Outcome":
        return compare(_recording(keras_model, inputs, targets, seed, side), torch_model, options)

    calls = open_calls(sys._getframe(), lambda _: False)[:1]
    if side == "keras":
        report = for_port(compared(), TorchPort(torch_model, options, Files(), calls)).report
    else:
        report = _for_keras(None if file else keras_model, compared, calls)
    return replace(report, recording=file)


def assert_parity(keras_model: Any, torch_model: Any, inputs: Any = None, **options: Any) -> Report:
    """Like `check`, but a mismatch raises `AssertionError` with the report."""
    __tracebackhide__ = True
    report = check(keras_model, torch_model, inputs, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report


def copy_weights(
    source: Any,
    target: Any,
    inputs: Any = None,
    *,
    mapping: Mapping[str, str] | None = None,
    torch_inputs: Callable[[Any], Any] | None = None,
) -> None:
    """Copy every weight from a Keras model or recording to a PyTorch model, or from PyTorch to Keras.

    If some weight has no counterpart, raises `CannotCheck` and copies nothing. It does not judge
    the models; `check` does.
    """
    frameworks.require("torch")
    from parity.checks import copying
    from parity.torch_side.building import is_model

    if not is_model(source):
        copying.to_torch(_recording(source, inputs), target, mapping or {}, torch_inputs)
        return
    recording = _live(target, inputs, side="torch")
    recording.assign(copying.for_keras(recording, source, mapping or {}, torch_inputs))


def record(
    keras_model: Any, path: str | os.PathLike[str], inputs: Any = None, *, targets: Any = None, seed: int = 0
) -> None:
    """Save the Keras side of a check. The file holds the model's weights and the inputs given."""
    from parity.recomputing import files

    destination = Path(path).absolute()  # before the model runs, since it may change the current folder
    files.write(_live(keras_model, inputs, targets, seed), destination)


def port(
    keras_model: Any,
    path: str | os.PathLike[str],
    inputs: Any = None,
    *,
    targets: Any = None,
    torch_logits: bool = False,
    force: bool = False,
) -> Report:
    """Write the model in PyTorch, with its weights beside it as `.safetensors`, and check what was written.

    Raises `CannotCheck` if a file exists and `force` is not set, or if a part of the model has to be written by hand.
    The rest is written then, and the message names the part.

    Args:
        keras_model: A Keras 3 or `tf_keras` model, or the path of a recording.
        path: The `.py` file to write.
        inputs: An array, or a list or dict of arrays, as Keras takes them. Made up when left out.
        targets: For a compiled model, adds the training check.
        torch_logits: Leave Keras's final softmax or sigmoid out.
        force: Replace existing files.
    """
    request = Request(Path(path).absolute(), torch_logits, force)
    require_room(request.path, force=force)
    frameworks.require("torch")
    from parity.source.port import porting

    return porting.port(_recording(keras_model, inputs, targets), request).report


def _for_keras(model: Any, compared: Callable[[], "Outcome"], calls: tuple[Span, ...]) -> Report:
    """Check with Keras as the port. A fix that only sets something is tried on the live layers."""
    from parity.source.edits import loop
    from parity.source.edits.keras_port import KerasPort
    from parity.source.edits.offers import for_port

    outcome, files = compared(), Files()
    if model is None:
        return for_port(outcome, KerasPort({}, files, None)).report
    from parity.keras_side import as_port, origins

    checked = for_port(outcome, KerasPort(origins.made(model), files, given_as(files, calls, "keras_model")))

    def with_fixes(findings: Sequence[Finding]) -> Report:
        try:
            with as_port.with_settings(model, [checked.settings[finding] for finding in findings]):
                return replace(compared().report, reference="torch")
        except CannotCheck as error:
            return Report(checked.report.name, "error", reason=str(error))

    return loop.confirmed(checked.report, [each for each, fix in checked.settings.items() if fix], with_fixes)


def _recording(keras_model: Any, inputs: Any, targets: Any = None, seed: int = 0, side: Side = "keras") -> Recording:
    if isinstance(keras_model, str | os.PathLike):
        from parity.recomputing.files import Recomputed
        from parity.recording import file
        from parity.recording.same_data import require_same_data

        recording = file.read(Path(keras_model))
        require_same_data(recording, inputs, targets, channels_first=side == "torch")
        return Recomputed(recording)
    return _live(keras_model, inputs, targets, seed, side)


def _live(keras_model: Any, inputs: Any, targets: Any = None, seed: int = 0, side: Side = "keras") -> "LiveRecording":
    frameworks.require("tensorflow", "keras")
    from parity.keras_side import as_port
    from parity.keras_side.live import LiveRecording

    return (as_port.recording if side == "torch" else LiveRecording)(keras_model, inputs, targets=targets, seed=seed)
