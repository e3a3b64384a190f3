"""Tests the scale quotient's claim: it should outperform CORAL if target channels are rescaled.

The scales apply throughout training, and each channel is renormalized before evaluation.
"""

from ..config import SearchRange
from ..planning.frozen_features_study import FrozenFeaturesStudy
from .office31 import HARD_TASKS, HEAD_FIELDS
from .stages import Runs, Tune

_METHODS_WITH_EPS = "scale_quotient", "plain_quotient_solved", "correlation_airm", "airm"
_SEARCH_SPACE = {
    "rho": SearchRange((1, 3), low=0.03, high=30),
    "eps": SearchRange((0.03, 0.3), low=0.01, high=30),
}
_SEARCH_SPACES = dict.fromkeys(_METHODS_WITH_EPS, _SEARCH_SPACE)

CHANNEL_SCALES = FrozenFeaturesStudy(
    name="channel-scales",
    title="rescaled channels",
    fields=HEAD_FIELDS | HARD_TASKS | {"gain": 1.0},
    arms=("none", "coral", "correlation", *_METHODS_WITH_EPS),
    stages=(
        Tune(steps=300, trials=5, metric="renormalised", search_spaces=_SEARCH_SPACES),
        Runs("main", range(400, 406)),
    ),
)

# The (method, baseline) pairs, specified before any run and Bonferroni-corrected together.
CONTRASTS = [
    ("scale_quotient", "coral"),
    ("plain_quotient_solved", "coral"),
    ("scale_quotient", "correlation"),
    ("scale_quotient", "correlation_airm"),
]
