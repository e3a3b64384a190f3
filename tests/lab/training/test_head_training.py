"""Runs on frozen features: label isolation, label shift, and a committed Office-31 record."""

import pytest
import torch

import covlib
from covlib.io import backbone
from covlib.lab.datasets import office31_images
from covlib.lab.options import RunOptions
from covlib.lab.results import Results
from covlib.lab.runner import execution
from covlib.lab.studies.office31 import OFFICE31
from covlib.lab.training.head_training import DomainFeatures, train_heads
from covlib.lab.training.metrics import unpack_correctness


def make_domain(seed, sample_count):
    """Return random features with 31 balanced classes, all of them scored."""
    features = torch.randn(sample_count, 512, generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(sample_count) % 31
    return DomainFeatures(features, labels, torch.ones(sample_count, dtype=torch.bool))


def train_pair(source, target, loss=None, **fields):
    config = OFFICE31.plan("smoke", {})[0] | {"pairs": [["a", "b"]]} | fields
    return train_heads({"a": source, "b": target}, config, loss, RunOptions())


def test_unscored_target_labels_do_not_affect_the_result():
    source, target = make_domain(0, 200), make_domain(1, 200)
    is_scored = torch.arange(200) < 130

    def train_with_labels(labels):
        relabeled = target._replace(labels=labels, scored=is_scored)
        return train_pair(source, relabeled, covlib.ridge_ot_loss, method="ridge_ot")

    expected = train_with_labels(target.labels)
    assert train_with_labels(target.labels.where(is_scored, 0)) == expected
    assert train_with_labels(target.labels.where(~is_scored, 0)) != expected


def test_partial_adaptation_uses_only_the_classes_that_the_seed_selects():
    """A run diverges exactly if it uses a target class whose features are NaN."""
    source, target = make_domain(0, 124), make_domain(1, 124)

    def train_with_nan(seed, nan_classes=()):
        is_nan = torch.isin(target.labels, torch.tensor(nan_classes))
        masked = target._replace(features=target.features.masked_fill(is_nan[:, None], torch.nan))
        return train_pair(source, masked, seed=seed, target_classes=10)["metrics"]

    unused_classes = [label for label in range(31) if not train_with_nan(0, [label])["diverged"]]
    assert len(unused_classes) == 31 - 10
    assert train_with_nan(0, unused_classes)["tasks"] == train_with_nan(0)["tasks"]
    assert train_with_nan(1, unused_classes)["diverged"]


@pytest.mark.parametrize("method", ["source_classifier", "shift_classifier"])
def test_closed_form_predictions_are_labels_when_the_source_lacks_classes(method):
    labels = torch.tensor([3, 7, 30]).repeat(20)
    source, target = (
        domain._replace(features=domain.features + 20 * torch.eye(512)[labels], labels=labels)
        for domain in (make_domain(0, 60), make_domain(1, 60))
    )
    assert train_pair(source, target, method=method)["metrics"]["accuracy"] == 100


def test_validation_split_is_30_percent_of_a_domain(office31_directory):
    splits = [image.split for image in office31_images.read_office31(office31_directory)["amazon"]]
    assert splits.count("validation") / len(splits) == pytest.approx(0.3, abs=0.02)


@pytest.mark.slow
def test_committed_run_retrains_to_its_record(office31_directory):
    """Retrain the smallest task, starting from the images and the published backbone."""
    committed = next(
        record
        for record in Results("office31").records
        if (record["config"]["stage"], record["config"]["method"]) == ("main", "ridge_ot")
    )
    config = committed["config"] | {"pairs": [["webcam", "dslr"]]}
    retrained = execution.execute_run(OFFICE31, RunOptions(), config)
    assert retrained["provenance"]["data"] == committed["provenance"]["data"]
    assert backbone.load_backbone().digest == backbone.DEFAULT_BACKBONE_DIGEST

    actual = retrained["metrics"]["tasks"]["webcam→dslr"]
    expected = committed["metrics"]["tasks"]["webcam→dslr"]
    assert actual["weight"] == pytest.approx(expected["weight"], rel=0.01)
    expected_correct = unpack_correctness(expected["correct"])
    assert (unpack_correctness(actual["correct"]) == expected_correct).mean() > 0.98
    assert 100 * expected_correct.mean() == pytest.approx(expected["accuracy"], abs=1e-3)
