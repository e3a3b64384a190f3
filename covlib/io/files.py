"""Atomic file writes. Pipes, devices and open descriptors are written in place."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..exceptions import CovlibError


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Write `content` through `open_output`, so that a failure leaves the previous file intact."""
    with open_output(path, durable=durable) as file:
        file.write(content)


@contextmanager
def open_output(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` atomically if the body succeeds.

    Args:
        path: The destination. If it is a stream (see `is_stream`), it is written in place.
        durable: Whether to synchronize the file to disk before it replaces the previous one.

    Raises:
        CovlibError: If opening or writing raises an OSError.
    """
    try:
        with _open_stream(path) if is_stream(path) else _open_replacement(path, durable) as file:
            yield file
    except OSError as error:
        raise CovlibError(f"Cannot write {path}: {error.strerror}.") from error


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or an open descriptor, which must not be replaced."""
    if _find_descriptor(path) is not None:
        return True
    return os.path.exists(path) and not path.is_file()


def _find_descriptor(path: Path) -> int | None:
    """Return N if `path` is or links to /dev/fd/N, as /dev/stdout does."""
    if not os.path.exists(path):
        return None
    if os.path.realpath(path.parent) == os.path.realpath("/dev/fd") and path.name.isdecimal():
        return int(path.name)
    return _find_descriptor(path.parent / path.readlink()) if path.is_symlink() else None


def _open_stream(path: Path) -> BinaryIO:
    # Opening /dev/stdout again would lose the offset and append mode that the shell set.
    descriptor = _find_descriptor(path)
    return open(path if descriptor is None else os.dup(descriptor), "wb")


@contextmanager
def _open_replacement(path: Path, durable: bool) -> Iterator[BinaryIO]:
    """Open a temporary file, and rename it to `path` if the body succeeds."""
    real_path = Path(os.path.realpath(path))
    real_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = real_path.parent / f".{uuid.uuid4().hex}"
    try:
        with temporary_path.open("wb") as file:
            with suppress(OSError):  # A new file, or a file system without permissions.
                shutil.copymode(real_path, temporary_path)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(real_path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()
