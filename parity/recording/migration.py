"""Read the description in a file of format 1 as one of format 2. Nothing else knows about format 1.

Format 1 stored steps and no programs. Each step becomes one `Summary` node, from which the same step is derived again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from parity.program.calls import Program, Summary
from parity.program.nodes import Node, Ref, Value
from parity.program.vocabulary import kernel_kind
from parity.recording.data import Array
from parity.recording.programs import encode_program

_KINDS = {"middle probe": "middle", "small probe": "small", "far probe": "far", "own": "data", "training": "training"}


@dataclass
class _Step:
    layer: str
    kind: str
    inputs: list[int]
    outputs: list[int]
    weights: dict[str, int] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


def from_format_1(tree: dict[str, Any], arrays: Mapping[str, Array]) -> dict[str, Any]:
    """Raises `ValueError` if the description is not valid. Only the shapes and the types of `arrays` are read."""
    programs: list[Any] = []

    def migrated(one: Any) -> Any:
        steps = msgspec.convert(one.get("steps", []), list[_Step])
        result = {**one, "kind": _KINDS.get(one["name"], "rows"), "steps": None}
        if result["kind"] == "rows":
            return result
        tensors = [arrays[tensor["$array"]] for tensor in one["tensors"]]
        values = [Value(tensor.shape, tensor.dtype.name) for tensor in tensors]
        program = Program(tree["outline"]["name"], "", values, list(map(_node, steps)), one["inputs"], one["outputs"])
        programs.append(encode_program(program, str))
        return {**result, "program": len(programs) - 1, "stored": list(range(len(values)))}

    try:
        training = tree["training"]
        return {
            **tree,
            "outline": {**tree["outline"], "format": 1},
            "probes": list(map(migrated, tree["probes"])),
            "runs": list(map(migrated, tree["runs"])),
            "training": training and {**training, "forward": migrated(training["forward"])},
            "programs": programs,
        }
    except (msgspec.ValidationError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its description is not valid in format 1 ({error})") from error


def _node(step: _Step) -> Node:
    """Format 1 named raw operations by their kernels, and had its own word for the size of a table."""
    settings = dict(step.settings)
    if "ops" in settings:
        settings["ops"] = list(dict.fromkeys(map(kernel_kind, settings["ops"])))
    if "op" in settings:
        settings["op"] = kernel_kind(settings["op"])
    if step.kind == "Embedding" and "rows" in settings:
        settings["input_dim"] = settings.pop("rows")
    args = tuple(map(Ref, step.inputs))
    return Summary(step.kind, args, {}, step.outputs, step.layer, config=settings, weights=step.weights)
