"""Inputs on which an adaptive classifier is easily less accurate than the source-only model."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.preprocessing import MinMaxScaler, StandardScaler, scale
from synthetic_shifts import make_embeddings, make_sensors, make_table, measure_improvement

from covlib.adapt import ShiftClassifier

pytestmark = pytest.mark.filterwarnings("error")


def make_overlapping_classes(seed):
    """Return two classes that are about 80% separable, and a target with a small offset."""
    generator, y = np.random.default_rng(seed), np.arange(1600) % 2
    source, target = generator.normal(size=(2, 1600, 100)) + 0.18 * y[:, None]
    return source, y, target + 0.3 * generator.normal(size=100)


@pytest.mark.parametrize("seed", range(3))
def test_two_overlapping_classes_at_91_to_9_are_not_harmed(seed):
    x, y, target = make_overlapping_classes(seed)
    is_kept = (y == seed % 2) | (np.arange(len(y)) < len(y) / 10)
    assert measure_improvement(x, y, target[is_kept], y[is_kept]) >= 0


@pytest.mark.parametrize("seed", range(3))
def test_a_large_other_class_is_not_harmed(seed):
    x, y, target = make_embeddings(seed, class_count=31)
    y = np.minimum(y, 4)
    assert measure_improvement(x, y, target, y) >= 0


@pytest.mark.parametrize("columns", [slice(None), 0], ids=["row", "cell"])
@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_wine])
def test_a_sentinel_in_the_source_is_left_out(load, columns):
    x, y = load(return_X_y=True)
    expected = LinearDiscriminantAnalysis().fit(x[::2], y[::2]).score(x[1::2], y[1::2])
    x[10, columns] = -9999
    model = ShiftClassifier().fit(x[::2], y[::2], x[1::2])
    assert model.n_outliers_ == 1
    assert model.score(x[1::2], y[1::2]) > expected - 0.03


def test_a_rare_distant_class_is_not_removed_as_outliers():
    x, y = make_table()
    x[:10, 3], y[:10] = x[:10, 3] + 500, 3
    model = ShiftClassifier().fit(x, y)
    assert model.n_outliers_ == 0
    assert model.predict(x[:10]).tolist() == [3] * 10


def test_wide_sensor_data_in_mixed_units_is_a_table():
    (x, y), (target, _) = make_sensors(width=40), make_sensors(1, width=40)
    units = np.resize([1e4, 1, 1e-2, 1], 40)
    assert ShiftClassifier().fit(x, y).embedding_
    model = ShiftClassifier().fit(x * units, y)
    assert not model.embedding_
    assert model.scale_ * units == pytest.approx(1 / x.std(0))
    assert model.score(target * units, y) > 0.99


def test_separately_standardized_domains_adapt():
    x, y, target = make_embeddings(class_size=100)
    assert measure_improvement(scale(x), y, scale(target), y) > 3


@pytest.mark.parametrize("kind", ["ID", "restarted ID", "shuffled ID", "timestamp"])
def test_an_index_column_that_predicts_the_source_label_is_ignored(kind):
    x, y = datasets.load_wine(return_X_y=True)  # Sorted by class.
    generator, order = np.random.default_rng(0), np.arange(89)
    source_index, target_index = np.arange(89.0), 89 + generator.permutation(89)
    if kind == "restarted ID":
        target_index -= 89
    elif kind == "shuffled ID":
        order = generator.permutation(89)
    elif kind == "timestamp":
        source_index, target_index = 1.7e9 + generator.exponential(600, 178).cumsum().reshape(2, 89)
    source, target = np.c_[x[::2], source_index], np.c_[x[1::2], target_index]
    model = ShiftClassifier().fit(source[order], y[::2][order], target)
    assert model.ignored_features_.tolist() == [13]
    expected = ShiftClassifier().fit(x[::2], y[::2], x[1::2]).score(x[1::2], y[1::2])
    assert model.score(target, y[1::2]) > expected - 0.02


def test_a_feature_by_which_the_source_is_sorted_is_kept():
    x, y = make_table()
    order = np.argsort(x[:, 0])
    assert not ShiftClassifier().fit(x[order], y[order], make_table(1)[0]).ignored_features_.size


@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler])
def test_a_target_that_skipped_the_scaler_is_corrected_with_a_warning(scaler):
    x, y = datasets.load_wine(return_X_y=True, as_frame=True)
    source = pd.DataFrame(scaler().fit_transform(x[::2]), columns=x.columns)
    with pytest.warns(UserWarning, match="column 'magnesium'.*transform_input"):
        model = ShiftClassifier().fit(source, y[::2], x[1::2])
    assert model.score(x[1::2], y[1::2]) > 0.93


def test_known_classes_improve_although_the_target_has_unknown_classes():
    x, y, target = make_embeddings(class_count=10, class_size=80)
    is_known = y < 6
    source_only, adapted = (
        ShiftClassifier()
        .fit(x[is_known], y[is_known], samples)
        .score(target[is_known], y[is_known])
        for samples in (None, target)
    )
    assert adapted > source_only + 0.05


def test_confidence_is_near_accuracy_when_the_classes_are_displaced():
    gaps = []
    for seed in range(6):
        (x, y), (target, _) = make_sensors(), make_sensors(1)
        target += 3 * np.random.default_rng(seed).normal(size=(5, 12))[y]
        model = ShiftClassifier().fit(x, y, target)
        gaps.append(model.predict_proba(target).max(1).mean() - model.score(target, y))
    assert abs(np.mean(gaps)) < 0.15


def test_each_cause_of_not_adapting_has_its_own_reason():
    x, y, shifted = make_overlapping_classes(0)
    cases = {
        "no target": (x, y, None),
        "only 19 of the 20 samples": (x, y, shifted[:19]),
        "no feature varies": (0 * x, y, shifted),
        "up to sampling error": (x[:800], y[:800], x[800:]),
        "one class holds 90%": (x, np.arange(1600) % 10 == 0, shifted),
        "no clusters": (x, y, shifted),
        "no offset or gain explains": (*make_sensors(), make_sensors(1)[0] + 0.3),
    }
    for expected, arguments in cases.items():
        model = ShiftClassifier().fit(*arguments)
        assert expected in model.reason_
        assert (model.adapted_, model.explanation_, model.n_changed_) == (False, "source", 0)


def test_a_large_gain_is_corrected_without_clusters():
    x, y, target = make_overlapping_classes(0)
    gain = np.geomspace(1, 100, 20)
    model = ShiftClassifier().fit(x[:, :20], y, gain * (target[:, :20] + 3))
    assert model.explanation_ == "gain"
    expected = ShiftClassifier().fit(x[:, :20], y).score(x[:, :20], y)
    assert model.score(gain * (target[:, :20] + 3), y) > expected - 0.04
