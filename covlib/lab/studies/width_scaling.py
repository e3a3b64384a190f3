"""Tests ridge-OT's claim: with tau ∝ width, a loss weight set at one width transfers to others."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ..config import Config, Fields, Hyperparameters
from ..planning.frozen_features_study import FrozenFeaturesStudy
from ..planning.training_study import Planner
from .office31 import HEAD_FIELDS
from .stages import Runs, Sweep, SweepLine, copy_loss_weight
from .tuned_hyperparameters import TUNED_HYPERPARAMETERS

TWO_TASKS: Fields = {"pairs": [["amazon", "webcam"], ["webcam", "amazon"]]}
BASE_WIDTH = 128  # The width at which the loss weight is set.
WIDTHS = 64, 256, 512, 1024
TAU_EXPONENTS = 0.0, 0.5, 1.0  # The values of alpha in tau ∝ width ** alpha.
BASE_TAU = 10.0  # About the top eigenvalue of the feature covariance at the base width.
_OPTIMIZER = TUNED_HYPERPARAMETERS["transfer"]["none"]
_BASE_HYPERPARAMETERS: dict[str, Hyperparameters] = {
    "none": _OPTIMIZER,
    "ridge_ot": _OPTIMIZER | {"rho": 1.0, "tau": BASE_TAU},
    "bures": _OPTIMIZER | {"rho": 1.0},
}


@dataclass(frozen=True)
class OtherWidths:
    """Runs at each of `WIDTHS`, with batch = width / 4 and the loss weight of the "main" run."""

    seeds: range

    def generate_configs(self, planner: Planner) -> Iterator[Config | None]:
        """Yield a run for each seed, width and method, and for ridge-OT one for each alpha."""
        for seed, width in product(planner.select_seeds(self.seeds), planner.select_values(WIDTHS)):
            shape: Fields = {"width": width, "batch": width // 4}
            yield planner.build_config("held", "none", seed, _OPTIMIZER, **shape)
            for method in planner.study.arms[1:]:
                main_run = planner.build_config("main", method, seed, _BASE_HYPERPARAMETERS[method])
                resized_run = main_run | shape
                if method == "bures":
                    yield copy_loss_weight(planner, resized_run, reference=main_run)
                elif method == "ridge_ot":
                    for alpha in TAU_EXPONENTS:
                        tau = round(BASE_TAU * (width / BASE_WIDTH) ** alpha, 3)
                        config = resized_run | {"alpha": alpha, "options": {"tau": tau}}
                        yield copy_loss_weight(planner, config, reference=main_run)


WIDTH_SCALING = FrozenFeaturesStudy(
    name="width-scaling",
    title="widths",
    fields=HEAD_FIELDS | TWO_TASKS | {"width": BASE_WIDTH, "batch": BASE_WIDTH // 4},
    arms=tuple(_BASE_HYPERPARAMETERS),
    stages=(
        Runs("main", range(4), hyperparameters=_BASE_HYPERPARAMETERS),
        OtherWidths(range(4)),
        Sweep(
            [
                SweepLine(
                    "ridge_ot", "eps", (1e-6, 1e-4, 1e-2, 1.0), _BASE_HYPERPARAMETERS["ridge_ot"]
                )
            ],
            baseline_hyperparameters=_OPTIMIZER,
        ),
    ),
)

# The baselines for alpha = 1 at the largest width, specified before any run and Bonferroni-
# corrected together.
CONTRASTS = {"fixed τ": {"method": "ridge_ot", "alpha": 0.0}, "Bures": {"method": "bures"}}
