"""Standard streams whose failure does not interrupt a command."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from ..exceptions import CovlibError


class _GuardedStream:
    """A wrapper that stores an OSError from `stream` in `error`, and discards further output."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._catch_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._catch_error():
            self._stream.flush()

    @contextmanager
    def _catch_error(self) -> Iterator[None]:
        """Store an OSError from the body, and redirect the stream to the null device."""
        try:
            yield
        except OSError as error:
            self.error = error
            # Python flushes the original stream when it exits, which must not fail again.
            with open(os.devnull, "w") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())


@contextmanager
def defer_stream_errors() -> Iterator[None]:
    """Let the body finish and save its results even if stdout or stderr cannot be written.

    Raises:
        CovlibError: After the body, if output to stdout was lost. A closed pipe, as in `| head`, is
            not an error.
    """
    stdout, stderr = _GuardedStream(sys.stdout), _GuardedStream(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield
        finally:
            stdout.flush()
    if stdout.error and not isinstance(stdout.error, BrokenPipeError):
        raise CovlibError(
            f"Cannot write to standard output: {stdout.error.strerror}. "
            "The command finished, but its output is incomplete."
        )
