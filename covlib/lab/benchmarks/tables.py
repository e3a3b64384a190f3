"""Tables of the `speed` study's records, indexed by shape: (batch, width)."""

import pandas as pd

_MEASUREMENTS = ["seconds", "value_error", "gradient_error"]
_CASE_COLUMNS = ["loss", "implementation", "dtype", "batch", "width"]
#: No library implements these losses, so their baseline is the peers' Bures distance.
BASELINE_LOSSES = {"ridge_ot": "bures", "kl_uot": "bures"}


def select_latest_runs(runs: pd.DataFrame, stage: str) -> pd.DataFrame:
    """Return the runs of `stage` that have its highest recipe number."""
    stage_runs = runs[runs["stage"] == stage]
    return stage_runs[stage_runs["recipe"] == stage_runs["recipe"].max()]


def tabulate_cases(runs: pd.DataFrame, stage: str) -> pd.DataFrame:
    """Return a row for each benchmark case in the latest runs of `stage`."""
    rows = []
    for run in select_latest_runs(runs, stage).itertuples():
        for key, measurements in run.results.items():
            if "floor" in key:  # Older records also time a loss's BLAS and LAPACK calls alone.
                continue
            case = *key.split("/"), int(run.batch), int(run.width)
            rows.append(dict(zip(_CASE_COLUMNS, case, strict=True)) | measurements)
    cases = pd.DataFrame(rows, columns=_CASE_COLUMNS + _MEASUREMENTS)
    return cases.astype(dict.fromkeys(_MEASUREMENTS, float))


def tabulate_runtimes(cases: pd.DataFrame) -> pd.DataFrame:
    """Return covlib's seconds, with a row for each shape and a column for each loss."""
    return _tabulate_min_seconds(cases[cases["implementation"] == "covlib"])


def tabulate_speedups(cases: pd.DataFrame) -> pd.DataFrame:
    """Return the seconds of the fastest float64 peer over covlib's, by shape and loss."""
    peer_seconds = _tabulate_min_seconds(cases[cases["dtype"] == "float64"])
    for loss_name, baseline_name in BASELINE_LOSSES.items():
        if baseline_name in peer_seconds:
            peer_seconds[loss_name] = peer_seconds[baseline_name]
    runtimes = tabulate_runtimes(cases)
    return (peer_seconds / runtimes)[runtimes.columns]


def _tabulate_min_seconds(cases: pd.DataFrame) -> pd.DataFrame:
    min_seconds = cases.groupby(["batch", "width", "loss"])["seconds"].min()
    return min_seconds.unstack().dropna(how="all")
