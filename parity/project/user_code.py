"""Import the code that SPECs name, the way Python would run it, and say where it failed."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from parity.blame import blaming
from parity.errors import CannotCheck, shown
from parity.project.specs import Code, suggestion
from parity.project.surroundings import Surroundings


class UserCode(ExitStack):
    """One pair's code. Each file runs once for the pair, and can import from its folder.

    Run it, and the models that it makes, inside `surroundings`.
    """

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.surroundings = Surroundings(root)
        self._modules: dict[Path | str, ModuleType] = {}
        importlib.invalidate_caches()

    def get(self, code: Code) -> Any:
        value: Any = self._module(code.source)
        for name in code.name.split("."):
            if not hasattr(value, name):
                public = [each for each in dir(value) if not each.startswith("_")]
                raise CannotCheck(f"{shown(code.source)} has no {code.name!r}.{suggestion(name, public)}")
            value = getattr(value, name)
        return value

    def beside(self, code: Code, name: str) -> Code | None:
        """Another name in the same file, if it is there."""
        return Code(code.source, name) if hasattr(self._module(code.source), name) else None

    def make(self, code: Code, is_made: Callable[[Any], bool]) -> Any:
        """The named object, or what it returns if it is a class or function that makes one."""
        value = self.get(code)
        if is_made(value) or not callable(value):
            return value
        if needed := required_arguments(value):
            raise CannotCheck(
                f"{code} needs arguments ({', '.join(needed)}). Name a function that takes none and calls it."
            )
        with blaming(str(code)):
            return value()

    def make_model(self, code: Code, is_model: Callable[[Any], bool]) -> Any:
        model = self.make(code, is_model)
        if isinstance(code.source, str) and model is self.get(code):
            sys.modules.pop(code.source, None)  # weights may be loaded into it, so the next pair must get its own
        return model

    def _module(self, source: Path | str) -> ModuleType:
        if source not in self._modules:
            arguments, sys.argv = sys.argv, [str(source)]  # a script that parses its arguments must not see ours
            try:
                with blaming(f"Importing {shown(source)}"):
                    loaded = self._run(source) if isinstance(source, Path) else importlib.import_module(source)
            finally:
                sys.argv = arguments
            self._modules[source] = loaded
        return self._modules[source]

    def _run(self, file: Path) -> ModuleType:
        file = Path(os.path.abspath(file))
        top, name = file.parent, file.stem.replace(".", "_")
        while (top / "__init__.py").is_file() and top != top.parent:  # inside a package, relative imports work
            top, name = top.parent, f"{top.name}.{name}"
        self.surroundings.search(top)
        self.surroundings.search(file.parent)
        while name in sys.modules:
            name += "_"
        spec = spec_from_file_location(name, file.with_suffix(".py"))
        assert spec is not None  # it is None only for other suffixes
        module = sys.modules[name] = module_from_spec(spec)
        self.callback(_unload, name, module)
        source = SourceFileLoader(name, str(file)).get_data(str(file))  # the loader also knows of unsaved edits
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        return module


def _unload(name: str, module: ModuleType) -> None:
    if sys.modules.get(name) is module:  # and not a namesake that it stood in for
        del sys.modules[name]


def required_arguments(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in that does not say
        return []
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
