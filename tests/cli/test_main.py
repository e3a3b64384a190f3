"""The entry point: its imports, its version, and its error messages."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from image_directories import make_shifted_features

import covlib
from covlib import CovlibError
from covlib.cli import study_commands
from covlib.cli.main import main

IMPORT_LISTING_SCRIPT = """
import sys
initial_modules = set(sys.modules)
from covlib.cli.main import main
try:
    for command_line in sys.argv[1:]:
        main(command_line.split())
finally:
    print(*sys.modules.keys() - initial_modules)
"""


def list_imported_packages(command_lines, directory):
    """Run the commands in a new process, and return the non-standard packages that they import."""
    output = subprocess.check_output(
        [sys.executable, "-c", IMPORT_LISTING_SCRIPT, *command_lines],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(Path(covlib.__file__).parents[1])},
        text=True,
    )
    module_names = output.splitlines()[-1].split()
    return {name.partition(".")[0] for name in module_names} - sys.stdlib_module_names


def test_help_imports_no_third_party_package(tmp_path):
    assert list_imported_packages(["--help"], tmp_path) == {"covlib"}


def test_fit_and_predict_on_arrays_import_no_image_or_deep_learning_package(tmp_path):
    np.savez(tmp_path / "source.npz", *make_shifted_features(0))
    np.savez(tmp_path / "target.npz", *make_shifted_features(1, shift=0.4))
    command_lines = (
        "fit --source source.npz --target target.npz --out model",
        "predict model target.npz --out predictions.csv --device cuda",
    )
    packages = list_imported_packages(command_lines, tmp_path)
    assert (tmp_path / "predictions.csv").is_file()
    assert "sklearn" in packages
    assert packages.isdisjoint({"torch", "timm", "PIL", "pandas", "matplotlib"})


def test_version_flag_prints_the_package_version(capsys):
    with pytest.raises(SystemExit, match="^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"covlib {covlib.__version__}\n"


def test_error_message_names_only_this_commands_options_as_flags(monkeypatch):
    def raise_error(**options):
        raise CovlibError("Check `runs_dir`, `profile` and `weights`, but not the profile.")

    monkeypatch.setitem(study_commands.COMMANDS, "status", raise_error)
    with pytest.raises(SystemExit) as raised:
        main(["status"])
    expected = "covlib: Check --runs-dir, --profile and `weights`, but not the profile."
    assert raised.value.code == expected


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("run office31 --source a --source b --target c", "run takes one --source; got 2"),
        ("run cifar10-mlp --source a --target b", "apply only to office31"),
        ("run cifar10-mlp --arms typo --arms mmd", "'typo'"),
        ("run cifar10-mlp --seeds x --seeds 0", "--seeds .*x 0"),
    ],
)
def test_invalid_run_option_is_reported(command_line, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main([*command_line.split(), f"--runs-dir={tmp_path}"])
    assert not list(tmp_path.iterdir())
