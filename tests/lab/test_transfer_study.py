"""The transfer study on a user's images or features."""

import shutil

import numpy as np
import pandas as pd
import pytest
from image_directories import (
    TINY_BACKBONE,
    make_image,
    make_shifted_features,
    remove_labels,
    write_random_weights,
)

from covlib.cli.main import main
from covlib.exceptions import CovlibError
from covlib.lab.transfer_study import on_images


@pytest.fixture
def backbone_options(tmp_path, isolated_cache):
    """The arguments of `on_images` for a tiny untrained backbone."""
    weights_path = tmp_path / "tiny.safetensors"
    write_random_weights(weights_path)
    return {"weights": weights_path, "backbone": TINY_BACKBONE}


@pytest.fixture
def run_study(tmp_path, capsys):
    """Return a function that calls `covlib run office31` with options, and returns its output."""

    def run_command(**options):
        options |= {"runs-dir": tmp_path, "profile": "quick", "jobs": 1, "arms": "coral"}
        main(["run", "office31", *(f"--{name}={value}" for name, value in options.items())])
        return capsys.readouterr().out

    return run_command


def read_predictions(output):
    return pd.read_csv(output.splitlines()[-1].removeprefix("Predictions: "))


def delete_files(directory, pattern):
    for path in list(directory.glob(pattern)):
        path.unlink()


def test_study_name_changes_with_pixels_labels_and_weights(domain_directories, backbone_options):
    def get_name():
        return on_images(**domain_directories, **backbone_options).name

    target = domain_directories["target"]
    names = {get_name()}
    make_image(99, (1, 2, 3)).save(target / "red" / "0.png")
    names.add(get_name())
    (target / "red" / "1.png").rename(target / "vert pâle" / "moved.png")
    names.add(get_name())
    write_random_weights(backbone_options["weights"], seed=1)
    names.add(get_name())
    assert len(names) == 4


def test_other_backbone_makes_study_private(backbone_options):
    assert on_images(**backbone_options).private
    assert not on_images().private


def test_source_without_target_raises():
    with pytest.raises(CovlibError, match="got source='images' and target=None"):
        on_images("images")


def test_target_image_that_is_in_source_raises(domain_directories, backbone_options):
    source, target = domain_directories.values()
    shutil.copy(source / "red" / "5.png", target / "red")
    with pytest.raises(CovlibError, match="in the source too.*red/5.png"):
        on_images(source, target, **backbone_options)


@pytest.mark.parametrize(
    ("deleted_pattern", "message"),
    [("*/[1-9]*", "has 2 samples"), ("*/[178].png", "too small to split")],
)
def test_too_small_target_raises(deleted_pattern, message, domain_directories, backbone_options):
    delete_files(domain_directories["target"], deleted_pattern)
    with pytest.raises(CovlibError, match=message):
        on_images(**domain_directories, **backbone_options)


@pytest.mark.slow
def test_unlabeled_images_get_predictions_and_no_accuracy(
    domain_directories, backbone_options, run_study, tmp_path
):
    remove_labels(domain_directories["target"])
    output = run_study(**domain_directories, **backbone_options)
    predictions = read_predictions(output)
    true_classes = predictions["file"].str.split("-").str[0]
    assert len(predictions) == 24
    assert (predictions["none"] == true_classes).mean() > 0.85
    assert "accuracy" not in output
    assert "accuracy" not in next(tmp_path.glob("*.jsonl")).read_text()
    assert "red (12), vert pâle (12)" in output


@pytest.mark.slow
def test_features_at_extreme_scale_are_evaluated_or_predicted(run_study, tmp_path):
    paths = {name: tmp_path / f"{name}.npz" for name in ("source", "target")}
    source_features, source_labels = make_shifted_features(0)
    target_features, target_labels = make_shifted_features(1)
    np.savez(paths["source"], 1e-60 * source_features, source_labels)

    np.savez(paths["target"], 1e-60 * target_features, target_labels)
    (row,) = (line for line in run_study(**paths).splitlines() if line.startswith("no alignment"))
    assert float(row.split()[3]) > 90

    np.savez(paths["target"], 1e-60 * target_features)
    predictions = read_predictions(run_study(**paths))
    assert predictions["row"].tolist() == list(range(300))
    assert "'=1+1" in set(predictions["none"])  # The CSV escapes a class name that is a formula.
    assert (predictions["none"].str.lstrip("'") == target_labels).mean() > 0.9
