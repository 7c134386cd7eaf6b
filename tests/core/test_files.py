"""Atomic writes of result files."""

import errno
import stat

import pytest

from rilievo.errors import InvalidRequestError, translate_file_errors
from rilievo.io.directories import write_atomically
from rilievo.io.files import File


def test_replaced_file_keeps_its_permissions(tmp_path):
    (path := tmp_path / "face.glb").touch(0o600)
    File(b"mesh", "glb").save(path)
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"mesh", 0o600)


def test_failed_write_keeps_the_file_and_names_it(tmp_path):
    (path := tmp_path / "staff.backup").write_bytes(b"earlier")
    expected_error = pytest.raises(InvalidRequestError, match=r"No space left on device: .*staff\.backup")
    with expected_error, translate_file_errors(), write_atomically(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]
