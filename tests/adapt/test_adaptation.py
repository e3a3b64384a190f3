"""The accuracy of ShiftClassifier under each kind of shift, and what it reports."""

import numpy as np
import pytest
from scipy import ndimage
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from synthetic_shifts import (
    make_embeddings,
    make_sensors,
    make_table,
    measure_improvement,
    sample_label_shift,
)

from covlib.adapt import ShiftClassifier

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("width", [96, 1000])  # The second is solved in the span of its rows.
def test_source_only_is_the_angle_to_each_whitened_class_mean(width):
    x, y, new = make_embeddings(width=width, class_size=20)
    x, new = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in (x, new))
    means = np.array([x[y == k].mean(0) for k in range(9)])
    within = np.cov((x - means[y]).T)
    ridge = min(1, (width / 512) ** 0.5) * within.diagonal().mean()
    values, vectors = np.linalg.eigh(within + ridge * np.eye(width))
    rows, classes = ((side - means.mean(0)) @ vectors / values**0.5 for side in (new, means))
    expected = rows @ classes.T / np.linalg.norm(classes, axis=1)
    actual = np.log(ShiftClassifier().fit(x, y).predict_proba(new))
    actual, expected = (side - side.mean(1, keepdims=True) for side in (actual, expected))
    assert actual / actual.std() == pytest.approx(expected / expected.std(), abs=1e-3)


def test_on_a_large_table_source_only_is_linear_discriminant_analysis():
    x, y = make_table(sample_count=9000)
    kept = (y > 0) | (np.arange(len(y)) < 900)  # Unequal classes, so that the prior counts.
    new = make_table(1)[0]
    actual, expected = (
        model.fit(x[kept], y[kept]).predict_proba(new)
        for model in (ShiftClassifier(), LinearDiscriminantAnalysis())
    )
    assert np.abs(actual - expected).mean() < 0.01


def test_a_wide_table_is_not_mistaken_for_an_embedding():
    x, y = make_table()
    x = np.c_[x, np.random.default_rng(1).normal(size=(len(x), 60))]
    actual, expected = (
        m.fit(x[:300], y[:300]) for m in (ShiftClassifier(), LinearDiscriminantAnalysis())
    )
    assert not actual.embedding_
    assert actual.score(x[300:], y[300:]) > expected.score(x[300:], y[300:]) - 0.05


def test_shifted_target_improves_and_attributes_report_it():
    x, y, target = make_embeddings()
    source_only, model = ShiftClassifier().fit(x, y), ShiftClassifier().fit(x, y, target)
    assert model.score(target, y) > source_only.score(target, y) + 0.1
    assert model.adapted_
    assert model.embedding_
    assert model.n_changed_ == np.sum(model.predict(target) != source_only.predict(target))
    assert model.class_mix_ == pytest.approx(np.full(9, 1 / 9), abs=0.03)
    assert model.reason_ == ""
    assert (source_only.adapted_, source_only.n_changed_) == (False, 0)
    assert source_only.class_mix_ == pytest.approx(np.full(9, 1 / 9))


def test_columns_of_zeros_and_the_order_of_target_rows_change_nothing():
    x, y, target = make_embeddings(width=600, class_size=20)
    expected = ShiftClassifier().fit(x, y, target).predict(target)
    assert np.array_equal(ShiftClassifier().fit(x, y, target[::-1]).predict(target), expected)
    # Wide enough for the span of the rows to be used. The ridge, a mean over columns, shrinks.
    x, target = (np.pad(side, ((0, 0), (0, 130))) for side in (x, target))
    assert np.mean(ShiftClassifier().fit(x, y, target).predict(target) == expected) > 0.99


@pytest.mark.parametrize("shift_kind", ["third", "tail"])
def test_label_shift_does_not_harm_shifted_digits(shift_kind):
    x, y = datasets.load_digits(return_X_y=True)
    images, rng = x[900:].reshape(-1, 8, 8), np.random.default_rng(0)
    shifts = images, ndimage.gaussian_filter(images, (0, 0.7, 0.7)), images * 0.6 + 3
    draws = [
        (shift, sample_label_shift(y[900:], shift_kind, rng)) for shift in shifts for _ in range(3)
    ]
    improvements = [
        measure_improvement(x[:900], y[:900], s[kept].reshape(-1, 64), y[900:][kept])
        for s, kept in draws
    ]
    assert np.mean(improvements) > 0
    assert min(improvements) > -10


@pytest.mark.parametrize("shift_kind", ["third", "tail"])
@pytest.mark.parametrize("classes", [2, 3, 9])
def test_label_shift_does_not_harm_shifted_embeddings(shift_kind, classes):
    improvements = []
    for seed in range(8):
        x, y, target = make_embeddings(seed, classes, class_size=80)
        kept = sample_label_shift(y, shift_kind, np.random.default_rng(seed))
        improvements.append(measure_improvement(x, y, target[kept], y[kept]))
    assert np.mean(improvements) >= 0


@pytest.mark.parametrize("directions", [2, 4, 8])
@pytest.mark.parametrize(("width", "separation"), [(32, 0.7), (512, 0.2)])
def test_strong_noise_in_new_directions_is_not_taken_for_classes(width, separation, directions):
    rng = np.random.default_rng(0)
    means, y = separation * rng.normal(size=(10, width)), np.arange(1000) % 10
    x, target = means[y] + rng.normal(size=(2, 1000, width))
    target += 1.3 * rng.normal(size=(1000, directions)) @ rng.normal(size=(directions, width))
    assert measure_improvement(x, y, target, y) >= 0


def test_a_table_that_lacks_a_class_has_its_prior_estimated():
    (x, y), (target, target_labels) = make_table(), make_table(1)
    kept = target_labels < 2
    model = ShiftClassifier().fit(x, y, target[kept])
    assert model.class_mix_ == pytest.approx([0.5, 0.5, 0], abs=0.05)
    assert measure_improvement(x, y, target[kept], target_labels[kept]) > 1


def test_table_offset_is_corrected():
    (x, y), (target, target_labels) = make_table(), make_table(1)
    assert measure_improvement(x, y, target + [1e-3, 0, 0, 0], target_labels) > 3


def test_table_gain_is_not_mistaken_for_label_shift():
    (x, y), (target, _) = make_table(), make_table(1)
    shrunk = x.mean(0) + 0.5 * (target - x.mean(0)) + [0, 0, 1, 0]
    model = ShiftClassifier().fit(x, y, shrunk)
    assert model.class_mix_ == pytest.approx(np.full(3, 1 / 3), abs=0.05)
    assert model.score(shrunk, y) > 0.87


@pytest.mark.parametrize("case", ["one row", "too few rows", "no shift"])
def test_uninformative_target_keeps_the_source_only_model(case):
    x, y, shifted = make_embeddings(class_size=80)
    target = {"one row": shifted[:1], "too few rows": shifted[:19], "no shift": x[360:]}[case]
    source_only, model = (ShiftClassifier().fit(x[:360], y[:360], rows) for rows in (None, target))
    assert (model.adapted_, model.n_changed_) == (False, 0)
    assert model.predict_proba(shifted) == pytest.approx(
        source_only.predict_proba(shifted), abs=1e-5
    )


def test_imbalanced_source_adapts_to_a_balanced_target():
    x, y, target = make_embeddings(class_size=80)
    kept = sample_label_shift(y, "tail", np.random.default_rng(0))
    assert measure_improvement(x[kept], y[kept], target, y) > 10


@pytest.mark.parametrize("width", [1, 3, 40])
@pytest.mark.parametrize("rows", [1, 2, 30])
def test_classes_that_do_not_vary(width, rows):
    points = np.random.default_rng(0).normal(size=(3, width))
    x, y = np.repeat(points, rows, 0), np.repeat(np.arange(3), rows)
    model = ShiftClassifier().fit(x, y, np.repeat(points, [40, 5, 5], 0) + 0.01)
    assert model.predict(points).tolist() == [0, 1, 2]


@pytest.mark.parametrize("x", [np.ones((40, 50)), np.tile(np.eye(40)[:2], (20, 1))])
def test_uninformative_features_give_the_source_prior(x):
    model = ShiftClassifier().fit(x, np.arange(40) < 10, x + 1)
    assert model.predict_proba(x) == pytest.approx(np.tile([0.75, 0.25], (40, 1)), abs=0.01)


@pytest.mark.parametrize("unit", [1e-12, 1e25])
@pytest.mark.parametrize("width", [8, 96])
def test_units_and_constant_columns_do_not_matter(unit, width):
    x, y, target = make_embeddings(width=width)
    expected = ShiftClassifier().fit(x, y, target).predict(target)
    x, target = (np.float32(np.c_[side, np.full(len(y), 1e6)] * unit) for side in (x, target))
    target[:, -1] = 0
    assert np.mean(ShiftClassifier().fit(x, y, target).predict(target) == expected) > 0.98


@pytest.mark.parametrize("width", [8, 96])
def test_one_target_outlier_does_no_harm(width):
    x, y, target = make_embeddings(width=width)
    target[0, 0] = 1e30
    assert measure_improvement(np.float32(x), y, np.float32(target), y) >= 0


def test_offset_and_gain_are_recovered_in_the_features_units():
    (x, y), (clean, _) = make_sensors(), make_sensors(1)
    gain, offset = np.geomspace(0.1, 10, 12), np.linspace(-8, 8, 12)
    target = gain * clean + offset
    model = ShiftClassifier().fit(x, y, target)
    assert model.explanation_ == "gain"
    assert model.gain_ == pytest.approx(gain, rel=0.1)
    assert (model.offset_ - offset) / gain == pytest.approx(np.zeros(12), abs=0.2)
    assert model.score(target, y) > 0.98


def test_divergence_ranks_the_shifted_feature_first():
    (x, y), (target, _) = make_sensors(), make_sensors(1)
    target[:, 7] += 4
    divergence = ShiftClassifier().fit(x, y, target).divergence_
    assert divergence[7] == pytest.approx(4**2 / (2 * x[:, 7].var()), rel=0.1)
    assert np.delete(divergence, 7).max() < 0.02


def test_label_shift_alone_is_explained_by_the_prior():
    (x, y), (target, target_labels) = make_table(), make_table(1, 3000)
    is_kept = (target_labels == 0) | (np.arange(3000) < 375)
    model = ShiftClassifier().fit(x, y, target[is_kept])
    assert model.explanation_ == "prior"
    assert model.class_mix_ == pytest.approx([0.8, 0.1, 0.1], abs=0.03)


@pytest.mark.parametrize("seed", range(4))
def test_binary_features_are_not_mistaken_for_clusters(seed):
    generator, y = np.random.default_rng(seed), np.arange(1000) % 2

    def sample_domain(offset):
        indicators = generator.random((1000, 2)) < 0.35 + 0.3 * y[:, None]
        return np.c_[indicators, generator.normal(size=(1000, 5)) + 0.5 * y[:, None] + offset]

    assert measure_improvement(sample_domain(0), y, sample_domain([0.3, -0.3, 0, 0, 0]), y) > -2


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
def test_a_random_split_is_not_harmed(load):
    x, y = load(return_X_y=True)
    assert measure_improvement(x[::2], y[::2], x[1::2], y[1::2]) > -2


def test_known_prior_resolves_an_offset_that_resembles_label_shift():
    (x, y), (target, target_labels) = make_table(), make_table(1)
    is_kept = target_labels < 2
    target = target[is_kept] + [3e-3, 0, 0, 0]  # Classes 0 and 1 now lie on classes 1 and 2.
    assert ShiftClassifier().fit(x, y, target).score(target, target_labels[is_kept]) < 0.1
    model = ShiftClassifier().fit(x, y, target, target_prior={0: 1, 1: 1})
    assert model.score(target, target_labels[is_kept]) > 0.9
    assert model.class_mix_ == pytest.approx([0.5, 0.5, 0])
