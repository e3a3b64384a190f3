"""Speed targets: limits on the ratio of two runtimes in one benchmark group."""

import math
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

from covlib.lab.benchmarks.peers import LIBRARIES

OPTIONAL_LIBRARIES = *LIBRARIES, "geomloss", "skada", "skorch"


class Target(NamedTuple):
    """Limits on the runtime of the fastest of `numerators` over the runtime of `denominator`."""

    numerators: tuple[str, ...]
    denominator: str
    minimum: float = 0
    maximum: float = math.inf

    def format_result(self, seconds):
        """Return the ratio beside its limit, given the `seconds` of each measured implementation."""
        limit = f"≥ {self.minimum:g}" if self.minimum else f"≤ {self.maximum:g}"
        measured = [name for name in self.numerators if name in seconds]
        if not measured or self.denominator not in seconds:
            return (
                f"{' or '.join(self.numerators)} / {self.denominator} not measured, target {limit}"
            )
        numerator = min(measured, key=seconds.get)
        ratio = seconds[numerator] / seconds[self.denominator]
        verdict = "met" if self.minimum <= ratio <= self.maximum else "MISSED"
        return f"{numerator} / {self.denominator} = {ratio:.2f}, target {limit}: {verdict}"


def require_speedup(factor, over, of="covlib"):
    """Return the target that `of` is at least `factor` times as fast as the fastest of `over`."""
    return Target(tuple(over), of, minimum=factor)


def limit_slowdown(factor, of, over):
    """Return the target that `of` takes at most `factor` times as long as `over`."""
    return Target((of,), over, maximum=factor)


def is_available(implementation):
    """Return False if `implementation` names an optional library that is not installed."""
    if implementation not in OPTIONAL_LIBRARIES:
        return True
    try:
        version(implementation)
    except PackageNotFoundError:
        return False
    return True
