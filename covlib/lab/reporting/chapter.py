"""The set-up of an experiment chapter: its parameters, its run records and its live run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from ...exceptions import CovlibError
from .. import gate, own, plots, show, studies
from ..config import Fields, Hyperparameters
from ..datasets import cifar, office31_images
from ..options import RunOptions
from ..planning.frozen_features_study import FrozenFeaturesStudy
from ..planning.training_study import TrainingStudy
from ..results import Results, load
from ..runner import execution
from ..runner.study import Study
from ..studies.toy import TOY
from ..training.methods import METHODS


class Chapter:
    """An experiment chapter's run options. Constructing it calls ``show.begin``.

    Args:
        number: The chapter's number, or None for the front page.
        parameters: The notebook's ``globals()``, which hold its papermill parameters.

    Raises:
        CovlibError: If a loss failed the toy gate and is not in ``parameters["despite_failing"]``.
    """

    def __init__(self, number: int | None, parameters: Mapping[str, Any]) -> None:
        self.run_options = RunOptions.from_parameters(parameters)
        # The claims were written about the committed records, so only those must support them.
        has_other_records = (
            self.run_options.train or self.run_options.runs_dir or parameters.get("weights")
        )
        show.begin(number, strict=not has_other_records)
        self.exploratory = gate.get_exploratory_losses(parameters["despite_failing"])

    def get_label(self, method: str) -> str:
        """Return a method's display name, with a dagger (†) if it failed the toy gate."""
        return plots.label(method, self.exploratory)

    def load_results(self, *names: str | Study) -> list[Results]:
        """Return the results of complete studies, after training them if the profile trains.

        A chapter needs every method. So if `arms` or `seeds` limits the studies, this displays a
        summary of each limited study and returns the committed results. It also returns those for
        a small profile's Office-31 study if the images are absent.
        """
        requested = list(map(studies.get_study, names))
        trainable = [study for study in requested if not self._lacks_office31(study)]
        if len(trainable) < len(requested):
            show.say(
                "**Office-31 is not in the data directory, so its results here are the committed "
                "ones.** [The manual](../reports/manual/studies.md) says where to get it."
            )
        if self.run_options.train:
            execution.run_studies(trainable, self.run_options)
        if self.run_options.is_limited:
            for study in trainable:
                summary = own.summary(load(study, self.run_options))
                show.table(summary, f"part of {study.name}", f"{study.name}, as you limited it.")
            show.say("**The rest of this page shows the committed records, with every method.**")
            return [load(study) for study in requested]
        return [
            load(study, self.run_options) if study in trainable else load(study)
            for study in requested
        ]

    def _lacks_office31(self, study: Study) -> bool:
        """Return whether a small profile would have to train `study` without its images."""
        if self.run_options.profile == "full" or not isinstance(study, FrozenFeaturesStudy):
            return False
        return not self.has_data(study)

    def load_partial_results(self, *requested: Study) -> dict[str, Results]:
        """Return the complete seeds of each study that has any, by the study's title."""
        run_options = replace(self.run_options, arms=(), seeds=())
        results_by_title = {}
        for study in requested:
            if not study.get_records_path(run_options).exists():
                continue
            results = Results(study, run_options)
            results.keep_complete_seeds()
            if results.count_complete_seeds():
                results_by_title[study.title] = results
        return results_by_title

    def has_data(self, study: TrainingStudy) -> bool:
        """Return whether the data directory holds the study's data set."""
        directory = self.run_options.data_directory
        if isinstance(study, FrozenFeaturesStudy):
            return office31_images.find_office31_root(directory).is_dir()
        return any(
            (directory / layout).is_dir() for layout in (cifar.BINARY_LAYOUT, cifar.PICKLED_LAYOUT)
        )

    def make_live_study(self, study: TrainingStudy, **fields: Unpack[Fields]) -> TrainingStudy:
        """Return `study` with `fields`, on validation images; or the toy study if it has no data."""
        if self.has_data(study):
            return replace(study, fields=study.fields | {"split": "validation"} | fields)
        show.say("**The data set is not on this machine, so this run uses the toy instead.**")
        return TOY


def select_hyperparameters(loss: str, **values: float) -> Hyperparameters:
    """Return those of `values` that are hyperparameters of the method named `loss`.

    Raises:
        CovlibError: If `loss` is not a method whose weight is set by rho.
    """
    valid_names = [name for name, method in METHODS.items() if "rho" in method.search_ranges]
    if loss not in valid_names:
        raise CovlibError(f"loss is {loss!r}; pass one of {', '.join(valid_names)}.")
    return {name: value for name, value in values.items() if name in METHODS[loss].search_ranges}
