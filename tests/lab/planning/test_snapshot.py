"""A snapshot copies a user's loss, and its digest changes exactly when the loss does."""

import importlib
import subprocess
import sys

import pytest
import torch

from covlib.exceptions import CovlibError
from covlib.lab.planning.snapshot import Snapshot

CELL = """
import functools, torch, covlib
POWER, SHIFT = 2, torch.tensor([1.0])
@functools.cache
def one(): return 1.25
def helper(x): return one() * x.var(0) + SHIFT
class Gap(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale
    def forward(self, x, y): return self.scale * (helper(x) - helper(y)).abs().pow(POWER).sum()
gap = Gap(3)
def loss(x, y, extra=0.5): return gap(x, y) + extra * covlib.coral_loss(x, y)
"""


def execute_cell(source):
    """Execute `source` as a notebook cell, and return its `loss`."""
    namespace = {"__name__": "__main__"}
    exec(compile(source, "cell", "exec"), namespace)
    return namespace["loss"]


def hash_cell(source):
    return Snapshot(execute_cell(source)).digest


def evaluate_copy(snapshot, x, y):
    with snapshot.deserialize() as loss:
        return loss(x, y)


@pytest.mark.parametrize(
    "edit",
    [
        ("+ extra", "- extra"),
        ("0.5", "0.6"),
        ("1.25", "1.75"),
        ("= 2,", "= 1,"),
        ("[1.0]", "[2.0]"),
        ("var(0)", "std(0)"),
        ("Gap(3)", "Gap(4)"),
        (".sum()", ".mean()"),
        ("coral_loss", "bures_loss"),
    ],
)
def test_edit_changes_digest(edit):
    assert hash_cell(CELL.replace(*edit)) != hash_cell(CELL)


@pytest.mark.slow
def test_digest_is_independent_of_process_and_line_numbers():
    suffix = "from covlib.lab.planning.snapshot import Snapshot; print(Snapshot(loss).digest)"
    first, second = (
        subprocess.check_output([sys.executable, "-c", prefix + CELL + suffix])
        for prefix in ("", "# This comment moves every line.\n\n")
    )
    assert first == second


def test_snapshot_keeps_module_version_after_reload(tmp_path, monkeypatch):
    def take_snapshots():
        return [Snapshot(lambda x, y: module.loss(x, y)), Snapshot(module.loss)]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module_path = tmp_path / "my_losses.py"
    module_path.write_text("K = 1\ndef loss(x, y): return K * x")
    module = importlib.import_module("my_losses")
    snapshots = take_snapshots()
    module_path.write_text("K = 20\ndef loss(x, y): return K * x")
    importlib.reload(module)
    snapshots += take_snapshots()
    assert len({snapshot.digest for snapshot in snapshots}) == 4
    assert [evaluate_copy(snapshot, 1, 0) for snapshot in snapshots] == [1, 1, 20, 20]


def test_loading_copy_does_not_modify_original_class():
    loss = execute_cell(CELL)
    x, y = torch.arange(24.0).view(2, 4, 3) ** 2
    before = Snapshot(loss)
    evaluate_copy(before, x, y)
    loss.__globals__["POWER"] = 1
    after = Snapshot(loss)
    assert after.digest != before.digest
    assert loss(x, y) == evaluate_copy(after, x, y)
    assert loss(x, y) != evaluate_copy(before, x, y)


def test_copies_share_no_state():
    calls = []
    snapshot = Snapshot(lambda x, y: calls.append(1) or len(calls))
    assert [evaluate_copy(snapshot, 0, 0) for _ in range(2)] == [1, 1]
    assert not calls


@pytest.fixture
def write_helper_module(tmp_path, monkeypatch):
    """Return a function that writes the module `mine.helper`, and unloads its previous version."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "__init__.py").write_text(
        "def call_helper(x):\n    from .helper import f\n    return f(x)"
    )

    def unload_package():
        for name in "mine", "mine.helper":
            sys.modules.pop(name, None)

    def write_module(source):
        (tmp_path / "mine" / "helper.py").write_text(source)
        unload_package()
        importlib.invalidate_caches()

    yield write_module
    unload_package()


@pytest.mark.parametrize(
    "statement",
    [
        "from mine.helper import f",
        "from mine import helper; f = helper.f",
        "import mine.helper; f = mine.helper.f",
        "from mine import call_helper as f",
    ],
)
def test_module_imported_inside_loss_is_hashed_and_copied(statement, write_helper_module):
    """The edit only affects x=None, so the values on the fixed inputs do not change."""
    loss = execute_cell(f"def loss(x, y):\n    {statement}\n    return f(x)")
    snapshots = []
    for value in 1, 1, 2:
        write_helper_module(f"def f(x): return {value} if x is None else x.sum()")
        snapshots.append(Snapshot(loss))
    assert snapshots[0].digest == snapshots[1].digest
    assert snapshots[0].digest != snapshots[2].digest
    assert [evaluate_copy(snapshot, None, None) for snapshot in snapshots] == [1, 1, 2]
    assert loss(None, None) == 2


def test_change_in_file_that_loss_reads_is_detected(tmp_path):
    def loss(x, y):
        return float((tmp_path / "scale").read_text()) * (x - y).square().sum()

    (tmp_path / "scale").write_text("1")
    before = Snapshot(loss)
    (tmp_path / "scale").write_text("1.01")
    assert Snapshot(loss).digest != before.digest
    with pytest.raises(CovlibError, match="returns different values"):
        evaluate_copy(before, torch.ones(1), torch.ones(1))


SPECIAL_CLASSES_CELL = """
import dataclasses, enum, typing, torch
class Mode(enum.Enum): SUM = 1
class Pair(typing.NamedTuple): x: float
class Slotted: __slots__ = ("power",)
@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 2.0
    @property
    def twice(self): return 2 * self.scale
class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.clone()
    @staticmethod
    def backward(ctx, gradient): return -gradient
settings, mode, pair, slotted = Settings(), Mode.SUM, Pair(3.0), Slotted()
slotted.power = 1
def loss(x, y): return settings.twice * mode.value * pair.x * Flip.apply(x).sum() ** slotted.power
"""


def test_special_classes_are_copied():
    snapshot = Snapshot(execute_cell(SPECIAL_CLASSES_CELL))
    x = torch.ones(2, requires_grad=True)
    (gradient,) = torch.autograd.grad(evaluate_copy(snapshot, x, x), x)
    assert gradient.tolist() == [-12, -12]
    assert snapshot.digest == hash_cell("\n" + SPECIAL_CLASSES_CELL)


@pytest.mark.parametrize("base", ["object", "torch.nn.Module"])
def test_annotated_class_is_copied_and_its_digest_ignores_line_numbers(base):
    cell = f"""
import torch
class Scaled({base}):
    scale: float = 3.0
    def __call__(self, x: torch.Tensor, y: torch.Tensor): return self.scale * (x - y).sum()
loss = Scaled()
"""
    snapshot = Snapshot(execute_cell(cell))
    assert evaluate_copy(snapshot, torch.ones(2), torch.zeros(2)) == 6
    assert snapshot.digest == hash_cell("\n\n" + cell)
