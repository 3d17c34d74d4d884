"""Where a pair's port goes, and how `parity check` is told of that pair."""

from pathlib import Path

from parity.errors import CannotCheck, shown
from parity.project.outputs import require_writable
from parity.project.pair import KERAS_SETTINGS, Pair
from parity.project.specs import file_of
from parity.source.port.request import Request, require_room


def port_request(pair: Pair, output: Path | None, *, force: bool) -> Request:
    """Without `output`, the port is the file that the pair names, or a twin's missing half."""
    is_twin = pair.twin and output is None
    if is_twin:
        output = pair.root / "models_torch" / f"{pair.own_name}.py"
        output.parent.mkdir(exist_ok=True)
    if not (path := output or (pair.torch and file_of(pair.torch, pair.root))):
        raise CannotCheck("Say where to write the port, with -o FILE.py.")
    require_room(path, force=force)
    inputs = [file for spec in pair.keras_specs if (file := file_of(spec, pair.root))]
    require_writable([path, path.with_suffix(".safetensors")], inputs)
    return Request(path, pair.torch_logits, force, pair.name, [pair.name] if is_twin else _flags(pair), is_twin)


def _flags(pair: Pair) -> list[str]:
    if not pair.has_keras_model and pair.recorded:
        return ["--keras", shown(pair.recorded)]
    given = {name: getattr(pair, name) for name in (*KERAS_SETTINGS, "keras_python", "seed")}
    if pair.twin:  # a flag does not look for these beside the model
        source = (pair.root / f"models_keras/{pair.own_name}.py").read_bytes()
        beside = (name for name in ("inputs", "targets") if f"def {name}(".encode() in source)
        given |= {name: given[name] or f"models_keras/{pair.own_name}.py:{name}" for name in beside}
    return [word for name, value in given.items() if value for word in (f"--{name.replace('_', '-')}", str(value))]
