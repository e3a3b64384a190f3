"""The developers' benchmarks, which time covlib beside its alternatives.

`make benchmark` passes --benchmark-enable. The tests then run at their full sizes under
pytest-benchmark, and the summary prints each ratio beside its target. A missed target fails no test.
Without that flag, as in `make test`, each test runs once at a small size and nothing is timed.

Run them on an idle machine. An alternative whose library is not installed is left out, and
`pip install '.[peers]'` installs them all.
"""

from collections import defaultdict

import pytest

_SECONDS = pytest.StashKey()  # {group: {implementation: median seconds}}
_TARGETS = pytest.StashKey()  # {group: {target: None}}, an ordered set for each group


def is_timing(config):
    # The default applies where pytest-benchmark is not installed.
    return config.getoption("benchmark_enable", default=False)


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "sizes(timed, untimed): the values of `size` in `make benchmark` and `make test`"
    )
    config.addinivalue_line("markers", "timed_only: runs in `make benchmark` only")
    config.stash[_SECONDS] = defaultdict(dict)
    config.stash[_TARGETS] = defaultdict(dict)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("sizes"):
        sizes = marker.kwargs["timed" if is_timing(metafunc.config) else "untimed"]
        metafunc.parametrize("size", sizes, ids=str)


def pytest_collection_modifyitems(config, items):
    if not is_timing(config):
        items[:] = [item for item in items if not item.get_closest_marker("timed_only")]


@pytest.fixture
def measure(request):
    """Return a function that times one implementation in a group, and registers its targets."""

    def measure_function(function, group, implementation, targets=(), setup=None, is_slow=False):
        """Time `function`. If given, `setup` returns its arguments, untimed, before each call.

        With `is_slow`, for a function that takes seconds, it is called only once.
        """
        if not is_timing(request.config):
            return function(*setup()) if setup else function()
        benchmark = request.getfixturevalue("benchmark")
        benchmark.group = group
        if setup:
            result = benchmark.pedantic(
                function, setup=lambda: (setup(), {}), rounds=5, warmup_rounds=1
            )
        elif is_slow:
            result = benchmark.pedantic(function)
        else:
            result = benchmark(function)
        request.config.stash[_SECONDS][group][implementation] = benchmark.stats["median"]
        request.config.stash[_TARGETS][group] |= dict.fromkeys(targets)
        return result

    return measure_function


@pytest.fixture
def report_memory(record_property):
    """Return a function that adds a peak memory, and its target if any, to the summary."""

    def report(label, megabytes, max_megabytes=None):
        line = f"{label}: peak memory {megabytes:.0f} MB"
        if max_megabytes:
            verdict = "met" if megabytes <= max_megabytes else "MISSED"
            line += f", target ≤ {max_megabytes}: {verdict}"
        record_property("peak_memory", line)

    return report


def pytest_terminal_summary(terminalreporter, config):
    if not is_timing(config):
        return
    terminalreporter.section("speed targets (ratios of median runtimes)")
    for group, targets in config.stash[_TARGETS].items():
        for target in targets:
            terminalreporter.line(f"{group}: {target.format_result(config.stash[_SECONDS][group])}")
    for report in terminalreporter.getreports("passed"):
        if line := dict(report.user_properties).get("peak_memory"):
            terminalreporter.line(line)
