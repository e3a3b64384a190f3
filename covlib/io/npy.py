"""Streaming access to `.npy` and `.npz` files that accounts for every byte in them.

`np.load` returns only the first of several arrays that were appended to one file, and only the
last of several archives. It also loads a whole member of an archive into memory.
"""

import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from zipfile import ZipExtFile, ZipFile

import numpy as np

from ..exceptions import CovlibError
from .formatting import format_names

_MAX_CHUNK_ROWS = 4096
_MAX_CHUNK_BYTES = 8 * 2**20
# A zip archive ends with this record (the "end of central directory"), followed by its comment.
_ZIP_END_SIGNATURE = b"PK\x05\x06"
_ZIP_END_BYTES = 22

HeaderValidator = Callable[[tuple[int, ...], np.dtype], None]


def list_array_names(path: Path) -> list[str] | None:
    """Return the names of the arrays in a `.npz` file, or None for any other file.

    Raises:
        CovlibError: If the file contains data that these names do not give access to.
    """
    if path.exists() and not path.is_file():  # A pipe could not be opened a second time.
        raise CovlibError(f"{path} must be a regular .npy or .npz file.")
    with _translate_errors(path), path.open("rb") as file:
        if file.read(2) != b"PK":
            return None
        with ZipFile(file) as archive:
            members = archive.infolist()
            file.seek(-_ZIP_END_BYTES - len(archive.comment), os.SEEK_END)
        has_trailing_data = file.read(len(_ZIP_END_SIGNATURE)) != _ZIP_END_SIGNATURE
    has_leading_data = min((member.header_offset for member in members), default=0) > 0
    names = [
        member.filename.removesuffix(".npy")
        for member in members
        if member.filename.endswith(".npy")
    ]
    has_duplicates = len(set(names)) < len(names)
    if has_leading_data or has_trailing_data or has_duplicates:
        raise CovlibError(
            f"{path} was appended to, and only part of it can be read: {format_names(names)}. "
            "Concatenate the batches, and save them with one call to np.savez."
        )
    return names


def read_chunks(
    path: Path, array_name: str | None, validate_header: HeaderValidator
) -> Iterator[np.ndarray]:
    """Yield all rows of an array, and of any arrays appended to it, in chunks of bounded size.

    Args:
        path: A `.npy` or `.npz` file.
        array_name: The array's name in a `.npz` file, or None for a `.npy` file.
        validate_header: Called with each array's shape and dtype before its data is read. It must
            reject an array of zero dimensions.
    """
    with _translate_errors(path), ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        if array_name is not None:
            archive = stack.enter_context(ZipFile(file))
            file = stack.enter_context(archive.open(f"{array_name}.npy"))
        while True:
            shape, is_fortran_order, dtype = _read_header(file)
            if dtype.hasobject:
                raise CovlibError(
                    f"{path} contains Python objects, which are not safe to load. "
                    "Save features with .astype(float), and labels with .astype(str)."
                )
            validate_header(shape, dtype)
            if is_fortran_order and isinstance(file, ZipExtFile):
                # Seeking in a zip member decompresses it again, or disables its checksum.
                seekable_copy = stack.enter_context(SpooledTemporaryFile(8 * _MAX_CHUNK_BYTES))
                shutil.copyfileobj(file, seekable_copy)
                seekable_copy.seek(0)
                file = seekable_copy
            yield from _read_rows(file, shape, dtype, is_fortran_order)
            if not file.read(1):
                return
            file.seek(-1, os.SEEK_CUR)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Raise CovlibError for a failure to read or parse `path`."""
    try:
        yield
    except (CovlibError, MemoryError):
        raise
    except OSError as error:
        raise CovlibError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # NumPy, zipfile and zlib each raise their own types.
        raise CovlibError(
            f"{path} is corrupt, or is neither an image directory nor a .npy or .npz file: {error}. "
            "A table's name must end in .csv, .tsv or .parquet."
        ) from error


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return an array's shape, whether it is in Fortran order, and its dtype."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _read_rows(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, is_fortran_order: bool
) -> Iterator[np.ndarray]:
    """Yield one array's rows, as [rows, columns], and leave `file` at the end of its data."""
    if min(shape) < 0:
        raise ValueError(f"its header has the shape {shape}")
    row_count, column_count = shape[0], math.prod(shape[1:])
    row_bytes = column_count * dtype.itemsize
    max_chunk_rows = max(1, min(_MAX_CHUNK_ROWS, _MAX_CHUNK_BYTES // row_bytes))
    data_offset = file.tell()

    def read_values(count: int) -> np.ndarray:
        content = file.read(count * dtype.itemsize)
        if len(content) < count * dtype.itemsize:
            raise ValueError(f"it ends inside an array of shape {list(shape)}")
        return np.frombuffer(content, dtype)

    for start in range(0, row_count, max_chunk_rows):
        chunk_rows = min(max_chunk_rows, row_count - start)
        if is_fortran_order:
            columns = []
            for column_index in range(column_count):
                file.seek(data_offset + (column_index * row_count + start) * dtype.itemsize)
                columns.append(read_values(chunk_rows))
            yield np.stack(columns, axis=1)
        else:
            yield read_values(chunk_rows * column_count).reshape(chunk_rows, column_count)
