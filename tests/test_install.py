"""The package as a user installs it, run from outside the checkout.

To avoid downloading torch again, each test hides the packages that the installation would not add.
"""

import os
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest
from image_directories import TINY_BACKBONE, write_domain, write_random_weights
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import covlib

ROOT = Path(__file__).parents[1]
# A sitecustomize.py that makes the listed modules and their metadata impossible to find.
SITECUSTOMIZE_TEMPLATE = """
from importlib.machinery import PathFinder
hidden = {hidden_modules}
find_spec, find_distributions = PathFinder.find_spec, PathFinder.find_distributions
PathFinder.find_spec = lambda name, *rest: None if name in hidden else find_spec(name, *rest)
PathFinder.find_distributions = lambda context: (
    () if context.name in hidden else find_distributions(context)
)
"""
get_distributions_by_module = cache(metadata.packages_distributions)
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """An installation from a git URL, which lacks any file that git or the wheel would omit."""
    directory = tmp_path_factory.mktemp("install")
    repository, site_directory = directory / "repository", directory / "site"
    shutil.copytree(ROOT / "covlib", repository / "covlib")
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, repository)
    author = "-c", "user.name=test", "-c", "user.email=test@example.org"
    for command in ["init"], ["add", "."], ["commit", "-m", "All"]:
        subprocess.run(["git", *author, *command], cwd=repository, check=True)
    pip_install = sys.executable, "-m", "pip", "--quiet", "install"
    options = "--no-index", "--no-deps", "--no-build-isolation", "--target", site_directory
    subprocess.run([*pip_install, *options, f"git+{repository.as_uri()}"], check=True)
    return site_directory


def get_installed_distribution(site_directory):
    (distribution,) = metadata.distributions(path=[str(site_directory)])
    return distribution


def list_requirements(distribution, extras):
    """Return the direct requirements of `distribution` with these extras."""
    return [
        requirement
        for requirement in map(Requirement, distribution.requires or [])
        if not requirement.marker
        or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def collect_dependency_names(distribution, extras):
    """Return the names of covlib and of all its direct and indirect requirements."""
    names, pending = {"covlib"}, list_requirements(distribution, extras)
    for requirement in pending:
        name = canonicalize_name(requirement.name)
        if name not in names:
            names.add(name)
            for dependency in metadata.distributions(name=name):
                pending += list_requirements(dependency, requirement.extras)
    return names


def run_isolated(site_directory, extras, *command):
    """Run `command` with the installed covlib, and with only the dependencies of `extras`."""
    dependency_names = collect_dependency_names(get_installed_distribution(site_directory), extras)
    hidden_modules = [
        module
        for module, distributions in get_distributions_by_module().items()
        if dependency_names.isdisjoint(map(canonicalize_name, distributions))
        and module not in sys.stdlib_module_names
    ]
    sitecustomize = SITECUSTOMIZE_TEMPLATE.format(hidden_modules=hidden_modules)
    (site_directory / "sitecustomize.py").write_text(sitecustomize)
    environment = {
        "PYTHONPATH": str(site_directory),
        "PYTHONDONTWRITEBYTECODE": "1",  # A cached sitecustomize could be outdated.
        "XDG_CACHE_HOME": str(site_directory.parent / "cache"),
    }
    return subprocess.run(
        command,
        cwd=site_directory.parent,
        env=os.environ | environment,
        text=True,
        capture_output=True,
    )


def test_every_module_and_data_file_is_installed(site_directory):
    def list_modules(root):
        return {path.relative_to(root) for path in root.glob("covlib/**/*.py")}

    assert list_modules(site_directory) == list_modules(ROOT)
    assert (site_directory / "covlib" / "lab" / "gate_verdicts.json").is_file()
    assert (site_directory / "covlib" / "py.typed").is_file()


def test_console_command_and_metadata_have_the_package_version(site_directory):
    result = run_isolated(site_directory, [], site_directory / "bin" / "covlib", "--version")
    assert result.stdout == f"covlib {covlib.__version__}\n", result.stderr
    assert get_installed_distribution(site_directory).version == covlib.__version__


def test_losses_need_only_torch(site_directory):
    requirements = list_requirements(get_installed_distribution(site_directory), [])
    assert [requirement.name for requirement in requirements] == ["torch"]
    readme_example = (ROOT / "README.md").read_text().split("```python")[1].partition("```")[0]
    script = f"{readme_example}print(covlib.__file__)"
    result = run_isolated(site_directory, [], sys.executable, "-c", script)
    assert result.stdout.startswith(str(site_directory)), result.stderr


def test_command_without_the_lab_extra_says_how_to_install_it(site_directory):
    command = sys.executable, "-m", "covlib", "predict", "model", "features.npy"
    assert "pip install '.[lab]'" in run_isolated(site_directory, [], *command).stderr


def test_lab_extra_is_enough_to_run_a_study(site_directory, tmp_path):
    write_random_weights(tmp_path / "weights.safetensors")
    arguments = (
        *("run", "office31", "--profile=smoke", "--arms=coral", "--seeds=0", "--jobs=1"),
        f"--source={write_domain(tmp_path / 'source', seed=0)}",
        f"--target={write_domain(tmp_path / 'target', seed=1)}",
        f"--backbone={TINY_BACKBONE}",
        f"--weights={tmp_path / 'weights.safetensors'}",
    )
    result = run_isolated(site_directory, ["lab"], site_directory / "bin" / "covlib", *arguments)
    assert " 0 missing" in result.stdout, result.stderr
    assert list(site_directory.parent.glob("reports/runs/smoke/own/images-*.jsonl"))
