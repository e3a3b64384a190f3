"""The tables of the `speed` study's records."""

import pandas as pd

from covlib.lab.benchmarks.tables import tabulate_cases, tabulate_runtimes, tabulate_speedups


def make_run(recipe, seconds_by_key):
    results = {key: {"seconds": seconds} for key, seconds in seconds_by_key.items()}
    return {"stage": "losses", "recipe": recipe, "batch": 64.0, "width": 128.0, "results": results}


OLD_RUN = make_run(1, {"bures/POT/float64": 0.5, "bures/covlib/float32": 0.1})
NEW_RUN = make_run(
    2,
    {
        "ridge_ot/covlib/float32": 4,
        "ridge_ot/plain/float64": 100,
        "bures/covlib/float32": 2,
        "bures/POT/float64": 8,
        "bures/POT/float32": 1,
        "bures/other/float64": 9,
        "bures/floor eigh/float32": 1,
    },
)
RUNS = pd.DataFrame([OLD_RUN, NEW_RUN])


def test_speedup_is_over_the_fastest_float64_peer_of_the_latest_recipe():
    cases = tabulate_cases(RUNS, "losses")
    assert tabulate_runtimes(cases).loc[64, 128].to_dict() == {"ridge_ot": 4, "bures": 2}
    assert tabulate_speedups(cases).loc[64, 128].to_dict() == {"ridge_ot": 2, "bures": 4}


def test_retired_floor_timings_are_not_cases():
    implementations = set(tabulate_cases(RUNS, "losses")["implementation"])
    assert implementations == {"covlib", "plain", "POT", "other"}


def test_stage_without_runs_gives_an_empty_table():
    assert tabulate_runtimes(tabulate_cases(RUNS, "backends")).empty
