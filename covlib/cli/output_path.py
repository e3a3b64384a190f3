"""Validation of an output path, before a command starts its work."""

import os
from collections.abc import Callable
from pathlib import Path

from ..exceptions import CovlibError
from ..io.files import is_stream


def validate_output_path(
    path: Path, is_same_kind: Callable[[Path], bool], kind: str, flag: str = "--out"
) -> None:
    """Raise CovlibError unless `path` is writable, and is new, empty, a stream or an earlier output.

    No command reads the kind of file that it writes, so this protects the inputs too.

    Args:
        path: The value of `flag`.
        is_same_kind: Returns whether an existing file is an earlier output of this command.
        kind: A description of such a file, for the message.
        flag: The option, for the message.
    """
    if os.path.isdir(path):
        raise CovlibError(f"{flag} must be a file; got the directory {path}.")
    if is_stream(path):
        return
    # The real path is what gets replaced, even if `path` passes through a missing directory.
    real_path = Path(os.path.realpath(path))
    if os.path.exists(real_path):
        if not os.access(real_path, os.R_OK | os.W_OK):
            raise CovlibError(f"Cannot write {path}: permission denied.")
        is_replaceable = real_path.is_file() and (
            real_path.stat().st_size == 0 or is_same_kind(real_path)
        )
        if not is_replaceable:
            raise CovlibError(
                f"{flag} would overwrite {path}, which is not {kind}. "
                "Choose another path, or delete that file."
            )
    directory = next(parent for parent in real_path.parents if os.path.exists(parent))
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise CovlibError(f"Cannot write {path}: {directory} is not a writable directory.")
