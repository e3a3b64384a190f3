"""Recursive listing of the image files in a directory, with notes on the skipped entries."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ...exceptions import CovlibError
from ..formatting import escape_undecodable, format_names

CLASSES_FILENAME = "classes.txt"
# HEIC is included so that, without a decoder for it, it causes an error and is not skipped.
_IMAGE_EXTENSIONS = {
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm",
    ".pgm", ".png", ".ppm", ".tga", ".tif", ".tiff", ".webp",
}  # fmt: skip
_SYSTEM_FILENAMES = {
    ".DS_Store", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "Thumbs.db",
    "desktop.ini",
}  # fmt: skip


def has_image_extension(filename: str) -> bool:
    return os.path.splitext(filename)[1].lower() in _IMAGE_EXTENSIONS


def list_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, except the metadata that operating systems create."""
    return [
        entry
        for entry in os.scandir(directory)
        if entry.name not in _SYSTEM_FILENAMES and not entry.name.startswith("._")
    ]


def list_images(root: Path) -> tuple[list[Path], list[str]]:
    """Return the sorted image files under `root`, and a note for each kind of skipped entry.

    If `root` is a file, it is the only image.
    """
    image_paths: list[str] = []
    skipped: dict[str, list[Path]] = defaultdict(list)

    def scan_directory(directory: Path | str) -> None:
        for entry in list_entries(directory):
            if entry.name.startswith("."):
                kind = "hidden directories" if entry.is_dir() else "hidden files"
                skipped[kind].append(Path(entry))
            elif entry.is_dir():
                scan_directory(entry.path)
            elif has_image_extension(entry.name):
                image_paths.append(entry.path)
            elif not os.path.exists(entry):
                skipped["broken links"].append(Path(entry))
            elif entry.name != CLASSES_FILENAME:
                skipped["files without an image extension"].append(Path(entry))

    try:
        if not root.is_dir():
            return [root], []
        scan_directory(root)
    except OSError as error:
        raise CovlibError(f"Cannot read {error.filename}: {error.strerror}.") from error
    notes = [format_note(f"Skipped {kind}", paths) for kind, paths in sorted(skipped.items())]
    return [Path(path) for path in sorted(image_paths)], notes


def format_note(description: str, paths: Sequence[Path]) -> str:
    """Return `description`, followed by the number of `paths` and the first three."""
    return escape_undecodable(f"{description} ({len(paths):,}): {format_names(paths, 3)}")
