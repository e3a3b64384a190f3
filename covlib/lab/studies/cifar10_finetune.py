"""An ImageNet ResNet-18 fine-tuned on CIFAR-10, sized for a CPU: two views, or a shifted target."""

from ...losses.defaults import AFFINE_EPS
from ..config import Fields, Hyperparameters, SearchRange
from ..planning.resnet_study import ResNetStudy
from .stages import ON_VALIDATION, Runs, Tune

FINE_TUNING: Fields = {
    "model": "imagenet-resnet18", "width": 512, "batch": 64, "head_start": 350, "steps": 120,
    "weight_decay": 5e-4, "on": "parameters", "held_out": 2500,
}  # fmt: skip
VIEWS_METHODS = (
    "none", "ridge_ot", "scale_quotient", "coral", "correlation", "ridge_ot_fixed",
    "plain_quotient_solved", "correlation_airm",
)  # fmt: skip
SHIFT_METHODS = *VIEWS_METHODS, "mmd", "means", "bures+means"
# Every loss uses its default options, except the plain quotient, whose default eps is unsuitable.
_LOSS_OPTIONS: dict[str, Hyperparameters] = {"plain_quotient_solved": {"eps": AFFINE_EPS}}
_AT_FIXED_RHO = {
    method: {"rho": 0.3} | _LOSS_OPTIONS.get(method, {}) for method in VIEWS_METHODS[1:]
}

VIEWS = ResNetStudy(
    name="cifar10-finetune",
    title="two views",
    fields=FINE_TUNING | {"task": "views", "lr": 0.004},
    arms=VIEWS_METHODS,
    stages=(
        Runs("main", range(4), hyperparameters=_AT_FIXED_RHO),
        Runs(
            "step",
            range(1),
            VIEWS_METHODS[1:],
            overrides=[{"steps": 40}],
            hyperparameters=_AT_FIXED_RHO,
        ),
        Runs("longer", range(4), ["none"], overrides=[{"steps": 240}]),
    ),
)

_TRIAL_SIZE: Fields = {"steps": 80, "held_out": 2000}
# The first two trials are the grid, and the third extends it beyond the better one.
_SEARCH_SPACES = {
    "none": {"lr": SearchRange((0.004, 0.008), low=0.001, high=0.03)},
    **{name: {"rho": SearchRange((0.15, 0.5), low=0.01, high=10)} for name in SHIFT_METHODS[1:]},
}
_BATCH_NORM_VARIANTS: list[Fields] = [
    ON_VALIDATION | _TRIAL_SIZE | {"lr": 0.004, "apart": apart} for apart in (False, True)
]

SHIFT = ResNetStudy(
    name="cifar10-finetune-shift",
    title="shifted target",
    fields=FINE_TUNING | {"task": "shift", "apart": True},
    arms=SHIFT_METHODS,
    stages=(
        # Shared against domain-specific BatchNorm. This comparison selected "apart" before tuning.
        Runs(
            "sweep",
            range(100, 101),
            ["none", "ridge_ot"],
            overrides=_BATCH_NORM_VARIANTS,
            hyperparameters=_AT_FIXED_RHO,
        ),
        Tune(
            steps=_TRIAL_SIZE["steps"],
            trials=3,
            baseline_trials=3,
            overrides=_TRIAL_SIZE,
            search_spaces=_SEARCH_SPACES,
            fixed=_LOSS_OPTIONS,
        ),
        Runs("main", range(8)),
    ),
)

# The (method, baseline) pairs, specified before any test image was evaluated and Bonferroni-
# corrected together. In SHIFT, each proposed loss is compared with no alignment and with the
# baseline that scored best on validation, all after AdaBN.
VIEWS_CONTRASTS = [
    ("ridge_ot", "none"),
    ("ridge_ot", "coral"),
    ("scale_quotient", "none"),
    ("scale_quotient", "correlation"),
]
