"""One interface to a user's source and target domains.

A reader of features returns a `FeatureFile` for each file, and leaves validation and pooling to
`feature_rows.pool_domains`. Tables need options and return an encoding, so `tables.domains` has
their entry point.

The modules for images are imported inside functions, so that features need no Pillow or torch.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from itertools import chain, permutations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..exceptions import CovlibError
from .arrays import read_array_domains
from .formatting import format_class_values
from .samples import Domain, FeatureRow, ImageList
from .tables.options import TABLE_EXTENSIONS

if TYPE_CHECKING:
    from .backbone import Backbone

_WORKBOOK_EXTENSIONS = ".xlsx", ".xlsm", ".xls", ".ods"


class InputKind(Enum):
    """What an input path refers to. Each value describes such a path in messages."""

    IMAGES = "an image directory"
    ARRAYS = "a feature file"
    TABLES = "a table"


def detect_input_kind(*paths: Path) -> InputKind:
    """Return the kind of these paths. Raise CovlibError if one is missing or their kinds differ."""
    path_by_kind = {}
    for path in paths:
        try:
            path.stat()
        except OSError as error:
            raise CovlibError(f"Cannot read {path}: {error.strerror}.") from error
        if path.is_dir():
            path_by_kind[InputKind.IMAGES] = path
        elif path.suffix.lower() in _WORKBOOK_EXTENSIONS:
            raise CovlibError(f"{path} is a workbook. Save its sheet as CSV.")
        else:
            is_table = path.suffix.lower() in TABLE_EXTENSIONS
            path_by_kind[InputKind.TABLES if is_table else InputKind.ARRAYS] = path
    if len(path_by_kind) > 1:
        kinds = " and ".join(f"{path} is {kind.value}" for kind, path in path_by_kind.items())
        raise CovlibError(f"All inputs must be of one kind, but {kinds}.")
    return next(iter(path_by_kind))


def read_domains(
    paths: Mapping[str, Path | Sequence[Path]], labels_paths: Sequence[Path] = ()
) -> dict[str, Domain]:
    """Read each domain's samples.

    Args:
        paths: Each domain's directory or file, or several to be pooled. The first domain is the
            source, and must have labels. Each other path has some of its classes, or no labels.
        labels_paths: A file of labels for each of the source's files, or empty.

    Returns:
        Each domain's samples, sorted by digest so that their order does not depend on file names.

    Raises:
        CovlibError: If an input is unreadable or invalid, or the inputs are inconsistent.
    """
    path_lists = {
        name: [value] if isinstance(value, Path) else value for name, value in paths.items()
    }
    kind = detect_input_kind(*chain(*path_lists.values()))
    validate_disjoint(path_lists)
    if labels_paths and kind is not InputKind.ARRAYS:
        raise CovlibError(
            "`labels` applies only to feature files. An image's class is its subdirectory."
        )
    match kind:
        case InputKind.ARRAYS:
            return dict(read_array_domains(path_lists, labels_paths))
        case InputKind.IMAGES:
            from .images.reader import read_image_domains

            return dict(read_image_domains(path_lists))
        case InputKind.TABLES:
            raise CovlibError(
                "Only `covlib fit` and `covlib predict` read tables. For a study, save the columns "
                "with np.savez(file, features=X, labels=y)."
            )


def validate_disjoint(paths: Mapping[str, Sequence[Path]]) -> None:
    """Raise CovlibError if one of a domain's paths equals or contains another."""
    for name, domain_paths in paths.items():
        for outer, inner in permutations(domain_paths, 2):
            if inner.resolve().is_relative_to(outer.resolve()):
                raise CovlibError(f"{inner} would be in the {name} twice, as {outer} includes it.")


def load_backbone(
    paths: Sequence[Path], weights: Path | None, name: str | None
) -> "Backbone | None":
    """Load the backbone for the inputs at `paths`, or return None if they already are features."""
    if paths and (kind := detect_input_kind(*paths)) is not InputKind.IMAGES:
        if weights or name:
            raise CovlibError(
                f"`backbone` and `weights` apply only to images, and {paths[0]} is {kind.value}."
            )
        return None
    from . import backbone

    return backbone.load_backbone(weights, name)


def extract_features(
    domain: Domain,
    backbone: "Backbone | None",
    device: str = "cpu",
    before_batch: Callable[[], None] | None = None,
) -> np.ndarray:
    """Return one domain's features. See `extract_all_features`."""
    (features,) = extract_all_features({"domain": domain}, backbone, device, before_batch).values()
    return features


def extract_all_features(
    domains: Mapping[str, Sequence[Any]],
    backbone: "Backbone | None",
    device: str = "cpu",
    before_batch: Callable[[], None] | None = None,
) -> dict[str, np.ndarray]:
    """Return each domain's features, as [samples, width].

    Args:
        domains: The result of `read_domains`.
        backbone: The result of `load_backbone`.
        device: The device that runs the backbone.
        before_batch: Called before each batch of images. It may raise to stop the extraction.

    Raises:
        CovlibError: If images are unreadable. The message lists those of all the domains.
    """
    if backbone is None:
        return {name: np.stack([row.values for row in rows]) for name, rows in domains.items()}
    from .images.pixels import report_all_unreadable

    with report_all_unreadable(image.path for image in chain(*domains.values())):
        return {
            name: backbone.extract_features(images, device, before_batch).numpy()
            for name, images in domains.items()
        }


def get_classes(domain: Domain) -> list[Any]:
    """Return the distinct labels in sorted order. An unlabeled domain has none."""
    return sorted({sample.label for sample in domain if sample.label is not None})


def hash_domains(domains: Sequence[Domain]) -> str:
    """Return a hash of the samples' content and labels. Run records store it."""
    content = [[(sample.key, sample.label) for sample in domain] for domain in domains]
    return hashlib.sha256(ascii(content).encode()).hexdigest()


def get_identifier_name(domain: Domain) -> str:
    """Return "row" or "file", the column name for the values of `get_identifiers`."""
    return "row" if isinstance(domain[0], FeatureRow) else "file"


def get_identifiers(domain: Domain, path: Path) -> list[Any]:
    """Return each sample's row index in the file `path`, or its path relative to that directory."""
    return [
        sample.row_index if isinstance(sample, FeatureRow) else sample.path.relative_to(path)
        for sample in domain
    ]


def format_summary(domains: Mapping[str, Domain]) -> str:
    """Describe each domain's size, its number of samples in each class, and its skipped files."""
    lines = []
    for name, domain in domains.items():
        lines += _format_counts(name, domain)
        if isinstance(domain, ImageList):
            lines += (f"  {note}" for note in domain.notes)
    return "\n".join(lines)


def _format_counts(name: str, domain: Domain) -> list[str]:
    first = domain[0]
    unit = f"rows of width {len(first.values)}" if isinstance(first, FeatureRow) else "images"
    heading = f"{name.capitalize()}: {len(domain):,} {unit}"
    classes = get_classes(domain)
    if not classes:
        return [f"{heading}, unlabeled"]
    counts = Counter(sample.label for sample in domain)
    lines = [
        f"{heading}, in {len(classes)} {'class' if len(classes) == 1 else 'classes'}",
        format_class_values({label: f"{counts[label]:,}" for label in classes}),
    ]
    if counts[None]:
        lines.append(f"  and {counts[None]:,} without a label")
    return lines
