import errno
import os
import stat

import pytest

from parity.atomic import atomic_path
from parity.errors import CannotCheck


def test_the_file_changes_only_at_the_end(tmp_path):
    path = tmp_path / "model.weights.h5"
    path.write_text("old")

    with atomic_path(path) as temporary:
        temporary.write_text("new")
        assert temporary.name.endswith(".weights.h5")
        assert path.read_text() == "old"

    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"model.weights.h5": "new"}


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
        (OSError(errno.ENOSPC, "No space left on device"), CannotCheck, "cannot write .*out: No space left"),
    ],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, failure, raised, message):
    path = tmp_path / "out"
    path.write_text("old")

    with pytest.raises(raised, match=message), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise failure

    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"out": "old"}


def test_permissions_are_those_that_open_would_give(tmp_path):
    ordinary, new, existing = tmp_path / "ordinary", tmp_path / "new", tmp_path / "existing"
    ordinary.touch()
    existing.touch(0o640)

    for path in (new, existing):
        with atomic_path(path) as temporary:
            temporary.chmod(0o600)

    assert new.stat().st_mode == ordinary.stat().st_mode
    assert stat.S_IMODE(existing.stat().st_mode) == 0o640


def test_a_write_protected_file_is_not_replaced_even_by_the_superuser(tmp_path):
    (tmp_path / "out").touch(0o444)

    with pytest.raises(CannotCheck, match="write-protected"), atomic_path(tmp_path / "out"):
        pytest.fail("the block ran")


def test_a_link_is_written_through_in_the_format_of_its_own_name(tmp_path):
    (tmp_path / "link").symlink_to("real")

    with atomic_path(tmp_path / "link") as temporary:
        assert temporary.name.endswith(".link")
        temporary.write_text("new")

    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"


@pytest.mark.parametrize(
    ("name", "cause"), [("folder", "not a file"), ("pipe", "not a file"), ("absent/out", "No such file or directory")]
)
def test_a_path_that_cannot_be_a_file_is_refused_before_any_work(tmp_path, name, cause):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")

    with pytest.raises(CannotCheck, match=cause), atomic_path(tmp_path / name):
        pytest.fail("the block ran")
