"""Validation and pooling of feature rows, independent of the format of their files."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..adapt.labels import validate_source_labels
from ..exceptions import CovlibError
from .formatting import format_names
from .samples import FeatureRow


class FeatureFile(NamedTuple):
    """The contents of one input file. Each file format has a reader that returns this."""

    path: Path
    features: np.ndarray  # [rows, width]
    labels: list[Any] | None  # A target's may include None.
    labels_path: Path  # The file that the labels came from, which may be `path`.


def pool_domains(files: Mapping[str, Sequence[FeatureFile]]) -> dict[str, list[FeatureRow]]:
    """Check that the files are consistent, and return each domain's rows sorted by digest.

    Args:
        files: Each domain's files. The first domain is the source, and all its files have labels.

    Raises:
        CovlibError: If widths differ, the source's labels are invalid, or another domain has a class
            that the source lacks.
    """
    source_files = next(iter(files.values()))
    source_classes = _collect_source_classes(source_files)
    domains = {}
    for name, domain_files in files.items():
        rows = []
        for file in domain_files:
            _validate_width(file, source_files[0])
            _validate_classes(file, source_classes)
            rows += make_rows(file)
        domains[name] = sorted(rows, key=lambda row: (row.digest, row.label is None, row.label))
    return domains


def make_rows(file: FeatureFile) -> list[FeatureRow]:
    """Split a file into rows, in its order. A row's digest does not depend on the file's dtype."""
    labels = file.labels or [None] * len(file.features)
    return [
        FeatureRow(hashlib.sha256(values.astype("<f8").data).hexdigest(), label, index, values)
        for index, (values, label) in enumerate(zip(file.features, labels, strict=True))
    ]


def _collect_source_classes(files: Sequence[FeatureFile]) -> set[Any]:
    """Return the source's classes. Raise CovlibError if a classifier cannot be fitted to them."""
    labels = [label for file in files for label in file.labels or ()]
    classes = set(labels)
    name = " + ".join(str(file.labels_path) for file in files)
    if len({isinstance(label, str) for label in classes}) > 1:
        raise CovlibError(f"{name} has both strings and numbers as labels. Save them as one type.")
    try:
        validate_source_labels(labels, name)
    except ValueError as error:
        raise CovlibError(str(error)) from error
    if len(classes) < 2:
        raise CovlibError(f"{name} needs at least two classes, and has only {labels[0]}.")
    return classes


def _validate_width(file: FeatureFile, reference: FeatureFile) -> None:
    width, expected_width = file.features.shape[1], reference.features.shape[1]
    if width != expected_width:
        raise CovlibError(
            f"{file.path} has width {width}, and {reference.path} has {expected_width}."
        )


def _validate_classes(file: FeatureFile, source_classes: set[Any]) -> None:
    if unknown_classes := set(file.labels or ()) - source_classes - {None}:
        unknown = format_names([repr(label) for label in unknown_classes])
        known = format_names([repr(label) for label in source_classes])
        raise CovlibError(
            f"The classes differ: {file.path} has {unknown}, and the source has {known}. "
            "Save unlabeled rows in a file without labels, or in a table with empty label cells."
        )
