"""The cache behind ``memory=``, whose keys cover the components' code."""

import hashlib
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import joblib
import numpy as np
import scipy.sparse as sp

T = TypeVar("T")

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def call_cached(memory: Any, function: Callable[..., T], *arguments: Any) -> T:
    """Return ``function(*arguments)``, from ``memory`` if neither they nor their code changed."""
    if memory is None:
        return function(*arguments)
    try:
        key = joblib.hash(
            [function.__qualname__, _hash_package(), list(_iter_identity(arguments, {}))]
        )
        pickle.dumps([argument for argument in arguments if hasattr(argument, "get_params")])
    except (pickle.PicklingError, AttributeError, TypeError):
        # A component with a lambda or a local class cannot be stored.
        return function(*arguments)
    return memory.cache(_call, ignore=["call"])(key, partial(function, *arguments))


def _call(key: str, call: Callable[[], T]) -> T:
    return call()


@cache
def _hash_package() -> str:
    return joblib.hash([path.read_bytes() for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py"))])


def _get_library_version(module_name: str) -> str | None:
    """Return the version of an installed library, or ``None`` for the user's own module."""
    package = sys.modules.get(name := module_name.partition(".")[0])
    path = getattr(package, "__file__", None) or ""
    is_installed = (
        name == "skimpute"
        or name in sys.stdlib_module_names
        or path.startswith(_LIBRARY_DIRECTORIES)
    )
    return str(getattr(package, "__version__", "")) if is_installed and name != "__main__" else None


def _iter_identity(value: Any, visited: dict[int, Any]) -> Iterator[Any]:
    """Yield what determines the behaviour of ``value``: its data, and the code that it reaches."""
    members: Any = ()
    if sp.issparse(value):
        members = (
            value.shape,
            *(getattr(value.tocsr(), name) for name in ("data", "indices", "indptr")),
        )
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        # joblib's MD5 takes several times as long.
        yield value.shape, value.dtype.str, hashlib.sha1(np.ascontiguousarray(value).data).digest()
    elif isinstance(value, list | tuple | dict):
        yield type(value).__name__, len(value)
        members = value.items() if isinstance(value, dict) else value
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        members = value.co_consts
    elif isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
        members = value.__code__, value.__wrapped__
    elif isinstance(value, type | FunctionType | ModuleType):
        module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
        version = _get_library_version(module_name)
        yield module_name, value.__name__, version
        if version is None and id(value) not in visited:
            visited[id(value)] = value
            members = _list_definitions(value)
    elif isinstance(value, staticmethod | classmethod | MethodType):
        members = [value.__func__]
    elif isinstance(value, property):
        members = [value.fget]
    elif isinstance(value, partial):
        members = value.func, value.args, value.keywords
    elif hasattr(value, "get_params"):
        members = type(value), value.get_params(deep=False)
    elif hasattr(value, "__wrapped__"):
        members = [value.__wrapped__]
    else:
        yield value
        members = [type(value)]
    for member in members:
        yield from _iter_identity(member, visited)


def _list_definitions(value: type | FunctionType | ModuleType) -> list[Any]:
    """Return the members of a user's class or module, or a function's code and what it names."""
    if not isinstance(value, FunctionType):
        # scikit-learn and ABCMeta add members of their own to each subclass.
        members = [
            (name, member)
            for name, member in vars(value).items()
            if not name.startswith(("_abc_", "_sklearn_", "set_"))
            and (callable(member) or not name.startswith("__"))
        ]
        return [*getattr(value, "__bases__", ()), *members]
    names = [name for code in _iter_code(value.__code__) for name in code.co_names]
    referenced = {name: value.__globals__[name] for name in names if name in value.__globals__}
    return [
        value.__code__,
        value.__defaults__,
        value.__kwdefaults__,
        referenced,
        [cell.cell_contents for cell in value.__closure__ or ()],
    ]


def _iter_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code(constant)
