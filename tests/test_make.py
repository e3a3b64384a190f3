"""The Makefile's targets and environment setup, with a fake conda."""

import os
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

pytestmark = pytest.mark.skipif(platform.machine() == "aarch64", reason="conda is not used there")

# Like micromamba, it prints no error under --quiet. Its Python prints each argument on a line.
FAKE_CONDA = r"""#!/bin/sh
while [ $# -gt 0 ]; do
  case $1 in --prefix) mkdir -p "$2/bin"; python=$2/bin/python ;; --quiet) exec >/dev/null 2>&1 ;; esac
  shift
done
if [ -s environment.yml ]; then echo "nothing provides $(cat environment.yml)" >&2; exit 1; fi
printf '#!/bin/sh\nprintf "%%s\\n" "$@"\n' > "$python"
chmod +x "$python"
"""


@pytest.fixture
def checkout(tmp_path):
    """Return a directory that has the Makefile, and shell metacharacters in its name."""
    root = tmp_path / 'it\'s "my" `$x` (1) 100% #été'
    root.mkdir()
    shutil.copy(ROOT / "Makefile", root)
    for name in "environment.yml", "pyproject.toml":
        (root / name).touch()
    (tmp_path / "micromamba").write_text(FAKE_CONDA)
    (tmp_path / "micromamba").chmod(0o755)
    return root


def run_make(checkout, *arguments):
    """Run make in `checkout`, with the fake conda first on PATH."""
    environment = {"PATH": f"{checkout.parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "--silent", "-C", checkout, *arguments]
    return subprocess.run(command, env=environment, text=True, capture_output=True)


def test_report_uses_conda_and_forwards_parameters(checkout):
    result = run_make(checkout, "report", "PARAMS=-p source 'my 2023'")
    assert "Setting up .venv with micromamba" in result.stdout, result.stderr
    assert result.stdout.splitlines()[-4:] == [
        "covlib.lab.reporting.build",
        "-p",
        "source",
        "my 2023",
    ]


def test_unsolvable_environment_is_reported_and_removed(checkout):
    (checkout / "environment.yml").write_text("python=2")
    result = run_make(checkout, "env")
    assert result.returncode != 0
    assert "nothing provides python=2" in result.stderr
    assert not (checkout / ".venv").exists()


def test_unknown_variable_is_rejected(checkout):
    assert "Unknown setting PROFIL." in run_make(checkout, "report", "PROFIL=quick").stderr


def write_fake_python(path, version):
    """Write an executable that runs `-c CODE` with `sys.version_info` set to `version`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        '#!/bin/sh\nif [ "$1" != -c ]; then echo "$@"; exit; fi\n'
        f'exec "{sys.executable}" -S -c "import sys; sys.version_info = {version}; $2"\n'
    )
    path.chmod(0o755)
    return path


def test_each_target_installs_only_its_missing_extras(checkout):
    def get_installed_extras(target):
        lines = run_make(checkout, target).stdout.splitlines()
        return [line for line in lines if line.startswith(".[")]

    assert get_installed_extras("report") == [".[report]"]
    assert get_installed_extras("notebooks") == []
    assert get_installed_extras("check") == [".[test]"]
    assert get_installed_extras("benchmark") == []
    assert get_installed_extras("recipes") == [".[recipes]"]


def test_only_the_benchmark_target_enables_timing(checkout):
    arguments = run_make(checkout, "benchmark", "ONLY=mmd or vmap").stdout.splitlines()
    start = arguments.index("tests/benchmarks")
    assert arguments[start + 1 : start + 4] == ["-k", "mmd or vmap", "--benchmark-enable"]
    assert "-n" not in arguments  # pytest-benchmark does not time under pytest-xdist.

    test_output = run_make(checkout, "test").stdout
    assert "--nbval" in test_output
    assert "--benchmark-enable" not in test_output


@pytest.mark.parametrize("version", [(3, 12), (3, 13), None])
def test_outdated_or_broken_environment_is_reported_and_kept(checkout, version):
    (checkout / ".venv").mkdir()
    if version:
        write_fake_python(checkout / ".venv" / "bin" / "python", version)
    result = run_make(checkout, "report")
    assert result.returncode != 0
    assert ".venv is not an environment of Python 3.14" in result.stderr
    assert (checkout / ".venv").is_dir()
    assert "pip" not in result.stdout


@pytest.mark.parametrize("version", [(3, 14), (3, 15)])
def test_existing_environment_of_a_supported_python_is_used(checkout, version):
    write_fake_python(checkout / ".venv" / "bin" / "python", version)
    result = run_make(checkout, "report")
    assert result.stdout.endswith("-m covlib.lab.reporting.build\n")
    assert "Setting up" not in result.stdout


def test_python_variable_overrides_conda_and_rejects_an_old_version(checkout):
    python = write_fake_python(checkout.parent / "python3.13", (3, 13))
    result = run_make(checkout, "env", f"PYTHON={python}")
    assert result.returncode != 0
    assert "python3.13 is not Python 3.14 or later" in result.stderr
    assert not (checkout / ".venv").exists()


def test_python_version_is_consistent_across_files():
    version = (ROOT / ".python-version").read_text().strip()
    conda_packages = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    assert PROJECT["requires-python"] == f">={version}"
    assert f"python={version}" in conda_packages
    assert f"version_info < ({version.replace('.', ', ')})" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize(("version", "expected"), [("3.14", {"test"}), ("3.15", set())])
def test_make_installs_pot_only_for_tests_and_only_where_it_has_wheels(version, expected):
    extras = PROJECT["optional-dependencies"]
    actual = {
        extra
        for extra in extras.keys() - {"peers"}
        for requirement in map(Requirement, extras[extra])
        if requirement.name.lower() in ("pot", "skada")
        and (not requirement.marker or requirement.marker.evaluate({"python_version": version}))
    }
    assert actual == expected
