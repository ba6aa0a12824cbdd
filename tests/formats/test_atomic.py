"""A file's name holds the old content or the new, never a part."""

import errno

import pytest

from caffec.diagnostics import Diagnostic
from caffec.formats.atomic import replacing


def test_replaces_through_a_link_and_keeps_permissions(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_text("old")
    file.chmod(0o600)
    link.symlink_to(file)
    with replacing(link) as temporary:
        temporary.write_text("new")
        assert file.read_text() == "old"
    assert file.read_text() == "new" and file.stat().st_mode & 0o777 == 0o600
    assert link.is_symlink() and sorted(tmp_path.iterdir()) == [file, link]


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "full"), Diagnostic), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failure_leaves_the_old_file_and_nothing_else(tmp_path, failure, raised):
    file = tmp_path / "file"
    file.write_text("old")
    with pytest.raises(raised), replacing(file) as temporary:
        temporary.write_text("ne")
        raise failure
    assert file.read_text() == "old" and list(tmp_path.iterdir()) == [file]


def test_missing_folder_is_named(tmp_path):
    with pytest.raises(Diagnostic, match="create its folder"), replacing(tmp_path / "missing" / "file"):
        pass
