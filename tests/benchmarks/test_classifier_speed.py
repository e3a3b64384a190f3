"""ShiftClassifier's fit and prediction on Office-31's features, beside skada's CORAL pipeline.

A size is (backbone, source domain, target domain, images from each domain or None for all).
"""

import tracemalloc
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pytest
from benchmarks.targets import limit_slowdown, require_speedup

from covlib.lab.datasets.office31_features import load_office31_features
from covlib.lab.reporting.classifier_results import select_runs
from covlib.lab.results import Results
from covlib.lab.studies.shift_classifier import RESNET18
from covlib.lab.training.classifiers import predict_shift_classifier, predict_skada_coral

DOMAIN_PAIRS = ("amazon", "webcam"), ("webcam", "amazon")
RESNET18_SIZES = [("resnet18.a1_in1k", *pair, None) for pair in DOMAIN_PAIRS]
RESNET50_SIZES = [("resnet50.a1_in1k", *pair, None) for pair in DOMAIN_PAIRS]
SMALL_SIZE = "resnet18.a1_in1k", "amazon", "webcam", 70
SKADA_TARGET = require_speedup(1, over=["skada"])

MAX_SECONDS = 0.4  # For the 3,612 × 512 features of RESNET18_SIZES, on one core.
# Linear cost would be 10 times. The margin covers the caches and the sorts.
MAX_RATIO_AT_TEN_TIMES = 12

load_cached_features = cache(load_office31_features)


class TimeLimit(NamedTuple):
    """A target for covlib's absolute runtime."""

    max_seconds: float

    def format_result(self, seconds):
        verdict = "met" if seconds["covlib"] <= self.max_seconds else "MISSED"
        return f"covlib = {seconds['covlib']:.2f} s, target ≤ {self.max_seconds:g} s: {verdict}"


@pytest.fixture
def task(size, office31_directory):
    """Return the source's features and labels, and the target's features."""
    backbone, source_name, target_name, max_images = size
    domains = load_cached_features(f"timm/{backbone}", office31_directory, max_images=max_images)
    source, target = domains[source_name], domains[target_name]
    labels = np.unique(source.labels, return_inverse=True)[1]
    return source.features, labels, target.features


@pytest.fixture
def group(size):
    backbone, source_name, target_name, _ = size
    return f"classifier on {backbone}, {source_name} to {target_name}"


def add_noisy_copies(features, copy_count):
    """Return `features`, followed by copies with 10% noise, so that no two samples tie."""
    noise = np.random.default_rng(0).standard_normal((copy_count, *features.shape), np.float32)
    return np.concatenate([features, *(features * (1 + 0.1 * noise))])


def measure_peak_megabytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.sizes(timed=RESNET18_SIZES + RESNET50_SIZES, untimed=[SMALL_SIZE])
def test_shift_classifier(measure, report_memory, size, task, group):
    function = partial(predict_shift_classifier, *task)
    time_limits = [TimeLimit(MAX_SECONDS)] if size in RESNET18_SIZES else []
    measure(function, group, "covlib", [SKADA_TARGET, *time_limits])
    report_memory(group, measure_peak_megabytes(function))


@pytest.mark.sizes(timed=RESNET18_SIZES + RESNET50_SIZES, untimed=[SMALL_SIZE])
def test_skada_coral(require_skada, measure, task, group):
    """Use the tuned options. Their fixed shrinkage is also faster than skada's estimated one."""
    tuned_runs = select_runs(Results("shift-classifier").runs, "skada_coral", RESNET18)
    function = partial(predict_skada_coral, *task, **tuned_runs["options"].iloc[0])
    measure(function, group, "skada", [SKADA_TARGET])


@pytest.mark.sizes(timed=RESNET18_SIZES, untimed=[SMALL_SIZE])
def test_shift_classifier_on_ten_times_the_samples(measure, report_memory, task, group):
    source, labels, target = task
    larger_task = add_noisy_copies(source, 9), np.tile(labels, 10), add_noisy_copies(target, 9)
    function = partial(predict_shift_classifier, *larger_task)
    speed_target = limit_slowdown(MAX_RATIO_AT_TEN_TIMES, of="10× samples", over="covlib")
    measure(function, group, "10× samples", [speed_target])
    base_megabytes = measure_peak_megabytes(partial(predict_shift_classifier, *task))
    max_megabytes = round(MAX_RATIO_AT_TEN_TIMES * base_megabytes)
    report_memory(f"{group}, 10× samples", measure_peak_megabytes(function), max_megabytes)
