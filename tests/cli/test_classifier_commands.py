"""`covlib fit` and `covlib predict`."""

import io
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from image_directories import (
    TINY_BACKBONE,
    make_image,
    make_shifted_features,
    remove_labels,
    write_domain,
    write_random_weights,
)
from PIL import Image

import covlib
from covlib import saved
from covlib.adapt import ShiftClassifier
from covlib.cli.main import main
from covlib.io import npy
from covlib.io.image_features import extract_image_features

FIT_IMAGES = (
    f"fit --source source --backbone {TINY_BACKBONE} --weights tiny.safetensors --out model"
)
FIT_ARRAYS = "fit --source source.npz --target target.npz --out model"
SOURCE_FEATURES, SOURCE_LABELS = make_shifted_features(0)
TARGET_FEATURES, TARGET_LABELS = make_shifted_features(1, shift=0.4)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys, isolated_cache):
    """A function that runs a command line beside source.npz and target.npz, and returns stdout."""
    monkeypatch.chdir(tmp_path)
    np.savez("source.npz", SOURCE_FEATURES, SOURCE_LABELS)
    np.savez("target.npz", TARGET_FEATURES, TARGET_LABELS)

    def run_command(command_line):
        main(command_line.split())
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def image_inputs(run_command, domain_directories):
    """Add the directories source and target, and tiny.safetensors, to the working directory."""
    for name, directory in domain_directories.items():
        directory.rename(name)
    write_random_weights(Path("tiny.safetensors"))


def parse_csv(text):
    return pd.read_csv(io.StringIO(text))


def read_working_directory():
    return {path: path.read_bytes() for path in Path().iterdir()}


def test_fit_reports_the_accuracy_that_predict_achieves(run_command):
    output = run_command(FIT_ARRAYS)
    match = re.search(r"([\d.]+)% with .* ([\d.]+)% without", output)
    adapted_percent, source_only_percent = map(float, match.groups())
    source_only = ShiftClassifier().fit(SOURCE_FEATURES, SOURCE_LABELS)
    expected_percent = 100 * source_only.score(TARGET_FEATURES, TARGET_LABELS)
    assert source_only_percent == pytest.approx(expected_percent, abs=0.4)
    assert adapted_percent > source_only_percent + 5
    assert "=1+1 (100), ant (100), bee (100)" in output
    match = re.search(r"corrected (\d+) errors and introduced (\d+)", output)
    net_gain_percent = 100 * (int(match[1]) - int(match[2])) / len(TARGET_LABELS)
    assert net_gain_percent == pytest.approx(adapted_percent - source_only_percent, abs=0.1)

    np.save("new.npy", TARGET_FEATURES)
    run_command("predict model new.npy --out new/predictions.csv")
    predictions = pd.read_csv("new/predictions.csv")
    assert predictions["row"].tolist() == list(range(300))
    assert "'=1+1" in set(predictions["class"])
    accuracy = (predictions["class"].str.lstrip("'") == TARGET_LABELS).mean()
    assert accuracy == pytest.approx(adapted_percent / 100, abs=0.02)
    expected_probabilities = saved.load("model").classifier.predict_proba(TARGET_FEATURES).max(1)
    assert predictions["probability"].to_numpy() == pytest.approx(expected_probabilities, abs=1e-4)


def test_model_does_not_depend_on_target_labels_or_file_format(run_command):
    run_command(FIT_ARRAYS)
    expected = run_command("predict model target.npz")
    np.save("x.npy", SOURCE_FEATURES)
    np.save("y.npy", SOURCE_LABELS)
    np.save("t.npy", TARGET_FEATURES)
    output = run_command("fit --source x.npy --labels y.npy --target t.npy --out other")
    assert "Accuracy" not in output
    assert run_command("predict other target.npz") == expected


def test_no_sample_is_scored_by_a_classifier_that_saw_it_or_a_duplicate(run_command, monkeypatch):
    np.savez(
        "target.npz",
        np.concatenate([TARGET_FEATURES, TARGET_FEATURES, SOURCE_FEATURES[:7]]),
        np.concatenate([TARGET_LABELS, TARGET_LABELS, SOURCE_LABELS[:7]]),
    )
    original_fit, original_predict = ShiftClassifier.fit, ShiftClassifier.predict
    seen_by_classifier = {}  # The first feature identifies a sample.
    scored_counts, leaked_samples = [], set()

    def spy_on_fit(self, X, y, target, target_prior):
        seen_by_classifier[self] = set() if target is None else set(target[:, 0])
        return original_fit(self, X, y, target=target)

    def spy_on_predict(self, X):
        scored_counts.append(len(X))
        leaked_samples.update(seen_by_classifier[self] & set(X[:, 0]))
        return original_predict(self, X)

    monkeypatch.setattr(ShiftClassifier, "fit", spy_on_fit)
    monkeypatch.setattr(ShiftClassifier, "predict", spy_on_predict)
    assert re.search("on 600 held-out .* excludes 7 ", run_command(FIT_ARRAYS))
    assert sum(scored_counts) == 2 * 607  # With and without adaptation.
    assert not leaked_samples


def test_target_of_one_sample_is_not_adapted_to(run_command):
    np.savez("target.npz", *make_shifted_features(1, sample_count=1))
    assert "Nothing was adapted" in run_command(FIT_ARRAYS)


def test_target_that_equals_the_source_is_not_scored(run_command):
    assert "No accuracy" in run_command("fit --source source.npz --target source.npz --out model")


def test_only_the_labeled_part_of_a_target_is_scored(run_command):
    np.save("more.npy", make_shifted_features(1, shift=0.4, sample_count=350)[0])
    output = run_command(f"{FIT_ARRAYS} --target more.npy")
    assert "Target: 650 rows" in output
    assert "and 350 without a label" in output
    assert float(re.search(r"on 300 held-out target samples: ([\d.]+)%", output)[1]) > 90


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("predict model narrow.npy", "narrow.npy has width 5, and the model expects 8"),
        ("predict model nan.npy", "nan.npy has NaN"),
        ("predict model .", "fitted to features"),
        ("predict model table.csv", "not fitted to a table"),
        ("predict model missing", "Cannot read missing"),
        ("predict missing target.npz", "Cannot read the model missing"),
        ("predict target.npz model", "target.npz is corrupt, or is not a covlib model"),
        ("predict model target.npz --out model", "would overwrite model"),
        ("predict model target.npz --weights model", "--weights applies only to images"),
        ("predict model late_nan.npy --out new.csv", "NaN or infinity in row 5000"),
        (f"{FIT_ARRAYS} --out source.npz", "would overwrite source.npz"),
        (f"{FIT_ARRAYS} --out .", "--out must be a file"),
        (f"{FIT_ARRAYS} --out source.npz/a/model", "source.npz is not a writable directory"),
        (f"{FIT_ARRAYS} --out missing/../narrow.npy", "would overwrite .*narrow.npy"),
        (f"{FIT_ARRAYS} --backbone resnet50", "--backbone and --weights apply only to images"),
        (f"{FIT_ARRAYS} --target nan.npy", "nan.npy has NaN"),
        (f"{FIT_ARRAYS} --target narrow.npy", "narrow.npy has width 5, and source.npz has 8"),
        (f"{FIT_ARRAYS} --source ./source.npz", "source.npz would be in the source twice"),
        (f"{FIT_ARRAYS} --source narrow.npy", "narrow.npy has no labels"),
        (f"{FIT_ARRAYS} --source numbered.npz", "both strings and numbers"),
        (f"{FIT_ARRAYS} --labels a.npy b.npy", "one --labels for each --source; got 2 for 1"),
        ("fit --source . --out model --device cuda:99", "--device is cuda:99"),
        ("fit --source . --out model --labels nan.npy", "--labels applies only to feature files"),
    ],
)
def test_invalid_input_is_reported_and_changes_no_file(command_line, message, run_command):
    run_command("fit --source source.npz --out model")
    np.save("narrow.npy", np.ones((2, 5)))
    np.save("nan.npy", np.full((2, 8), np.nan))
    np.save("late_nan.npy", np.concatenate([np.ones((5000, 8)), np.full((1, 8), np.nan)]))
    Path("table.csv").write_text("a,b\n1,2\n")
    np.savez("numbered.npz", np.ones((2, 8)), [0, 1])
    expected_files = read_working_directory()
    with pytest.raises(SystemExit, match=message):
        run_command(command_line)
    assert read_working_directory() == expected_files


def test_predict_covers_every_appended_batch(run_command):
    run_command(FIT_ARRAYS)
    with open("batches.npy", "wb") as file:
        for batch in np.split(TARGET_FEATURES, 4):
            np.save(file, batch)
    assert run_command("predict model batches.npy") == run_command("predict model target.npz")


def test_predict_memory_does_not_grow_with_the_input(run_command, monkeypatch):
    monkeypatch.setattr(npy, "_MAX_CHUNK_ROWS", 250)
    run_command(FIT_ARRAYS)
    features, _ = make_shifted_features(1, sample_count=30_000)
    np.save("large.npy", features)
    tracemalloc.start()
    try:
        run_command("predict model large.npy --out large.csv")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < features.nbytes / 3
    assert pd.read_csv("large.csv")["row"].tolist() == list(range(len(features)))


def test_memory_error_is_not_reported_as_a_corrupt_file(run_command, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError("Unable to allocate 391 MiB")

    monkeypatch.setattr(npy, "_read_rows", raise_memory_error)
    with pytest.raises(SystemExit, match="out of memory. Unable to allocate"):
        run_command(FIT_ARRAYS)


@pytest.mark.parametrize(
    "options",
    [
        "--source s0.npz --source s1.npz --target t0.npz --target t1.npz",
        "--source s1.npz s0.npz --target t1.npz t0.npz",
        "--source x0.npy --labels y0.npy --source x1.npy --labels y1.npy --target target.npz",
    ],
)
def test_repeated_feature_files_are_pooled(options, run_command):
    expected_report = run_command(FIT_ARRAYS)
    expected_predictions = run_command("predict model target.npz")
    for index, mask in enumerate([SOURCE_LABELS == "ant", SOURCE_LABELS != "ant"]):
        np.savez(f"s{index}.npz", SOURCE_FEATURES[mask], SOURCE_LABELS[mask])
        np.savez(f"t{index}.npz", TARGET_FEATURES[mask], TARGET_LABELS[mask])
        np.save(f"x{index}.npy", SOURCE_FEATURES[mask])
        np.save(f"y{index}.npy", SOURCE_LABELS[mask])
    assert run_command(f"fit {options} --out model") == expected_report
    assert run_command("predict model target.npz") == expected_predictions


def test_repeated_image_directories_are_pooled(run_command, image_inputs):
    write_domain(Path("second"), seed=2)
    Path("second/red").rename("second/blue")
    remove_labels(write_domain(Path("more"), seed=3))
    output = run_command(f"{FIT_IMAGES} --source second --target target --target more")
    assert "blue (12), red (12), vert pâle (24)" in output
    assert "Target: 48 images" in output
    assert "on 24 held-out" in output
    with pytest.raises(SystemExit, match="target/red would be in the target twice"):
        run_command(f"{FIT_IMAGES} --target target/red target")


def test_predict_handles_any_image_name_and_directory_layout(run_command, image_inputs):
    assert "red (12), vert pâle (12)" in run_command(f"{FIT_IMAGES} --target target")
    Path("target/red/0.png").rename("target/=2+3,x.png")
    Path("target/red/1.png").rename(os.fsdecode(b"target/red/caf\xe9.png"))
    classes = parse_csv(run_command("predict model target")).set_index("file")["class"]
    assert classes.pop("./=2+3,x.png") == classes[r"red/caf\xe9.png"] == "red"
    assert classes.tolist() == [name.split("/")[0] for name in classes.index]
    assert len(classes) == 23
    assert parse_csv(run_command("predict model target/red/2.png"))["file"].tolist() == ["2.png"]


def test_python_calls_give_the_command_lines_predictions(run_command, image_inputs):
    options = {"backbone": TINY_BACKBONE, "weights": "tiny.safetensors"}
    source = extract_image_features("source", **options)
    target = extract_image_features("target", labeled=False, **options)
    assert source.labels.tolist() == [path.parent.name for path in source.paths]
    assert target.labels is None
    classifier = ShiftClassifier().fit(source.features, source.labels, target=target.features)
    saved.save(saved.Model(classifier, target.backbone), "python.model")
    classes = saved.load("python.model").predict("target")
    assert classes.tolist() == classifier.predict(target.features).tolist()

    run_command(f"{FIT_IMAGES} --target target")
    expected = parse_csv(run_command("predict model target"))
    assert classes.to_dict() == dict(zip(expected["file"], expected["class"], strict=True))


def test_predict_uses_the_white_level_of_the_fit(run_command, image_inputs):
    for index, path in enumerate(sorted(Path("source").glob("*/*"))):
        level = 3000 if path.parent.name == "red" else 15_000
        Image.fromarray(np.full((9, 9), level + 40 * index, np.uint16)).save(path)
    run_command(FIT_IMAGES)
    assert set(parse_csv(run_command("predict model source/red"))["class"]) == {"red"}


def test_predict_accepts_only_the_weights_of_the_fit(run_command, image_inputs):
    run_command(FIT_IMAGES)
    expected = run_command("predict model target")
    Path("tiny.safetensors").rename("moved.safetensors")
    with pytest.raises(SystemExit, match="tiny.safetensors, which no longer exists"):
        run_command("predict model target")
    write_random_weights(Path("tiny.safetensors"), seed=1)
    with pytest.raises(SystemExit, match="not the backbone that the model was fitted with"):
        run_command("predict model target")
    assert run_command("predict model target --weights moved.safetensors") == expected


def test_only_fit_suggests_the_backbone_flag_for_mismatched_weights(run_command, image_inputs):
    run_command(FIT_IMAGES)
    with pytest.raises(SystemExit, match="not a state dict .* pass --backbone too"):
        run_command("fit --source source --weights tiny.safetensors --out model")
    torch.save({"encoder.weight": torch.zeros(1)}, "other.pth")
    with pytest.raises(SystemExit, match="other.pth is not a state dict") as raised:
        run_command("predict model target --weights other.pth")
    assert not re.search("(--|`)backbone", raised.value.code)


@pytest.mark.slow
def test_new_process_in_another_directory_predicts_the_same_and_exits_cleanly(
    run_command, image_inputs, isolated_cache
):
    remove_labels(Path("target"))
    run_command(f"{FIT_IMAGES} --target target")
    expected = parse_csv(run_command("predict model target"))
    shutil.rmtree(isolated_cache)
    truncated_path = Path("source/red/0.png")
    truncated_path.write_bytes(truncated_path.read_bytes()[:200])
    script = (
        "from covlib.cli.main import main\n"
        "for path in '.', '../source': main(['predict', '../model', path])"
    )
    environment = {"PYTHONPATH": str(Path(covlib.__file__).parents[1]), "OMP_NUM_THREADS": "2"}
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd="target",
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    pd.testing.assert_frame_equal(parse_csv(result.stdout), expected, atol=2e-4)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("covlib: Cannot read the image ../source/red/0")


@pytest.mark.parametrize("has_invalid_header", [False, True])
def test_all_corrupt_images_are_listed_in_one_run(has_invalid_header, run_command, image_inputs):
    paths = ["source/red/a.jpg", "target/red/b.jpg", "target/red/c.png"]
    for seed, path in enumerate(map(Path, paths)):
        make_image(seed, (200, 40, 40)).save(path)
        path.write_bytes(path.read_bytes()[:-100])
    if has_invalid_header:  # These fail before any image is decoded.
        Path("source/red/d.png").write_text("<html>")
        Path("target/red/e.png").symlink_to("missing")
        paths += ["source/red/d.png", "target/red/e.png"]
    with pytest.raises(SystemExit, match=f"{len(paths)} images cannot be read") as raised:
        run_command(f"{FIT_IMAGES} --target target")
    assert re.findall(r"the image (\S+):", str(raised.value)) == sorted(paths)


def test_predict_reports_skipped_files_on_stderr(run_command, image_inputs, capsys):
    run_command(FIT_IMAGES)
    Path("target/red/0.png").rename("target/red/0")
    main(["predict", "model", "target"])
    captured = capsys.readouterr()
    assert "Skipped files without an image extension (1): target/red/0\n" in captured.err
    assert len(parse_csv(captured.out)) == 23


def test_out_does_not_replace_an_image_weights_or_another_model(run_command, image_inputs):
    run_command(FIT_IMAGES)
    shutil.copy("model", "other.model")
    Path("notes.csv").write_text("file,note\n")
    Path("link").symlink_to("source/red/1.png")
    protected = ["source/red/0.png", "target/red/0.png", "tiny.safetensors", "notes.csv", "link"]
    protected_by_command = {
        FIT_IMAGES: protected,
        "predict model target": [*protected, "other.model"],
    }
    for command_line, paths in protected_by_command.items():
        for path in paths:
            expected_content = Path(path).read_bytes()
            with pytest.raises(SystemExit, match=f"would overwrite {path}"):
                run_command(f"{command_line} --out {path}")
            assert Path(path).read_bytes() == expected_content


def test_out_replaces_an_empty_file_or_an_earlier_output(run_command):
    Path("model").touch()
    Path("redirected.csv").write_text("file,class,probability\r\n")
    for _ in range(2):
        run_command(FIT_ARRAYS)
        run_command("predict model target.npz --out redirected.csv")
    assert len(pd.read_csv("redirected.csv")) == 300


def test_out_appends_to_a_redirected_descriptor(run_command):
    run_command(FIT_ARRAYS)
    Path("all.csv").write_text("earlier\n")
    with open("all.csv", "a") as file:
        Path("stdout").symlink_to(f"/dev/fd/{file.fileno()}")  # /dev/stdout is such a link.
        run_command("predict model target.npz --out stdout")
    assert Path("all.csv").read_text() == "earlier\n" + run_command("predict model target.npz")


@pytest.mark.parametrize(
    ("command_line", "writes_file"),
    [
        (f"{FIT_ARRAYS} --out new", True),
        ("predict model target.npz --out new", True),
        ("predict model target.npz", False),
        ("status --runs-dir .", False),
    ],
)
def test_closed_pipe_does_not_stop_a_command(command_line, writes_file, run_command):
    run_command(FIT_ARRAYS)
    read_end, write_end = os.pipe()
    os.close(read_end)
    with (
        open(write_end, "w") as stdout,
        open(os.dup(write_end), "w", buffering=1) as stderr,
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        run_command(command_line)
    assert Path("new").exists() == writes_file


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_standard_output_is_reported_after_the_model_is_saved(run_command):
    for command_line in FIT_ARRAYS, "predict model target.npz":
        with (
            open("/dev/full", "w") as stdout,
            redirect_stdout(stdout),
            pytest.raises(SystemExit, match="standard output: No space left"),
        ):
            run_command(command_line)
    assert saved.load("model").classifier.adapted_
