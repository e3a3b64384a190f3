"""The summary lines that `make benchmark` prints."""

import pytest
from benchmarks.targets import limit_slowdown, require_speedup

SECONDS = {"covlib": 2.0, "fast peer": 5.0, "slow peer": 50.0}


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (
            require_speedup(2, over=["slow peer", "absent", "fast peer"]),
            "fast peer / covlib = 2.50, target ≥ 2: met",
        ),
        (require_speedup(3, over=["fast peer"]), "fast peer / covlib = 2.50, target ≥ 3: MISSED"),
        (require_speedup(3, over=["absent"]), "absent / covlib not measured, target ≥ 3"),
        (limit_slowdown(1, "covlib", "fast peer"), "covlib / fast peer = 0.40, target ≤ 1: met"),
        (limit_slowdown(2, "fast peer", "covlib"), "fast peer / covlib = 2.50, target ≤ 2: MISSED"),
    ],
)
def test_result_shows_the_ratio_beside_the_target(target, expected):
    assert target.format_result(SECONDS) == expected
