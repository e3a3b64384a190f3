"""The `speed` study: the losses' errors and runtimes, and what they add to a training step."""

from collections.abc import Iterable

from ..benchmarks.backend_comparison import PLAIN_LOSSES
from ..benchmarks.convnet_features import make_training_config
from ..benchmarks.peer_comparison import FAMILIES, MAX_REFERENCE_WIDTH
from ..benchmarks.speed_study import SpeedStudy
from ..config import Config, Fields, make_config
from ..planning.training_study import TrainingStudy
from .cifar10_small import CONTRASTIVE, CONVNET, MLP, SHIFT

# Increment these after a change to the losses' speed, so that the losses are timed again.
CPU_RECIPE = 3
GPU_RECIPE = 1

# A shape is (samples in each batch, features).
TRAINING_SHAPES = [(batch, width) for batch in (64, 128) for width in (128, 256, 512)]
_ALL_SHAPES = [
    *TRAINING_SHAPES,
    *[(32, 256), (48, 384), (96, 160), (100, 300)],  # Sizes that are not all powers of two.
    *[(72, 104), (144, 208), (224, 320)],  # n + m ≥ p. The kernels were not tuned on these.
    *[(32, 32), (320, 32), (384, 128), (1280, 128), (512, 512)],  # n ≥ p.
    (128, 2048),
]
_GPU_SHAPES = [(64, 128), (128, 512), (256, 512)]  # The last is the ResNet-18 studies' shape.

# The quotient's cost depends on eps, so a step is timed at several values.
_STEP_OPTIONS = {"scale_quotient": [{"eps": eps} for eps in (0.03, 0.1, 0.3, 3.0)]}


def _make_peer_configs(shapes: Iterable[tuple[int, int]], fields: Fields) -> list[Config]:
    """Return a run for each family of losses at each shape."""
    return [
        make_config("losses", family, 0, recipe=CPU_RECIPE, batch=batch, width=width) | fields
        for batch, width in shapes
        for family in FAMILIES
        if family != "quotient" or width <= MAX_REFERENCE_WIDTH
    ]


def _make_wide_configs(*widths: int) -> list[Config]:
    """Return a run that measures runtime and peak memory at each width."""
    return [
        make_config("wide", "all", 0, recipe=CPU_RECIPE, batch=128, width=width) for width in widths
    ]


def _make_step_configs(
    study: TrainingStudy, steps: int, methods: tuple[str, ...] = ()
) -> list[Config]:
    """Return runs that time a training step of `study` with `methods`, by default all of its own."""
    task, model = study.fields["task"], study.fields["model"]
    return [
        make_training_config(
            "step", method, task=task, model=model, steps=steps, options=options, rho=0.3
        )
        for method in methods or study.arms
        for options in _STEP_OPTIONS.get(method, [{}])
    ]


def _make_backend_configs(shapes: Iterable[tuple[int, int]]) -> list[Config]:
    """Return a run for each loss at each shape."""
    return [
        make_config("backends", loss_name, 0, recipe=GPU_RECIPE, batch=batch, width=width)
        for batch, width in shapes
        for loss_name in PLAIN_LOSSES
    ]


SPEED = SpeedStudy(
    name="speed",
    configs_by_profile={
        "smoke": [
            # "steps" and "held_out" shorten the training and evaluation of the feature network.
            *_make_peer_configs([(16, 48)], {"libraries": False, "steps": 2, "held_out": 16}),
            *_make_wide_configs(64),
            *_make_step_configs(MLP, steps=10, methods=("none", "ridge_ot")),
        ],
        "quick": [
            *_make_peer_configs(TRAINING_SHAPES, {"libraries": False}),
            *_make_wide_configs(1024),
            *_make_step_configs(MLP, steps=10),
        ],
        "full": [
            *_make_peer_configs(_ALL_SHAPES, {"libraries": True}),
            *_make_wide_configs(2560, 5120, 10_240, 20_480),
            *_make_step_configs(MLP, steps=150),
            *_make_step_configs(CONVNET, steps=100),
            *_make_step_configs(CONTRASTIVE, steps=100),
            *_make_step_configs(SHIFT, steps=100),
        ],
    },
)
GPU_SPEED_STUDY = SpeedStudy(
    name="speed",
    configs_by_profile={
        "smoke": _make_backend_configs(_GPU_SHAPES[:1]),
        "quick": _make_backend_configs(_GPU_SHAPES[:1]),
        "full": _make_backend_configs(_GPU_SHAPES),
    },
)
