"""Read the inputs and targets that the worker cannot: its interpreter may have none of our libraries."""

from pathlib import Path
from typing import Any

from parity import frameworks
from parity.blame import blaming
from parity.file_kinds import DATA_LIMIT, Kind, kind_of
from parity.project.pair import Pair
from parity.project.specs import Code, Member, file_and_member, resolve


def read_for_worker(pair: Pair) -> dict[str, Any]:
    """By setting, the arrays or the table in each file that is not NumPy's."""
    specs = {"inputs": pair.inputs, "targets": pair.targets}
    named = {setting: resolve(spec, pair.root) for setting, spec in specs.items() if spec}
    files = {setting: file_and_member(found) for setting, found in named.items() if not isinstance(found, Code)}
    with blaming("Reading the data"):
        data = {setting: content for setting in files if (content := _read(*files[setting])) is not None}
    inputs, targets = named.get("inputs"), named.get("targets")
    if isinstance(targets, Member) and targets.source == inputs and kind_of(targets.source, DATA_LIMIT) is Kind.TEXT:
        data["inputs"] = data["inputs"].without(data["targets"].names)  # one table has both
    return data


def _read(path: Path, member: str | None) -> Any:
    kind = kind_of(path, DATA_LIMIT)
    if kind is Kind.TEXT:
        from parity.project.spreadsheets import read_table

        table = read_table(path)
        return table if member is None else table.chosen(member)
    if kind in (Kind.TORCH, Kind.PICKLE, Kind.SAFETENSORS):
        frameworks.require("torch")
        from parity.project.arrays import arrange_arrays
        from parity.torch_side.reading import read_tensors

        return arrange_arrays(read_tensors(path, member), path, member)
    return None
