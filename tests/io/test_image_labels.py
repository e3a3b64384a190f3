"""Inference of classes from the directory structure."""

import unicodedata
from pathlib import Path

import pytest

from covlib import CovlibError
from covlib.io.images.labels import infer_source_labels, infer_target_labels


def make_image_paths(root, subdirectories):
    """Create the space-separated subdirectories, and return an image path in each."""
    for subdirectory in subdirectories.split():
        (root / subdirectory).mkdir(parents=True, exist_ok=True)
    return [root / subdirectory / "0.jpg" for subdirectory in subdirectories.split()]


@pytest.mark.parametrize(
    ("subdirectories", "expected_labels"),
    [
        ("cat dog", "cat dog"),
        ("set/images/cat set/images/dog", "cat dog"),
        ("cat/images dog/images", "cat dog"),
        ("cat/tabby cat/manx dog/pug dog/collie", "cat cat dog dog"),
        ("cat cat cat/old cat/new dog", "cat cat cat cat dog"),
        ("a/x a/y b c d e", "a a b c d e"),
        ("bus train valid", "bus train valid"),
    ],
)
def test_source_label_is_the_top_level_subdirectory(subdirectories, expected_labels, tmp_path):
    image_paths = make_image_paths(tmp_path, subdirectories)
    assert infer_source_labels(tmp_path, image_paths) == expected_labels.split()


@pytest.mark.parametrize(
    "subdirectories",
    [
        "train/cat train/dog val/cat val/dog test",
        "seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a seg_test/seg_test/b",
        "fit/cat fit/dog eval",
        "fit fit/cat fit/dog eval/cat",
        "apprentissage/a/images apprentissage/b/images essai/images",
        "1/a 1/b 2/a 2/b 3/a 3/b 4 5 6",
        "Train test",
    ],
)
def test_splits_are_rejected_unless_declared_as_classes(subdirectories, tmp_path):
    image_paths = make_image_paths(tmp_path, subdirectories)
    top_level_names = [Path(subdirectory).parts[0] for subdirectory in subdirectories.split()]
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    listed_names = ", ".join(sorted(set(top_level_names)))
    with pytest.raises(CovlibError, match=f"contains {listed_names}, which look like"):
        infer_source_labels(tmp_path, image_paths)
    (tmp_path / "classes.txt").write_text(" \r\n".join({*top_level_names, ""}), "utf-8-sig")
    assert infer_source_labels(tmp_path, image_paths) == top_level_names


def test_mismatched_classes_file_is_reported(tmp_path):
    image_paths = make_image_paths(tmp_path, "train test")
    (tmp_path / "classes.txt").write_text("train\ntset\n")
    with pytest.raises(
        CovlibError, match="classes.txt, which differs from the directories in test, tset"
    ):
        infer_source_labels(tmp_path, image_paths)


def test_empty_class_is_reported(tmp_path):
    *image_paths, _, _ = make_image_paths(tmp_path, "images/cat images/dog images/emu annotations")
    with pytest.raises(CovlibError, match="class emu in .*images has no images"):
        infer_source_labels(tmp_path, image_paths)


@pytest.mark.parametrize(
    ("subdirectories", "expected_labels"),
    [
        ("cat", ["cat"]),
        ("images/cat/x images/cat/y images/dog", ["cat", "cat", "dog"]),
        (unicodedata.normalize("NFD", "émeu"), ["émeu"]),
        (".", None),
        (". DCIM/100 DCIM/101", None),
    ],
)
def test_target_has_a_subset_of_the_classes_or_no_labels(subdirectories, expected_labels, tmp_path):
    image_paths = make_image_paths(tmp_path, subdirectories)
    assert infer_target_labels(tmp_path, image_paths, ["cat", "dog", "émeu"]) == expected_labels


@pytest.mark.parametrize(
    ("subdirectories", "message"),
    [
        ("Cat Dog", "has Cat, Dog, and the source has cat, dog"),
        ("cat fox", "has fox, and"),
        ("val/cat val/dog test", "has test, val, and .* splits"),
        (". cat", "0.jpg is not in a class directory"),
    ],
)
def test_partly_matching_target_is_rejected(subdirectories, message, tmp_path):
    with pytest.raises(CovlibError, match=message):
        infer_target_labels(tmp_path, make_image_paths(tmp_path, subdirectories), ["cat", "dog"])
