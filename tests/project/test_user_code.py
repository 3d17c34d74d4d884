"""SPECs name code as people lay it out, and its failures are located."""

import os
import py_compile
import sys
from importlib import import_module
from pathlib import Path

import pytest

from parity.errors import CannotCheck
from parity.project.specs import Code, locate, resolve
from parity.project.user_code import UserCode


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def make(root, spec):
    with UserCode(root) as code, code.surroundings:
        return code.make_model(locate(spec, root), lambda value: isinstance(value, list))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (r"C:\my models\net.py:build", Code(Path(r"C:\my models\net.py"), "build")),
        (r"C:\my models\net.keras", Path(r"C:\my models\net.keras")),
        ("D:/data/x.npy", Path("D:/data/x.npy")),
        ("run 10:30/net.py:Zoo.small", Code(Path("run 10:30/net.py"), "Zoo.small")),
        ("package.module:Net", Code("package.module", "Net")),
    ],
)
def test_spec_forms(spec, expected):
    assert resolve(spec, Path()) == expected


@pytest.mark.parametrize("name", ["instance", "function", "Class", "Zoo.small"])
def test_a_name_may_be_the_thing_or_make_it(tmp_path, name):
    source = """
instance = [1]
def function(size=1): return [size]
class Class(list):
    def __init__(self): super().__init__([1])
class Zoo: small = function
"""
    write(tmp_path, {"my models/net.py": source})
    assert make(tmp_path, f"my models/net.py:{name}") == [1]


def test_each_file_gets_its_own_siblings(tmp_path):
    for number in (1, 2):
        write(tmp_path, {f"{number}/net.py": "from sizes_ import model", f"{number}/sizes_.py": f"model = [{number}]"})
    path = list(sys.path)

    assert [make(tmp_path, f"{number}/net.py:model") for number in (1, 2, 1)] == [[1], [2], [1]]
    assert sys.path == path


@pytest.mark.parametrize("spec", ["zoo_/net.py:model", "zoo_.net:model"])
def test_a_model_in_a_package_imports_relatively_and_is_never_shared(tmp_path, spec):
    files = {"__init__": "", "net": "from .size import SIZE\nmodel = [SIZE]", "size": "SIZE = 4"}
    write(tmp_path, {f"zoo_/{name}.py": text for name, text in files.items()})

    make(tmp_path, spec).append("weights")

    assert make(tmp_path, spec) == [4]


def test_a_file_may_be_named_like_a_loaded_module_and_parse_its_arguments(tmp_path):
    source = "import argparse, sys\nmodel = [argparse.ArgumentParser().parse_args(), __name__ in sys.modules]"
    write(tmp_path, {"argparse.py": source})
    real = sys.modules["argparse"]

    assert make(tmp_path, "argparse.py:model") == [real.Namespace(), True]
    assert sys.modules["argparse"] is real


def test_an_edit_of_the_same_size_is_seen_at_once(tmp_path):
    for eps in ("1e-5", "1e-3"):
        write(tmp_path, {"net.py": f"model = [{eps}]"})
        assert make(tmp_path, "net.py:model") == [float(eps)]


@pytest.mark.parametrize("spec", ["net.py:model", "net:model", "settings_:model"])
def test_bytecode_never_hides_an_edit_of_the_same_size_and_second(tmp_path, spec):
    write(tmp_path, {"net.py": "from settings_ import model", "settings_.py": "model = [1e-3]"})
    file = tmp_path / "settings_.py"
    py_compile.compile(file, doraise=True, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    then = file.stat()
    file.write_text("model = [1e-5]")
    os.utime(file, ns=(then.st_atime_ns, then.st_mtime_ns))

    assert make(tmp_path, spec) == [1e-5]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def biuld(): pass", "has no 'build'. Did you mean 'biuld'?"),
        ("def build(width, depth=1): pass", r"needs arguments \(width\)"),
        ("def build():\n    return 1 / 0", r"net.py:build raised ZeroDivisionError: .*net.py, line 2\)"),
        ("import sys\nsys.exit(1)", r"Importing .*net.py called sys.exit\(1\) .*line 2\)"),
        ("def build(:", "SyntaxError.*line 1"),
        ("import not_installed_", "No module named 'not_installed_'"),
    ],
)
def test_failures_name_the_cause(tmp_path, source, message):
    write(tmp_path, {"net.py": source})
    with pytest.raises(CannotCheck, match=message):
        make(tmp_path, "net.py:build")


@pytest.mark.parametrize("entry", ["'src'", "os.path.abspath('src')", "os.path.abspath(f'{os.getcwd()}-shared')"])
def test_a_folder_that_one_project_adds_to_the_import_path_is_not_searched_for_the_next(tmp_path, entry):
    for number in (1, 2):
        write(tmp_path, {f"{number}/net.py": f"import os, sys\nsys.path.append({entry})\nfrom sizes_ import model"})
        write(tmp_path, {f"{number}{folder}/sizes_.py": f"model = [{number}]" for folder in ("/src", "-shared")})
    path = list(sys.path)

    assert [make(tmp_path / str(number), "net.py:model") for number in (1, 2)] == [[1], [2]]
    assert sys.path == path


@pytest.mark.parametrize(
    ("module", "spec"),
    [
        ("net_", "net_:model"),
        ("net_", "net_.py:model"),
        ("net_", "port.py:model"),
        ("lib_.net", "lib_.net:model"),
        ("lib_.net", "port.py:model"),
    ],
)
def test_a_module_that_a_test_imported_from_another_project_does_not_stand_in(tmp_path, monkeypatch, module, spec):
    for number in (1, 2):
        files = {f"{module.replace('.', '/')}.py": f"model = [{number}]", "port.py": f"from {module} import model"}
        write(tmp_path / str(number), files)
    monkeypatch.syspath_prepend(tmp_path / "1")
    imported = import_module(module)
    try:
        assert make(tmp_path / "2", spec) == [2]
        assert sys.modules[module] is imported
    finally:
        for name in {module, module.partition(".")[0]}:
            del sys.modules[name]
