"""Executes each recipe from the text of the manual, and checks its result."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import linalg

import covlib

PAGE = (Path(__file__).parents[2] / "reports" / "manual" / "recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", PAGE, re.S | re.M))
# Fails if the page gains a recipe without a test.
ADVICE, LIGHTNING, SKADA, STYLE, TOKENS, STORED, STREAM, SOURCES, DISTILLATION, FRECHET = RECIPES


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_recipe(title, old="", new=""):
    """Execute a recipe and return its globals. A control replaces the text `old` with `new`."""
    assert old in RECIPES[title]
    torch.manual_seed(0)
    namespace = {"__name__": "recipe"}
    exec(RECIPES[title].replace(old, new), namespace)
    return SimpleNamespace(**namespace)


def measure_discrepancy(body, recipe):
    """Return ridge-OT between the features of the recipe's source and target."""
    with torch.no_grad():
        return covlib.ridge_ot_loss(body(recipe.source).relu(), body(recipe.target).relu())


def measure_source_accuracy(logits, recipe):
    return (logits.argmax(1) == (recipe.source[:, 0] > 0)).float().mean()


@pytest.mark.parametrize("title", RECIPES)
def test_install_line_names_the_imported_packages(title):
    section = PAGE.partition(f"## {title}\n")[2].partition("```python")[0]
    (packages,) = re.findall(r"^pip install \.(.*)$", section, re.M)
    imports = re.findall(r"^import (.*)|^from (\w+)", RECIPES[title], re.M)
    imported = {name for names in imports for name in "".join(names).split(", ")}
    assert imported <= {"covlib", "torch", *packages.split()}


def test_advice_recipe_aligns_the_classes():
    def measure_class_mean_gap(result):
        x, y = result.body.train()(result.source), result.body(result.target)
        gaps = [
            x[result.labels == label].mean(0) - y[result.target_labels == label].mean(0)
            for label in range(4)
        ]
        return torch.stack(gaps).norm() / x.std(0).norm()

    control = run_recipe(ADVICE, " + weight(task, loss) * loss", "")
    assert measure_class_mean_gap(run_recipe(ADVICE)) < 0.9 * measure_class_mean_gap(control)


def test_advice_recipe_reduces_class_confusion_and_applies_adabn():
    recipe, control = run_recipe(ADVICE), run_recipe(ADVICE, "step >= 50", "False")
    confusion, control_confusion = (
        covlib.mcc_loss(result.model(result.target)) for result in (recipe, control)
    )
    assert confusion < 0.7 * control_confusion
    assert (recipe.predictions == recipe.target_labels).float().mean() > 0.8
    linear, batch_norm, _ = recipe.body
    torch.testing.assert_close(batch_norm.running_mean, linear(recipe.target).mean(0))


def test_lightning_recipe_aligns_learns_and_saves_the_weight():
    recipe, control = run_recipe(LIGHTNING), run_recipe(LIGHTNING, "self.weight(task, loss)", "0")
    model = recipe.model
    assert (
        measure_discrepancy(model.body, recipe)
        < measure_discrepancy(control.model.body, control) / 2
    )
    assert measure_source_accuracy(model.head(model.body(recipe.source).relu()), recipe) > 0.9
    restored = recipe.AlignedClassifier.load_from_checkpoint(
        recipe.trainer.checkpoint_callback.best_model_path
    )
    assert restored.weight.value == model.weight.value > 0


@pytest.mark.usefixtures("require_skada")
def test_skada_recipe_aligns_and_learns():
    recipe, control = run_recipe(SKADA), run_recipe(SKADA, "reg=10", "reg=0")
    assert (
        measure_discrepancy(recipe.network[0], recipe)
        < measure_discrepancy(control.network[0], control) / 2
    )
    assert measure_source_accuracy(recipe.network(recipe.source), recipe) > 0.9


def test_style_recipe_matches_moments_of_each_image():
    recipe, untrained = run_recipe(STYLE), run_recipe(STYLE, "range(100)", "range(0)")

    def compute_moment_errors(result):
        style, *images = (
            result.layers(image).flatten(1) for image in (result.style, *result.images)
        )
        return torch.tensor(
            [
                [(image.cov() - style.cov()).norm(), (image.mean(1) - style.mean(1)).norm()]
                for image in map(torch.Tensor.detach, images)
            ]
        )

    assert (compute_moment_errors(recipe) < compute_moment_errors(untrained) / 4).all()


def test_token_recipe_ignores_padding():
    recipe = run_recipe(TOKENS)
    tokens = (recipe.embed(batch[batch != 0]) for batch in (recipe.source, recipe.target))
    expected = covlib.ridge_ot_loss(*tokens)
    torch.testing.assert_close(recipe.loss, expected)
    torch.testing.assert_close(
        recipe.embed.weight.grad, torch.autograd.grad(expected, recipe.embed.weight)[0]
    )


def test_stored_moments_recipe_inverts_the_shift():
    recipe = run_recipe(STORED)
    torch.testing.assert_close(recipe.scale, torch.full([8], 0.5), rtol=0, atol=0.06)
    torch.testing.assert_close(recipe.shift, torch.full([8], -0.5), rtol=0, atol=0.06)


def compute_frechet_distance(x, y):
    """Return FID's formula, computed by SciPy."""
    x, y = x.detach().double().numpy(), y.detach().double().numpy()
    a, b = np.cov(x.T), np.cov(y.T)
    return np.square(x.mean(0) - y.mean(0)).sum() + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)


def test_stream_recipe_aligns_and_trains_only_batch_norm():
    recipe, control = run_recipe(STREAM), run_recipe(STREAM, "optimizer.step()", "pass")
    source_features = control.body(torch.randn(2000, 8))
    distance, control_distance = (
        compute_frechet_distance(result.body(result.stream.flatten(0, 1)), source_features)
        for result in (recipe, control)
    )
    assert distance < 0.9 * control_distance
    assert torch.equal(recipe.body[1].weight, control.body[1].weight)


def test_sources_recipe_aligns_every_source_and_learns():
    recipe, control = run_recipe(SOURCES), run_recipe(SOURCES, "10 * ", "0 * ")
    distances, control_distances = (
        torch.stack(
            [
                covlib.ridge_ot_loss(x, result.body(result.target))
                for x in result.body(result.sources)
            ]
        )
        for result in (recipe, control)
    )
    assert (distances < control_distances / 2).all()
    predictions = recipe.head(recipe.body(recipe.target)).argmax(1)
    assert (predictions == (recipe.target[:, 0] > 0)).float().mean() > 0.9


def test_distillation_recipe_trains_the_student_to_match_the_teacher():
    """In the control, the loss trains the projector alone."""
    recipe = run_recipe(DISTILLATION)
    control = run_recipe(DISTILLATION, "projector(features)", "projector(features.detach())")
    inputs = torch.randn(2000, 8)
    distance, control_distance = (
        covlib.bures_loss(
            result.projector(result.student(inputs)), result.teacher(inputs), means=True
        )
        for result in (recipe, control)
    )
    assert distance < 0.9 * control_distance
    predictions = recipe.head(recipe.student(inputs)).argmax(1)
    assert (predictions == (inputs[:, 0] > 0)).float().mean() > 0.9


def test_frechet_recipe_matches_scipy_and_trains_the_generator():
    recipe, control = run_recipe(FRECHET), run_recipe(FRECHET, "[100, 64]", "[0, 64]")
    for result in recipe, control:
        expected = compute_frechet_distance(result.features, result.real_features)
        assert result.frechet_distance == pytest.approx(expected, rel=1e-4)
    assert recipe.frechet_distance < control.frechet_distance / 10
