"""Reading of features and labels from `.npy` and `.npz` files."""

import io
import tracemalloc

import numpy as np
import pytest

from covlib import CovlibError
from covlib.io import arrays, domains, feature_rows, npy

X = np.arange(12.0).reshape(4, 3)
Y = np.array([7, 7, 0, 0])


def read_rows(path, labels_path=None):
    return feature_rows.make_rows(arrays.read_feature_file(path, labels_path))


def read_as_lists(path, labels_path=None):
    """Return the features and the labels of a file, as lists."""
    rows = read_rows(path, labels_path)
    return [row.values.tolist() for row in rows], [row.label for row in rows]


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.savez(file, features=X, labels=Y, notes=np.array([None])),
        lambda file: np.savez(file, X, Y),
        lambda file: np.savez_compressed(file, X=X.astype("f2"), y=Y.astype("f4")),
        lambda file: np.savez(file, x=np.asfortranarray(X.astype(">i8")), y=Y[:, None]),
        lambda file: np.savez(file, embeddings=X[..., None, None], labels=Y.astype("u1")),
    ],
)
def test_rows_do_not_depend_on_array_names_dtype_or_layout(save, tmp_path):
    np.savez(tmp_path / "clean.npz", features=X, labels=Y)
    with (tmp_path / "no suffix").open("wb") as file:
        save(file)
    assert read_as_lists(tmp_path / "no suffix") == (X.tolist(), Y.tolist())
    assert len({domains.hash_domains([read_rows(path)]) for path in tmp_path.iterdir()}) == 1


def test_labels_can_be_missing_or_in_a_separate_file(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "x.npz", anything=X)
    np.save(tmp_path / "y.npy", np.char.encode(["é", "é", "b", "b"]))
    assert read_as_lists(tmp_path / "x.npy") == (X.tolist(), [None] * 4)
    assert read_as_lists(tmp_path / "x.npz") == (X.tolist(), [None] * 4)
    assert read_as_lists(tmp_path / "x.npy", tmp_path / "y.npy")[1] == ["é", "é", "b", "b"]


@pytest.mark.parametrize(
    ("domain_name", "content", "message"),
    [
        ("source", {"features": X}, "has no labels"),
        ("source", {"features": X, "labels": 0 * Y}, "at least two classes"),
        ("source", {"features": X, "labels": Y[:3]}, "3 labels for 4 rows"),
        ("source", {"features": X, "labels": np.eye(4)}, "each of 4 rows"),
        ("source", {"features": X, "labels": Y.astype(object)}, r"objects.*astype\(str\)"),
        ("source", {"features": X, "labels": [0, 1, np.nan, 1]}, "label nan"),
        ("source", {"features": X, "labels": [0, 1, 0.5, 1]}, "label 0.5"),
        ("source", {"features": X, "labels": ["a", "b", "", "a"]}, "missing labels.*'' at index 2"),
        ("source", {"features": X, "labels": ["a", "b", "nan", "nan"]}, "'nan' at index 2 .2 of 4"),
        ("source", {"features": X, "labels": [0, 1, -1, -1]}, r"label -1 \(2 of 4"),
        ("target", {"features": X, "labels": ["<NA>"] * 4}, "missing labels"),
        ("target", {"features": X, "labels": [7, 0, -1, -1]}, "has -1, and the source has 0, 7"),
        ("source", {"data": X, "target": Y}, "no array named features, only data, target"),
        ("target", {"features": np.where(X == 7, np.nan, X)}, "NaN or infinity in row 2"),
        ("target", {"features": X[:, :2]}, "has width 2, and .* has 3"),
        ("target", {"features": X[0]}, r"shape \[rows, width\]"),
        ("target", {"features": X[:0]}, r"shape \[0, 3\]"),
        ("target", {"features": X.astype(str)}, "must be numbers"),
        ("target", {"features": X, "labels": Y.astype(str)}, "'0', '7', and the source has 0, 7"),
    ],
)
def test_invalid_arrays_are_reported_with_their_file(domain_name, content, message, tmp_path):
    paths = {name: tmp_path / f"{name}.npz" for name in ("source", "target")}
    for name, path in paths.items():
        members = content if name == domain_name else {"features": X, "labels": Y}
        np.savez(path, **members)
    with pytest.raises(CovlibError, match=message) as raised:
        domains.read_domains(paths)
    assert f"{domain_name}.npz" in str(raised.value)


@pytest.mark.parametrize("save", [np.save, np.savez])
@pytest.mark.parametrize("end_offset", [0, 50, -9])
def test_truncated_file_is_reported(save, end_offset, tmp_path):
    path = tmp_path / "truncated"
    with path.open("wb") as file:
        save(file, X)
    path.write_bytes(path.read_bytes()[:end_offset])
    with pytest.raises(CovlibError, match="truncated is corrupt"):
        list(arrays.read_feature_chunks(path))


def serialize(save, *positional, **named):
    """Return the bytes that the NumPy function `save` writes for these arrays."""
    buffer = io.BytesIO()
    save(buffer, *positional, **named)
    return buffer.getvalue()


def test_appended_batches_are_all_read(tmp_path):
    batches = np.asfortranarray(X[:2]), X[:0], X[2:3].astype("f4"), X[3:].astype(int)
    for name, parts in {"x.npy": batches, "y.npy": (Y[:3], Y[3:])}.items():
        (tmp_path / name).write_bytes(b"".join(serialize(np.save, part) for part in parts))
    assert read_as_lists(tmp_path / "x.npy", tmp_path / "y.npy") == (X.tolist(), Y.tolist())


NPY_BYTES, NPZ_BYTES = serialize(np.save, X), serialize(np.savez, features=X)
PARTLY_READABLE = {
    "another width": (NPY_BYTES + serialize(np.save, X[:, :2]), "appended arrays of width 3 and 2"),
    "labels after features": (
        NPY_BYTES + serialize(np.save, Y),
        r"appended array is int64 of shape \[4",
    ),
    "truncated second batch": (NPY_BYTES + NPY_BYTES[:-8], "corrupt.*ends inside an array"),
    "trailing bytes": (NPY_BYTES + b"\n", "corrupt"),
    "npz after npy": (NPY_BYTES + NPZ_BYTES, "corrupt"),
    "npz after npz": (NPZ_BYTES + NPZ_BYTES, "was appended to"),
    "npy after npz": (NPZ_BYTES + NPY_BYTES, "was appended to"),
    "two unnamed batches": (serialize(np.savez, X, X), r"arr_1.*shape \[4, 3\]"),
    "three unnamed batches": (serialize(np.savez, X, X, X), "more than two unnamed arrays"),
}


@pytest.mark.parametrize(("content", "message"), PARTLY_READABLE.values(), ids=PARTLY_READABLE)
def test_partly_readable_file_is_rejected(content, message, tmp_path):
    path = tmp_path / "features"
    path.write_bytes(content)
    with pytest.raises(CovlibError, match=message):
        list(arrays.read_feature_chunks(path))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_features_are_read_in_bounded_memory(save, order, tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "_MAX_CHUNK_BYTES", 1 << 15)
    expected = np.tile(np.arange(100_001.0)[:, None] % 251, 6) + np.arange(6)
    path = tmp_path / "features"
    path.write_bytes(serialize(save, np.asarray(expected, order=order)))
    row_count = 0
    tracemalloc.start()
    try:
        for chunk in arrays.read_feature_chunks(path):
            assert np.array_equal(chunk, expected[row_count : row_count + len(chunk)])
            row_count += len(chunk)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert row_count == len(expected)
    assert peak_bytes < expected.nbytes / 3


@pytest.mark.parametrize("order", "CF")
def test_changed_byte_fails_the_archive_checksum(order, tmp_path):
    content = bytearray(serialize(np.savez, np.zeros((9000, 2), order=order)))
    content[len(content) // 2] = 1
    path = tmp_path / "features.npz"
    path.write_bytes(content)
    with pytest.raises(CovlibError, match="corrupt.*CRC"):
        list(arrays.read_feature_chunks(path))


def test_labels_of_minus_one_and_plus_one_are_classes(tmp_path):
    paths = {name: tmp_path / f"{name}.npz" for name in ("source", "target")}
    np.savez(paths["source"], X, [-1, -1, 1, 1])
    np.savez(paths["target"], X, [-1] * 4)
    source, target = domains.read_domains(paths).values()
    assert domains.get_classes(source) == [-1, 1]
    assert domains.get_classes(target) == [-1]
