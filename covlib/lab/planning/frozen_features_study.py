"""Studies that train a head on the features of a frozen backbone, for pairs of domains."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ...io import domains
from ...io.backbone import Backbone
from ...io.samples import Domain
from ..config import Config, RunResult
from ..datasets import office31_images
from ..datasets.office31_features import Features, load_domain_features
from ..options import RunOptions
from ..training import head_training
from ..training.alignment import MethodLoss
from .training_study import TrainingStudy

SMOKE_SAMPLE_COUNT = 200  # The smoke profile reads this many samples from each domain of one task.


@dataclass(frozen=True, kw_only=True)
class FrozenFeaturesStudy(TrainingStudy):
    """A study on Office-31, or on a user's images or features.

    Args:
        domain_paths: The image directory or feature file of each domain. Empty means Office-31.
        backbone: The name of a timm model. The default is ResNet-18.
        weights: A file of backbone weights that replace the published ones.
        labelled: Whether the target has labels.
    """

    domain_paths: dict[str, Path] = field(default_factory=dict)
    backbone: str | None = None
    weights: Path | None = None
    labelled: bool = True

    def _read_domains(self, run_options: RunOptions) -> Mapping[str, Domain]:
        if self.domain_paths:
            return domains.read_domains(self.domain_paths)
        return office31_images.read_office31(run_options.data_directory)

    def _load_backbone(self) -> Backbone | None:
        """Return the backbone, or None if the domains are feature files."""
        return domains.load_backbone(list(self.domain_paths.values()), self.weights, self.backbone)

    def hash_data(self, run_options: RunOptions) -> str:
        """Return the hash of the samples and labels, then "+" and the hash of any backbone."""
        content_hash = domains.hash_domains(list(self._read_domains(run_options).values()))[:16]
        network = self._load_backbone()
        return f"{content_hash}+{network.digest}" if network else content_hash

    def scale_config(self, config: Config, profile: str) -> Config:
        """Scale the config, and limit the smoke profile to a few samples of the first task."""
        if profile == "smoke":
            config = config | {"pairs": config["pairs"][:1], "held_out": SMOKE_SAMPLE_COUNT}
        return super().scale_config(config, profile)

    def prepare_data(self, run_options: RunOptions) -> None:
        """Fill the feature cache with all threads, since a worker would have only one."""
        first_config = next(config for config in self.plan(run_options.profile, {}) if config)
        network = self._load_backbone()
        for domain in _select_domains(self._read_domains(run_options), first_config).values():
            domains.extract_features(
                domain, network, run_options.device, run_options.check_deadline
            )

    def train(self, config: Config, loss: MethodLoss | None, run_options: RunOptions) -> RunResult:
        """Load the features of the config's domains, and train a head for each of its pairs."""
        all_domains = self._read_domains(run_options)
        network = self._load_backbone()
        first_source = all_domains[config["pairs"][0][0]]
        classes = domains.get_classes(first_source)
        # The head's BatchNorm cancels the scale of a user's features, unless it is extreme.
        scale = 1 if network else abs(domains.extract_features(first_source, None)).max() or 1
        features_by_domain = {}
        for name, domain in _select_domains(all_domains, config).items():
            features = load_domain_features(
                domain, classes, network, run_options.device, run_options.deadline
            )
            features_by_domain[name] = _convert_to_tensors(features, scale, config["split"])
        return head_training.train_heads(features_by_domain, config, loss, run_options)


def _select_domains(all_domains: Mapping[str, Domain], config: Config) -> dict[str, Domain]:
    """Return the first config["held_out"] samples of each domain in config["pairs"]."""
    names = {name for pair in config["pairs"] for name in pair}
    return {name: all_domains[name][: config["held_out"]] for name in all_domains if name in names}


def _convert_to_tensors(domain: Features, scale: float, split: str) -> head_training.DomainFeatures:
    """Divide the features by `scale`, and score `split`, or every sample if there are no labels."""
    features = torch.from_numpy(domain.features / scale).float()
    if not len(domain.labels):
        return head_training.DomainFeatures(
            features, None, torch.ones(len(features), dtype=torch.bool)
        )
    in_split = torch.from_numpy(domain.validation == (split == "validation"))
    return head_training.DomainFeatures(features, torch.from_numpy(domain.labels), in_split)
