"""Reading and writing run records: append-only JSON Lines files that survive a crash."""

import json
import math
import os
import sys
import time
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from ...exceptions import CovlibError
from ..config import Config, RunResult, get_config_key
from ..deadline import DeadlineExceededError

FORMAT = 1
_REQUIRED_FIELDS = "config", "metrics", "curves", "provenance"
_RESERVE_BYTES = 2 * 1024**2
_BLOCK_BYTES = 16 * 1024  # A margin, since file systems allocate whole blocks.

Record = dict[str, Any]
RecordIndex = dict[str, Record]  # Indexed by get_config_key(record["config"]).


def make_record(config: Config, result: RunResult, provenance: dict[str, Any]) -> Record:
    """Build the record of a finished run, with its metrics and curves rounded."""
    return {"format": FORMAT, "config": config, **_round_floats(result), "provenance": provenance}


def _round_floats(value: Any) -> Any:
    """Round nested floats to six significant digits, and replace non-finite ones with None."""
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_round_floats(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def read_records(path: Path) -> RecordIndex:
    """Return the first record of each config in a file. A missing file has no records.

    Raises:
        CovlibError: If a line is invalid. A truncated last record is ignored instead.
    """
    content = path.read_bytes() if path.exists() else b""
    records = RecordIndex()
    for line_number, line in enumerate(_strip_truncated_record(content).splitlines(), 1):
        if line.removeprefix(BOM_UTF8).strip():
            record = _parse_record(line, location=f"{path}, line {line_number},")
            records.setdefault(get_config_key(record["config"]), record)
    return records


def find_truncated_line(path: Path) -> int | None:
    """Return the line number of the truncated last record of a file, or None if it has none."""
    content = path.read_bytes()
    complete = _strip_truncated_record(content)
    return len(complete.splitlines()) + 1 if len(complete) < len(content) else None


def _strip_truncated_record(content: bytes) -> bytes:
    """Remove what an interrupted write leaves at the end of `content`, and nothing else."""
    content = content.rstrip(b"\0")  # A crash can leave null bytes.
    last_line_start = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    last_line = content[last_line_start:].decode(errors="replace")
    return content[:last_line_start] if _is_truncated_object(last_line) else content


def _is_truncated_object(text: str) -> bool:
    """Return whether `text` starts a JSON object, and is valid up to its last token."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if not text.startswith("{") or error.msg == "Extra data":
            return False
        # The error points at the start of the token. Apart from strings, `false` is the longest.
        return error.msg.startswith("Unterminated string") or error.pos >= len(text) - len("false")
    return False


def _parse_record(line: bytes, location: str) -> Record:
    """Parse and validate one line. `location` is the start of any error message."""
    with suppress(ValueError, KeyError, TypeError):
        record = json.loads(line.decode("utf-8-sig"))
        if (version := record["format"]) > FORMAT:
            raise CovlibError(f"{location} has record format {version}. Update covlib to read it.")
        if version == FORMAT and all(isinstance(record[name], dict) for name in _REQUIRED_FIELDS):
            if "data" not in record["provenance"]:
                raise CovlibError(f"{location} has no provenance.data, the hash of its data.")
            return record
    raise CovlibError(
        f"{location} is not a run record: {line[:40]!r}. Each line must be a UTF-8 JSON object. "
        "Fix or delete that line. A deleted run is trained again."
    )


class RecordWriter:
    """Appends records to a file. `open_writer` creates one that holds the file's lock.

    Attributes:
        records: The records in the file.
        reserve_path: A file that reserves disk space for the runs in progress when the disk fills.
        disk_error: The error of a write that had to use the reserved space, or None.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records = read_records(path)
        self.reserve_path = path.with_name(f".{path.stem}.reserve")
        self.disk_error: OSError | None = None

    def check_provenance(self, key: str, value: str | None) -> None:
        """Raise CovlibError if a record in the file has another `value` for provenance[key]."""
        recorded_values = {record["provenance"].get(key) for record in self.records.values()}
        if other_values := recorded_values - {value}:
            raise CovlibError(
                f"{self.path} holds runs whose {key} is {', '.join(map(str, other_values))}, and "
                f"this run's is {value}. Check the {key}, or use another runs directory."
            )

    def append(self, record: Record) -> None:
        """Write `record` to disk. If that fails, release reserved space and retry once."""
        line = json.dumps(record, separators=(",", ":"), allow_nan=False).encode() + b"\n"
        try:
            self._write_line(line)
        except OSError as error:
            self.disk_error = error
            with _convert_os_errors(self.path):
                self._release_reserve(len(line) + _BLOCK_BYTES)
                self._write_line(line)
        self.records[get_config_key(record["config"])] = record

    def _release_reserve(self, byte_count: int) -> None:
        os.truncate(self.reserve_path, max(0, self.reserve_path.stat().st_size - byte_count))

    def _write_line(self, line: bytes) -> None:
        """Replace any truncated last record with `line`, or append it, and synchronize the file."""
        with self.path.open("a+b") as file:
            file.seek(0)
            complete = _strip_truncated_record(file.read())
            file.truncate(len(complete))
            if complete and not complete.endswith((b"\n", b"\r")):
                line = b"\n" + line
            file.write(line)
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def open_writer(path: Path, deadline: float = math.inf) -> Iterator[RecordWriter]:
    """Lock the records file `path`, waiting for any other runner, and yield a writer for it.

    Raises:
        DeadlineExceededError: If another runner still holds the lock at `deadline`.
        CovlibError: If the file is invalid or not writable, or on exit if the disk filled.
    """
    lock = FileLock(path.with_name(f".{path.stem}.lock"))
    with ExitStack() as cleanup:
        with _convert_os_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _acquire_lock(lock, path, deadline)
            cleanup.callback(lock.release)
            writer = RecordWriter(path)
            cleanup.callback(writer.reserve_path.unlink, missing_ok=True)
            # Random bytes, since a compressing file system would allocate nothing for zeros.
            writer.reserve_path.write_bytes(os.urandom(_RESERVE_BYTES))
        yield writer
        with _convert_os_errors(path):
            if writer.disk_error:
                raise writer.disk_error


def _acquire_lock(lock: BaseFileLock, path: Path, deadline: float) -> None:
    """Acquire `lock` by `deadline`, and print a notice if that requires waiting."""
    with suppress(Timeout):
        lock.acquire(blocking=False)
        return
    # The report omits output that starts with a carriage return, as progress bars do.
    print(f"\rWaiting for the other runner that is writing {path}", file=sys.stderr, flush=True)
    try:
        lock.acquire(timeout=-1 if math.isinf(deadline) else max(0, deadline - time.time()))
    except Timeout:
        raise DeadlineExceededError from None


@contextmanager
def _convert_os_errors(path: Path) -> Iterator[None]:
    """Re-raise an OSError as a CovlibError that names `path`."""
    try:
        yield
    except OSError as error:
        raise CovlibError(
            f"Cannot append to {path}: {error}. Its records are intact. "
            "Fix the cause, and repeat the command to resume."
        ) from error
