"""Conversion between fitted objects and plain state, which names no class or module.

Plain state consists of dicts, lists, tuples, scalars and arrays. A registered object becomes a
dict with its identifier, schema version, parameters and fields. A third-party object stays as it
is, except that the registered objects inside an estimator are converted.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

T = TypeVar("T", bound=type)
State = dict[str, Any]
#: The key of a state's identifier.
TYPE_KEY = "__type__"


class NewerStateError(ValueError):
    """A state has an identifier or a version that this release does not know."""


class Schema(NamedTuple):
    """The arguments of `register_state`."""

    cls: Any
    identifier: str
    fields: Mapping[str, str]
    describe_training_data: Callable[[Any], str]
    non_finite: Mapping[str, float]
    migrations: Sequence[Callable[[State], State]]

    @property
    def version(self) -> int:
        """The current schema version."""
        return len(self.migrations) + 1


SCHEMAS: dict[str | type, Schema] = {}


def register_state(
    identifier: str,
    fields: Mapping[str, str] | None = None,
    *,
    describe_training_data: Callable[[Any], str] = lambda _: "",
    non_finite: Mapping[str, float] | None = None,
    migrations: Sequence[Callable[[State], State]] = (),
) -> Callable[[T], T]:
    """Return a class decorator that makes the class storable.

    Parameters
    ----------
    identifier : str
        Names the class in files, and never changes.
    fields : dict of str to str
        The attributes to store, under their names without outer underscores, and their shapes.
        ``"rows genes"`` has two axes, whose sizes must be equal wherever the object uses these
        names; ``_`` is any size. ``"=rows"`` is an integer of that size, ``"rows < genes"`` holds
        indices, and ``""`` is unchecked. The fields of a dataclass or named tuple are always
        stored.
    describe_training_data : callable
        Returns what an instance holds of single cells or of their counts, if anything.
    non_finite : dict of str to float
        The fields that may hold infinity or NaN, and which of the two.
    migrations : sequence of callable
        The first maps a state of version 1 to one of version 2, and so on.
    """

    def register(cls: T) -> T:
        names = list(getattr(cls, "_fields", ()))
        if dataclasses.is_dataclass(cls):
            names = [field.name for field in dataclasses.fields(cls)]
        shapes = dict.fromkeys(names, "") | dict(fields or {})
        SCHEMAS[cls] = SCHEMAS[identifier] = Schema(
            cls, identifier, shapes, describe_training_data, non_finite or {}, migrations
        )
        return cls

    return register


def map_children(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of a container or an estimator, with ``function`` applied to its members."""
    if type(value) in (list, tuple):
        return type(value)(map(function, value))
    if type(value) is dict:
        return {key: function(member) for key, member in value.items()}
    if isinstance(value, BaseEstimator):
        value = copy.copy(value)
        vars(value).update(map_children(vars(value), function))
    return value


def to_state(value: Any, training_data: set[str] | None = None) -> Any:
    """Return the plain state of ``value``; ``training_data`` collects what it holds of cells."""
    training_data = set() if training_data is None else training_data
    if (schema := SCHEMAS.get(type(value))) is None:
        if isinstance(value, BaseEstimator):
            training_data.add(f"whatever {type(value).__name__} keeps of its training cells")
        return map_children(value, lambda member: to_state(member, training_data))
    fields = {
        name.strip("_"): getattr(value, name) for name in schema.fields if hasattr(value, name)
    }
    if description := schema.describe_training_data(value):
        training_data.add(description)
    params = value.get_params(deep=False) if isinstance(value, BaseEstimator) else {}
    params = {name: _simplify_parameter(name, parameter) for name, parameter in params.items()}
    return {
        TYPE_KEY: schema.identifier,
        "version": schema.version,
        "params": to_state(params, training_data),
        "fields": to_state(fields, training_data),
    }


def _simplify_parameter(name: str, value: Any) -> Any:
    if name == "memory":
        # A cache directory belongs to one machine.
        return None
    if isinstance(
        value, pd.Index | pd.Series | pd.api.extensions.ExtensionArray | np.ndarray | range | set
    ):
        return list(value)
    return str(value) if name == "device" else value


def from_state(state: Any) -> Any:
    """Invert `to_state`, after migrating each state and checking its fields."""
    if type(state) is not dict or not (TYPE_KEY in state or {"version", "fields"} <= set(state)):
        return map_children(state, from_state)
    schema = SCHEMAS.get(state[TYPE_KEY])
    if schema is None or not 1 <= state["version"] <= schema.version:
        raise NewerStateError(
            f"The model has a component {state[TYPE_KEY]!r} of version {state['version']}, which "
            "this release cannot read. Upgrade skimpute."
        )
    for migrate in schema.migrations[state["version"] - 1 :]:
        state = migrate(state)
    names = {name.strip("_"): name for name in schema.fields}
    fields = {names[key]: from_state(value) for key, value in state["fields"].items()}
    _check_complete(schema, fields, state["params"])
    _check_shapes(schema, fields)
    for name, value in fields.items():
        if not _is_finite(value, schema.non_finite.get(name, 0.0)):
            raise OSError(f"{schema.identifier}.{name.strip('_')} has values that are not finite")
    if issubclass(schema.cls, tuple) or dataclasses.is_dataclass(schema.cls):
        return schema.cls(**fields)
    is_estimator = issubclass(schema.cls, BaseEstimator)
    value = (
        schema.cls(**from_state(state["params"])) if is_estimator else object.__new__(schema.cls)
    )
    vars(value).update(fields)
    if "n_features_in_" in fields and hasattr(value, "transform"):
        # This raises if a fitted attribute is missing.
        value.transform(np.ones((1, value.n_features_in_), np.float32))
    return value


def _check_complete(schema: Schema, fields: Mapping[str, Any], params: Mapping[str, Any]) -> None:
    """Raise if a default would replace a missing value. An estimator may lack fitted attributes."""
    required, present = set(schema.fields), {*fields, *params}
    if issubclass(schema.cls, BaseEstimator):
        required = {name for name in required if hasattr(schema.cls, name)}
        required |= set(inspect.signature(schema.cls).parameters)
    if missing := required - present:
        raise OSError(f"{schema.identifier} lacks {', '.join(sorted(missing))}")


def _is_finite(value: Any, exception: float) -> bool:
    if type(value) in (list, tuple):
        return all(_is_finite(member, exception) for member in value)
    if not isinstance(value, float | np.ndarray) or np.asarray(value).dtype.kind != "f":
        return True
    others = np.asarray(value)[~np.isfinite(value)]
    return np.array_equal(others, np.full(len(others), exception), equal_nan=True)


def freeze_arrays(value: Any) -> None:
    """Make the arrays within containers and registered objects read-only."""
    members: Iterable[Any] = ()
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    elif isinstance(value, list | tuple | dict):
        members = value.values() if isinstance(value, dict) else value
    elif type(value) in SCHEMAS:
        members = vars(value).values()
    for member in members:
        freeze_arrays(member)


def rename_fields(**names: str) -> Callable[[State], State]:
    """Return the migration that renames fields, from each keyword to its value."""
    return lambda state: (
        state
        | {"fields": {names.get(name, name): value for name, value in state["fields"].items()}}
    )


def add_fields(section: str = "fields", **values: Any) -> Callable[[State], State]:
    """Return the migration that adds ``values`` to the ``"fields"`` or the ``"params"``."""
    return lambda state: state | {section: state[section] | values}


def build_state(identifier: str, **fields: Any) -> State:
    """Return the state of version 1 of an object without parameters, for a migration."""
    return {TYPE_KEY: identifier, "version": 1, "params": {}, "fields": fields}


def _check_shapes(schema: Schema, fields: Mapping[str, Any]) -> None:
    sizes: dict[str, int] = {}
    specs = {
        name: spec for name, spec in schema.fields.items() if spec and fields.get(name) is not None
    }
    # The second pass checks the indices, when the sizes that bound them are known.
    for name, has_sizes in [(name, has_sizes) for has_sizes in (False, True) for name in specs]:
        axes, _, bound = specs[name].partition(" < ")
        for value in fields[name] if isinstance(fields[name], list | tuple) else [fields[name]]:
            shape = (value,) if axes.startswith("=") else np.shape(value)
            names = axes.lstrip("=").split()
            is_valid = len(names) == len(shape) and all(
                axis == "_" or sizes.setdefault(axis, size) == size
                for axis, size in zip(names, shape, strict=True)
            )
            if is_valid and has_sizes and bound and value.size:
                is_valid = (
                    value.dtype.kind in "iu" and 0 <= value.min() <= value.max() < sizes[bound]
                )
            if not is_valid:
                raise OSError(
                    f"{schema.identifier}.{name.strip('_')} has the shape "
                    f"{shape}; expected ({specs[name]}) with {sizes}"
                )
