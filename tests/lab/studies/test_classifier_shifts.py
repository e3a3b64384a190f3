"""The study `classifier-shifts`, its baselines and its summaries."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_1samp

from covlib.adapt import ALGORITHM_VERSION
from covlib.lab.config import get_config_key, make_config
from covlib.lab.datasets import real_shifts
from covlib.lab.options import RunOptions
from covlib.lab.reporting import classifier_results
from covlib.lab.results import Results
from covlib.lab.studies import classifier_shifts
from covlib.lab.studies.shift_classifier import SKADA_METHODS
from covlib.lab.training import table_baselines


def sample_domain(seed, class_sizes, gain=1, offset=0, width=8):
    """Return Gaussian classes whose means are 2.5 deviations along their own axes."""
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    noise = np.random.default_rng(seed).normal(size=(len(labels), width))
    return np.float32(gain * (2.5 * np.eye(width)[labels] + noise) + offset), labels


def test_baselines_are_tuned_equally_and_before_any_test_task():
    plan, records = [None], {}
    while None in plan:
        plan = classifier_shifts.CLASSIFIER_SHIFTS.plan("full", records)
        assert None not in plan or {run["split"] for run in plan if run} == {"development"}
        records |= {get_config_key(run): {"metrics": {"accuracy": 50.0}} for run in plan if run}
    trials = pd.DataFrame(plan).query("stage == 'tune'")
    assert set(trials["split"]) == {"development"}
    for method, count in trials["method"].value_counts().items():
        is_tuned = bool(classifier_shifts.COMPARED_CLASSIFIERS[method].search_ranges)
        assert count == (classifier_shifts.TRIAL_COUNT if is_tuned else 1)


@pytest.mark.parametrize(
    ("study_name", "source_only"),
    [
        ("classifier-shifts", "none"),
        ("shift-classifier", "none"),
        ("office31-strong", "source_classifier"),
    ],
)
def test_exactly_the_estimators_runs_have_its_version(study_name, source_only):
    versions = Results(study_name).runs.set_index("method")["estimator"]
    uses_estimator = versions.index.isin(["shift_classifier", source_only])
    assert set(versions[uses_estimator]) == {ALGORITHM_VERSION}
    assert versions[~uses_estimator].isna().all()


@pytest.mark.parametrize("method", ["standardized", "self_training", "skada_coral"])
def test_baseline_corrects_gains_and_offsets_in_mixed_units(method, request):
    if method in SKADA_METHODS:
        request.getfixturevalue("require_skada")
    units = np.logspace(-3, 3, 8)
    source, labels = sample_domain(0, [100] * 3, units)
    target, target_labels = sample_domain(1, [100] * 3, 1.5 * units, 2 * units * np.cos(range(8)))
    baseline = table_baselines.TABLE_BASELINES[method]
    options = {name: values.grid[0] for name, values in baseline.search_ranges.items()}
    probabilities = baseline.predict_proba(source, labels, target, **options)
    assert np.mean(probabilities.argmax(1) == target_labels) > 0.85


def test_em_recovers_the_target_prior_from_an_imbalanced_source():
    source, labels = sample_domain(0, [200, 600, 400])
    target, _ = sample_domain(1, [800, 50, 150])
    probabilities = table_baselines.predict_em_prior(source, labels, target, C=1)
    assert probabilities.mean(0) == pytest.approx([0.8, 0.05, 0.15], abs=0.03)


def test_task_is_scored_by_label_if_the_source_lacks_a_class(monkeypatch):
    source, target = (real_shifts.Domain(*sample_domain(seed, [50, 0, 50])) for seed in (0, 1))
    monkeypatch.setattr(real_shifts, "load_task", lambda *_: (source, target))
    config = make_config("main", "standardized", 0, {"C": 1}, label_shift=False)
    metrics = classifier_shifts.evaluate_task(real_shifts.TASKS[0], config, RunOptions())
    assert metrics["accuracy"] > 90


def test_summaries_weight_groups_equally():
    names = "a: 1→2", "a: 2→3", "b: 1→2", "c: 1→2"
    accuracies = {"none": [50, 50, 50, 50], "shift_classifier": [39, 40, 70, 80]}
    runs = pd.DataFrame(
        {"stage": "main", "split": "test", "label_shift": False, "seed": 0, "method": method}
        | {
            "tasks": {
                name: {"accuracy": value, "confidence": 90}
                for name, value in zip(names, values, strict=True)
            }
        }
        for method, values in accuracies.items()
    )
    scores = classifier_results.select_task_scores(runs, "test", label_shift=False)
    mean_accuracy = (39.5 + 70 + 80) / 3
    summary = classifier_results.summarize_methods(scores).loc["shift_classifier"]
    assert summary.tolist() == pytest.approx([mean_accuracy, 90 - mean_accuracy, 1, -11])
    expected = ttest_1samp([-10.5, 20, 30], 0).confidence_interval()
    assert classifier_results.compare_over_groups(scores).interval == pytest.approx(expected)
