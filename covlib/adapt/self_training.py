"""Joint estimation of the target's class prior, offset and labels, by classification EM."""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from .discriminant import (
    LinearRule,
    SufficientStatistics,
    add_outer_products,
    fit_discriminant,
    rank_within_class,
    sum_by_class,
)
from .problem import Problem

ROUND_COUNT = 8
# An offset and a change of prior can move the target's mean alike. Correcting less than the whole
# offset breaks that tie in favor of the smaller offset.
OFFSET_FRACTION = 0.9

# Maps the mean of the target's predicted probabilities to the prior for the next round.
PriorEstimator = Callable[[np.ndarray], np.ndarray]


def self_train(
    problem: Problem, rule: LinearRule, inverse_temperature: float, estimate_prior: PriorEstimator
) -> LinearRule:
    """Refit the discriminant to the source and to a growing fraction of the pseudo-labeled target.

    Args:
        problem: The source and the target.
        rule: The calibrated rule that gives the first pseudo-labels.
        inverse_temperature: The scale of the logits.
        estimate_prior: Gives the target's class prior in each round.

    Returns:
        The rule for the target's rows.
    """
    source, target = problem.statistics, problem.target
    target_mean = target.mean(0)
    gram, is_selected = source.gram.copy(order="F"), np.zeros(len(target), bool)
    for round_number in range(1, ROUND_COUNT + 1):
        logits = rule.compute_logits(target)
        prior = estimate_prior(softmax(logits, 1).mean(0))
        offset = (OFFSET_FRACTION * (target_mean - prior @ source.means)).astype(np.float32)
        class_sizes = len(target) * prior + 1

        was_selected = is_selected
        labels = _select_labels(logits, class_sizes * round_number / ROUND_COUNT)
        is_selected = labels >= 0
        # Few samples enter or leave in a round, so an update is faster than a new sum.
        gram = add_outer_products(gram, target[is_selected & ~was_selected], in_place=True)
        gram = add_outer_products(gram, target[was_selected & ~is_selected], -1, in_place=True)

        pooled = _pool(source, *sum_by_class(target, labels, len(prior)), gram, offset)
        rule = fit_discriminant(pooled, problem.preprocessor).scale(inverse_temperature)
        # The estimated prior reinforces itself, so use its geometric mean with the source's.
        rule = rule.translate(offset).add_prior(np.sqrt(class_sizes * source.prior))
    return rule


def _select_labels(logits: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Label the `quotas[k]` samples of largest margin in each class k. The others get -1."""
    labels, ordered = logits.argmax(1), np.partition(logits, -2, axis=1)
    margins = ordered[:, -1] - ordered[:, -2]
    return np.where(rank_within_class(labels, -margins) < quotas[labels], labels, -1)


def _pool(
    source: SufficientStatistics,
    counts: np.ndarray,
    sums: np.ndarray,
    gram: np.ndarray,
    offset: np.ndarray,
) -> SufficientStatistics:
    """Compute the statistics of the source and of the selected target rows less `offset`.

    `counts` and `sums` are of the selected target rows. `gram` is of those rows and the source.
    """
    selected_count = counts.sum()
    mean = sums.sum(0) / selected_count
    gram = add_outer_products(gram, mean, -selected_count)
    gram = add_outer_products(gram, mean - offset, selected_count, in_place=True)
    sums = source.sums + sums - np.outer(counts, offset)
    return SufficientStatistics(source.counts + counts, sums, gram)
