"""Build from the main package's files, as its own pyproject.toml lists them."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

HERE = Path(__file__).parent
CARRIED = "main"  # a source archive has no folder above it, so it carries those files in this one
MAIN = HERE / CARRIED if (HERE / CARRIED).is_dir() else HERE.parent
SETTINGS = tomllib.loads((MAIN / "pyproject.toml").read_text(encoding="utf-8"))


class Version(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["version"] = SETTINGS["project"]["version"]


class Source(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        wheel = SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]
        if self.target_name == "sdist":
            places = {name: f"{CARRIED}/{name}" for name in (*wheel["only-include"], "pyproject.toml", "LICENSE")}
        else:
            places = {name: wheel["sources"].get(name, name) for name in wheel["only-include"]}
            build_data["extra_metadata"][str(MAIN / "LICENSE")] = "LICENSE"
        build_data["force_include"].update({str(MAIN / name): place for name, place in places.items()})
