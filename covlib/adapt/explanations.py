"""The candidate explanations of a shift, and the criterion that selects one.

The model: a target sample is `gain * x + offset`, channel by channel, where `x` is distributed like
a source sample of a class drawn from the target's prior. Four nested explanations free its
parameters in turn: "source", "prior", "offset" and "gain". The baseline is "prior" if that
reproduces the target's moments, and "source" otherwise. The highest `compute_score` wins.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from .discriminant import LinearRule
from .domains import Domains
from .likelihood import TargetLikelihood
from .moments import compute_divergence
from .preprocessing import Preprocessor, make_standardizer
from .priors import maximize_prior_likelihood, shrink_prior
from .problem import Problem
from .self_training import self_train

MIN_TARGET_SAMPLES = 20
# In nats a sample. Self-training gained at most 0.02 on targets that have no clusters.
SOURCE_MARGIN = 0.05
# An offset of one standard deviation, which is half a nat, in most channels cancels the margin.
DIVERGENCE_WEIGHT = 2 * SOURCE_MARGIN
# Above this share, a mixture gains more by splitting the largest class than by finding the others.
MAX_CLASS_SHARE = 0.75


@dataclass(frozen=True)
class Explanation:
    """A rule for the rows of `problem`, under one explanation of the shift."""

    name: str
    problem: Problem
    rule: LinearRule

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The probabilities of the target's samples, of shape [samples, classes]."""
        return softmax(self.rule.compute_logits(self.problem.target), 1)

    @cached_property
    def labels(self) -> np.ndarray:
        """The predicted class index of each target sample."""
        return self.probabilities.argmax(1)

    def export(self) -> tuple[Preprocessor, LinearRule]:
        """Return the preprocessor of the target's features, and the rule for its output."""
        return self.problem.preprocessor, self.problem.to_feature_space(self.rule)


class Selection(NamedTuple):
    """The selected explanation."""

    explanation: Explanation
    prior: np.ndarray  # The target's.
    reason: str = ""  # Why the explanation is "source"; otherwise empty.


def fit_source_only(problem: Problem, prior: np.ndarray, name: str = "source") -> Explanation:
    """Return the source's calibrated discriminant under the class prior `prior`."""
    rule = problem.source_rule.scale(problem.calibration.inverse_temperature)
    return Explanation(name, problem, rule.add_prior(prior))


def select_explanation(domains: Domains, problem: Problem) -> Selection:
    """Fit each explanation of the shift, and select one."""
    name = "source" if domains.known_prior is None else "prior"
    baseline = fit_source_only(problem, domains.initial_prior, name)
    if reason := _find_reason_to_skip(domains):
        return _report(baseline, domains, reason)
    if domains.known_prior is None:
        prior = maximize_prior_likelihood(baseline.probabilities, domains.initial_prior)
        if domains.moments_agree(prior):
            baseline = fit_source_only(problem, prior, "prior")

    inverse_temperature = problem.calibration.inverse_temperature
    standardized = _standardize_domains(domains, problem.preprocessor)
    offset_start = _match_means("offset", problem, domains.initial_prior, inverse_temperature)
    gain_start = _match_means("gain", standardized, domains.initial_prior, inverse_temperature)
    refined = [_refine(start, domains, inverse_temperature) for start in (offset_start, gain_start)]

    likelihood = TargetLikelihood(domains, problem.preprocessor)
    best = max([baseline, *refined], key=lambda each: compute_score(each, domains, likelihood))
    if reason := _find_reason_to_distrust(best, domains, likelihood):
        # Only the moments are evidence then, and they can refute the baseline.
        is_refuted = DIVERGENCE_WEIGHT * _compute_residual(baseline, domains) > SOURCE_MARGIN
        best = gain_start if is_refuted else baseline
    if best is baseline:
        reason = reason or "no offset or gain explains the target clearly better than no shift"
        return _report(baseline, domains, reason)
    calibrated = _calibrate(best, [baseline, offset_start, gain_start, *refined])
    return _report(best, domains)._replace(explanation=calibrated)


def compute_score(
    explanation: Explanation, domains: Domains, likelihood: TargetLikelihood
) -> float:
    """Compute the selection criterion, in nats a target sample.

    It is the likelihood of the explanation's labels, less Akaike's penalty for the class means and
    the gains, less the divergence that the explanation leaves in the median channel.
    """
    vector_count = len(np.unique(explanation.labels))
    if explanation.name == "gain":
        vector_count += 1
    score = likelihood.evaluate(explanation.labels) - likelihood.compute_penalty(vector_count)
    score -= DIVERGENCE_WEIGHT * _compute_residual(explanation, domains)
    return score + SOURCE_MARGIN if explanation.name == "source" else score


def _compute_residual(explanation: Explanation, domains: Domains) -> float:
    """Compute the divergence that remains in the median channel, under the predicted prior."""
    if explanation.name == "gain":
        return 0.0
    counts = np.bincount(explanation.labels, minlength=len(domains.initial_prior))
    expected, observed = domains.source_moments.mix(counts / counts.sum()), domains.target_moments
    if explanation.name == "offset":
        expected = expected._replace(mean=observed.mean)
    return float(np.median(compute_divergence(expected, observed)[domains.is_used]))


def _find_reason_to_skip(domains: Domains) -> str:
    """Return why the target gives no evidence of a shift, or an empty string."""
    sample_count = len(domains.target)
    min_count = max(MIN_TARGET_SAMPLES, 2 * len(domains.initial_prior))
    if not sample_count:
        return "no target was given"
    if sample_count < min_count:
        return f"the target has only {sample_count} of the {min_count} samples that are needed"
    if not domains.is_used.any():
        return "no feature varies in the source"
    if domains.moments_agree(domains.initial_prior):
        return "the target's means and variances equal the source's, up to sampling error"
    return ""


def _find_reason_to_distrust(
    explanation: Explanation, domains: Domains, likelihood: TargetLikelihood
) -> str:
    """Return why the likelihood of the explanation's labels is no evidence, or an empty string."""
    if (share := domains.source_moments.prior.max()) > MAX_CLASS_SHARE:
        return f"one class holds {share:.0%} of the source, and self-training would split it"
    if not likelihood.has_clusters(explanation.labels):
        return "the target has no clusters that match the classes, so self-training is not safe"
    return ""


def _report(explanation: Explanation, domains: Domains, reason: str = "") -> Selection:
    """Attach the target's prior, and `reason` if the explanation is the source-only model."""
    prior = domains.initial_prior
    if domains.known_prior is None and len(domains.target):
        prior = explanation.probabilities.mean(0)
    return Selection(explanation, prior, reason if explanation.name == "source" else "")


def _standardize_domains(domains: Domains, base: Preprocessor) -> Problem:
    """Remove each channel's offset and gain, as if the target had the initial prior."""
    source_standardizer = make_standardizer(base, domains.source_moments.mix(domains.initial_prior))
    target_standardizer = make_standardizer(base, domains.target_moments)
    source = source_standardizer.transform(domains.source)
    target = target_standardizer.transform(domains.target)
    return Problem(source, domains.labels, target, target_standardizer)


def _match_means(
    name: str, problem: Problem, prior: np.ndarray, inverse_temperature: float
) -> Explanation:
    """Translate the source's discriminant to the target's mean, as if the target had `prior`."""
    offset = problem.target.mean(0) - prior @ problem.statistics.means
    rule = problem.source_rule.scale(inverse_temperature).translate(offset)
    return Explanation(name, problem, rule.add_prior(prior))


def _refine(start: Explanation, domains: Domains, inverse_temperature: float) -> Explanation:
    """Self-train from `start`."""

    def estimate_prior(predicted_prior: np.ndarray) -> np.ndarray:
        if domains.known_prior is not None:
            return domains.known_prior
        if start.name == "gain":  # The gains were measured under the source's prior.
            return shrink_prior(predicted_prior, domains.source_moments.prior)
        return predicted_prior

    rule = self_train(start.problem, start.rule, inverse_temperature, estimate_prior)
    if domains.known_prior is not None:  # Replace the geometric mean by the known prior itself.
        class_sizes = len(domains.target) * domains.known_prior + 1
        rule = rule.add_prior(
            domains.known_prior / np.sqrt(class_sizes * domains.source_moments.prior)
        )
    return replace(start, rule=rule)


def _calibrate(explanation: Explanation, references: list[Explanation]) -> Explanation:
    """Scale the logits down until the mean confidence is at most the estimated accuracy.

    A self-trained rule is overconfident on its own pseudo-labels. Disagreement between plausible
    rules predicts error, so the estimate is the mean probability that the `references` give to its
    predictions.
    """
    logits = explanation.rule.compute_logits(explanation.problem.target)
    indices = np.arange(len(logits)), logits.argmax(1)
    accuracy = np.mean([each.probabilities[indices].mean() for each in references])

    def compute_excess(scale: float) -> float:
        return softmax(scale * logits, 1).max(1).mean() - accuracy

    if compute_excess(1) <= 0:
        return explanation
    scale = 1e-3  # The scale stays positive, so that no prediction changes.
    if compute_excess(scale) < 0:
        scale = brentq(compute_excess, scale, 1, rtol=1e-3)
    return replace(explanation, rule=explanation.rule.scale(scale))
