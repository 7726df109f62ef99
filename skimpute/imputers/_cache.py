"""The cache behind ``memory=``, whose keys cover the components' source."""

import hashlib
import inspect
import marshal
import pickle
import re
import sys
import sysconfig
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import joblib
import numpy as np
import scipy.sparse as sp

from skimpute.utils import get_row_arrays

T = TypeVar("T")

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def call_cached(memory: Any, function: Callable[..., T], *arguments: Any) -> T:
    """Return ``function(*arguments)``, from ``memory`` if neither they nor their source changed."""
    if memory is None:
        return function(*arguments)
    try:
        key = joblib.hash([function.__qualname__, _hash_package(), _describe(arguments, set())])
        pickle.dumps([argument for argument in arguments if hasattr(argument, "get_params")])
    except (pickle.PicklingError, AttributeError, TypeError, OSError):
        # A lambda or a local class cannot be stored, and code from exec has no source.
        return function(*arguments)
    return memory.cache(_call, ignore=["call"])(key, partial(function, *arguments))


def _call(key: str, call: Callable[[], T]) -> T:
    return call()


@cache
def _hash_package() -> str:
    return joblib.hash([path.read_bytes() for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py"))])


def _describe(value: Any, visited: set[Any]) -> Any:
    """Return ``value`` with digests in place of its matrices, and source in place of its code."""
    describe = partial(_describe, visited=visited)
    if sp.issparse(value):
        return value.shape, describe(get_row_arrays(value))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        # joblib's MD5 takes several times as long.
        return value.shape, value.dtype.str, hashlib.sha1(np.ascontiguousarray(value).data).digest()
    if isinstance(value, list | tuple | dict):
        return list(map(describe, value.items() if isinstance(value, dict) else value))
    if isinstance(value, property | partial):
        return describe(value.fget if isinstance(value, property) else value.__reduce__()[2])
    if isinstance(value := inspect.unwrap(value), type | FunctionType | ModuleType):
        return _describe_source(value, visited)
    content = describe(value.get_params(deep=False)) if hasattr(value, "get_params") else value
    return describe(type(value)), content


def _describe_source(value: Any, visited: set[Any]) -> Any:
    """Return the version of a library's definition, or else its source and what that names."""
    name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    package = sys.modules.get(root := name.partition(".")[0])
    is_library = root in {"skimpute", *sys.stdlib_module_names} or (
        root != "__main__"
        and str(getattr(package, "__file__", "")).startswith(_LIBRARY_DIRECTORIES)
    )
    if is_library or value in visited:
        return name, value.__name__, str(getattr(package, "__version__", ""))
    visited.add(value)
    if isinstance(value, FunctionType):
        source = inspect.getsource(value)
        names = sorted(set(re.findall(r"\w+", source)) & set(value.__globals__))
        # A file can be edited after its import, so the running code counts too.
        code = value.__code__.replace(co_filename="", co_firstlineno=1)
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = value.__defaults__, value.__kwdefaults__
        members = [defaults, closure, [value.__globals__[name] for name in names]]
        return source, marshal.dumps(code, 2), _describe(members, visited)
    # The source of a notebook's class cannot be found, but that of its methods can.
    # scikit-learn and ABCMeta add members of their own to each subclass.
    attributes = {
        name: member
        for name, member in vars(value).items()
        if not re.match(r"_abc_|_sklearn_|set_\w+_request", name)
        and (callable(member) or not name.startswith("__"))
    }
    return name, value.__name__, _describe([getattr(value, "__bases__", ()), attributes], visited)
