import numpy as np
import pandas as pd
import pytest
from scipy import stats

from covlib.lab.stats import Effect, apply_bonferroni, compare_paired, format_effect

NOISE = np.array([-1.0, 0, 1, -1, 1])


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        (2 + NOISE, "better"),
        (-0.1 + NOISE / 100, "worse"),
        (NOISE / 10, "equivalent"),
        (0 * NOISE, "equivalent"),
        (NOISE, "inconclusive"),
        (np.array([9.0, 9.0]), "too few seeds"),
        (np.empty(0), "not run"),
    ],
)
def test_verdict(differences, verdict):
    assert Effect(differences).verdict == verdict


def test_interval_matches_scipy_and_pairs_by_seed():
    scores, baseline_scores = pd.Series([5.0, 7, 6, 99], [2, 0, 1, 9]), pd.Series([1.0, 2, 4])
    reference = stats.ttest_rel([7, 6, 5], [1, 2, 4])
    assert compare_paired(scores, baseline_scores).interval == pytest.approx(
        reference.confidence_interval()
    )


def test_ratio_effect():
    baseline_scores = pd.Series([1.0, 10, 100, 5, 7])
    halved = compare_paired(
        baseline_scores / 2 * 1.01**NOISE, baseline_scores, ratio=True, lower_is_better=True
    )
    assert halved.verdict == "better"
    assert halved.mean == pytest.approx(0.5)
    assert (
        compare_paired(baseline_scores * 1.01**NOISE, baseline_scores, ratio=True).verdict
        == "equivalent"
    )


def get_significance(effects):
    return [effect.verdict in ("better", "worse") for effect in effects]


@pytest.mark.slow
def test_false_positive_rate_matches_alpha():
    families = [
        dict(enumerate(map(Effect, family)))
        for family in np.random.default_rng(0).normal(size=(600, 4, 5))
    ]
    assert np.mean([get_significance(family.values()) for family in families]) == pytest.approx(
        0.05, abs=0.012
    )
    assert np.mean(
        [any(get_significance(apply_bonferroni(family).values())) for family in families]
    ) == pytest.approx(0.05, abs=0.02)


@pytest.mark.slow
def test_bonferroni_intervals_cover_nonzero_effects():
    true_effects = np.array([0.0, 3, 6, 9])
    covered = []
    for family in true_effects[:, None] + np.random.default_rng(1).normal(size=(1500, 4, 5)):
        lows, highs = np.transpose(
            [
                effect.interval
                for effect in apply_bonferroni(dict(enumerate(map(Effect, family)))).values()
            ]
        )
        covered.append(((lows < true_effects) & (true_effects < highs)).all())
    assert np.mean(covered) == pytest.approx(0.951, abs=0.014)


def test_deterministic_effect_has_a_normal_interval_from_one_run():
    effect = Effect(np.array([3.0]), image_variance=4.0, is_deterministic=True)
    assert effect.interval == pytest.approx(stats.norm.interval(0.95, loc=3, scale=2))
    assert str(effect) == "inconclusive, +3.0 [−0.9, +6.9]"
    assert str(Effect(np.array([3.0]), image_variance=4.0)) == "too few seeds"


def test_image_variance_raises_the_degrees_of_freedom():
    effect = Effect(np.array([0.0, 1, 2]), image_variance=1 / 3)  # Equal to the seed variance.
    expected = stats.t.interval(0.95, df=8, loc=1, scale=(2 / 3) ** 0.5)
    assert effect.interval == pytest.approx(expected)


def test_format_effect_labels_only_corrected_intervals():
    effects = {"run": Effect(2 + NOISE), "not run": Effect(np.empty(0))}
    corrected = apply_bonferroni(effects)
    assert format_effect(effects["run"]) == "+2.0 [+0.8, +3.2]"
    assert format_effect(corrected["run"]) == "+2.0 [+0.4, +3.6] (Bonferroni-corrected)"
    assert format_effect(corrected["run"], "‡") == "+2.0 [+0.4, +3.6]‡"
    assert format_effect(corrected["not run"]) == "–"
