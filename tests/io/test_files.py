"""Atomic writes, and writes to streams."""

import errno
import os
from pathlib import Path

import pytest

from covlib import CovlibError
from covlib.io.files import write_atomically


def test_failed_write_leaves_only_the_previous_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "model"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(CovlibError, match="model: No space left"):
        write_atomically(path, b"new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_symbolic_link_is_followed(tmp_path):
    link = tmp_path / "link"
    link.symlink_to("real")
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert (tmp_path / "real").read_bytes() == b"new"


def test_pipe_is_written_in_place(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"new")
        assert reader.read() == b"new"


def test_replaced_file_keeps_its_permissions(tmp_path):
    path = tmp_path / "model"
    path.touch(0o600)
    write_atomically(path, b"new")
    assert path.stat().st_mode & 0o777 == 0o600


def test_descriptor_is_written_at_its_offset(tmp_path):
    """This is the case `{ echo before; covlib predict --out /dev/stdout; echo after; } > log`."""
    with (tmp_path / "log").open("wb", buffering=0) as file:
        file.write(b"before ")
        write_atomically(Path(f"/dev/fd/{file.fileno()}"), b"new")
        file.write(b" after")
    assert (tmp_path / "log").read_bytes() == b"before new after"
