"""The baselines of `classifiers` for features in mixed units, which they standardize first."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from ..config import SearchRange
from .alignment import Method
from .classifiers import CLASSIFIERS, predict_self_training

# The baselines that factorize a covariance matrix get wider features' leading principal components.
MAX_WIDTH, COMPONENT_COUNT = 1024, 256
EM_ITERATIONS = 100


def _standardize_each(X: np.ndarray, X_target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return StandardScaler().fit_transform(X), StandardScaler().fit_transform(X_target)


def _standardize_jointly(X: np.ndarray, X_target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaler = StandardScaler().fit(np.r_[X, X_target])
    return scaler.transform(X), scaler.transform(X_target)


def _reduce_width(X: np.ndarray, X_target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Project both domains on their common principal components, if wider than `MAX_WIDTH`."""
    if X.shape[1] <= MAX_WIDTH:
        return X, X_target
    pca = PCA(COMPONENT_COUNT, svd_solver="randomized", iterated_power=2, random_state=0)
    pca.fit(np.r_[X, X_target])
    return pca.transform(X), pca.transform(X_target)


def _predict_logistic(X: np.ndarray, y: np.ndarray, X_target: np.ndarray, C: float) -> np.ndarray:
    return LogisticRegression(alpha=1 / C, max_iter=500).fit(X, y).predict_proba(X_target)


def predict_standardized_logistic(
    X: np.ndarray, y: np.ndarray, X_target: np.ndarray, C: float
) -> np.ndarray:
    """Predict with logistic regression, after standardizing each domain by its own moments."""
    X, X_target = _standardize_each(X, X_target)
    return _predict_logistic(X, y, X_target, C)


def predict_em_prior(X: np.ndarray, y: np.ndarray, X_target: np.ndarray, C: float) -> np.ndarray:
    """Predict with logistic regression, reweighted to the target's prior as EM estimates it."""
    X, X_target = _standardize_jointly(X, X_target)
    probabilities = _predict_logistic(X, y, X_target, C)
    likelihoods = probabilities / (np.bincount(y) / len(y))
    for _ in range(EM_ITERATIONS):
        joint = likelihoods * probabilities.mean(0)
        probabilities = joint / joint.sum(1, keepdims=True)
    return probabilities


def _predict_self_training(X: np.ndarray, y: np.ndarray, X_target: np.ndarray) -> np.ndarray:
    X, X_target = _reduce_width(*_standardize_each(X, X_target))
    return predict_self_training(X, y, X_target)


def _predict_with_adapter(
    predict_proba: Callable[..., np.ndarray],
    X: np.ndarray,
    y: np.ndarray,
    X_target: np.ndarray,
    **hyperparameters: float,
) -> np.ndarray:
    X, X_target = _reduce_width(*_standardize_jointly(X, X_target))
    return predict_proba(X, y, X_target, **hyperparameters)


def _wrap_adapter(name: str, **search_ranges: SearchRange) -> Method:
    """Return the skada method `name` of `CLASSIFIERS`, on jointly standardized features."""
    method = CLASSIFIERS[name]
    assert method.predict_proba is not None
    return replace(
        method,
        search_ranges={"C": SearchRange((3, 30), low=0.1, high=1e4), **search_ranges},
        predict_proba=partial(_predict_with_adapter, method.predict_proba),
    )


_C_RANGES = {"C": SearchRange((0.01, 0.1, 1), low=1e-4, high=1e3)}
_RIDGE_RANGE = SearchRange((0.3, 3), low=1e-3, high=1e3)
TABLE_BASELINES = {
    "standardized": Method(
        "standardized logistic regression",
        "closed",
        search_ranges=_C_RANGES,
        predict_proba=predict_standardized_logistic,
    ),
    "self_training": replace(CLASSIFIERS["self_training"], predict_proba=_predict_self_training),
    "em_prior": Method(
        "EM prior correction", "closed", search_ranges=_C_RANGES, predict_proba=predict_em_prior
    ),
    "skada_coral": _wrap_adapter("skada_coral", shrinkage=_RIDGE_RANGE),
    "skada_subspace": _wrap_adapter(
        "skada_subspace", components=SearchRange((16, 64), low=4, high=256)
    ),
    "skada_linear_ot": _wrap_adapter("skada_linear_ot", ridge=_RIDGE_RANGE),
}
