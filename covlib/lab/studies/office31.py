"""Office-31: six tasks between three domains, on a frozen ResNet-18's features."""

from itertools import permutations

from ..config import Fields, Hyperparameters
from ..datasets import office31_images
from ..planning.frozen_features_study import FrozenFeaturesStudy
from ..training.methods import PRIMARY_METHODS, TWO_DOMAIN_METHODS
from .stages import ON_VALIDATION, Runs, Sweep, SweepLine, Tune
from .tuned_hyperparameters import TUNED_HYPERPARAMETERS

_EPS_VALUES = 0.01, 0.1, 0.3, 1.0, 3.0, 30.0
_RHO_VALUES = 0.03, 0.3, 1.0, 3.0
SWEEP = Sweep([
    SweepLine("ridge_ot", "kappa", (1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0), {"rho": 1.0}),
    SweepLine("ridge_ot", "rho", _RHO_VALUES, {"kappa": 0.01}),
    SweepLine("scale_quotient", "eps", _EPS_VALUES, {"rho": 1.0}),
    SweepLine("scale_quotient", "rho", _RHO_VALUES, {"eps": 1.0}),
    SweepLine("scale_quotient", "steps", (0, 1, 2), {"rho": 1.0, "eps": 0.01}),
    SweepLine("correlation_airm", "eps", _EPS_VALUES, {"rho": 1.0}),
    SweepLine("airm", "eps", _EPS_VALUES, {"rho": 1.0}),
])  # fmt: skip

# The untuned case: each loss with its default options, at rho = 0.3.
_UNTUNED: dict[str, Hyperparameters] = {
    "none": TUNED_HYPERPARAMETERS["shift"]["none"],
    "ridge_ot": {"rho": 0.3, "kappa": 0.01},
    "airm": {"rho": 0.3, "eps": 1.0},
    "mmd": {"rho": 0.3, "bandwidth": 1.0},
}

# A bottleneck layer and a linear classifier, trained on each ordered pair of domains.
HEAD_FIELDS: Fields = {
    "task": "transfer", "model": "bottleneck", "width": 128, "batch": 64, "steps": 300,
    "classes": 31, "pairs": [list(pair) for pair in permutations(office31_images.DOMAIN_SIZES, 2)],
    "held_out": None, "on": "features",
}  # fmt: skip
# Omits the two tasks between dslr and webcam, in which every method is nearly perfect.
HARD_TASKS: Fields = {"pairs": [pair for pair in HEAD_FIELDS["pairs"] if "amazon" in pair]}

OFFICE31 = FrozenFeaturesStudy(
    name="office31",
    title="Office-31",
    fields=HEAD_FIELDS,
    arms=TWO_DOMAIN_METHODS,
    stages=(
        Tune(steps=300),
        Runs("main", range(10)),
        Runs("carried", range(10), hyperparameters=TUNED_HYPERPARAMETERS["shift"], use_tuned=False),
        Runs("defaults", range(10), list(_UNTUNED), hyperparameters=_UNTUNED, use_tuned=False),
        Runs("source_only", range(10), ["none"]),
        Runs("longer", range(5), ["none"], overrides=[{"steps": 1800}, {"steps": 19_200}]),
        Runs("gain", range(5), PRIMARY_METHODS, overrides=[{"gain": 1.0}]),
        SWEEP,
        Runs("step", range(1), TWO_DOMAIN_METHODS[1:], overrides=[ON_VALIDATION]),
        # The "main" runs of ridge-OT again, without its ridge.
        Runs("unridged", range(10), ["ridge_ot"], hyperparameters={"ridge_ot": {"eps": 0.0}}),
    ),
)
