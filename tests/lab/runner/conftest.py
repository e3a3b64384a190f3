import time

import pytest
from small_study import read_results, run_study


@pytest.fixture(scope="session")
def serial_results(tmp_path_factory):
    """The results of `SmallStudy` when its runs execute one by one in this process."""
    directory = tmp_path_factory.mktemp("serial")
    assert run_study(directory) == (8, 0)
    return read_results(directory)


@pytest.fixture
def wait_until():
    """Return a function that polls a condition, and fails the test after two minutes."""

    def poll(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "The condition is still false."
            time.sleep(0.05)

    return poll
