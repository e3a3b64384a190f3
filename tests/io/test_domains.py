"""Reading of source and target image directories, including untidy ones."""

import os
import shutil
import unicodedata
from pathlib import Path

import pytest
from image_directories import make_image, remove_labels

from covlib import CovlibError
from covlib.io import domains
from covlib.io.formatting import format_class_values
from covlib.io.images.reader import read_unlabeled_images


def hash_directories(domain_directories):
    return domains.hash_domains(list(domains.read_domains(domain_directories).values()))


def test_hash_ignores_file_names_wrapper_directories_and_other_files(domain_directories):
    expected_hash = hash_directories(domain_directories)
    target = domain_directories["target"]
    for extra_file in (
        ".DS_Store",
        "red/Thumbs.db",
        "red/._0.png",
        "notes.txt",
        "__MACOSX/red/0.png",
    ):
        (target / extra_file).parent.mkdir(exist_ok=True, parents=True)
        (target / extra_file).write_bytes(b"junk")
    (target / "red" / "0.png").rename(target / "red" / "Été à Noël.PNG")
    (target / "red" / "2.png").rename(target / "red" / os.fsdecode(b"caf\xe9.png"))
    (target / "red" / "more").mkdir()
    (target / "red" / "1.png").rename(target / "red" / "more" / "1.png")
    (target / "vert pâle").rename(target / unicodedata.normalize("NFD", "vert pâle"))
    wrapper = target.with_name("wrapper")
    shutil.move(target, wrapper / "images")
    assert hash_directories(domain_directories | {"target": wrapper}) == expected_hash


def test_duplicate_files_share_a_split(domain_directories):
    for path in list(domain_directories["target"].glob("*/*")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    images = read_unlabeled_images(domain_directories["target"])
    splits = {(image.digest, image.split) for image in images}
    assert len(splits) == 24
    assert {split for _, split in splits} == {"validation", "test"}


def test_summary_lists_classes_and_counts(domain_directories):
    source = domain_directories["source"]
    (source / "red" / "0.png").unlink()
    (source / "red").rename(source / os.fsdecode(b"ros\xe9"))
    remove_labels(domain_directories["target"])
    assert domains.format_summary(domains.read_domains(domain_directories)).splitlines() == [
        "Source: 23 images, in 2 classes",
        r"  ros\xe9 (11), vert pâle (12)",
        "Target: 24 images, unlabeled",
    ]


def test_skipped_entries_are_counted_with_the_reason(domain_directories, monkeypatch):
    monkeypatch.chdir(domain_directories["source"])
    for index in range(5):
        make_image(index, (9, 9, 9)).save(f"red/IMG_{index}", "JPEG")
    shutil.copytree("red", ".22 ammo")
    shutil.copy("red/0.png", "red/.0.png")
    os.symlink("unmounted", "blue")
    for unreported in ".DS_Store", "red/._0.png", "red/Thumbs.db", "classes.txt":
        Path(unreported).touch()
    frames = [make_image(0, (level,) * 3) for level in (50, 200)]
    for name in "red/stack.tif", "red/animation.gif":
        frames[0].save(name, save_all=True, append_images=frames[1:])
    assert domains.format_summary(domains.read_domains({"source": Path()})).splitlines()[2:] == [
        "  Skipped broken links (1): blue",
        "  Skipped files without an image extension (5): red/IMG_0, red/IMG_1, red/IMG_2 and 2 more",
        "  Skipped hidden directories (1): .22 ammo",
        "  Skipped hidden files (1): red/.0.png",
        "  Read only the first frame of multi-frame images (2): red/animation.gif, red/stack.tif",
    ]


def test_error_about_missing_images_lists_the_skipped_files(domain_directories):
    for path in list(domain_directories["source"].glob("red/*")):
        path.rename(path.with_suffix(""))
    with pytest.raises(CovlibError, match=r"two classes.\n  Skipped files without an .* \(12\)"):
        domains.read_domains(domain_directories)


def test_long_class_list_is_wrapped_and_truncated():
    text = format_class_values({f"class {index}": "1" for index in range(1000)})
    assert max(map(len, text.splitlines())) <= 100
    assert text.count("(1),") == 100
    assert text.endswith("and 900 more")


def remove_files(paths):
    for path in list(paths):
        path.unlink()


def replace_with_file(directory):
    shutil.rmtree(directory)
    directory.touch()


@pytest.mark.parametrize(
    ("domain_name", "modify", "message"),
    [
        ("target", lambda root: (root / "red/a.JPG").touch(), "Cannot read the image .*a.JPG"),
        ("target", lambda root: (root / "red/a.png").symlink_to("missing"), "a.png: No such file"),
        ("target", lambda root: (root / "red/loop").symlink_to("."), "levels of symbolic links"),
        ("target", shutil.rmtree, "Cannot read .*target: No such file"),
        ("target", lambda root: remove_files(root.glob("*/*")), "contains no images"),
        ("target", replace_with_file, "source is an image directory and .*target is a feature"),
        ("source", lambda root: shutil.rmtree(root / "red"), "at least two classes"),
        ("source", lambda root: (root / "red/0.png").rename(root / "0.png"), "0.png is not in a"),
    ],
)
def test_invalid_directory_is_reported(domain_name, modify, message, domain_directories):
    modify(domain_directories[domain_name])
    with pytest.raises(CovlibError, match=message):
        domains.read_domains(domain_directories)
