"""`covlib fit` and `covlib predict` on tables, and what `fit` reports."""

import io
import os
import re
import shlex
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from shifted_tables import make_table

import covlib
from covlib import CovlibError, saved
from covlib.adapt import ShiftClassifier
from covlib.cli import shift_plot
from covlib.cli.main import main
from covlib.io.tables import reader

ROOT = Path(__file__).parents[2]
FIT = "fit --source source.csv --target target.csv --label-column species --out model"
SOURCE, TARGET = make_table(0), make_table(1, is_shifted=True)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """A function that runs a command line beside source.csv and target.csv, and returns stdout."""
    monkeypatch.chdir(tmp_path)
    SOURCE.to_csv("source.csv", index=False)
    TARGET.to_csv("target.csv", index=False)

    def run_command(command_line):
        main(shlex.split(command_line))
        return capsys.readouterr().out

    return run_command


def parse_csv(text):
    return pd.read_csv(io.StringIO(text), dtype={"id": str})


def test_fit_reports_the_columns_and_recovers_the_shift(run_command):
    output = run_command(FIT)
    assert "Numeric columns (3): height, mass, tilt\n" in output
    assert "soil (3 categories)" in output
    assert "Ignored (a date or time): seen\n" in output
    rows = re.findall(r"^  (\w+) +([+-]\S+) +(\S+) +([+-]\S+) +\S+$", output, re.MULTILINE)
    shifts = {name: list(map(float, values)) for name, *values in rows}
    assert shifts.keys() == {"height", "mass"}
    assert shifts["height"][:2] == pytest.approx([5, 1], rel=0.15)
    assert shifts["mass"][:2] == pytest.approx([SOURCE["mass"].mean() + 300, 2], rel=0.15)
    predictions = parse_csv(run_command("predict model target.csv"))
    assert (predictions["class"] == TARGET["species"]).mean() > 0.95


def test_copied_rows_are_not_scored_but_rows_that_coincide_by_chance_are(run_command):
    pd.concat([TARGET, SOURCE[:3]]).to_csv("target.csv")
    assert re.search("on 150 held-out .* excludes 3 ", run_command(FIT))
    assert "on 153 held-out" in run_command(f"{FIT} --ignore-column height mass tilt")


def test_fit_gives_the_one_reason_for_not_adapting(run_command):
    TARGET[:5].to_csv("target.csv")
    assert "Nothing was adapted, because the target has only 5 of the 20" in run_command(FIT)


def test_predictions_do_not_depend_on_the_form_of_the_table(run_command, monkeypatch):
    run_command(FIT)
    expected = run_command("predict model target.csv")
    monkeypatch.setattr(reader, "_MAX_CHUNK_ROWS", 5)
    table = TARGET[["soil", "tilt", "mass", "height"]]
    table.to_csv("new.tsv", sep="\t", decimal=",", encoding="utf-16", na_rep="n.d.")
    assert run_command("predict model new.tsv --encoding utf-16 --missing-value n.d.") == expected


def test_loaded_model_predicts_from_a_path_and_from_a_data_frame(run_command):
    run_command(FIT)
    expected = parse_csv(run_command("predict model target.csv"))
    model, frame = saved.load("model"), TARGET.set_index("tree_id")
    with pytest.warns(UserWarning, match=r"tilt \(2\)"):
        classes, probabilities = model.predict("target.csv"), model.predict_proba(frame)
    assert classes.tolist() == expected["class"].tolist()
    assert probabilities.index.equals(frame.index)
    np.testing.assert_allclose(probabilities.max(axis=1), expected["probability"], atol=1e-4)
    with pytest.raises(CovlibError, match="got ndarray"):
        model.predict(np.ones((2, 6)))
    with pytest.raises(CovlibError, match="`decimal` must be .* got 'comma'"):
        model.predict("target.csv", decimal="comma")


def test_classifier_that_was_fitted_to_a_data_frame_predicts_from_tables(run_command):
    names = ["mass", "height"]
    classifier = ShiftClassifier().fit(SOURCE[names], SOURCE["species"])
    saved.save(classifier, "model")
    predictions = parse_csv(run_command("predict model target.csv"))
    assert predictions["class"].tolist() == classifier.predict(TARGET[names]).tolist()
    TARGET.assign(mass=None).to_csv("target.csv")
    with pytest.raises(SystemExit, match="Row 0 of target.csv has no value for 'mass'"):
        run_command("predict model target.csv")


def test_identifiers_and_classes_are_written_as_text(run_command):
    SOURCE.replace({"species": {"ash": "=1+1"}}).to_csv("source.csv")
    run_command("fit --source source.csv --label-column species --out model")
    SOURCE[:3].assign(tree_id=["007", "@SUM(A1)", 'a,"b"']).to_csv("new.csv")
    predictions = parse_csv(run_command("predict model new.csv --id-column tree_id"))
    assert predictions["id"].tolist() == ["007", "'@SUM(A1)", 'a,"b"']
    assert predictions["class"][0] == "'=1+1"


@pytest.mark.filterwarnings("ignore:Filled empty cells")
@pytest.mark.parametrize("missing_value", ["-9999", -9999, -9999.0, ["-9999"], [-9999]])
def test_loaded_model_takes_one_missing_value_or_several(missing_value, run_command):
    run_command(FIT)
    model, frame = saved.load("model"), TARGET.assign(height=9.0)
    actual = model.predict_proba(frame.fillna({"tilt": -9999}), missing_value=missing_value)
    pd.testing.assert_frame_equal(actual, model.predict_proba(frame))


def test_model_keeps_its_missing_values(run_command):
    run_command(f"{FIT} --missing-value -9999")
    TARGET.to_csv("new.csv", na_rep="-9999")
    assert run_command("predict model new.csv") == run_command("predict model target.csv")


@pytest.mark.parametrize("prior", ["ash=0.75 birch=.25", "ash=75%,birch=25%", "ash=3 birch=1"])
def test_target_prior_is_used(prior, run_command):
    output = run_command(f"{FIT} --target-prior {prior}")
    assert "given class prior is:\n  ash (75.0%), birch (25.0%), cèdre (0.0%)" in output
    assert "cèdre" not in run_command("predict model target.csv")


def test_plot_shows_the_target_closer_to_the_source_after_adaptation(run_command, monkeypatch):
    project, projections = shift_plot._project, []

    def spy_on_project(*arguments):
        projections[:] = project(*arguments)
        return projections

    monkeypatch.setattr(shift_plot, "_project", spy_on_project)
    run_command(f"{FIT} --plot shift.png")
    source_mean, before_mean, after_mean = (points.mean(axis=0) for points in projections)
    distance_before = np.linalg.norm(before_mean - source_mean)
    assert np.linalg.norm(after_mean - source_mean) < distance_before / 10
    assert Path("shift.png").read_bytes().startswith(b"\x89PNG")
    shift_plot.validate_plot_path(Path("shift.png"))  # An earlier plot may be replaced.


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit --source source.csv --out model", "as --label-column"),
        ("fit --source source.csv features.npy --out model", "must be of one kind"),
        ("fit --source book.xlsx --out model", "Save its sheet as CSV"),
        ("fit --source features.npy --label-column a --out model", "--label-column applies only"),
        (f"{FIT} --source source.csv", "in the source twice"),
        (f"{FIT} --labels features.npy", "Pass --label-column"),
        (f"{FIT} --out target.csv", "would overwrite target.csv"),
        (f"{FIT} --plot photo.png", "--plot would overwrite photo.png"),
        (f"{FIT} --plot shift.txt", "--plot must end in"),
        (f"{FIT} --plot a.png --out a.png", "are both a.png"),
        ("fit --source source.csv --out model --plot a.png", "--plot needs a target"),
        (f"{FIT} --target-prior oak=1", "names 'oak', and the classes are ash"),
        (f"{FIT} --target-prior ash=0.7", "sum to 0.7"),
        (f"{FIT} --target-prior ash=1 ash=2", "twice"),
        ("predict model narrow.csv --out new.csv", "narrow.csv has no column named 'mass'"),
        ("predict model target.csv --out target.csv", "would overwrite target.csv"),
        ("predict model features.npy", "fitted to a table"),
        ("predict model features.npy --id-column a", "--id-column applies only to tables"),
        ("run office31 --source source.csv --target target.csv", "Only `covlib fit`"),
    ],
)
def test_invalid_input_is_reported_and_changes_no_file(command_line, message, run_command):
    Path("model").write_bytes((ROOT / "tests" / "format_2.model").read_bytes())
    np.save("features.npy", np.ones((2, 6)))
    TARGET.drop(columns="mass").to_csv("narrow.csv")
    for name in "book.xlsx", "photo.png":
        Path(name).write_text("content")
    expected_files = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit, match=message):
        run_command(command_line)
    assert {path: path.read_bytes() for path in Path().iterdir()} == expected_files


def test_timestamp_in_a_feature_file_is_ignored(run_command):
    times = np.cumsum(np.random.default_rng(0).exponential(size=300))
    labels = SOURCE["species"].to_numpy(str)
    np.savez("source.npz", np.column_stack([SOURCE[["height", "mass"]], times[:150]]), labels)
    np.save("target.npy", np.column_stack([TARGET[["height", "mass"]], times[150:]]))
    output = run_command("fit --source source.npz --target target.npy --out model")
    assert "an ID or a time: column 2\n" in output


@pytest.mark.slow
def test_predict_memory_does_not_grow_with_the_table(run_command, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_CHUNK_ROWS", 1000)
    run_command(FIT)
    header, rows = Path("target.csv").read_text().split("\n", 1)
    peaks = []
    for repeat_count in 70, 280:
        Path("large.csv").write_text(f"{header}\n{rows * repeat_count}")
        tracemalloc.start()
        try:
            run_command("predict model large.csv --out predictions.csv")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
    assert pd.read_csv("predictions.csv")["row"].tolist() == list(range(280 * len(TARGET)))


@pytest.mark.slow
def test_commands_on_tables_import_no_image_plotting_or_deep_learning_package(run_command):
    script = f"""
import sys
from covlib.cli.main import main
main({FIT!r}.split())
main("predict model target.csv".split())
assert not {{"torch", "PIL", "matplotlib"}} & sys.modules.keys()
"""
    environment = os.environ | {"PYTHONPATH": str(Path(covlib.__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", ["reports/manual/classifier.md", "README.md"])
def test_documented_commands_run_on_the_manuals_example(page, run_command):
    manual = (ROOT / "reports" / "manual" / "classifier.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    text = (ROOT / page).read_text()
    fit_line, predict_line = re.findall(r"^covlib (.*wine\.model.*)$", text, re.MULTILINE)
    output = run_command(fit_line)
    # The numbers may differ in their last digit on another processor.
    documented_output = re.search(r"```text\n(.*?)```", manual, re.DOTALL)[1]
    assert re.sub(r"[\d.\s]", "", output) == re.sub(r"[\d.\s]", "", documented_output)
    run_command(predict_line)
    assert len(pd.read_csv("predictions.csv")) == len(pd.read_csv("field.csv"))
