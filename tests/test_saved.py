"""Saving and loading of a fitted classifier."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from image_directories import make_shifted_features
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from covlib import CovlibError, saved
from covlib.adapt import ShiftClassifier

FORMAT_1_PATH = Path(__file__).with_name("format_1.model")
FORMAT_2_PATH = Path(__file__).with_name("format_2.model")
FEATURES, LABELS = make_shifted_features(0)
TARGET_FEATURES, _ = make_shifted_features(1, shift=0.4)


def write_modified_model(path, header=None, **members):
    """Copy the format 1 model with these header keys and members replaced. None removes a member."""
    original = dict(np.load(FORMAT_1_PATH))
    original["header"] = json.dumps(json.loads(original["header"].item()) | (header or {}))
    modified = {name: value for name, value in (original | members).items() if value is not None}
    np.savez(path, **modified)


@pytest.mark.parametrize(
    "labels",
    [LABELS, LABELS == "ant", np.arange(300) % 3 - 4, pd.Series(LABELS, dtype=object)],
    ids=["string", "bool", "int", "object"],
)
def test_loaded_classifier_equals_the_saved_one(labels, tmp_path):
    source = pd.DataFrame(FEATURES, columns=list("abcdefgh"))
    target = pd.DataFrame(TARGET_FEATURES, columns=source.columns)
    original = ShiftClassifier().fit(source, labels, target=target)
    saved.save(original, tmp_path / "model")
    loaded, backbone = saved.load(tmp_path / "model")
    assert backbone is None
    assert vars(loaded).keys() == vars(original).keys()
    assert np.array_equal(loaded.predict_proba(target), original.predict_proba(target))
    assert loaded.predict(target).tolist() == original.predict(target).tolist()


def test_save_rejects_labels_of_mixed_types(tmp_path):
    classifier = ShiftClassifier().fit(FEATURES, np.array([1, "1", 2.5] * 100, object))
    with pytest.raises(CovlibError, match="Cannot save classes_"):
        saved.save(classifier, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_save_rejects_other_types(tmp_path):
    pipeline = make_pipeline(StandardScaler(), ShiftClassifier()).fit(FEATURES, LABELS)
    for model in pipeline, pipeline[0], "shop.model":
        with pytest.raises(CovlibError, match=f"got {type(model).__name__}"):
            saved.save(model, tmp_path / "model")


def test_save_rejects_a_classifier_that_is_unfitted_or_whose_fit_failed(tmp_path):
    failed_classifier = ShiftClassifier()
    with pytest.raises(ValueError, match="one class"):
        failed_classifier.fit(FEATURES, np.zeros(len(FEATURES)))
    for classifier in ShiftClassifier(), failed_classifier:
        with pytest.raises(CovlibError, match="model is not fitted"):
            saved.save(classifier, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_format_1_model_predicts_as_when_it_was_saved():
    """If this fails, increment FORMAT_VERSION and keep reading format 1. Do not rewrite the file."""
    classifier, backbone = saved.load(FORMAT_1_PATH)
    assert backbone == ("timm/resnet18.a1_in1k", "0" * 40, None, "0" * 16, 4095)
    assert classifier.classes_.tolist() == ["=1+1", "ant", "bee"]
    (probabilities,) = classifier.predict_proba(np.array([[3.0, 5, 4, 2, 1, 2, 3, 2]]))
    assert probabilities == pytest.approx([0.078921, 0.916935, 0.004144], abs=1e-6)


def test_format_1_model_predicts_the_same_after_it_is_saved_again(tmp_path):
    model = saved.load(FORMAT_1_PATH)
    saved.save(model, tmp_path / "model")
    np.save(tmp_path / "new.npy", FEATURES)
    actual = saved.load(tmp_path / "model").predict_proba(tmp_path / "new.npy")
    assert np.array_equal(actual, model.classifier.predict_proba(FEATURES))


@pytest.mark.filterwarnings("ignore:Filled empty cells")
def test_format_2_model_predicts_as_when_it_was_saved():
    """If this fails, increment FORMAT_VERSION and keep reading format 2. Do not rewrite the file."""
    model = saved.load(FORMAT_2_PATH)
    table = pd.DataFrame(
        {"soil": ["sand", "peat"], "tilt": [1.5, -9999], "mass": [2600, 2700], "height": [16.5, 17]}
    )
    probabilities = model.predict_proba(table)
    assert probabilities.columns.tolist() == ["ash", "birch", "cèdre"]
    expected = [[0.227513, 0.216945, 0.555542], [0.408207, 0.463814, 0.127979]]
    np.testing.assert_allclose(probabilities, expected, atol=1e-6)
    fitted_classifier = ShiftClassifier().fit(pd.DataFrame(FEATURES).add_prefix("x"), LABELS)
    assert vars(model.classifier).keys() == vars(fitted_classifier).keys()


def test_truncated_model_is_rejected(tmp_path):
    content, path = FORMAT_1_PATH.read_bytes(), tmp_path / "model"
    for length in range(0, len(content), 37):
        path.write_bytes(content[:length])
        with pytest.raises(CovlibError, match="model is corrupt"):
            saved.load(path)


def test_flipped_bit_is_rejected_or_changes_no_prediction(tmp_path):
    content, path = FORMAT_1_PATH.read_bytes(), tmp_path / "model"
    expected = saved.load(FORMAT_1_PATH).classifier.predict_proba(FEATURES)
    offsets, rejected_count = range(0, len(content), 37), 0
    for offset in offsets:
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 1
        path.write_bytes(corrupt_content)
        try:
            assert np.array_equal(saved.load(path).classifier.predict_proba(FEATURES), expected)
        except CovlibError:
            rejected_count += 1
    assert rejected_count > len(offsets) / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"header": {"format": 3}}, "format 3, and this covlib reads formats up to 2"),
        ({"header": {"table": {"columns": [], "missing_values": []}}}, "table does not match"),
        ({"classes_": None}, "corrupt.*classes_"),
        ({"classes_": np.array([print])}, "corrupt.*Object arrays"),
        ({"class_mix_": np.full(3, np.nan)}, "class_mix_ contains NaN"),
        ({"header": {"attributes": ["classes_"]}}, "corrupt"),
        ({"coef_": np.ones((3, 5))}, "corrupt"),
    ],
)
def test_invalid_model_is_reported(changes, message, tmp_path):
    write_modified_model(tmp_path / "model.npz", **changes)
    with pytest.raises(CovlibError, match=message):
        saved.load(tmp_path / "model.npz")
