"""The training batches, task loss and evaluation data of the toy task and the CIFAR-10 tasks.

A batch concatenates two branches, which the alignment loss compares. They are two views of the
same images, or a source and a target batch. All random draws come from one generator, so their
order is part of a run's recipe.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from ...losses.mcc import mcc_loss
from ..config import Config, Fields
from ..datasets.augment import RandomCrops, jitter_colors, normalize_images
from ..datasets.cifar import load_cifar10
from ..datasets.corruptions import CorruptedImages, corrupt_images
from .models import CLASS_COUNT, TOY_INPUT_WIDTH

TOY_FIELDS: Fields = {
    "task": "toy", "model": "toy", "width": 48, "batch": 32, "steps": 200, "held_out": 2000,
    "separation": 0.7, "shift": 4.0,
}  # fmt: skip
_TOY_NOISE_RANK = 4
_EVALUATION_BATCH_SIZE = 250
_ADABN_IMAGE_COUNT = 500  # For each domain.

InputBatches = Iterator[Tensor]


class CifarSplit(NamedTuple):
    """The images that a split trains on, those that it holds out, and its default corruption."""

    training_count: int  # The training images are the first of the data set.
    held_out: slice
    corruption: str

    @property
    def source_count(self) -> int:
        """The size of the source domain. The target domain is the other half of the training set."""
        return self.training_count // 2


SPLITS = {
    "validation": CifarSplit(45_000, slice(45_000, 50_000), "pixelate+impulse"),
    "test": CifarSplit(50_000, slice(50_000, 60_000), "blur+noise"),
}


class ExtraEvaluation(NamedTuple):
    """A version of the held-out samples, and the BatchNorm statistics to classify it with."""

    inputs: InputBatches
    batch_norm_statistics: Literal["source", "trained"] = "source"


@dataclass
class Task:
    """The data and the task loss of one run. Each iterator can be consumed once."""

    batches: Iterator[tuple[Tensor, Tensor]]  # The inputs and labels of each training step.
    loss: Callable[[Tensor, Tensor], Tensor]  # Takes the head's outputs and the labels.
    held_out_inputs: InputBatches
    held_out_labels: Tensor
    probe_inputs: InputBatches  # Training inputs on which the linear probe is fitted.
    probe_labels: Tensor
    first_branch: InputBatches  # The discrepancy is measured between these two.
    second_branch: InputBatches
    extra_evaluations: dict[str, ExtraEvaluation] = field(default_factory=dict)  # By metric name.
    adabn_inputs: tuple[InputBatches, InputBatches] | None = None  # Source and target.


def classification_loss(outputs: Tensor, labels: Tensor, label_smoothing: float = 0) -> Tensor:
    """Compute the cross-entropy of the labeled samples, which come first in `outputs`."""
    if len(labels) < len(outputs):
        outputs = outputs[: len(labels)]
    return F.cross_entropy(outputs, labels, label_smoothing=label_smoothing)


def nt_xent_loss(outputs: Tensor, labels: Tensor) -> Tensor:
    """Compute SimCLR's contrastive loss between the two views, at temperature 0.2, without labels."""
    embeddings = F.normalize(outputs, dim=1)
    logits = (embeddings @ embeddings.T / 0.2).fill_diagonal_(-torch.inf)
    other_view = torch.arange(len(outputs), device=outputs.device).roll(len(outputs) // 2)
    return F.cross_entropy(logits, other_view)


def add_mcc_loss(task: Task, weight: float) -> Task:
    """Return a copy of `task` whose loss adds `weight` times MCC on the unlabeled samples."""

    def combined_loss(outputs: Tensor, labels: Tensor) -> Tensor:
        return task.loss(outputs, labels) + weight * mcc_loss(outputs[len(labels) :])

    return replace(task, loss=combined_loss)


def sample_batch_indices(sample_count: int, config: Config, generator: Generator) -> Tensor:
    """Return [steps, batch] indices below `sample_count`, reshuffled for each epoch."""
    index_count = config["steps"] * config["batch"]
    epoch_count = math.ceil(index_count / sample_count)
    epochs = [torch.randperm(sample_count, generator=generator) for _ in range(epoch_count)]
    return torch.cat(epochs)[:index_count].view(config["steps"], -1)


def build_toy_task(config: Config, device: str = "cpu") -> Task:
    """Build Gaussian classes whose target adds low-rank noise, so only the covariance shifts."""
    generator = Generator().manual_seed(config["seed"])
    centers = torch.randn(CLASS_COUNT, TOY_INPUT_WIDTH, generator=generator) * config["separation"]
    random_matrix = torch.randn(TOY_INPUT_WIDTH, _TOY_NOISE_RANK, generator=generator)
    noise_directions = torch.linalg.qr(random_matrix).Q.T * config["shift"]

    def draw_samples(count: int, *, is_target: bool) -> tuple[Tensor, Tensor]:
        labels = torch.randint(CLASS_COUNT, (count,), generator=generator)
        points = centers[labels] + torch.randn(count, TOY_INPUT_WIDTH, generator=generator)
        if is_target:
            points += torch.randn(count, _TOY_NOISE_RANK, generator=generator) @ noise_directions
        return points.to(device), labels

    shape = config["steps"], config["batch"]
    source, source_labels = draw_samples(math.prod(shape), is_target=False)
    target, _ = draw_samples(math.prod(shape), is_target=True)
    probe_inputs, probe_labels = draw_samples(config["held_out"] or 0, is_target=False)
    held_out_inputs, held_out_labels = draw_samples(config["held_out"] or 0, is_target=True)
    inputs = torch.cat([source.view(*shape, -1), target.view(*shape, -1)], 1)
    return Task(
        batches=zip(inputs, source_labels.view(shape).to(device), strict=True),
        loss=classification_loss,
        held_out_inputs=iter([held_out_inputs]),
        held_out_labels=held_out_labels,
        probe_inputs=iter([probe_inputs]),
        probe_labels=probe_labels,
        first_branch=iter([probe_inputs]),
        second_branch=iter([held_out_inputs]),
    )


@lru_cache(maxsize=4)  # The target and held-out images, under two corruptions.
def _get_corrupted_images(
    data_directory: Path, start: int, stop: int, corruption: str
) -> CorruptedImages:
    return CorruptedImages(load_cifar10(data_directory).images[start:stop], corruption)


@lru_cache(maxsize=1)
def _get_training_crops(
    data_directory: Path, split_name: str, target_corruption: str | None, device: str
) -> RandomCrops:
    """Return the crops of a split's training images, the second half under `target_corruption`."""
    images, split = load_cifar10(data_directory).images, SPLITS[split_name]

    def load_images(indices: Tensor) -> Tensor:
        loaded = images.index_select(0, indices)
        if target_corruption:
            target = _get_corrupted_images(
                data_directory, split.source_count, split.training_count, target_corruption
            )
            is_target = indices >= split.source_count
            loaded[is_target] = target.load(indices[is_target] - split.source_count)
        return loaded

    return RandomCrops(load_images, split.training_count, device)


class _CifarData:
    """One run's access to CIFAR-10: its split, its held-out images and its random generator."""

    def __init__(self, config: Config, data_directory: Path, device: str) -> None:
        self.config, self.data_directory, self.device = config, data_directory, device
        self.generator = Generator().manual_seed(config["seed"])
        self.images, self.labels, _ = load_cifar10(data_directory)
        self.split = SPLITS[config["split"]]
        self.corruption = config.get("corruption", self.split.corruption)
        held_out_labels = self.labels[self.split.held_out]
        indices = torch.arange(config.get("held_from", 0), len(held_out_labels))
        self._held_out_indices = indices[: config["held_out"]]
        self.held_out_labels = held_out_labels[self._held_out_indices]
        self.held_out_count = len(self.held_out_labels)
        self.branch_size = self.held_out_count // 4  # The images that measure the discrepancy.

    def load_clean_held_out(self) -> Tensor:
        return self.images[self.split.held_out].index_select(0, self._held_out_indices)

    def load_corrupted_held_out(self) -> Tensor:
        start, stop = self.split.held_out.start, self.split.held_out.stop
        corrupted = _get_corrupted_images(self.data_directory, start, stop, self.corruption)
        return corrupted.load(self._held_out_indices)

    def sample_indices(self, image_count: int) -> Tensor:
        return sample_batch_indices(image_count, self.config, self.generator)

    def iterate_training_batches(
        self, indices: Tensor, labeled_indices: Tensor, target_corruption: str | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Pair each step's random crops of `indices` with the labels of its `labeled_indices`."""
        crops = _get_training_crops(
            self.data_directory, self.config["split"], target_corruption, self.device
        )
        offsets = crops.sample_offsets(indices, self.generator)
        labels = self.labels[labeled_indices].to(self.device)
        return zip(map(crops.extract_crops, offsets), labels, strict=True)

    def iterate_unaugmented(self, images: Tensor) -> InputBatches:
        for batch in images.split(_EVALUATION_BATCH_SIZE):
            yield normalize_images(batch.to(self.device))

    def iterate_cropped(self, images: Tensor) -> InputBatches:
        """Yield one random crop of each image, drawn when its batch is consumed."""
        crops = RandomCrops(images.__getitem__, len(images), self.device)
        for indices in torch.arange(len(images)).split(_EVALUATION_BATCH_SIZE):
            yield crops.extract_crops(crops.sample_offsets(indices, self.generator))

    def assemble_task(
        self,
        batches: Iterator[tuple[Tensor, Tensor]],
        held_out_images: Tensor,
        first_branch_images: Tensor,
        second_branch_images: Tensor,
    ) -> Task:
        """Return a classification task whose linear probe uses the first training images."""
        return Task(
            batches=batches,
            loss=classification_loss,
            held_out_inputs=self.iterate_unaugmented(held_out_images),
            held_out_labels=self.held_out_labels,
            probe_inputs=self.iterate_unaugmented(self.images[: self.held_out_count]),
            probe_labels=self.labels[: self.held_out_count],
            first_branch=self.iterate_cropped(first_branch_images),
            second_branch=self.iterate_cropped(second_branch_images),
        )


def _build_clean_task(data: _CifarData, indices: Tensor, robustness: bool) -> Task:
    """Build classification of the clean images at the [steps, samples] `indices`."""
    batches = data.iterate_training_batches(indices, labeled_indices=indices)
    clean = data.load_clean_held_out()
    branch_images = clean[: data.branch_size]
    task = data.assemble_task(batches, clean, branch_images, branch_images)
    if robustness:
        corrupted_inputs = data.iterate_unaugmented(data.load_corrupted_held_out())
        task.extra_evaluations["corrupted_accuracy"] = ExtraEvaluation(corrupted_inputs)
    return task


def _build_source_task(data: _CifarData, robustness: bool) -> Task:
    """Build classification of the source images with a single branch, for the warm start."""
    return _build_clean_task(data, data.sample_indices(data.split.source_count), robustness)


def _build_two_view_task(data: _CifarData, robustness: bool) -> Task:
    """Build classification of two labeled random crops of each training image."""
    indices = data.sample_indices(data.split.training_count)
    return _build_clean_task(data, torch.cat([indices, indices], 1), robustness)


def _build_contrastive_task(data: _CifarData, robustness: bool) -> Task:
    """Build self-supervised learning on two views, with color jitter added to the crops."""
    task, generator = _build_two_view_task(data, robustness), data.generator
    return replace(
        task,
        batches=((jitter_colors(inputs, generator), labels) for inputs, labels in task.batches),
        loss=nt_xent_loss,
        first_branch=(jitter_colors(inputs, generator) for inputs in task.first_branch),
        second_branch=(jitter_colors(inputs, generator) for inputs in task.second_branch),
    )


def _build_shift_task(data: _CifarData, robustness: bool) -> Task:
    """Build domain adaptation from labeled clean images to other, unlabeled corrupted images."""
    source_count = data.split.source_count
    source_indices = data.sample_indices(source_count)
    target_indices = source_count + data.sample_indices(source_count)
    indices = torch.cat([source_indices, target_indices], 1)
    batches = data.iterate_training_batches(indices, source_indices, data.corruption)
    clean, corrupted = data.load_clean_held_out(), data.load_corrupted_held_out()
    size = data.branch_size
    task = data.assemble_task(batches, corrupted, clean[:size], corrupted[size : 2 * size])

    uses_adabn = "corruption" in data.config  # Only the ResNet studies set this key.
    if uses_adabn:
        count = min(data.held_out_count, _ADABN_IMAGE_COUNT)
        source = data.images[:count]
        target = corrupt_images(data.images[source_count : source_count + count], data.corruption)
        task.adabn_inputs = data.iterate_unaugmented(source), data.iterate_unaugmented(target)
    if robustness:
        task.extra_evaluations["clean_accuracy"] = ExtraEvaluation(data.iterate_unaugmented(clean))
    if robustness and uses_adabn:
        task.extra_evaluations |= {
            "as_trained_accuracy": ExtraEvaluation(data.iterate_unaugmented(corrupted), "trained"),
            "source_only_accuracy": ExtraEvaluation(data.iterate_unaugmented(corrupted), "source"),
        }
    return task


_CIFAR_TASK_BUILDERS = {
    "source": _build_source_task,
    "views": _build_two_view_task,
    "contrastive": _build_contrastive_task,
    "shift": _build_shift_task,
}


def build_task(
    config: Config, data_directory: Path, device: str = "cpu", robustness: bool = False
) -> Task:
    """Build the config's task. Its random draws depend on the seed, and not on the method.

    `robustness` adds the accuracy on corrupted images to a clean task, and the accuracies on clean
    images and without the target's BatchNorm statistics to the task "shift".
    """
    if config["task"] == "toy":
        return build_toy_task(config, device)
    data = _CifarData(config, data_directory, device)
    return _CIFAR_TASK_BUILDERS[config["task"]](data, robustness)
