"""CIFAR-10 with an MLP or a small ConvNet: two views of the same images, or a shifted target."""

from ..config import Fields
from ..planning.training_study import TrainingStudy
from ..training.methods import PRIMARY_METHODS, TWO_DOMAIN_METHODS, TWO_VIEW_METHODS
from .stages import Runs, Shapes, Sweep, SweepLine, Tune

_RHO_VALUES = 0.03, 0.3, 1.0, 3.0
SWEEP = Sweep(
    [
        SweepLine("ridge_ot", "rho", _RHO_VALUES, {"kappa": 0.01}),
        SweepLine("ridge_ot", "kappa", (0.001, 0.01, 0.1, 10.0), {"rho": 0.3}),
        SweepLine("scale_quotient", "rho", _RHO_VALUES, {"eps": 1.0}),
        SweepLine("scale_quotient", "eps", (0.01, 0.1, 1.0, 3.0), {"rho": 0.3}),
    ],
    tag_runs=False,
)

_SHAPE_METHODS = "none", "ridge_ot", "coral", "kl_uot", "bures"
# The steps are scaled so that every shape trains on the same number of images.
_MLP_SHAPES: list[Fields] = [
    {"width": width, "batch": batch, "steps": 1500 * 64 // batch}
    for width, batch in [(128, 128), (256, 64), (256, 128), (512, 64), (512, 128)]
]

MLP = TrainingStudy(
    name="cifar10-mlp",
    title="MLP, two views",
    fields={
        "task": "views", "model": "mlp", "width": 128, "batch": 64, "steps": 1500,
        "on": "features",
    },
    arms=(*_SHAPE_METHODS, "ridge_ot_fixed", "scale_quotient"),
    stages=(
        Tune(steps=450),
        Runs("main", range(5)),
        Runs("longer", range(5), ["none"], overrides=[{"steps": 3000}, {"steps": 6000}]),
        Shapes("carry", range(5), _SHAPE_METHODS, _MLP_SHAPES, fixed_weight_batch_sizes=(64, 128)),
        Runs("carry", range(5), ["ridge_ot_fixed", "scale_quotient"], overrides=_MLP_SHAPES[:1]),
        SWEEP,
    ),
)  # fmt: skip

_CONVNET_SHAPES: list[Fields] = [{"width": 256, "batch": 64}, {"width": 512, "batch": 64}]

CONVNET = TrainingStudy(
    name="cifar10-convnet",
    title="ConvNet, two views",
    fields={
        "task": "views", "model": "convnet", "width": 128, "batch": 64, "steps": 1200,
        "on": "features",
    },
    arms=TWO_VIEW_METHODS,
    stages=(
        Tune(steps=300),
        Runs("main", range(5)),
        Runs("main", range(5, 10), PRIMARY_METHODS),
        Runs("longer", range(10), ["none"], overrides=[{"steps": 2040}]),
        Shapes("carry", range(5), ["ridge_ot"], _CONVNET_SHAPES, fixed_weight_batch_sizes=(64,)),
    ),
)  # fmt: skip

CONTRASTIVE = TrainingStudy(
    name="cifar10-ssl",
    title="contrastive",
    fields={
        "task": "contrastive", "model": "convnet", "width": 128, "batch": 64, "steps": 1000,
        "on": "features",
    },
    arms=(*PRIMARY_METHODS, "bures", "norm"),
    stages=(
        Tune(steps=300),
        Runs("main", range(5)),
        Runs("longer", range(5), ["none"], overrides=[{"steps": 1700}]),
    ),
)  # fmt: skip

SHIFT = TrainingStudy(
    name="cifar10-shift",
    title="shifted target",
    fields={
        "task": "shift", "model": "convnet", "width": 128, "batch": 64, "steps": 1000,
        "on": "features",
    },
    arms=TWO_DOMAIN_METHODS,
    stages=(
        Tune(steps=300),
        Runs("main", range(5)),
        Runs("main", range(5, 10), PRIMARY_METHODS),
        Runs("longer", range(10), ["none"], overrides=[{"steps": 1700}]),
        Runs("gain", range(5), PRIMARY_METHODS, overrides=[{"gain": 1.0}]),
        SWEEP,
    ),
)  # fmt: skip

STUDIES = MLP, CONVNET, CONTRASTIVE, SHIFT
