"""ResNet-18 trained from scratch on a GPU, with the tasks of `cifar10_finetune` and no tuning.

The stages are in order of priority, so that a study that is stopped early has paired results.
"""

from collections.abc import Sequence

from ..config import Fields, Hyperparameters, Stage
from ..planning.resnet_study import GpuStudy
from ..training import speedups
from ..training.methods import PRIMARY_METHODS
from . import cifar10_finetune
from .stages import Runs

DEFAULT_RHO = 0.1  # The default of GradientRatioWeight, as a literal because configs store it.
HIGH_RHO = 0.5
JOBS_PER_GPU = 3  # One run's data preparation and evaluation overlap with the others' training.


def _make_runs(
    stage: Stage, seeds: range, methods: Sequence[str], steps: int | None = None
) -> Runs:
    """Declare runs in which every loss has the same rho and the library's default options."""
    rho = HIGH_RHO if stage == "high_rho" else DEFAULT_RHO
    hyperparameters: dict[str, Hyperparameters] = {
        method: {"rho": rho} for method in methods if method != "none"
    }
    if "scale_quotient" in hyperparameters:
        hyperparameters["scale_quotient"]["steps"] = speedups.QUOTIENT_STEPS
    overrides: Fields = {"steps": steps} if steps else {}
    return Runs(stage, seeds, methods, overrides=[overrides], hyperparameters=hyperparameters)


FROM_SCRATCH: Fields = {
    "model": "resnet18", "width": 512, "batch": 256, "steps": 1000, "lr": 0.4,
    "weight_decay": 5e-4, "on": "parameters", "held_out": 10_000,
}  # fmt: skip
PRIMARY_LOSSES = PRIMARY_METHODS[1:]
# The quotient as proposed is omitted: it calls eigh six times a step, outside any CUDA graph.
SECONDARY_LOSSES = "ridge_ot_fixed", "correlation_airm"
LOSSES_WITH_MEANS = "mmd", "bures+means"  # The strongest baselines of the fine-tuned study.

VIEWS = GpuStudy(
    name="cifar10-resnet18",
    title=cifar10_finetune.VIEWS.title,
    fields=FROM_SCRATCH | {"task": "views"},
    arms=(*PRIMARY_METHODS, *SECONDARY_LOSSES),
    jobs_per_gpu=JOBS_PER_GPU,
    stages=(
        _make_runs("main", range(3), PRIMARY_METHODS),
        _make_runs("step", range(1), (*PRIMARY_LOSSES, *SECONDARY_LOSSES), steps=80),
        _make_runs("main", range(3), SECONDARY_LOSSES),
        _make_runs("high_rho", range(3), PRIMARY_LOSSES),
        _make_runs("longer", range(3), ["none"], steps=2000),
        _make_runs("main", range(3, 5), PRIMARY_METHODS),
    ),
)
SHIFT = GpuStudy(
    name="cifar10-resnet18-shift",
    title=cifar10_finetune.SHIFT.title,
    fields=FROM_SCRATCH | {"task": "shift", "apart": True},
    arms=(*PRIMARY_METHODS, *SECONDARY_LOSSES, "means", *LOSSES_WITH_MEANS),
    jobs_per_gpu=JOBS_PER_GPU,
    stages=(
        _make_runs("main", range(3), PRIMARY_METHODS),
        _make_runs("step", range(1), (*PRIMARY_LOSSES[:2], *LOSSES_WITH_MEANS), steps=80),
        _make_runs("main", range(3), (*SECONDARY_LOSSES, "means", *LOSSES_WITH_MEANS)),
        _make_runs("high_rho", range(3), PRIMARY_LOSSES),
        _make_runs("main", range(3, 8), PRIMARY_METHODS),
        _make_runs("main", range(3, 8), LOSSES_WITH_MEANS),
        _make_runs("high_rho", range(3, 8), PRIMARY_LOSSES),
        _make_runs("longer", range(3), ["none"], steps=2000),
    ),
)
GPU_STUDIES = VIEWS, SHIFT
