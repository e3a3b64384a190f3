"""Inference of each image's class from the directory structure."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from ...exceptions import CovlibError
from ..formatting import format_names
from .listing import CLASSES_FILENAME, list_entries

_MAX_SPLIT_COUNT = 4
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}

# The names of the directories between a root and an image, outermost first.
DirectoryNames = tuple[str, ...]


def infer_source_labels(directory: Path, image_paths: Sequence[Path]) -> list[str]:
    """Return each image's class, which is the name of its top-level subdirectory.

    Raises:
        CovlibError: If there are fewer than two classes or an image is outside them. Also if a class
            is empty or the subdirectories look like splits, unless `classes.txt` confirms them.
    """
    prefix, parents = _strip_common_prefix(_get_parents(directory, image_paths))
    if not any(parents):
        raise CovlibError(
            f"{directory} needs a subdirectory of images for each of at least two classes."
        )
    labels = _get_top_level_names(image_paths, parents)
    classes = set(labels)
    class_root = directory.joinpath(*prefix)
    classes_path = class_root / CLASSES_FILENAME
    remedy = f"list the classes in {classes_path}, one per line."
    if classes_path.is_file():
        mismatches = _read_class_names(classes_path) ^ classes
        if not mismatches:
            return labels
        remedy = (
            f"correct {classes_path}, which differs from the directories in "
            f"{format_names(mismatches)}."
        )
    if _looks_like_splits(parents):
        raise CovlibError(
            f"{class_root} contains {format_names(classes)}, which look like splits and not "
            f"classes. Pass the directory of one split. If they are classes, {remedy}"
        )
    if empty_classes := _list_subdirectory_names(class_root) - classes:
        raise CovlibError(
            f"The class {min(empty_classes)} in {class_root} has no images. "
            f"Add some, remove it, or {remedy}"
        )
    return labels


def infer_target_labels(
    directory: Path, image_paths: Sequence[Path], source_classes: Collection[str]
) -> list[str] | None:
    """Return each image's class, or None if no subdirectory is named after a source class.

    Raises:
        CovlibError: If only some of the images are in a directory named after a source class.
    """
    _, parents = _strip_common_prefix(_get_parents(directory, image_paths), source_classes)
    # Ignoring case makes "Cat" for "cat" an error below, instead of an unlabeled target.
    directory_names = {name.casefold() for names in set(parents) for name in names}
    if directory_names.isdisjoint(name.casefold() for name in source_classes):
        return None
    labels = _get_top_level_names(image_paths, parents)
    if unknown_classes := set(labels).difference(source_classes):
        raise CovlibError(
            f"The classes differ: {directory} has {format_names(unknown_classes)}, and the source "
            f"has {format_names(source_classes)}. If those are splits, pass the directory of one. "
            "Put unlabeled images in a directory without class subdirectories."
        )
    return labels


def _normalize_unicode(name: str) -> str:
    """Return `name` in NFC form. macOS stores accented characters decomposed."""
    return unicodedata.normalize("NFC", name)


def _get_parents(root: Path, image_paths: Sequence[Path]) -> list[DirectoryNames]:
    """Return the directories between `root` and each image."""
    return [path.parts[len(root.parts) : -1] for path in image_paths]


def _strip_common_prefix(
    parents: Sequence[DirectoryNames], classes: Collection[str] = ()
) -> tuple[DirectoryNames, list[DirectoryNames]]:
    """Split off the directories that contain every image, such as `images/`, up to one of `classes`.

    Returns:
        That prefix, and the rest of each image's directories with normalized names.
    """
    prefix: DirectoryNames = ()
    for names_at_depth in zip(*parents, strict=False):
        name = names_at_depth[0]
        if len(set(names_at_depth)) > 1 or _normalize_unicode(name) in classes:
            break
        prefix += (name,)
    return prefix, [tuple(map(_normalize_unicode, names[len(prefix) :])) for names in parents]


def _get_top_level_names(
    image_paths: Sequence[Path], parents: Sequence[DirectoryNames]
) -> list[str]:
    """Return each image's outermost directory. Raise CovlibError if an image has none."""
    for path, names in zip(image_paths, parents, strict=True):
        if not names:
            raise CovlibError(
                f"{path} is not in a class directory, unlike other images. "
                "Move it into one, or remove it."
            )
    return [names[0] for names in parents]


def _read_class_names(path: Path) -> set[str]:
    lines = path.read_text("utf-8-sig", "surrogateescape").splitlines()
    return {_normalize_unicode(line.strip()) for line in lines if line.strip()}


def _list_subdirectory_names(directory: Path) -> set[str]:
    """Return the normalized names of the subdirectories that are not hidden."""
    return {
        _normalize_unicode(entry.name)
        for entry in list_entries(directory)
        if not entry.name.startswith(".") and entry.is_dir()
    }


def _looks_like_splits(parents: Sequence[DirectoryNames]) -> bool:
    """Return whether the top-level directories look like data splits, such as train and test."""
    parents_by_top_level = defaultdict(list)
    for top_level, *rest in parents:
        parents_by_top_level[top_level].append(tuple(rest))
    # Splits without subdirectories have the same structure as classes, so only the names differ.
    if {name.lower() for name in parents_by_top_level} <= _SPLIT_NAMES:
        return True
    subclass_sets = [_find_subclasses(inner) for inner in parents_by_top_level.values()]
    # train/cat and eval/cat
    occurrences = Counter(name for subclasses in subclass_sets for name in subclasses)
    if any(count > 1 for count in occurrences.values()):
        return True
    # train/cat, train/dog and a flat eval
    is_partly_subdivided = any(subclass_sets) and not all(subclass_sets)
    return is_partly_subdivided and len(subclass_sets) <= _MAX_SPLIT_COUNT


def _find_subclasses(parents: Sequence[DirectoryNames]) -> set[str]:
    """Return a directory's subdirectories, if there are several and they contain most images."""
    _, parents = _strip_common_prefix(parents)
    subdirectories = [names[0] for names in parents if names]
    if len(set(subdirectories)) > 1 and len(subdirectories) > len(parents) / 2:
        return set(subdirectories)
    return set()
