"""The smoke profile of every study, through the commands `run` and `status`."""

import pytest

from covlib.cli.main import main
from covlib.lab import studies
from covlib.lab.planning.training_study import TrainingStudy
from covlib.lab.runner import execution

pytestmark = pytest.mark.slow


def get_code_paths(study, config):
    """Return the properties of a training run that select different code."""
    uses_frozen_features = config["task"] == "transfer"
    return {
        (study.name, config["split"]),  # Each study's data, model and evaluation.
        (type(study), config["method"]),
        (uses_frozen_features, config["stage"], config["method"]),
        *((uses_frozen_features, key) for key in config),
    }


@pytest.fixture(scope="module")
def covered_code_paths():
    return set()


@pytest.fixture(autouse=True)
def skip_redundant_training(covered_code_paths, monkeypatch):
    """Train a run only if it has a new code path. The others get the study's first metrics."""
    execute_run, results = execution.execute_run, []

    def execute_or_reuse(study, run_options, config, source_hash):
        if isinstance(study, TrainingStudy):
            code_paths = get_code_paths(study, config)
            if code_paths <= covered_code_paths:
                metrics = results[0]["metrics"] | {"weight": 1.0}  # The stage "held" reads this.
                return results[0] | {"config": config, "metrics": metrics}
            covered_code_paths.update(code_paths)
        results.append(execute_run(study, run_options, config, source_hash))
        return results[-1]

    monkeypatch.setattr(execution, "execute_run", execute_or_reuse)


@pytest.mark.parametrize("study", studies.STUDIES.values(), ids=studies.STUDIES)
def test_smoke_profile_completes(study, cifar10_directory, office31_directory, tmp_path, capsys):
    """One loss and one seed suffice, since each method has its own tests."""
    seed = 400 if study.name == "channel-scales" else 0
    selection = [f"--arms={study.arms[1]}", f"--seeds={seed}"] if study.arms else []
    location = ["--profile=smoke", f"--runs-dir={tmp_path}"]

    main(["run", study.name, "--jobs=1", *selection, *location])
    output = capsys.readouterr().out
    record_count = len((tmp_path / f"{study.name}.jsonl").read_text().splitlines())
    assert output.split()[:5] == [study.name, str(record_count), "done", "0", "missing"]
    for verdict in "better", "worse", "equivalent":  # One seed cannot support a verdict.
        assert verdict not in output

    main(["status", *location])
    done_counts = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines())
    assert done_counts.keys() == studies.STUDIES.keys()
    assert [name for name, count in done_counts.items() if count != "0"] == [study.name]
