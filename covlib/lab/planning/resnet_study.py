"""Studies that train every layer of a ResNet-18 on CIFAR-10."""

from dataclasses import dataclass, replace
from typing import Any, Self

from ...exceptions import CovlibError
from ...losses._linalg.backend import use_backend
from ..config import Config, Fields, RunResult
from ..datasets.corruptions import TEST_CORRUPTIONS
from ..options import RunOptions
from ..training import speedups
from ..training.alignment import MethodLoss
from .training_study import TrainingStudy

_TEST_IMAGE_COUNT = 10_000
_VALIDATION_CORRUPTION = "impulse"
_REDUCED_SIZES: dict[str, Fields] = {
    "smoke": {"batch": 2, "steps": 10, "head_start": 4, "held_out": 16},
    "quick": {"batch": 16, "steps": 20, "head_start": 60, "held_out": 250},
}


@dataclass(frozen=True, kw_only=True)
class ResNetStudy(TrainingStudy):
    """A study in which the corruption and the test images vary with the seed.

    A confidence interval over seeds therefore covers those two sources of variance too.
    """

    evaluate_robustness: bool = True

    def scale_config(self, config: Config, profile: str) -> Config:
        """Scale the config to `profile`, and assign its seed's test images and corruption."""
        scaled: Any = config.copy()
        if reduced_sizes := _REDUCED_SIZES.get(profile):
            scaled |= {key: value for key, value in reduced_sizes.items() if key in config}
            # A run with a multiple of the study's steps keeps that multiple.
            scaled["steps"] *= max(1, config["steps"] // self.fields["steps"])
        corruption = _VALIDATION_CORRUPTION
        if config["split"] == "test":
            seed = config["seed"]
            scaled["held_from"] = seed * (scaled["held_out"] or 0) % _TEST_IMAGE_COUNT
            corruption = list(TEST_CORRUPTIONS)[seed % len(TEST_CORRUPTIONS)]
        if config["task"] == "shift":
            scaled["corruption"] = corruption
        return scaled


@dataclass(frozen=True, kw_only=True)
class GpuStudy(ResNetStudy):
    """A ResNet study whose full profile requires a GPU, and may be stopped at any stage."""

    def split_into_rounds(self) -> list[Self]:
        """Return one round for each stage. A round that measures step costs is exclusive."""
        return [
            replace(
                self,
                stages=self.stages[: index + 1],
                exclusive=getattr(declaration, "stage", None) == "step",
            )
            for index, declaration in enumerate(self.stages)
        ]

    def execute(self, config: Config, run_options: RunOptions) -> RunResult:
        """Execute one run, or raise CovlibError for the full profile on a CPU."""
        if run_options.profile == "full" and run_options.device == "cpu":
            cpu_study_name = self.name.replace("resnet18", "finetune")
            raise CovlibError(
                f"The full profile of {self.name} would take weeks on a CPU. Set device to cuda, "
                f"or run {cpu_study_name}, which is sized for a CPU."
            )
        return super().execute(config, run_options)

    def train(self, config: Config, loss: MethodLoss | None, run_options: RunOptions) -> RunResult:
        """Train on the selected backend, with a built-in loss captured in a CUDA graph."""
        # A user's loss may synchronize with the host or keep state, which a graph cannot capture.
        is_user_loss = "source" in config
        if loss and not is_user_loss and run_options.is_enabled("graph", "products"):
            loss = speedups.GraphedLoss(loss)
        with use_backend(run_options.backend):
            return super().train(config, loss, run_options)
