"""A classifier for unsupervised domain adaptation on fixed features. It does not import torch."""

from .classifier import ALGORITHM_VERSION, ShiftClassifier

__all__ = ["ALGORITHM_VERSION", "ShiftClassifier"]
