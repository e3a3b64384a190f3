"""Snapshots of a user's loss: a serialized copy for the workers, and a hash for the records."""

import dis
import hashlib
import inspect
import io
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, new_class
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from ...exceptions import CovlibError
from ..config import Hyperparameters
from ..runner.provenance import PACKAGE_DIRECTORY, hash_source
from ..runner.workers import use_deterministic_mode
from ..training.alignment import MethodLoss, evaluate_loss

# Code in these directories is pickled by reference. All other code is the user's.
_LIBRARY_DIRECTORIES = [
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
    str(PACKAGE_DIRECTORY),
]
_CACHED_FUNCTION_TYPE: Any = type(cache(len))
# The attributes that Python or torch adds to a class when it is created or first pickled.
_GENERATED_CLASS_ATTRIBUTES = {
    "__dict__",
    "__weakref__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
    "_backward_cls",
    # From Python 3.14, deferred annotations close over the class namespace, with the entries above.
    "__annotate_func__",
    "__annotations_cache__",
    "__classdictcell__",
}
# The attributes of a code object that determine its behavior, and not its location.
_HASHED_CODE_ATTRIBUTES = (
    "co_code", "co_consts", "co_names", "co_varnames", "co_argcount", "co_flags",
    "co_exceptiontable",
)  # fmt: skip
_PROBE_SHAPES = (32, 48), (64, 128)  # (batch, width) in the toy study and in the other studies.
_VALUES_PER_PROBE = 3  # The loss, and its gradient norm for each input.


class Snapshot:
    """An immutable copy of a loss, with all the user's code and values that it refers to.

    Args:
        loss: A function or module from two feature batches to a scalar.
        options: The keyword arguments with which to evaluate `loss` for the hash.

    Attributes:
        digest: A hash of the copy, of the source of `covlib.losses`, and of the loss's values and
            gradient norms on fixed inputs.

    Raises:
        CovlibError: If `loss` refers to an object that cannot be pickled.
    """

    def __init__(self, loss: MethodLoss, options: Hyperparameters | None = None) -> None:
        try:
            with _restore_cloudpickle_registry():
                self._serialized = _ByValuePickler.serialize_with_imports(loss)
                content = _HashPickler.serialize_with_imports(loss)
        except (TypeError, pickle.PicklingError) as error:
            raise CovlibError(
                f"The loss refers to an object that cannot be pickled: {error}"
            ) from error
        self._options = options or {}
        self._probe_values = self._compute_probe_values()
        hasher = hashlib.sha256(content)
        hasher.update(hash_source("losses/**/*.py").encode())
        hasher.update("".join(f"{value:.5g}" for value in self._probe_values).encode())
        self.digest = hasher.hexdigest()[:16]

    @contextmanager
    def deserialize(self) -> Iterator[MethodLoss]:
        """Yield a new copy of the loss, so that no state passes from one run to the next.

        Raises:
            CovlibError: If the copy's values on the fixed inputs have changed since the snapshot.
        """
        probe_values = self._compute_probe_values()
        if not np.allclose(probe_values, self._probe_values, rtol=1e-3, atol=0, equal_nan=True):
            raise CovlibError(
                "The loss returns different values than when the comparison started. A file or a "
                "package that it reads has changed, or differs on this worker."
            )
        with self._unpickle() as loss:
            yield loss

    @contextmanager
    def _unpickle(self) -> Iterator[MethodLoss]:
        """Yield a copy of the loss, with the copies of the user's modules in `sys.modules`."""
        loss, copied_modules = pickle.loads(self._serialized)
        originals = {name: sys.modules[name] for name in copied_modules if name in sys.modules}
        sys.modules.update(copied_modules)
        try:
            yield loss
        finally:
            for name in copied_modules:
                del sys.modules[name]
            sys.modules.update(originals)

    def _compute_probe_values(self) -> list[float]:
        """Return the loss and its gradient norms on fixed inputs, padded with NaN for errors."""
        values = []
        for shape in _PROBE_SHAPES:
            inputs = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
            inputs[1] = 2 * inputs[1] ** 2  # Gives x and y different covariances.
            # A loss may support only one shape. Training reports its errors with more context.
            with use_deterministic_mode(), self._unpickle() as loss, suppress(Exception):
                x, y = inputs.requires_grad_()
                value = evaluate_loss(loss, x, y, self._options)
                values.append(value.item())
                (gradient,) = torch.autograd.grad(value, inputs)
                values += gradient.norm(dim=(1, 2)).tolist()
        missing_count = _VALUES_PER_PROBE * len(_PROBE_SHAPES) - len(values)
        return values + [np.nan] * missing_count


@contextmanager
def _restore_cloudpickle_registry() -> Iterator[None]:
    """On exit, unregister the modules that the body registered for pickling by value."""
    previous_names = cloudpickle.list_registry_pickle_by_value()
    try:
        yield
    finally:
        for name in cloudpickle.list_registry_pickle_by_value() - previous_names:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])


class _ByValuePickler(cloudpickle.Pickler):
    """Pickles the user's modules by value, since a worker may have imported an older version."""

    imported_modules: dict[str, ModuleType]
    # cloudpickle handles the subclasses of these types, which `_reduce_class` cannot rebuild.
    delegated_base_classes: tuple[type, ...] = Enum, tuple

    @classmethod
    def serialize_with_imports(cls, loss: MethodLoss) -> bytes:
        """Pickle `loss` and the user's modules that its functions import, transitively."""
        modules: dict[str, ModuleType] = {}
        while True:
            buffer = io.BytesIO()
            pickler = cls(buffer)
            pickler.imported_modules = dict(modules)
            pickler.dump((loss, modules))
            if pickler.imported_modules.keys() == modules.keys():
                return buffer.getvalue()
            modules = dict(sorted(pickler.imported_modules.items()))

    def reducer_override(self, obj: Any) -> Any:
        """Reduce the user's code by value, and collect the modules that its functions import."""
        if isinstance(obj, _CACHED_FUNCTION_TYPE) and _is_user_defined(obj.__wrapped__):
            return cache, (obj.__wrapped__,)
        if isinstance(obj, FunctionType | type | ModuleType) and _is_user_defined(obj):
            cloudpickle.register_pickle_by_value(inspect.getmodule(obj))
            if isinstance(obj, FunctionType):
                self.imported_modules |= _find_imported_modules(obj.__code__, obj.__globals__)
            if isinstance(obj, type) and not issubclass(obj, self.delegated_base_classes):
                return _reduce_class(obj)
        return super().reducer_override(obj)


class _HashPickler(_ByValuePickler):
    """Pickles for hashing only, without file names, line numbers and memory addresses."""

    delegated_base_classes = ()

    def reducer_override(self, obj: Any) -> Any:
        """Reduce code objects and tensors to lists of their content."""
        if isinstance(obj, CodeType):
            return list, ([getattr(obj, name) for name in _HASHED_CODE_ATTRIBUTES],)
        if isinstance(obj, Tensor) and not torch.nn.parameter.is_lazy(obj):
            return list, ([str(obj.dtype), obj.tolist()],)
        return super().reducer_override(obj)


def _reduce_class(cls: type) -> tuple[Any, ...]:
    """Return a pickle reduce value that rebuilds `cls` as a new class.

    cloudpickle would instead overwrite the attributes of the user's class when it loads the copy.
    """
    skipped_names = _GENERATED_CLASS_ATTRIBUTES | {"__slots__", *vars(cls).get("__slots__", ())}
    attributes = {name: value for name, value in vars(cls).items() if name not in skipped_names}
    arguments = cls.__name__, cls.__bases__, {"metaclass": type(cls)}
    return new_class, arguments, attributes, None, None, _set_class_attributes


def _set_class_attributes(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(cls, name, value)


def _find_imported_modules(code: CodeType, namespace: dict[str, Any]) -> dict[str, ModuleType]:
    """Execute the imports in `code` and its nested functions, and return the user's modules."""
    modules: dict[str, ModuleType] = {}
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    # An import statement compiles to two loads, of `level` and of `fromlist`, and IMPORT_NAME.
    windows = zip(instructions, instructions[1:], instructions[2:], strict=False)
    for level, fromlist, statement in windows:
        if statement.opname == "IMPORT_NAME":
            with suppress(ImportError):
                module = __import__(
                    statement.argval, namespace, None, fromlist.argval, level.argval
                )
                modules |= _find_user_modules(package=module.__name__.partition(".")[0])
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            modules |= _find_imported_modules(constant, namespace)
    return modules


def _find_user_modules(package: str) -> dict[str, ModuleType]:
    """Return the loaded modules of the top-level `package`, if it is the user's."""
    if package == "__main__":
        return {}
    members = [module for name, module in sys.modules.items() if name.partition(".")[0] == package]
    return {module.__name__: module for module in members if _is_user_defined(module)}


def _is_user_defined(obj: Any) -> bool:
    """Return whether `obj` is defined in `__main__`, or in a file outside the libraries."""
    module = inspect.getmodule(obj)
    if module is sys.modules["__main__"]:
        return True
    path = Path(getattr(module, "__file__", None) or "")
    return path.is_absolute() and not any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))
