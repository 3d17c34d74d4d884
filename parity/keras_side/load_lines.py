"""For a model that only the user's own code may load, the one line that loads it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from parity.file_kinds import Kind
from parity.keras_side.libraries import HAS_KERAS_3, has_safe_mode, package_of

_UNSAFE = "enable_unsafe_deserialization"
_USE_IT = "If you trust the file, save this line as load.py, and give --keras load.py:model in place of the file:"


def for_lambda(library: Any, path: Path, kind: Kind, compiled: bool) -> str:
    name = package_of(library)
    if kind is not Kind.JSON:
        options = _compile(compiled) + ", safe_mode=False" * has_safe_mode(library)
        code = f"model = {name}.models.load_model({_quoted(path)}{options})"
    else:
        homes = [home for home in ("config", "__internal__") if hasattr(getattr(library, home, None), _UNSAFE)]
        allow = "".join(f"{name}.{home}.{_UNSAFE}(); " for home in homes[:1])
        code = f"{allow}model = {name}.models.model_from_json(open({_quoted(path)}).read())"
    return (
        f"{_USE_IT}\n    import {name}; {code}\n"
        "A Lambda's code runs only in the version of Python that saved it, which --keras-python can name."
    )


def for_saved_model(folder: Path, compiled: bool) -> str:
    if not (folder / "keras_metadata.pb").exists():
        return (
            f"{folder.name} is a TensorFlow SavedModel, which keeps a graph and not layers. Save the Keras model with "
            'model.save("model.keras"), or build it in code and give this folder as --keras-weights.'
        )
    name = "tf_keras" if HAS_KERAS_3 else "keras"
    return (
        f"{folder.name} is a Keras 2 SavedModel, and loading that could run code from the file. {_USE_IT}\n"
        f"    import {name}; model = {name}.models.load_model({_quoted(folder)}{_compile(compiled)})"
    )


def _compile(compiled: bool) -> str:
    return "" if compiled else ", compile=False"


def _quoted(path: Path) -> str:
    """As the pair's code finds it, which runs in the project's folder."""
    here = Path.cwd()
    return json.dumps(os.fspath(path.relative_to(here) if here in path.parents else path), ensure_ascii=False)
