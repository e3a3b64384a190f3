"""Both domains as rows in common coordinates, and the choice of the preprocessor."""

from functools import cached_property

import numpy as np
from scipy.linalg import qr

from .discriminant import (
    Calibration,
    LinearRule,
    compute_statistics,
    cross_validate,
    fit_discriminant,
)
from .domains import Domains
from .preprocessing import Preprocessor, list_preprocessors

# The default preprocessor is replaced only if McNemar's statistic exceeds this many standard errors.
SIGNIFICANCE = 3


class Problem:
    """The preprocessed source and target, centered on the source's mean.

    Data much wider than long is expressed in a basis of its rows, which an isotropic ridge makes
    exact. `to_feature_space` converts a rule back.

    Attributes:
        preprocessor: The target's preprocessor, which predictions use.
        source, labels, target: The rows and the source's class indices.
        statistics: The source's sufficient statistics.
    """

    def __init__(
        self, source: np.ndarray, labels: np.ndarray, target: np.ndarray, preprocessor: Preprocessor
    ) -> None:
        """Take preprocessed rows."""
        self._origin, self._basis = source.mean(0), None
        rows = np.concatenate([source, target])
        rows -= self._origin
        if rows.shape[1] > 2 * len(rows):
            self._basis, coordinates = qr(rows.T, mode="economic", check_finite=False)
            rows = coordinates.T
        self.source, self.target = np.split(rows, [len(source)])
        self.labels, self.preprocessor = labels, preprocessor
        self.statistics = compute_statistics(self.source, labels)

    @cached_property
    def calibration(self) -> Calibration:
        return cross_validate(self.source, self.labels, self.statistics, self.preprocessor)

    @cached_property
    def source_rule(self) -> LinearRule:
        """The source's discriminant, uncalibrated and without a prior."""
        return fit_discriminant(self.statistics, self.preprocessor)

    def to_feature_space(self, rule: LinearRule) -> LinearRule:
        """Convert a rule on this problem's rows to one on the output of `preprocessor`."""
        weights = rule.weights if self._basis is None else self._basis @ rule.weights
        return LinearRule(weights.astype(float), rule.bias).translate(self._origin)


def select_problem(domains: Domains) -> Problem:
    """Use the default preprocessor, unless another is significantly more accurate on the source."""

    def make_problem(preprocessor: Preprocessor, target: np.ndarray) -> Problem:
        source = preprocessor.transform(domains.source)
        return Problem(source, domains.labels, preprocessor.transform(target), preprocessor)

    first, *alternatives = list_preprocessors(domains)
    default = make_problem(first, domains.target)
    is_correct = default.calibration.is_correct
    if np.sum(~is_correct) <= SIGNIFICANCE**2:  # So few errors cannot give a significant result.
        return default
    for alternative in alternatives:
        is_alternative_correct = make_problem(
            alternative, domains.target[:0]
        ).calibration.is_correct
        wins = np.sum(is_alternative_correct & ~is_correct)
        losses = np.sum(is_correct & ~is_alternative_correct)
        if wins - losses > SIGNIFICANCE * np.sqrt(wins + losses):
            return make_problem(alternative, domains.target)
    return default
