"""Reading of features and labels from `.npy` and `.npz` files."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from ..adapt.labels import validate_present
from ..exceptions import CovlibError
from . import npy
from .feature_rows import FeatureFile, pool_domains
from .formatting import format_names
from .samples import FeatureRow

# Accepted array names, in order of precedence. np.savez calls unnamed arrays arr_0, arr_1, ...
_FEATURE_ARRAY_NAMES = "features", "X", "x", "embeddings", "arr_0"
_LABEL_ARRAY_NAMES = "labels", "y", "Y", "label", "arr_1"


def read_array_domains(
    paths: Mapping[str, Sequence[Path]], labels_paths: Sequence[Path] = ()
) -> dict[str, list[FeatureRow]]:
    """Read and pool each domain's files.

    Args:
        paths: Each domain's files. The first domain is the source, and must have labels.
        labels_paths: A file of labels for each of the source's files, or empty.
    """
    (source_name, source_paths), *other_domains = paths.items()
    if labels_paths and len(labels_paths) != len(source_paths):
        raise CovlibError(
            f"Pass one `labels` for each `source`; got {len(labels_paths)} for {len(source_paths)}."
        )
    files = {
        source_name: [
            _read_source_file(path, labels_path)
            for path, labels_path in zip_longest(source_paths, labels_paths)
        ]
    }
    for name, domain_paths in other_domains:
        files[name] = [read_feature_file(path) for path in domain_paths]
    return pool_domains(files)


def read_feature_file(path: Path, labels_path: Path | None = None) -> FeatureFile:
    """Read a whole file. The labels come from `labels_path`, or else from `path` if it has any."""
    features = np.concatenate(list(read_feature_chunks(path)))
    if labels_path is None:
        if set(npy.list_array_names(path) or ()).isdisjoint(_LABEL_ARRAY_NAMES):
            return FeatureFile(path, features, None, path)
        labels_path = path
    return FeatureFile(path, features, _read_labels(labels_path, len(features)), labels_path)


def read_feature_chunks(path: Path) -> Iterator[np.ndarray]:
    """Yield all features in the file's order, as finite floats of shape [chunk rows, width]."""
    array_names = npy.list_array_names(path)
    array_name = _select_array(path, array_names, _FEATURE_ARRAY_NAMES)
    width = None  # Of the first array. Others may have been appended to the file.

    def validate_header(shape: tuple[int, ...], dtype: np.dtype) -> None:
        nonlocal width
        if not _is_feature_matrix(shape, dtype):
            subject = "they are" if width is None else "an appended array is"
            raise CovlibError(
                f"The features in {path} must be numbers of shape [rows, width]; "
                f"{subject} {dtype.name} of shape {list(shape)}."
            )
        if width is not None and shape[1] != width:
            raise CovlibError(f"{path} has appended arrays of width {width} and {shape[1]}.")
        width = shape[1]

    row_count = 0
    for chunk in npy.read_chunks(path, array_name, validate_header):
        is_finite = np.isfinite(chunk).all(axis=1)
        if not is_finite.all():
            row_index = row_count + is_finite.argmin()
            raise CovlibError(f"{path} has NaN or infinity in row {row_index}.")
        row_count += len(chunk)
        yield chunk.astype(np.float64 if chunk.itemsize > 4 else np.float32, copy=False)
    if not row_count:
        raise CovlibError(f"The features in {path} have no rows; got shape [0, {width}].")
    if array_name == "arr_0" and "arr_1" in (array_names or ()):
        # arr_1 must be labels. If it were a second batch of features, it would be lost silently.
        for _ in _read_label_chunks(path, "arr_1", row_count):
            pass


def _read_source_file(path: Path, labels_path: Path | None) -> FeatureFile:
    file = read_feature_file(path, labels_path)
    if file.labels is None:
        raise CovlibError(
            f"{path} has no labels. Save them too: np.savez(file, features=X, labels=y)."
        )
    return file


def _select_array(
    path: Path, array_names: list[str] | None, candidates: tuple[str, ...]
) -> str | None:
    """Return the first of `candidates` in an archive, or else its only array. None for `.npy`."""
    if array_names is None:
        return None
    if "arr_2" in array_names:
        raise CovlibError(
            f"{path} has more than two unnamed arrays: {format_names(array_names)}. If they are "
            "batches, concatenate them. Name them as in np.savez(file, features=X, labels=y)."
        )
    for name in candidates:
        if name in array_names:
            return name
    if len(array_names) != 1:
        raise CovlibError(
            f"{path} has no array named {candidates[0]}, only {format_names(array_names)}."
        )
    return array_names[0]


def _is_feature_matrix(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Return whether an array is numeric and of shape [rows, width], or [rows, width, 1, ...]."""
    if dtype.kind not in "biuf" or len(shape) < 2 or shape[1] < 1:
        return False
    return all(size == 1 for size in shape[2:])  # A pooling layer leaves such dimensions.


def _read_labels(path: Path, row_count: int) -> list[Any]:
    """Read exactly `row_count` labels, as Python integers, booleans or strings."""
    array_name = _select_array(path, npy.list_array_names(path), _LABEL_ARRAY_NAMES)
    labels: list[Any] = []
    for chunk in _read_label_chunks(path, array_name, row_count):
        if chunk.dtype.kind == "S":
            chunk = np.char.decode(chunk, "utf-8", "surrogateescape")
        elif chunk.dtype.kind == "f":
            chunk = _convert_to_integers(chunk, path, first_row_index=len(labels))
        labels += chunk.tolist()
    if len(labels) != row_count:
        raise CovlibError(f"{path} has {len(labels)} labels for {row_count} rows of features.")
    try:
        validate_present(labels, str(path))
    except ValueError as error:
        raise CovlibError(str(error)) from error
    return labels


def _read_label_chunks(path: Path, array_name: str | None, row_count: int) -> Iterator[np.ndarray]:
    """Yield one-dimensional chunks of an array of shape [rows] or [rows, 1]."""

    def validate_header(shape: tuple[int, ...], dtype: np.dtype) -> None:
        is_column = len(shape) == 1 or shape[1:] == (1,)
        if not is_column or dtype.kind not in "biufSU":
            raise CovlibError(
                f"The labels in {path} ({array_name or 'its only array'}) must be a number or a "
                f"string for each of {row_count} rows; got {dtype.name} of shape {list(shape)}."
            )

    return map(np.ravel, npy.read_chunks(path, array_name, validate_header))


def _convert_to_integers(labels: np.ndarray, path: Path, first_row_index: int) -> np.ndarray:
    """Convert float labels to int64. Raise CovlibError if that would change a value."""
    is_integer = (abs(labels) < 2.0**63) & (labels == labels.round())
    if not is_integer.all():
        index = is_integer.argmin()
        raise CovlibError(
            f"Row {first_row_index + index} of {path} has the label {labels[index]}, and a "
            "numeric label must be an integer."
        )
    return labels.astype(np.int64)
