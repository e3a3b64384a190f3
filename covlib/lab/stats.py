"""Paired differences between two methods, their confidence intervals and their verdicts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ..exceptions import CovlibError

Key = TypeVar("Key")

ALPHA = 0.05
MIN_SEED_COUNT = 3  # For a verdict. The smoke profile has fewer seeds.
# Equivalence margins: ±0.5 percentage points for a difference, and ±10% for a ratio.
POINTS_MARGIN, RATIO_MARGIN = 0.5, 0.1
_MAX_LOG_RATIO = 700  # math.exp overflows above about 709.


@dataclass(frozen=True)
class Effect:
    """The paired difference between a method and its baseline, in points or as a ratio.

    The variance of the mean is the sum of the variance over seeds and `image_variance`.

    Args:
        differences: One difference for each seed. For a ratio, the differences of logarithms.
        is_ratio: Whether to report ``exp(differences)``.
        lower_is_better: Whether a decrease is an improvement.
        alpha: The significance level of the interval.
        image_variance: The variance of the mean under resampling of the test images.
        is_deterministic: Whether the runs do not depend on the seed. One run is then enough,
            and the interval covers the test images only.
    """

    differences: np.ndarray
    is_ratio: bool = False
    lower_is_better: bool = False
    alpha: float = ALPHA
    image_variance: float = 0.0
    is_deterministic: bool = False

    @property
    def seed_count(self) -> int:
        """The number of paired seeds."""
        return len(self.differences)

    @property
    def has_interval(self) -> bool:
        """Whether there are enough runs to estimate the variance."""
        return self.seed_count >= (1 if self.is_deterministic else 2)

    @property
    def per_seed(self) -> list[float]:
        """Each seed's difference or ratio."""
        return [self._to_reported_scale(value) for value in self.differences]

    @property
    def mean(self) -> float:
        """The mean difference or the geometric mean ratio; NaN without runs."""
        return self._to_reported_scale(self.differences.mean()) if self.seed_count else math.nan

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The Student's t confidence interval at level 1 - `alpha`; NaN without `has_interval`."""
        if not self.has_interval:
            return math.nan, math.nan
        seed_variance = (
            0.0 if self.is_deterministic else self.differences.var(ddof=1) / self.seed_count
        )
        variance = seed_variance + self.image_variance
        # The Welch-Satterthwaite equation, with image_variance treated as known.
        degrees_of_freedom = math.inf
        if seed_variance > 0:
            degrees_of_freedom = (self.seed_count - 1) * (variance / seed_variance) ** 2
        half_width = -stdtrit(degrees_of_freedom, self.alpha / 2) * math.sqrt(variance)
        center = self.differences.mean()
        return (
            self._to_reported_scale(center - half_width),
            self._to_reported_scale(center + half_width),
        )

    @property
    def verdict(self) -> str:
        """One of "better", "worse", "equivalent", "inconclusive", "too few seeds" and "not run".

        The first two mean that the interval excludes no difference. "equivalent" means that it
        includes no difference, and lies within the equivalence margin.
        """
        if not self.seed_count:
            return "not run"
        if self.seed_count < MIN_SEED_COUNT and not self.is_deterministic:
            return "too few seeds"
        low, high = self.interval
        null_value, margin = get_equivalence_range(self.is_ratio)
        if low > null_value:
            return "worse" if self.lower_is_better else "better"
        if high < null_value:
            return "better" if self.lower_is_better else "worse"
        if null_value - margin <= low and high <= null_value + margin:
            return "equivalent"
        return "inconclusive"

    @property
    def formatted(self) -> str:
        """The mean and its interval as text, such as ``+1.1 [+0.6, +1.5]``."""
        if not self.has_interval:
            return "–"
        prefix, format_spec = ("×", ".2f") if self.is_ratio else ("", "+.1f")
        mean, low, high = (
            f"{value:{format_spec}}".replace("-", "−") for value in (self.mean, *self.interval)
        )
        return f"{prefix}{mean} [{low}, {high}]"

    def __str__(self) -> str:
        return f"{self.verdict}, {self.formatted}" if self.has_interval else self.verdict

    def _to_reported_scale(self, difference: float) -> float:
        return math.exp(min(difference, _MAX_LOG_RATIO)) if self.is_ratio else difference


def get_equivalence_range(is_ratio: bool) -> tuple[float, float]:
    """Return the value that means no difference, and the equivalence margin around it."""
    return (1.0, RATIO_MARGIN) if is_ratio else (0.0, POINTS_MARGIN)


def format_effect(effect: Effect, label: str = " (Bonferroni-corrected)") -> str:
    """Return the mean and its interval, followed by `label` if the interval is corrected."""
    is_corrected = effect.alpha < ALPHA and effect.has_interval
    return effect.formatted + label if is_corrected else effect.formatted


def compare_paired(
    scores: pd.Series,
    baseline_scores: pd.Series,
    *,
    ratio: bool = False,
    lower_is_better: bool = False,
) -> Effect:
    """Compare two series of scores on the seeds that both have.

    Args:
        scores: The method's scores, indexed by seed.
        baseline_scores: The baseline's scores, indexed by seed.
        ratio: Compare by ratio instead of difference. Seeds with a score ≤ 0 are omitted.
        lower_is_better: Whether a decrease is an improvement.

    Returns:
        The effect, whose interval covers the seeds only.

    Raises:
        CovlibError: If a seed occurs twice in one series.
    """
    if not (scores.index.is_unique and baseline_scores.index.is_unique):
        raise CovlibError(
            "Several runs share a seed, so they cannot be paired. Add a filter that selects one "
            "run for each seed, such as rho=0.3 or width=256."
        )
    if ratio:
        scores, baseline_scores = (
            np.log(series.where(series > 0).astype(float)) for series in (scores, baseline_scores)
        )
    differences = (scores - baseline_scores).dropna().to_numpy(float)
    return Effect(differences, ratio, lower_is_better)


def estimate_image_variance(influences: Iterable[np.ndarray]) -> float:
    """Estimate the variance of a difference in accuracy under resampling of the test images.

    This is the linearization (delta-method) estimate, which a bootstrap approximates. Methods that
    agree on all n images may still differ on a fraction 3/n of the population (the rule of three),
    so the result is at least the variance of a 95% interval of ±300/n points.

    Args:
        influences: One array for each independent set of images, with each image's contribution
            to the difference, in points. Each array sums to zero.

    Returns:
        The variance in squared points, or 0 if `influences` is empty.
    """
    influences = list(influences)
    if not influences:
        return 0.0
    variance = sum(len(influence) * influence.var(ddof=1) for influence in influences)
    min_half_width = 100 * 3 / sum(map(len, influences))
    return max((min_half_width / 1.96) ** 2, float(variance))


def apply_bonferroni(effects: dict[Key, Effect]) -> dict[Key, Effect]:
    """Return `effects` with intervals that cover simultaneously with probability 1 - `ALPHA`."""
    return {key: replace(effect, alpha=ALPHA / len(effects)) for key, effect in effects.items()}
