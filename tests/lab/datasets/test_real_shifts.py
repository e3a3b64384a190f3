from collections import Counter

import numpy as np
import pytest
from scipy.io import savemat

from covlib.exceptions import CovlibError
from covlib.lab.datasets import real_shifts
from covlib.lab.datasets.real_shifts import Domain, Task, list_tasks, load_task
from covlib.paths import get_data_directory


def load_domain(dataset, name, data_directory):
    return load_task(Task("group", dataset, name, name, "test"), data_directory)[0]


def make_directory(data_directory, dataset):
    directory = data_directory / real_shifts.DATASETS[dataset].subdirectory
    directory.mkdir(parents=True)
    return directory


def write_gas_batch(data_directory, first_value=0.5):
    fields = " ".join(f"{index + 1}:{first_value + index}" for index in range(128))
    path = make_directory(data_directory, "gas") / "batch1.dat"
    path.write_text(f"1;10.0 {fields} \n6;250.0 {fields} \n")
    return path


def test_groups_have_their_task_counts():
    counts = Counter(task.group for task in list_tasks())
    assert list(counts) == list(real_shifts.GROUP_TITLES)
    assert list(counts.values()) == [9, 9, 17, 17, 15, 12, 4, 12]
    assert len({(task.group, task.name) for task in list_tasks()}) == 95


def test_splits_share_no_target():
    development, test = (
        {(task.dataset, task.target) for task in list_tasks(split)}
        for split in ("development", "test")
    )
    assert not development & test
    assert len(list_tasks("development")) == 46
    gas_targets = [task.target for task in list_tasks("development", "gas_first")]
    assert gas_targets == ["batch2", "batch4", "batch6", "batch8"]


@pytest.mark.parametrize("arguments", [{"split": "dev"}, {"group": "gas"}])
def test_list_tasks_rejects_an_unknown_name(arguments):
    with pytest.raises(CovlibError, match=f"{next(iter(arguments))} must be"):
        list_tasks(**arguments)


def test_gas_batch_omits_the_concentration_and_the_indices(tmp_path):
    write_gas_batch(tmp_path)
    features, labels = load_domain("gas", "batch1", tmp_path)
    assert features.tolist() == [[0.5 + index for index in range(128)]] * 2
    assert labels.tolist() == [0, 5]
    assert not features.flags.writeable


def test_emg_features_of_a_known_signal():
    signal = np.column_stack([np.tile([3.0, -3.0], 39), np.arange(78.0)])
    assert real_shifts.compute_emg_features(signal).tolist() == [
        [3, 25.5, 306, 51, 51, 0, 50, 0],
        [3, 51.5, 306, 51, 51, 0, 50, 0],
    ]


def test_myo_session_deinterleaves_channels_and_cycles_gestures(tmp_path):
    session = make_directory(tmp_path, "myo") / "Male0" / "Test1"
    session.mkdir(parents=True)
    for index in range(28):
        np.tile(-np.arange(8), 52).astype("<i2").tofile(session / f"classe_{index}.dat")
    features, labels = load_domain("myo", "Male0/Test1", tmp_path)
    assert features[0, :8].tolist() == list(range(8))
    assert labels.tolist() == list(range(7)) * 4


def test_har_subject_is_found_in_either_part(tmp_path):
    directory = make_directory(tmp_path, "har")
    for part, subjects in {"train": "1\n3\n1\n", "test": "4\n2\n2\n"}.items():
        (directory / part).mkdir()
        (directory / part / f"subject_{part}.txt").write_text(subjects)
        (directory / part / f"X_{part}.txt").write_text(" 1e0 2\n 3 4\n 5 6\n")
        (directory / part / f"y_{part}.txt").write_text("1\n2\n6\n")
    assert load_domain("har", "1", tmp_path).features.tolist() == [[1, 2], [5, 6]]
    assert load_domain("har", "2", tmp_path).labels.tolist() == [1, 5]


@pytest.mark.parametrize(
    ("dataset", "name", "file_name", "key", "expected_row", "expected_labels"),
    [
        ("surf", "caltech", "Caltech10_SURF_L10.mat", "fts", [0.25, 0.75], [0, 0]),
        ("decaf", "dslr", "dslr.mat", "feas", [1, 3], [0, 0]),
        ("reviews", "dvd", "dvd_400.mat", "fts", [1, 3], [1, 1]),
    ],
)
def test_matlab_files(dataset, name, file_name, key, expected_row, expected_labels, tmp_path):
    variables = {key: np.uint8([[1, 3], [2, 2]]), "labels": np.uint8([[1], [1]])}
    savemat(make_directory(tmp_path, dataset) / file_name, variables)
    features, labels = load_domain(dataset, name, tmp_path)
    assert features[0].tolist() == expected_row
    assert labels.tolist() == expected_labels


@pytest.mark.parametrize("group", real_shifts.GROUP_TITLES)
def test_missing_dataset_error_names_the_url_and_the_directory(group, tmp_path):
    task = list_tasks(group=group)[0]
    dataset = real_shifts.DATASETS[task.dataset]
    with pytest.raises(CovlibError) as error:
        load_task(task, tmp_path)
    assert f"{dataset.url} into {tmp_path / dataset.subdirectory}" in str(error.value)


def test_truncated_files_raise_covlib_error(tmp_path):
    path = write_gas_batch(tmp_path)
    path.write_text(path.read_text()[:100])
    (make_directory(tmp_path, "reviews") / "dvd_400.mat").write_bytes(b"MATLAB")
    for dataset, name in ("gas", "batch1"), ("reviews", "dvd"):
        with pytest.raises(CovlibError, match=f"Cannot read the domain {name}"):
            load_domain(dataset, name, tmp_path)


def test_digest_depends_on_the_values_and_not_on_the_directory(tmp_path):
    digests = []
    for name, first_value in {"original": 0.5, "copy": 0.5, "edited": 1.5}.items():
        write_gas_batch(tmp_path / name, first_value)
        tasks = [Task("gas_first", "gas", "batch1", "batch1", "test")]
        digests.append(real_shifts.compute_digest(tasks, tmp_path / name))
    assert digests[0] == digests[1] != digests[2]


def test_label_shift_keeps_a_tenth_of_half_the_classes():
    labels = np.arange(7 * 45) % 7
    domain = Domain(labels[:, None], labels)
    first, repeated, other = (real_shifts.apply_label_shift(domain, seed) for seed in (0, 0, 1))
    assert sorted(np.bincount(first.labels)) == [5, 5, 5, 45, 45, 45, 45]
    assert np.array_equal(first.features[:, 0], first.labels)
    assert np.array_equal(first.labels, repeated.labels)
    assert not np.array_equal(first.labels, other.labels)


@pytest.mark.parametrize(
    ("group", "source_shape", "target_count"),
    [("gas_first", (445, 128), 1244), ("reviews", (2000, 400), 1998)],
)
def test_published_files(group, source_shape, target_count):
    task = list_tasks("development", group)[0]
    if not (get_data_directory(None) / real_shifts.DATASETS[task.dataset].subdirectory).is_dir():
        pytest.skip(f"the data set {task.dataset} is not downloaded")
    source, target = load_task(task)
    assert source.features.shape == source_shape
    assert len(target.labels) == target_count
    shifted_source, shifted_target = load_task(task, label_shift_seed=0)
    assert len(shifted_source.labels) == len(source.labels)
    assert len(shifted_target.labels) < target_count
