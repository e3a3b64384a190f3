"""Reading of image directories into lists of `ImageRecord`."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

from ...exceptions import CovlibError
from ..samples import ImageList, ImageRecord
from . import pixels
from .bit_depth import select_white_level
from .labels import infer_source_labels, infer_target_labels
from .listing import format_note, list_images

# Takes a directory and its images. Returns each image's class, or None if they are unlabeled.
LabelFunction = Callable[[Path, Sequence[Path]], list[str] | None]


def read_image_domains(directories: Mapping[str, Sequence[Path]]) -> dict[str, ImageList]:
    """Read and pool each domain's directories.

    The first domain is the source, and must have classes. Each other directory has some of those
    classes, or no labels.
    """
    (source_name, source_directories), *other_domains = directories.items()
    with pixels.report_all_unreadable(_iterate_image_paths(chain(*directories.values()))):
        source = _read_directories(source_directories, infer_source_labels)
        source_classes = {image.label for image in source if image.label}
        infer_labels = partial(infer_target_labels, source_classes=source_classes)
        domains = {source_name: source}
        for name, domain_directories in other_domains:
            domains[name] = _read_directories(domain_directories, infer_labels)
    return domains


def read_unlabeled_images(path: Path, white_level: float | None = None) -> ImageList:
    """Read every image under a directory, or one image file.

    `white_level` overrides the level that would be inferred for images of more than 8 bits.
    """
    with pixels.report_all_unreadable(_iterate_image_paths([path])):
        return _read_directories([path], None, white_level)


def _iterate_image_paths(directories: Iterable[Path]) -> Iterator[Path]:
    """Yield the images in `directories` lazily, since only an error message needs them."""
    for directory in directories:
        image_paths, _ = list_images(directory)
        yield from image_paths


def _read_directories(
    directories: Sequence[Path],
    infer_labels: LabelFunction | None,
    white_level: float | None = None,
) -> ImageList:
    """Pool the images in `directories` into one domain, with one white level."""
    paths: list[Path] = []
    labels: list[str | None] = []
    notes: list[str] = []
    for directory in directories:
        image_paths, skip_notes = list_images(directory)
        try:
            if not image_paths:
                raise CovlibError(f"{directory} contains no images.")
            directory_labels = infer_labels(directory, image_paths) if infer_labels else None
        except CovlibError as error:  # The skipped entries are often the cause.
            raise CovlibError("\n  ".join([str(error), *skip_notes])) from None
        paths += image_paths
        labels += directory_labels or [None] * len(image_paths)
        notes += skip_notes

    file_versions = tuple(_get_file_version(path) for path in paths)
    records, multiframe_paths = _inspect_files(tuple(paths), file_versions, white_level)
    if multiframe_paths:
        description = "Read only the first frame of multi-frame images"
        notes.append(format_note(description, multiframe_paths))
    images = ImageList(
        record._replace(label=label) for record, label in zip(records, labels, strict=True)
    )
    images.sort(key=lambda image: (image.digest, image.label or "", image.path))
    images.notes = notes
    return images


def _get_file_version(path: Path) -> tuple[int, int]:
    """Return the file's size and change time."""
    with pixels.translate_errors(path):
        status = path.stat()
    return status.st_size, status.st_ctime_ns


@lru_cache(maxsize=8)
def _inspect_files(
    paths: tuple[Path, ...], file_versions: object, white_level: float | None
) -> tuple[list[ImageRecord], list[Path]]:
    """Return an unlabeled record for each file, and the paths of those that have several frames.

    `file_versions` is part of the cache key, so that a modified file is read again.
    """
    digests, infos = {}, {}
    with pixels.tolerate_invalid_metadata():
        for path in paths:
            with pixels.translate_errors(path):
                content = path.read_bytes()
            digests[path] = hashlib.sha256(content).hexdigest()
            infos[path] = pixels.inspect_image(path, content)
    value_ranges = {path: info.value_range for path, info in infos.items() if info.value_range}
    if value_ranges:
        white_level = select_white_level(value_ranges, white_level)
    records = [
        ImageRecord(
            digest=digests[path],
            label=None,
            path=path,
            white_level=white_level if path in value_ranges else None,
            is_inverted=infos[path].is_inverted,
        )
        for path in paths
    ]
    return records, [path for path, info in infos.items() if info.is_multiframe]
