"""Synthetic domains for the tests of ShiftClassifier."""

import numpy as np

from covlib.adapt import ShiftClassifier


def make_embeddings(seed=0, class_count=9, width=96, class_size=40):
    """Return a source, its labels, and a target in which each class has moved differently."""
    generator = np.random.default_rng(seed)
    means = 0.4 * generator.normal(size=(class_count, width))
    labels = np.arange(class_count * class_size) % class_count
    moved = 0.7 * means + 0.2 * generator.normal(size=means.shape)
    moved += 0.6 * generator.normal(size=width)
    source, target = (
        1 + side[labels] + generator.normal(size=(len(labels), width)) for side in (means, moved)
    )
    return source, labels, target


def make_table(seed=0, sample_count=600):
    """Return three classes along a line, in four columns of very different units."""
    generator, labels = np.random.default_rng(seed), np.arange(sample_count) % 3
    columns = generator.normal(size=(sample_count, 4)) + np.outer(labels, [3, 0, 0, 0])
    return columns * [1e-3, 1e4, 1, 1] + [0, 0, 2020, 0], labels


def make_sensors(seed=0, width=12, class_count=5, sample_count=1000):
    """Return well separated classes. Only the noise depends on `seed`."""
    means = 1.5 * np.random.default_rng(100).normal(size=(class_count, width))
    labels = np.arange(sample_count) % class_count
    return means[labels] + np.random.default_rng(seed).normal(size=(sample_count, width)), labels


def sample_label_shift(labels, kind, generator):
    """Return a mask that keeps a third of the classes, or gives them a long tail."""
    ranks = generator.permutation(labels.max() + 1)[labels] / labels.max()
    return ranks < 1 / 3 if kind == "third" else generator.random(len(labels)) < 0.05**ranks


def measure_improvement(source, labels, target, target_labels):
    """Return the adapted model's accuracy less the source-only model's, in percentage points."""
    source_only = ShiftClassifier().fit(source, labels).score(target, target_labels)
    adapted = ShiftClassifier().fit(source, labels, target).score(target, target_labels)
    return 100 * (adapted - source_only)
