"""Agreement with recorded values of POT, pyRiemann, spd_learn and geomstats.

To record them again: pip install '.[peers]' && python tests/losses/test_peers.py
"""

import json
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

import covlib
from covlib.lab.benchmarks.peers import LIBRARIES, PEERS

VALUES_PATH = Path(__file__).with_name("peer_values.json")
CASES = [
    (name, library, n, p)
    for name in PEERS
    for library in PEERS[name]
    if library in LIBRARIES
    for n, p in ((6, 16), (30, 8))
]


def make_deterministic_batches(n, p):
    """Return two [n, p] batches that do not depend on a random number generator."""
    return torch.arange(2.0 * n * p, dtype=torch.float64).square().sin().view(2, n, p).cumsum(2)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_loss_matches_third_party_library(case):
    name, library, n, p = case
    actual = getattr(covlib, f"{name}_loss")(*make_deterministic_batches(n, p), eps=0.1).item()
    expected = json.loads(VALUES_PATH.read_text())["values"][str(case)]
    assert actual == pytest.approx(expected, rel=1e-4 if library == "geomstats" else 1e-9)


def record_values():
    """Run the third-party libraries, and write their values and versions to VALUES_PATH."""
    values = {}
    for case in CASES:
        name, library, n, p = case
        values[str(case)] = PEERS[name][library](*make_deterministic_batches(n, p), eps=0.1).item()
    versions = {library: version(library) for library in LIBRARIES}
    VALUES_PATH.write_text(json.dumps({"versions": versions, "values": values}, indent=1) + "\n")


if __name__ == "__main__":
    record_values()
