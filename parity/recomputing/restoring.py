"""Put back what a file left out of one pass."""

from dataclasses import replace
from pathlib import Path

from parity.errors import CannotCheck, summary
from parity.recomputing import samples
from parity.recomputing.chain import Chain
from parity.recording import seeded
from parity.recording.data import Array, Omitted, Pass
from parity.recording.file import FileRecording

_ADVICE = "Record it again, or check with the release of keras-torch-parity that recorded it."


def restored(run: Pass, omitted: Omitted, file: FileRecording) -> Pass:
    """Raises `CannotCheck` unless every tensor that is computed again has the samples of Keras's."""
    try:
        run = replace(run, tensors=_with_noises(run, omitted), omitted=None)
        chain = Chain(run, file, is_keras_2=omitted.is_keras_2)
        run.tensors = _confirmed(chain.computed(omitted.tensors, rounds=True), chain, omitted, file.path)
        if omitted.corrections:
            run.corrected = _confirmed(chain.computed(omitted.tensors, rounds=False), chain, omitted, file.path)
        for each in omitted.corrections:
            run.corrected[each.tensor] = values = run.corrected[each.tensor].copy()
            values.flat[slice(None) if each.positions is None else each.positions] = each.values.ravel()
    except (CannotCheck, MemoryError):
        raise
    except Exception as error:
        raise CannotCheck(
            f"{file.path}: the values of the pass {run.name!r} cannot be computed again ({summary(error)}). {_ADVICE}"
        ) from error
    return run


def _with_noises(run: Pass, omitted: Omitted) -> list[Array]:
    assert run.program is not None
    tensors = list(run.tensors)
    for noise in omitted.noises:
        shape, index = run.program.values[run.stored[noise.tensor]].shape, run.inputs.index(noise.tensor)
        tensors[noise.tensor] = seeded.probe_input(shape, run.seed, index, noise.size, spread=noise.spread)
    return tensors


def _confirmed(tensors: list[Array], chain: Chain, omitted: Omitted, path: Path) -> list[Array]:
    layers = {tensor: producer.step.layer for producer in chain.producers for tensor in producer.results}
    for tensor, stored, tolerance in zip(omitted.tensors, omitted.samples, omitted.tolerances, strict=True):
        if not (gap := samples.gap(stored, tensors[tensor])) <= tolerance:
            raise CannotCheck(
                f"{path}: the layer {layers[tensor]!r}, computed again for the pass {chain.run.name!r}, is {gap:.2g}"
                f" from the samples of Keras's values, where {tolerance:.2g} is allowed. {_ADVICE}"
            )
    return tensors
