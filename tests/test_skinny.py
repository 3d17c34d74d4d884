"""`skinny/` declares the main package, less TensorFlow and Keras. `make install-test` installs it."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
MAIN, SKINNY = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "skinny"))


def test_it_requires_all_but_tensorflow_and_keras():
    kept = [each for each in MAIN["project"]["dependencies"] if not re.match(r"(tensorflow|keras|tf_keras)\b", each)]
    assert SKINNY["project"]["dependencies"] == kept


def test_it_is_the_same_package_otherwise():
    for key in ("requires-python", "license", "scripts", "entry-points"):
        assert SKINNY["project"][key] == MAIN["project"][key]
    assert SKINNY["build-system"] == MAIN["build-system"]
