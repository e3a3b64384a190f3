"""The interface of ShiftClassifier: input types, validation and scikit-learn compatibility."""

import enum
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from synthetic_shifts import (
    make_embeddings,
    make_table,
)

from covlib.adapt import ShiftClassifier

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def disable_metadata_routing():
    """Restore scikit-learn's default, which another test's import of skada changes globally."""
    with sklearn.config_context(enable_metadata_routing=False):
        yield


@parametrize_with_checks([ShiftClassifier()])
def test_scikit_learns_estimator_checks(estimator, check):
    check(estimator)


CONVERTERS = {
    "data frame": lambda a: pd.DataFrame(a).add_prefix("f"),
    "lists": np.ndarray.tolist,
    "tensor with a gradient": lambda a: torch.tensor(a, requires_grad=True),
    "bfloat16": lambda a: torch.tensor(a).bfloat16(),
    "integers": lambda a: a.astype(np.int8),
    "columns first": np.asfortranarray,
}


@pytest.mark.parametrize("kind", CONVERTERS.values(), ids=CONVERTERS)
def test_every_array_type_gives_the_same_probabilities(kind):
    x, y, target = make_embeddings()
    x, target = np.round(8 * x), np.round(8 * target)  # Exact in every kind.
    before = x.copy(), target.copy()
    expected = ShiftClassifier().fit(x, y, target).predict_proba(target)
    actual = (
        ShiftClassifier().fit(kind(x), torch.tensor(y), kind(target)).predict_proba(kind(target))
    )
    assert actual == pytest.approx(expected, abs=1e-3)
    assert np.array_equal((x, target), before)


Color = enum.Enum("Color", "RED GREEN BLUE")


@pytest.mark.parametrize(
    "names",
    [
        ["é", "007", "7"],
        [-2, 10**12, 3],
        [2.0, 0.0, 1.0],
        [b"a", b"c", b"b"],
        list(Color),
        ["none", 0, (1, 2)],
        pd.Categorical(["b", "a", "c"]),
        pd.to_datetime(["2021", "2020", "2022"]),
    ],
)
def test_predictions_keep_the_label_type(names):
    (x, y), names = make_table(), pd.Series(names)
    expected = names[ShiftClassifier().fit(x, y).predict(x)]
    assert np.mean(ShiftClassifier().fit(x, names[y]).predict(x) == expected.to_numpy()) > 0.99


def test_a_list_of_mixed_labels_is_not_turned_into_text():
    x, y = make_table()
    assert set(ShiftClassifier().fit(x, [[1, "1", "a"][k] for k in y]).classes_) == {1, "1", "a"}


def test_a_pipeline_transforms_the_target_too():
    x, y, target = make_embeddings()
    x, target, scaler = x / 50, target / 50, StandardScaler().fit(x / 50)
    with sklearn.config_context(enable_metadata_routing=True):
        last = ShiftClassifier().set_fit_request(target=True)
        pipeline = make_pipeline(StandardScaler(), last, transform_input=["target"])
        actual = pipeline.fit(x, y, target=target).predict_proba(target)
    expected = ShiftClassifier().fit(scaler.transform(x), y, scaler.transform(target))
    assert expected.adapted_
    assert actual == pytest.approx(expected.predict_proba(scaler.transform(target)))
    with pytest.raises(ValueError, match="transform_input"):
        make_pipeline(StandardScaler(), ShiftClassifier()).fit(x, y, shiftclassifier__target=target)


def test_bad_input_error_names_the_cause():
    x, y, target = make_embeddings()
    frame = pd.DataFrame(x).add_prefix("f")
    cases = {
        "(?s)In target.*NaN": (x, y, target * np.nan),
        "(?s)In target.*95 features": (x, y, target[:, 1:]),
        "(?s)In target.*0 sample": (x, y, target[:0]),
        "(?s)In target.*same order": (frame, y, frame.iloc[:, ::-1]),
        "one class, 0": (x, 0 * y),
        "continuous": (x, y / 7),
    }
    for cause, arguments in cases.items():
        with pytest.raises(ValueError, match=cause):
            ShiftClassifier().fit(*arguments)


NAMES_WITH_MISSING = ["a", "b", None] * 200
NUMBERS_WITH_MISSING = [0, 1, None] * 200
MISSING_LABELS = {
    "None": NUMBERS_WITH_MISSING,
    "NaN among strings": ["a", "b", np.nan] * 200,
    "NaN among floats": np.array(NUMBERS_WITH_MISSING, float),
    "pd.NA": pd.Series(NAMES_WITH_MISSING, dtype="string"),
    "Int64": pd.Series(NUMBERS_WITH_MISSING, dtype="Int64"),
    "boolean": pd.Series([True, False, None] * 200, dtype="boolean"),
    "category": pd.Categorical(NAMES_WITH_MISSING),
    "NaT": pd.to_datetime(["2020", "2021", None] * 200),
    "masked": np.ma.masked_equal([0, 1, 2] * 200, 2),
    "empty string": ["a", "b", " "] * 200,
    "bytes": [b"a", b"b", b"nan"] * 200,
    **{
        f"{dtype} as strings": np.asarray(pd.Series(NAMES_WITH_MISSING, dtype=dtype), str)
        for dtype in ("object", "str", "string", "category")
    },
}


@pytest.mark.parametrize("labels", MISSING_LABELS.values(), ids=MISSING_LABELS)
def test_missing_labels_are_rejected(labels):
    with pytest.raises(ValueError, match=r"y has missing labels.* index 2 \(200 of 600"):
        ShiftClassifier().fit(make_table()[0], labels)


@pytest.mark.parametrize("classes", [[-1, 0, 1], [-1.0, 0.0, 0.0], [-1, "a", "b"]])
def test_minus_one_is_rejected_as_the_unlabeled_marker(classes):
    with pytest.raises(ValueError, match=r"label -1 \(200 of 600"):
        ShiftClassifier().fit(make_table()[0], classes * 200)


@pytest.mark.parametrize("classes", [[-1, 1, 1], [-1.0, 1.0, 1.0], ["-1", "NA", "none"]])
def test_labels_that_resemble_missing_values_are_valid(classes):
    assert set(ShiftClassifier().fit(make_table()[0], classes * 200).classes_) == set(classes)


@pytest.mark.parametrize("container", [pd.array, pd.Series, pd.DataFrame])
@pytest.mark.parametrize(
    ("classes", "dtype"),
    [([2**53, 2**53 + 1], "Int64"), ([3, 7], "UInt8"), ([False, True], "boolean")],
)
def test_nullable_labels_keep_their_dtype(classes, dtype, container):
    x, labels = make_table()[0], pd.array(classes * 300, dtype)
    model = ShiftClassifier().fit(x, container(labels))
    assert model.classes_.tolist() == classes
    assert model.predict(x).dtype == labels.dtype.numpy_dtype


def test_a_failed_fit_leaves_the_classifier_unfitted():
    x, y = make_table()
    for model in ShiftClassifier(), ShiftClassifier().fit(x, y):
        with pytest.raises(ValueError, match="In target"):
            model.fit(x, y, target=x[:, 1:])
        with pytest.raises(NotFittedError):
            model.predict(x)


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_cross_validation_passes_a_target_in_a_tuple_whole(in_pipeline):
    x, y, target = make_embeddings()
    assert len(target) == len(x)
    with sklearn.config_context(enable_metadata_routing=True):
        model = ShiftClassifier().set_fit_request(target=True)
        if in_pipeline:
            model = make_pipeline(StandardScaler(), model, transform_input=["target"])
        folds = cross_validate(
            model,
            x,
            y,
            cv=2,
            params={"target": (target,)},
            return_estimator=True,
            return_indices=True,
        )
        train = folds["indices"]["train"][0]
        expected = model.fit(x[train], y[train], target=target).predict_proba(target)
    assert folds["estimator"][0].predict_proba(target) == pytest.approx(expected)


def test_a_tuple_of_targets_is_concatenated():
    x, y, target = make_embeddings()
    expected = ShiftClassifier().fit(x, y, target).coef_
    for equivalent in (target[:100], target[100:]), tuple(map(tuple, target)):
        assert ShiftClassifier().fit(x, y, equivalent).coef_ == pytest.approx(expected)


@pytest.mark.parametrize(
    "prior", [[0.7, 0.2, 0.1], {"c": 1, "a": 7, "b": 2}, pd.Series([1, 2, 7], list("cba"))]
)
def test_known_prior_without_a_target_applies_bayes_rule(prior):
    x, y = make_table()
    names = np.array(list("abc"))[y]
    expected = ShiftClassifier().fit(x, names).predict_proba(x) * [7, 2, 1]
    model = ShiftClassifier().fit(x, names, target_prior=prior)
    assert model.explanation_ == "prior"
    assert model.predict_proba(x) == pytest.approx(expected / expected.sum(1, keepdims=True))


@pytest.mark.parametrize(
    "prior", [[1, 1], [1, -1, 1], [0, 0, 0], [1, np.nan, 1], [1, np.inf, 1], {5: 1}, "uniform"]
)
def test_invalid_target_prior_is_rejected(prior):
    with pytest.raises(ValueError, match="target_prior"):
        ShiftClassifier().fit(*make_table(), target_prior=prior)


@pytest.mark.parametrize("is_embedding", [False, True])
def test_pickle_of_algorithm_version_1_predicts_by_its_formula(is_embedding):
    model = ShiftClassifier()
    vars(model).update(
        n_features_in_=2,
        classes_=np.arange(2),
        embedding_=is_embedding,
        centre_=np.ones(2),
        scale_=np.full(2, 2.0),
        coef_=np.eye(2),
        intercept_=np.array([0.5, 0]),
    )
    logit = 0.5 + (0.6 - 0.8 if is_embedding else 6 - 8)
    actual = pickle.loads(pickle.dumps(model)).predict_proba([[4, 5]])[0, 0]
    assert actual == pytest.approx(1 / (1 + np.exp(-logit)))


def test_fit_does_not_import_torch():
    script = (
        "import sys; from covlib.adapt import ShiftClassifier;"
        "ShiftClassifier().fit([[0], [1]], [0, 1]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
