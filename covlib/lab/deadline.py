"""The time limit of a run, which is checked between steps."""

import time


class DeadlineExceededError(Exception):
    """The deadline passed during a run."""


def check_deadline(deadline: float) -> None:
    """Raise DeadlineExceededError if `deadline`, a value of `time.time()`, has passed."""
    if time.time() > deadline:
        raise DeadlineExceededError
