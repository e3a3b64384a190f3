"""Reading, appending to and merging records files, including damaged ones."""

import errno
import json
from pathlib import Path

import pytest

from covlib.cli.main import main
from covlib.exceptions import CovlibError
from covlib.lab import studies
from covlib.lab.options import RunOptions
from covlib.lab.runner import records


def make_record(seed, data="d", accuracy=1.0):
    return {
        "format": 1,
        "config": {"seed": seed, "method": "none"},
        "metrics": {"accuracy": accuracy},
        "curves": {},
        "provenance": {"data": data},
    }


def make_line(seed, **overrides):
    return json.dumps(make_record(seed, **overrides)) + "\n"


def read_seeds(path):
    return [record["config"]["seed"] for record in records.read_records(path).values()]


TWO_LINES = make_line(0) + make_line(1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cifar10-mlp.jsonl"


def test_write_truncated_at_any_byte_loses_no_finished_run(path):
    last_line = make_line(1)
    for length in range(len(last_line) + 1):
        path.write_text(make_line(0) + last_line[:length])
        expected_seeds = [0, 1] if length >= len(last_line.rstrip()) else [0]
        assert read_seeds(path) == expected_seeds
        records.RecordWriter(path).append(make_record(2))
        stored = map(json.loads, path.read_text().splitlines())
        assert [record["config"]["seed"] for record in stored] == [*expected_seeds, 2]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("\ufeff" + TWO_LINES, id="byte-order mark"),
        pytest.param(TWO_LINES.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(TWO_LINES.replace("\n", "\r"), id="CR"),
        pytest.param(TWO_LINES.replace("\n", "\r").rstrip(), id="no final line ending"),
        pytest.param(f"\n{make_line(0)}\n\n{make_line(1)} \n", id="blank lines"),
        pytest.param(TWO_LINES + "\0" * 50, id="null bytes"),
    ],
)
def test_text_variants_are_read_and_extended(path, text):
    path.write_bytes(text.encode())
    assert read_seeds(path) == [0, 1]
    records.RecordWriter(path).append(make_record(2))
    assert read_seeds(path) == [0, 1, 2]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TWO_LINES.replace("\n", "").encode(), id="no line endings"),
        pytest.param(TWO_LINES.replace("\n", "\u2028").encode(), id="Unicode line separator"),
        pytest.param(TWO_LINES.encode("utf-16"), id="UTF-16"),
        pytest.param(json.dumps([make_record(0), make_record(1)]).encode(), id="JSON array"),
        pytest.param((make_line(0) + "a note to myself").encode(), id="trailing text"),
    ],
)
def test_invalid_content_is_not_mistaken_for_truncated_record(path, content):
    path.write_bytes(content)
    with (
        pytest.raises(CovlibError, match="is not a run record"),
        records.open_writer(path) as writer,
    ):
        writer.append(make_record(2))
    assert path.read_bytes() == content


def test_int_and_float_give_same_config_key_and_first_record_wins(path):
    path.write_text(make_line(1) + make_line(1.0, accuracy=2.0))
    (record,) = records.read_records(path).values()
    assert record["metrics"]["accuracy"] == 1.0


@pytest.mark.parametrize("line", ["<<<<<<< HEAD", "[1]", '{"format": 1}', make_line(5)[:30]])
def test_invalid_line_raises_with_its_number_and_is_not_modified(path, line):
    text = f"{make_line(0)}{line}\n{make_line(1)}"
    path.write_text(text)
    with pytest.raises(CovlibError, match="line 2, is not a run record"), records.open_writer(path):
        pass
    assert path.read_text() == text


def test_newer_format_raises(path):
    path.write_text('{"format": 2}\n')
    with pytest.raises(CovlibError, match="format 2. Update"):
        records.read_records(path)


def test_format_1_sample_is_read_unchanged():
    sample_path = Path(__file__).with_name("format_1.jsonl")
    expected = [json.loads(sample_path.read_text())]
    assert list(records.read_records(sample_path).values()) == expected


def test_runs_that_finish_on_full_disk_use_reserved_space(path, monkeypatch):
    write_line = records.RecordWriter._write_line

    def get_used_bytes(writer):
        return writer.reserve_path.stat().st_size + path.stat().st_size

    def write_line_within_capacity(writer, line):
        if get_used_bytes(writer) + len(line) > capacity:
            if path.read_text().endswith("\n"):  # The first 20 bytes still fit.
                path.write_bytes(path.read_bytes() + line[:20])
            raise OSError(errno.ENOSPC, "No space left on device")
        write_line(writer, line)

    path.write_text(make_line(0))
    monkeypatch.setattr(records.RecordWriter, "_write_line", write_line_within_capacity)
    with (
        pytest.raises(CovlibError, match="No space left.*intact"),
        records.open_writer(path) as writer,
    ):
        capacity = get_used_bytes(writer) + 20
        writer.append(make_record(1))
        writer.append(make_record(2))
    assert read_seeds(path) == [0, 1, 2]


def test_merge_adds_only_planned_runs_with_same_data_hash(path, tmp_path, capsys):
    committed_path = studies.get_study("cifar10-mlp").get_records_path(RunOptions())
    committed_lines = committed_path.read_text().splitlines(keepends=True)
    source = tmp_path / "elsewhere" / path.name
    source.parent.mkdir()
    merge_command = ["merge", str(source), "--runs-dir", str(tmp_path)]

    path.write_text("".join(committed_lines[:20]))
    unplanned_line, truncated_line = make_line(7), committed_lines[0][:25]
    source.write_text("".join([unplanned_line, *reversed(committed_lines[10:]), truncated_line]))
    for added_count in len(committed_lines) - 20, 0:
        main(merge_command)
        assert f" {added_count} runs added; 1 " in capsys.readouterr().out
    assert sorted(path.read_text().splitlines(keepends=True)) == sorted(committed_lines)

    path.write_text(make_line(4, data="other images"))
    source.write_text("".join(committed_lines))
    with pytest.raises(SystemExit, match="other images"):
        main(merge_command)


@pytest.mark.parametrize(
    ("suffix", "is_truncated"),
    [
        (make_line(2)[:30], True),
        ("{", True),
        ("\0" * 90, True),
        (make_line(2).rstrip(), False),
        ("", False),
    ],
)
def test_merge_reports_truncated_last_record(suffix, is_truncated, tmp_path, capsys):
    source = tmp_path / "own-toy.jsonl"
    source.write_text(TWO_LINES + suffix)
    main(["merge", str(source), "--runs-dir", str(tmp_path / "merged")])
    assert ("on line 3, is truncated" in capsys.readouterr().out) == is_truncated
    assert read_seeds(tmp_path / "merged" / source.name)[:2] == [0, 1]


@pytest.mark.parametrize("name", ["images-01234567-89abcdef", "own-toy", "office31-01234567"])
def test_merge_adds_all_runs_of_private_study(name, tmp_path):
    source = tmp_path / f"{name}.jsonl"
    destination = tmp_path / "merged" / source.name
    destination.parent.mkdir()
    merge_command = ["merge", str(source), "--runs-dir", str(destination.parent)]

    source.write_text(TWO_LINES)
    destination.write_text(make_line(1))
    main(merge_command)
    assert read_seeds(destination) == [1, 0]

    source.write_text(make_line(0) + json.dumps(make_record(2) | {"provenance": {}}))
    with pytest.raises(SystemExit, match="line 2, has no provenance.data"):
        main(merge_command)


def test_status_reports_directory_without_records(path, tmp_path, capsys):
    def get_warning(directory):
        main(["status", "--runs-dir", str(directory)])
        return capsys.readouterr().err

    assert f"{tmp_path} has no records of these studies." in get_warning(tmp_path)
    assert "not an existing directory" in get_warning(tmp_path / "typo")
    path.write_text(make_line(0))
    assert get_warning(tmp_path) == ""
