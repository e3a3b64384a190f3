import pytest

from covlib.exceptions import CovlibError
from covlib.lab import show
from covlib.lab.reporting import chapter, listings
from covlib.lab.results import Results
from covlib.lab.studies import cifar10_small, toy


@pytest.fixture
def outputs(monkeypatch):
    """The `strict` argument of each `show.begin`, and each displayed text."""
    texts = []
    monkeypatch.setattr(show, "begin", lambda number, strict: texts.append(f"strict={strict}"))
    monkeypatch.setattr(show, "get_ipython", object)
    for module in show, listings:
        monkeypatch.setattr(module, "display", lambda bundle, **_: texts.extend(bundle.values()))
    return texts


def start_chapter(**parameters):
    defaults = {"profile": "committed", "despite_failing": ["plain_quotient"]}
    return chapter.Chapter(5, defaults | parameters)


def test_chapter_starts_without_training_the_gate(outputs, monkeypatch):
    monkeypatch.setattr(chapter.gate, "toy_runs", lambda *_: pytest.fail("the gate trained"))
    assert start_chapter().exploratory == ["plain_quotient"]
    with pytest.raises(CovlibError, match="plain_quotient failed the toy gate"):
        start_chapter(despite_failing=[])


def test_claims_are_strict_only_on_the_committed_records(outputs):
    start_chapter()
    start_chapter(profile="quick")
    start_chapter(runs_dir=2023)
    assert outputs == ["strict=True", "strict=False", "strict=False"]


def test_small_profile_without_office31_uses_the_committed_runs(outputs, tmp_path):
    (office,) = start_chapter(profile="quick", runs_dir=tmp_path, data_dir=tmp_path).load_results(
        "office31"
    )
    assert len(office.runs) == len(Results("office31").runs)
    assert "committed" in outputs[-1]


def test_limited_chapter_trains_and_shows_only_the_selected_methods(outputs, tmp_path, monkeypatch):
    monkeypatch.setattr(
        chapter, "load", lambda study, *run_options: run_options and Results(study, *run_options)
    )
    start_chapter(profile="smoke", runs_dir=tmp_path, jobs=1, arms="mmd", seeds=1).load_results(
        toy.TOY
    )
    assert set(Results(tmp_path / "toy.jsonl").runs["method"]) == {"none", "mmd"}
    assert "MMD" in outputs[1]
    assert "CORAL" not in outputs[1]
    assert "committed records" in outputs[2]


def test_live_study_without_data_falls_back_to_the_toy(outputs, tmp_path):
    assert start_chapter(data_dir=tmp_path).make_live_study(cifar10_small.SHIFT) is toy.TOY
    assert "toy" in outputs[-1]


def test_select_hyperparameters_keeps_those_of_the_loss():
    assert chapter.select_hyperparameters("airm", rho=1, kappa=2, eps=3) == {"rho": 1, "eps": 3}
    with pytest.raises(CovlibError, match="loss is 'ridge'; pass one of ridge_ot"):
        chapter.select_hyperparameters("ridge", rho=1)


def test_show_assignments_displays_executable_source(outputs):
    listings.show_assignments(toy, "TOY")
    namespace = dict(vars(toy), TOY=None)
    exec(outputs[0].removeprefix("```python").removesuffix("```"), namespace)
    assert namespace["TOY"] == toy.TOY
