"""The synthetic toy task as a study, which compares a user's loss with three others in seconds."""

from ..planning.training_study import TrainingStudy
from ..training import tasks
from .stages import Runs, Tune

TOY = TrainingStudy(
    name="toy",
    fields=tasks.TOY_FIELDS | {"on": "features"},
    arms=("none", "ridge_ot", "coral", "mmd"),
    stages=(Tune(steps=200), Runs("main", range(10))),
)
