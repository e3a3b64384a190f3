"""The examples and figures in the README and the manual, and the chapters' GPU sections."""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jupytext
import matplotlib.pyplot as plt
import pytest

from covlib.lab import show
from covlib.lab.reporting import build
from covlib.lab.reporting.classifier_results import (
    compare_classifiers,
    compare_over_groups,
    select_task_scores,
    summarize_methods,
)
from covlib.lab.results import Results
from covlib.lab.stats import compare_paired
from covlib.lab.studies import shift_classifier
from covlib.lab.studies.cifar10_resnet18 import GPU_STUDIES
from covlib.lab.studies.speed import GPU_SPEED_STUDY
from covlib.lab.training.methods import METHODS, PROPOSED_METHODS

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", ["README.md", *(f"reports/manual/{name}.md" for name in ("api", "weight", "records"))]
)
def test_documentation_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert examples
    exec("".join(examples), {})


@pytest.mark.slow
def test_readme_table_matches_records():
    readme, regularized = (ROOT / "README.md").read_text(), Results("office31-strong")
    hard_tasks = list(regularized.where("remixed")["tasks"].iloc[0])
    assert len(hard_tasks) == 4
    for method in "shift_classifier", "source_classifier", "mcc", "mmd", "coral", *PROPOSED_METHODS:
        effects = (
            regularized.effect(method),
            regularized.compare_on_tasks(method, "none", hard_tasks),
            regularized.effect(method, stage="remixed", target_classes=10),
        )
        label = (
            "ShiftClassifier, source only"
            if method == "source_classifier"
            else METHODS[method].label
        )
        cells = (
            label,
            f"{regularized.scores(method).mean():.1f}",
            *(effect.formatted for effect in effects),
        )
        assert f"| {' | '.join(cells)} |" in readme
    front_page_figure = build.extract_first_figure(ROOT / "notebooks" / "00_findings.ipynb")
    assert (ROOT / build.README_FIGURE).read_bytes() == front_page_figure
    assert build.README_FIGURE in readme


@pytest.mark.slow
def test_readme_findings_match_records():
    readme = " ".join((ROOT / "README.md").read_text().split())
    regularized, unregularized, convnet, fine_tuned = map(
        Results, ("office31-strong", "office31", "cifar10-shift", "cifar10-finetune-shift")
    )
    renormalization = compare_paired(convnet.scores("none", "renormalised"), convnet.scores("none"))
    adabn = compare_paired(
        fine_tuned.scores("none"), fine_tuned.scores("none", "source_only_accuracy")
    )
    quotient_rescaled, coral_rescaled = (
        unregularized.effect(method, metric="rescaled_1") for method in ("scale_quotient", "coral")
    )
    classifier_runs = Results("shift-classifier").runs
    get_classifier_gain = partial(compare_classifiers, classifier_runs)
    office, cifar = shift_classifier.RESNET18, shift_classifier.CIFAR
    task_runs = Results("classifier-shifts").runs
    test_scores, shifted_scores = (
        select_task_scores(task_runs, "test", label_shift) for label_shift in (False, True)
    )
    harmed, shifted_harmed = (
        summarize_methods(scores)["harmed_count"] for scores in (test_scores, shifted_scores)
    )
    expected_phrases = [
        f"On {len(test_scores)} test tasks",
        f"gains {compare_over_groups(test_scores).formatted} over its own source-only model",
        f"{compare_over_groups(shifted_scores).formatted} under label shift",
        f"on {harmed['shift_classifier']} and {shifted_harmed['shift_classifier']} of them",
        f"gains more without label shift, {compare_over_groups(test_scores, 'self_training').mean:.1f},",
        f"over 10 points on {shifted_harmed['self_training']} tasks",
        f"ridge-OT improves accuracy by {regularized.effect('ridge_ot').mean:.1f} points",
        f"and the quotient by {regularized.effect('scale_quotient').mean:.1f}.",
        f"on the predictions, gains {regularized.effect('mcc').mean:.1f}.",
        f"beats CORAL by {regularized.effect('ridge_ot', 'coral').formatted}",
        f"ridge-OT gains {convnet.effect('ridge_ot').mean:.1f}",
        f"and the quotient {convnet.effect('scale_quotient').mean:.1f},",
        f"with no loss, gains {renormalization.mean:.1f}.",
        f"(AdaBN) gains {adabn.formatted}",
        f"the quotient is {-quotient_rescaled.mean:.1f} points below no alignment",
        f"CORAL is {coral_rescaled.mean:.1f} above",
        f"six tasks, with ResNet-18, it gains {get_classifier_gain(office).mean:.1f}",
        f"{get_classifier_gain(office, shift_classifier.THIRD_OF_CLASSES).mean:.1f} with a third of the classes",
        f"lead over MCC is {regularized.effect('shift_classifier', 'mcc').formatted}",
        f"on CIFAR-10 it gains {get_classifier_gain(cifar).mean:.1f}.",
    ]
    for phrase in expected_phrases:
        assert phrase in readme
    for study in unregularized, convnet, fine_tuned:
        assert study.effect("ridge_ot", "coral").verdict != "better"
    for method in PROPOSED_METHODS:
        assert regularized.effect(method, "mmd").verdict != "better"
        assert round(fine_tuned.effect(method).mean) == 1
        assert fine_tuned.primary()[method, "none"].verdict == "inconclusive"
    assert get_classifier_gain(office, baseline="self_training").verdict == "inconclusive"
    (sentence,) = re.findall(r"ridge-OT is [\d.]+ to \d+ times as fast", readme)
    assert sentence in (ROOT / "notebooks" / "11_accuracy_and_speed.ipynb").read_text()


def write_mock_gpu_records(runs_directory):
    """Write CPU measurements under the GPU studies' configs. The shift study gets one seed."""
    template = Results(runs_directory / "speed.jsonl").records[0]
    timings = []
    for config in GPU_SPEED_STUDY.plan("full", {}):
        measurements = {f"{config['method']}/matmul/float32": {"seconds": 1e-3}}
        timings.append(template | {"config": config, "metrics": {"results": measurements}})
    (runs_directory / "speed-cuda.jsonl").write_text("\n".join(map(json.dumps, timings)))

    for study, run_count in zip(GPU_STUDIES, (None, 7), strict=True):
        cpu_records = Results(study.name.replace("resnet18", "finetune")).records
        templates = {(run["config"]["stage"], run["config"]["method"]): run for run in cpu_records}
        records = (
            templates[config["stage"].replace("high_rho", "main"), config["method"]]
            | {"config": config}
            for config in study.plan("full", {})[:run_count]
        )
        (runs_directory / f"{study.name}.jsonl").write_text("\n".join(map(json.dumps, records)))


def run_report_cells(chapter, parameters):
    """Execute a chapter in this process, without its live runs, which nbval executes."""
    (path,) = ROOT.glob(f"notebooks/{chapter}_*.py")
    namespace = {}
    for cell in jupytext.read(path).cells:
        tags = cell.metadata.get("tags", [])
        if cell.cell_type == "code" and "nbval-ignore-output" not in tags:
            exec(cell.source, namespace)
        if "parameters" in tags:
            namespace |= parameters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chapter", "expected_tables"),
    [("06", {"cifar10-resnet18-primary", "cifar10-resnet18-shift-levels"}), ("11", {"gpu"})],
)
def test_chapter_shows_gpu_records_if_present(chapter, expected_tables, tmp_path, monkeypatch):
    runs_directory = shutil.copytree(ROOT / "reports" / "runs", tmp_path / "runs")
    write_mock_gpu_records(runs_directory)
    outputs = []
    monkeypatch.setattr(show, "get_ipython", lambda: SimpleNamespace(user_ns={"In": []}))
    monkeypatch.setattr(show, "display", lambda bundle, **_: outputs.extend(bundle.values()))
    with plt.rc_context():
        run_report_cells(chapter, {"runs_dir": str(runs_directory), "data_dir": str(tmp_path)})
    assert expected_tables <= set(re.findall('id="table-([^"]+)"', "".join(outputs)))
