import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from covlib.lab.comparison import compare_runs
from covlib.lab.training.metrics import pack_correctness

TASKS = "a→c", "b→c", "c→a"  # The first two share a target.


def make_runs(correct):
    """Return runs from a boolean array [seed, task, image]."""
    tasks = [
        {
            name: {"correct": pack_correctness(torch.from_numpy(task_correct))}
            for name, task_correct in zip(TASKS, run_correct, strict=True)
        }
        for run_correct in correct
    ]
    accuracy = 100 * correct.mean((1, 2))
    return pd.DataFrame({"seed": range(len(correct)), "accuracy": accuracy, "tasks": tasks})


def simulate_correctness(rng, seed_count=5, image_count=150):
    """Return [method, seed, task, image] for two equally accurate methods with independent errors."""
    probabilities = rng.beta(0.3, 0.3, (2, 1, 2, image_count))[:, :, [0, 0, 1]]
    return rng.random((2, seed_count, len(TASKS), image_count)) < probabilities


@pytest.mark.parametrize("tasks_share_images", [False, True])
def test_image_variance_matches_a_bootstrap(tasks_share_images):
    rng = np.random.default_rng(0)
    correct, baseline_correct = simulate_correctness(rng)
    if tasks_share_images:  # Correlate the third task with the first.
        correct[:, 2], baseline_correct[:, 2] = correct[:, 0], baseline_correct[:, 0]
    differences = 100 * (1.0 * correct - baseline_correct).mean(0)
    c_indices, a_indices = rng.integers(150, size=(2, 20_000, 150))
    if tasks_share_images:
        a_indices = c_indices
    resampled = differences[0][c_indices] + differences[1][c_indices] + differences[2][a_indices]
    effect = compare_runs(
        make_runs(correct), make_runs(baseline_correct), tasks_share_images=tasks_share_images
    )
    assert effect.image_variance == pytest.approx((resampled.mean(1) / 3).var(), rel=0.04)


@pytest.mark.slow
def test_false_positive_rate_matches_alpha_only_with_the_image_variance():
    rng, significance = np.random.default_rng(1), []
    for _ in range(200):
        both_runs = [make_runs(correct) for correct in simulate_correctness(rng)]
        effects = (
            compare_runs(*both_runs),
            compare_runs(*(runs.drop(columns="tasks") for runs in both_runs)),
        )
        significance.append([effect.verdict in ("better", "worse") for effect in effects])
    seeds_and_images_rate, seeds_only_rate = np.mean(significance, 0)
    assert 0.01 <= seeds_and_images_rate <= 0.07
    assert seeds_only_rate > 0.25


def test_deterministic_interval_matches_the_paired_z_interval():
    correct, baseline_correct = simulate_correctness(np.random.default_rng(2), seed_count=1)
    differences = 100 * (1.0 * correct - baseline_correct).mean((0, 1))
    expected = stats.norm.interval(0.95, differences.mean(), stats.sem(differences))
    runs, baseline_runs = make_runs(correct), make_runs(baseline_correct)
    effect = compare_runs(runs, baseline_runs, is_deterministic=True, tasks_share_images=True)
    assert effect.interval == pytest.approx(expected)


@pytest.mark.parametrize(("seed_count", "is_deterministic"), [(10, False), (1, True)])
@pytest.mark.parametrize(("image_count", "verdict"), [(19, "inconclusive"), (2000, "equivalent")])
def test_identical_predictions_are_equivalent_only_on_many_images(
    seed_count, is_deterministic, image_count, verdict
):
    runs = make_runs(np.ones((seed_count, len(TASKS), image_count), bool))
    assert compare_runs(runs, runs, is_deterministic=is_deterministic).verdict == verdict
