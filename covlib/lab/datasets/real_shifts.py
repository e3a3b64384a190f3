"""95 domain adaptation tasks on sensor, image and text features, in eight groups.

A task is a source domain and a target domain of one data set. It belongs to the development split
or the test split according to its target, so the two splits share sources but no target.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import pairwise, permutations
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from ...exceptions import CovlibError
from ...paths import get_data_directory

Split = Literal["development", "test"]

MYO_WINDOW_LENGTH, MYO_WINDOW_STRIDE = 52, 26  # 260 ms at 200 Hz, overlapping by half.
MYO_CHANNEL_COUNT, MYO_GESTURE_COUNT, MYO_RECORDING_COUNT = 8, 7, 28
LABEL_SHIFT_KEPT_FRACTION = 0.1


class Domain(NamedTuple):
    """The samples of one domain. Loaders cache the arrays, so they are read-only."""

    features: np.ndarray  # [samples, features], float32
    labels: np.ndarray  # [samples], class indices from 0


class Task(NamedTuple):
    """A pair of domains, by name. `load_task` reads them."""

    group: str
    dataset: str
    source: str
    target: str
    split: Split

    @property
    def name(self) -> str:
        """The task's name, which is unique within its group."""
        return f"{self.source}→{self.target}"


def _read_gas_batch(directory: Path, batch: str) -> Domain:
    """Parse lines of the form `class;concentration 1:value 2:value ...`."""
    lines = (directory / f"{batch}.dat").read_text().replace(";", " ").replace(":", " ")
    fields = np.loadtxt(lines.splitlines(), ndmin=2)
    if fields.shape[1] != 2 + 2 * 128:
        raise ValueError("a line must hold a class, a concentration and 128 features")
    return Domain(fields[:, 3::2], fields[:, 0] - 1)


def compute_emg_features(signal: np.ndarray) -> np.ndarray:
    """Compute Hudgins's time-domain features of `signal`, of shape [time, channels].

    Returns:
        One row for each window. Its four blocks of columns are each channel's mean absolute value,
        waveform length, zero crossings and slope sign changes.
    """
    windows = sliding_window_view(signal, MYO_WINDOW_LENGTH, axis=0)[::MYO_WINDOW_STRIDE]
    slopes = np.diff(windows)
    return np.hstack(
        [
            np.abs(windows).mean(-1),
            np.abs(slopes).sum(-1),
            (windows[..., 1:] * windows[..., :-1] < 0).sum(-1),
            (slopes[..., 1:] * slopes[..., :-1] < 0).sum(-1),
        ]
    )


def _read_myo_session(directory: Path, session: str) -> Domain:
    """Read the recordings of `session`, which is named `<subject>/<session>`."""
    features, labels = [], []
    for index in range(MYO_RECORDING_COUNT):
        signal = np.fromfile(directory / session / f"classe_{index}.dat", "<i2")
        features.append(compute_emg_features(signal.reshape(-1, MYO_CHANNEL_COUNT).astype(float)))
        labels.append(np.full(len(features[-1]), index % MYO_GESTURE_COUNT))
    return Domain(np.concatenate(features), np.concatenate(labels))


def _read_har_subject(directory: Path, subject: str) -> Domain:
    """Parse only the lines of `subject`, which all lie in one of the two published parts."""
    for part in ("train", "test"):
        is_subject = np.loadtxt(directory / part / f"subject_{part}.txt", int) == int(subject)
        if is_subject.any():
            with (directory / part / f"X_{part}.txt").open() as file:
                lines = [line for line, kept in zip(file, is_subject, strict=True) if kept]
            labels = np.loadtxt(directory / part / f"y_{part}.txt", int)[is_subject]
            return Domain(np.loadtxt(lines, ndmin=2), labels - 1)
    raise ValueError(f"no sample belongs to subject {subject}")


def _read_matlab(path: Path, key: str, first_label: int) -> Domain:
    with path.open("rb") as file:
        variables = loadmat(file)
    return Domain(variables[key], variables["labels"].ravel() - first_label)


def _read_surf(directory: Path, domain: str) -> Domain:
    """Read the counts of visual words, and divide each row by its sum."""
    stem = "Caltech10" if domain == "caltech" else domain
    counts, labels = _read_matlab(directory / f"{stem}_SURF_L10.mat", "fts", first_label=1)
    return Domain(counts / counts.sum(1, keepdims=True), labels)


def _read_decaf(directory: Path, domain: str) -> Domain:
    return _read_matlab(directory / f"{domain}.mat", "feas", first_label=1)


def _read_reviews(directory: Path, domain: str) -> Domain:
    return _read_matlab(directory / f"{domain}_400.mat", "fts", first_label=0)


class Dataset(NamedTuple):
    """Where a data set is stored and published, and how to read one of its domains."""

    subdirectory: str
    read_domain: Callable[[Path, str], Domain]
    class_count: int
    files: str
    url: str


_UCI = "https://archive.ics.uci.edu/dataset"
_TRANSFER_LEARNING = "https://github.com/jindongwang/transferlearning/tree"
DATASETS = {
    "gas": Dataset(
        "gas-drift",
        _read_gas_batch,
        6,
        "batch1.dat to batch10.dat",
        f"{_UCI}/270/gas+sensor+array+drift+dataset+at+different+concentrations",
    ),
    "myo": Dataset(
        "myo/EvaluationDataset",
        _read_myo_session,
        MYO_GESTURE_COUNT,
        "the contents of EvaluationDataset",
        "https://github.com/UlysseCoteAllard/MyoArmbandDataset",
    ),
    "har": Dataset(
        "har",
        _read_har_subject,
        6,
        "the directories train and test",
        f"{_UCI}/240/human+activity+recognition+using+smartphones",
    ),
    "surf": Dataset(
        "office-caltech/surf",
        _read_surf,
        10,
        "the four files *_SURF_L10.mat",
        f"{_TRANSFER_LEARNING}/73cb050b7e8b969b9d0ebb04a9377aa033043eb2/code/BDA/data",
    ),
    "decaf": Dataset(
        "office-caltech/decaf",
        _read_decaf,
        10,
        "amazon.mat, caltech.mat, dslr.mat and webcam.mat",
        f"{_TRANSFER_LEARNING}/dd79a248af95060150254b0d0d339169e59ade35/code/traditional/data",
    ),
    "reviews": Dataset(
        "amazon-reviews",
        _read_reviews,
        2,
        "the four files *_400.mat",
        "https://github.com/scikit-adaptation/skada-bench/tree/"
        "af0537050789583bd4e2697f9a431811b5a46873/data/amazon_review",
    ),
}

GROUP_TITLES = {
    "gas_first": "Gas drift, batch 1 → k",
    "gas_previous": "Gas drift, k − 1 → k",
    "myo_sessions": "Myo EMG, across sessions",
    "myo_subjects": "Myo EMG, across subjects",
    "har": "HAR, across subjects",
    "surf": "Office-Caltech, SURF",
    "decaf": "Office-Caltech, DeCAF",
    "reviews": "Amazon reviews",
}


def _make_tasks(
    dataset: str, development_targets: list[str], group: str, pairs: Iterable[tuple[str, ...]]
) -> list[Task]:
    """Make a task of each (source, target) pair, in the split of its target."""
    return [
        Task(
            group,
            dataset,
            source,
            target,
            "development" if target in development_targets else "test",
        )
        for source, target in pairs
    ]


def _define_tasks() -> list[Task]:
    batches = [f"batch{number}" for number in range(1, 11)]
    gas = partial(_make_tasks, "gas", ["batch2", "batch4", "batch6", "batch8"])

    subjects = sorted(["Female0", "Female1", *(f"Male{number}" for number in range(16))])
    first_sessions = [f"{subject}/training0" for subject in subjects]
    last_sessions = [f"{subject}/Test1" for subject in subjects]
    myo = partial(_make_tasks, "myo", first_sessions[:9] + last_sessions[:9])
    # Both Myo groups have the same sources: every subject who has a next one.
    session_pairs = list(zip(first_sessions, last_sessions, strict=True))[:-1]

    volunteers = [str(number) for number in range(1, 31)]
    volunteer_pairs = zip(volunteers[::2], volunteers[1::2], strict=True)

    office_pairs = list(permutations(["amazon", "caltech", "dslr", "webcam"], 2))
    # With DeCAF's 4,096 features, each domain is the source once and the target once.
    decaf_pairs = [*permutations(["amazon", "webcam"]), *permutations(["caltech", "dslr"])]
    review_pairs = permutations(["books", "dvd", "elec", "kitchen"], 2)
    return [
        *gas("gas_first", [(batches[0], batch) for batch in batches[1:]]),
        *gas("gas_previous", pairwise(batches)),
        *myo("myo_sessions", session_pairs),
        *myo("myo_subjects", pairwise(first_sessions)),
        *_make_tasks("har", volunteers[:15], "har", volunteer_pairs),
        *_make_tasks("surf", ["amazon", "dslr"], "surf", office_pairs),
        *_make_tasks("decaf", ["amazon", "dslr"], "decaf", decaf_pairs),
        *_make_tasks("reviews", ["books", "elec"], "reviews", review_pairs),
    ]


TASKS = tuple(_define_tasks())


def list_tasks(split: Split | None = None, group: str | None = None) -> list[Task]:
    """List the tasks of a split and a group. `None` selects all of them. No file is read."""
    if split not in (None, "development", "test"):
        raise CovlibError(f"split must be 'development', 'test' or None; got {split!r}.")
    if group not in (None, *GROUP_TITLES):
        raise CovlibError(f"group must be one of {list(GROUP_TITLES)} or None; got {group!r}.")
    return [task for task in TASKS if split in (None, task.split) and group in (None, task.group)]


@cache  # All domains together take about 110 MB.
def _load_domain(dataset_name: str, domain: str, data_directory: Path) -> Domain:
    dataset = DATASETS[dataset_name]
    directory = data_directory / dataset.subdirectory
    try:
        features, labels = dataset.read_domain(directory, domain)
    except (OSError, ValueError, LookupError, MatReadError, zlib.error) as error:
        raise CovlibError(
            f"Cannot read the domain {domain} of the data set {dataset_name} ({error}). Download "
            f"{dataset.files} from {dataset.url} into {directory}."
        ) from error
    features, labels = np.ascontiguousarray(features, np.float32), labels.astype(np.int64)
    features.flags.writeable = labels.flags.writeable = False
    return Domain(features, labels)


def apply_label_shift(domain: Domain, seed: int | list[int]) -> Domain:
    """Keep a tenth of the samples, rounded up, in a random half of the classes, rounded down."""
    generator = np.random.default_rng(seed)
    classes = np.unique(domain.labels)
    is_kept = np.ones(len(domain.labels), bool)
    for label in generator.permutation(classes)[: len(classes) // 2]:
        indices = generator.permutation(np.flatnonzero(domain.labels == label))
        kept_count = int(np.ceil(LABEL_SHIFT_KEPT_FRACTION * len(indices)))
        is_kept[indices[kept_count:]] = False
    return Domain(domain.features[is_kept], domain.labels[is_kept])


def load_task(
    task: Task, data_directory: str | Path | None = None, label_shift_seed: int | None = None
) -> tuple[Domain, Domain]:
    """Load the source and the target of a task.

    Args:
        task: An element of `list_tasks()`.
        data_directory: The directory of all data sets. The default is that of `covlib.paths`.
        label_shift_seed: If given, `apply_label_shift` subsamples the target. The draw depends on
            this seed and on the task, so that tasks with one target lose different classes.

    Returns:
        The source and the target. A class may be absent from either: gas batches 3 to 5 lack one.

    Raises:
        CovlibError: If a file is missing or damaged. The message says where to download it.
    """
    directory = get_data_directory(data_directory)
    source = _load_domain(task.dataset, task.source, directory)
    target = _load_domain(task.dataset, task.target, directory)
    if label_shift_seed is not None:
        task_seed = zlib.crc32(f"{task.group} {task.name}".encode())
        target = apply_label_shift(target, [label_shift_seed, task_seed])
    return source, target


def compute_digest(tasks: Iterable[Task] = TASKS, data_directory: str | Path | None = None) -> str:
    """Hash the features and labels of every domain in `tasks`, to 16 hexadecimal digits."""
    directory = get_data_directory(data_directory)
    domains = {(task.dataset, name) for task in tasks for name in (task.source, task.target)}
    digest = hashlib.sha256()
    for dataset, name in sorted(domains):
        for array in _load_domain(dataset, name, directory):
            digest.update(array.data)
    return digest.hexdigest()[:16]
