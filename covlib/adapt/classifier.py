"""A linear classifier for a target domain, from labeled source and unlabeled target features."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from . import validation
from .discriminant import LinearRule
from .domains import Domains, make_domains
from .explanations import Selection, fit_source_only, select_explanation
from .moments import compute_divergence, compute_gain
from .preprocessing import Preprocessor
from .problem import select_problem

__all__ = ["ALGORITHM_VERSION", "ShiftClassifier"]

# Run configs record this. Increase it with any change in this package that alters a fit.
ALGORITHM_VERSION = 2

_FLOAT_DTYPES = np.float64, np.float32


class ShiftClassifier(ClassifierMixin, BaseEstimator):
    """A linear classifier that adapts to an unlabeled target domain, with no hyperparameters.

    It models the target as the source with another class prior, and an offset and a gain for each
    feature: `target = gain_ * source + offset_`. It fits a regularized linear discriminant under
    each explanation of the shift, and keeps the one under which the target is most likely. The
    source-only model is one of them, and wins unless another is clearly better.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.
        explanation_: "source" (no adaptation), "prior" (label shift alone), "offset" (a prior and
            an offset) or "gain" (a prior, an offset and a gain).
        adapted_: Whether `explanation_` is not "source".
        reason_: Why the classifier did not adapt, as a clause. Empty if it adapted.
        n_changed_: The number of target samples that the source-only model labels differently.
        class_mix_: The target's estimated class prior. Without a target, the source's prior.
        offset_: Each feature's offset in its own units, measured under `class_mix_`.
        gain_: Each feature's gain. Like `offset_`, it is reported whichever explanation won.
        divergence_: The size of each feature's shift: the KL divergence, in nats, of a Gaussian
            with the target's moments from one with the source's under `class_mix_`.
        ignored_features_: The indices of the features that are constant, an ID or a timestamp.
        n_outliers_: The number of source samples that were left out for a gross outlier.
        embedding_: Whether the features share one unit, as an embedding's do, or form a table.
        centre_: See `coef_`.
        scale_: See `coef_`.
        unit_length_: See `coef_`.
        coef_: The logits are `row @ coef_.T + intercept_`, where `row` is `(x - centre_) * scale_`,
            scaled to unit length if `unit_length_`.
        intercept_: See `coef_`.
    """

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        target: ArrayLike | None = None,
        target_prior: Any = None,
    ) -> Self:
        """Fit to the source and adapt to the target. If this raises, the classifier is unfitted.

        Args:
            X: The source's features, of shape [samples, features].
            y: The source's labels. No label may be missing.
            target: Unlabeled samples with the columns of `X`, or a tuple of such arrays, which are
                concatenated. In cross-validation pass a tuple, `(target,)`: scikit-learn splits
                every fit parameter that has the length of `X`.
            target_prior: The target's class prior, if it is known: a mapping from class to
                proportion or count, or a sequence in the order of `classes_`. A class that a
                mapping omits is absent from the target.

        Returns:
            The fitted classifier.

        Raises:
            ValueError: If an argument is invalid, or the values of an embedding differ in size by
                a factor above 5 between `X` and `target`.
        """
        for attribute in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, attribute)
        features, class_names = validate_data(
            self, validation.convert_tensor(X), validation.convert_labels(y), dtype=_FLOAT_DTYPES
        )
        classes, labels = validation.encode_labels(class_names)
        if len(classes) < 2:
            raise ValueError(f"y holds one class, {classes[0]}. A classifier needs two or more.")
        prior = None if target_prior is None else validation.convert_prior(target_prior, classes)
        target = features[:0] if target is None else self._validate_target(target)

        domains = make_domains(features, labels, target, prior)
        problem = select_problem(domains)
        if problem.preprocessor.is_embedding:
            validation.validate_embedding_magnitude(domains)
        feature_names = list(getattr(self, "feature_names_in_", range(features.shape[1])))
        validation.warn_if_scaler_was_skipped(domains, feature_names)
        selection = select_explanation(domains, problem)

        self.classes_, self.embedding_ = classes, problem.preprocessor.is_embedding
        self.ignored_features_ = np.flatnonzero(~domains.is_used)
        self.n_outliers_ = len(features) - len(domains.source)
        self._store_shift(selection, domains)
        preprocessor, rule = selection.explanation.export()
        self.centre_, self.scale_, self.unit_length_ = preprocessor[:3]
        self.coef_, self.intercept_ = np.ascontiguousarray(rule.weights.T), rule.bias
        self.n_changed_ = 0
        if self.adapted_:
            source_only = fit_source_only(problem, domains.source_moments.prior).export()
            before = _compute_logits(*source_only, target).argmax(1)
            after = _compute_logits(preprocessor, rule, target).argmax(1)
            self.n_changed_ = int(np.sum(before != after))
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Predict the probability of each class, for samples from the target's domain.

        Args:
            X: Features of shape [samples, features].

        Returns:
            An array of shape [samples, classes]. A sample's row does not depend on other samples.
        """
        check_is_fitted(self)
        # Models of the first algorithm version scale exactly their embeddings to unit length.
        unit_length = getattr(self, "unit_length_", self.embedding_)
        preprocessor = Preprocessor(self.centre_, self.scale_, unit_length)
        rule = LinearRule(self.coef_.T, self.intercept_)
        return softmax(_compute_logits(preprocessor, rule, self._validate_features(X)), 1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the most probable class of each sample.

        Args:
            X: Features of shape [samples, features].

        Returns:
            One element of `classes_` for each sample.
        """
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")  # validate_data sets n_features_in_ even if fit then fails.

    def _validate_features(self, X: ArrayLike) -> np.ndarray:
        return validate_data(self, validation.convert_tensor(X), reset=False, dtype=_FLOAT_DTYPES)

    def _validate_target(self, target: Any) -> np.ndarray:
        """Validate `target`, and concatenate it if it is a tuple of arrays."""
        try:
            is_tuple = isinstance(target, tuple) and len(target) > 0
            if is_tuple and np.ndim(validation.convert_tensor(target[0])) == 2:
                return np.concatenate([self._validate_features(part) for part in target])
            return self._validate_features(target)
        except ValueError as error:
            raise ValueError(f"In target, which is called X here: {error}") from error

    def _store_shift(self, selection: Selection, domains: Domains) -> None:
        """Set the attributes that describe the shift."""
        self.explanation_, self.reason_ = selection.explanation.name, selection.reason
        self.adapted_, self.class_mix_ = self.explanation_ != "source", selection.prior
        is_used = domains.is_used
        expected = domains.source_moments.mix(selection.prior)
        observed = domains.target_moments if len(domains.target) else expected
        self.gain_ = np.where(is_used, compute_gain(expected, observed), 1)
        self.offset_ = np.where(is_used, observed.mean - self.gain_ * expected.mean, 0)
        self.divergence_ = np.where(is_used, compute_divergence(expected, observed), 0)


def _compute_logits(preprocessor: Preprocessor, rule: LinearRule, X: np.ndarray) -> np.ndarray:
    return rule.compute_logits(preprocessor.transform(X.astype(float), float))
