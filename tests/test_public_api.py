"""The top-level package, whose public names are imported on first use."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import covlib
from covlib import exceptions

ROOT = Path(covlib.__file__).parents[1]

FIRST_USE_SCRIPT = """
import sys
import covlib

assert "torch" not in sys.modules
assert set(covlib.__all__) <= set(dir(covlib))
import torch

def compute_loss(x, y):
    return covlib.ridge_ot_loss(x, y)

assert "covlib.losses" not in sys.modules
x, y = torch.randn(2, 9, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
x.requires_grad_()
actual = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")(x, y)
expected = compute_loss(x, y)
torch.testing.assert_close(actual, expected)
torch.testing.assert_close(torch.autograd.grad(actual, x), torch.autograd.grad(expected, x))
assert covlib.plain is sys.modules["covlib.losses.plain"]
"""


def test_star_import_gives_every_public_name():
    namespace = {}
    exec("from covlib import *", namespace)
    assert namespace.keys() - {"__builtins__"} == set(covlib.__all__)
    assert namespace["CovlibError"] is exceptions.CovlibError


def test_type_checkers_see_the_names_that_are_imported_lazily():
    module = ast.parse(Path(covlib.__file__).read_text())
    (type_checking_block,) = (node for node in module.body if isinstance(node, ast.If))
    lazy_names = set()
    for statement in type_checking_block.body:
        for alias in statement.names:
            module = __import__(f"covlib.{statement.module}", fromlist=[alias.name])
            assert getattr(covlib, alias.name) is getattr(module, alias.name)
            lazy_names.add(alias.name)
    assert lazy_names == set(covlib.__all__) - {"CovlibError"}


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="module 'covlib' has no attribute 'ridge_loss'"):
        covlib.ridge_loss  # noqa: B018


@pytest.mark.slow
def test_first_use_of_a_loss_can_be_inside_a_compiled_function():
    result = subprocess.run(
        [sys.executable, "-c", FIRST_USE_SCRIPT],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
