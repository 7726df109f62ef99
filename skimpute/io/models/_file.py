"""Model files: a zip archive of a JSON manifest, ``arrays.npz`` and any third-party components."""

import io
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from sklearn.utils.validation import check_is_fitted

import skimpute

# This import registers the schemas of all estimators and models.
import skimpute.adapters
from skimpute.core import BaseCountTransformer
from skimpute.io._atomic import write_atomically
from skimpute.io._errors import translate_read_errors
from skimpute.io._output import check_output
from skimpute.io.models._format_1 import read_format_1
from skimpute.io.models._third_party import dump_third_party, load_third_party
from skimpute.utils import (
    Array,
    Estimator,
    NewerStateError,
    State,
    check_fits_memory,
    from_state,
    map_children,
    to_csr,
    to_fractions,
    to_state,
)

MODEL_FORMAT_VERSION = 2
#: The permissions of a file with training data.
PRIVATE_MODE = 0o600
_FORMAT_NAME = "skimpute model"
_MANIFEST, _ARRAYS, _THIRD_PARTY = "metadata.json", "arrays.npz", "third_party.skops"
_FORMAT_1_PAYLOAD = "estimator.skops"
#: The key that marks a JSON object which stands for another kind of value.
_KIND = "__kind__"


def save_model(
    estimator: Estimator, path: str | os.PathLike[str], *, include_training_data: bool = False
) -> None:
    """Write a fitted estimator to one file, atomically.

    By default the file holds no record of a single cell, no table of counts, and no batch labels
    or batch factors. As with any fitted model, a statistical test for membership remains possible.

    Parameters
    ----------
    estimator : fitted TsImputer, CPARIImputer or StackingDenoiser
    path : path
        By convention it ends in ``.skimpute``. An existing model file is replaced; any other
        existing file is an error.
    include_training_data : bool, default=False
        Store everything, in a file that only its owner can read. The imputers need this, since they
        impute from their training cells.

    Examples
    --------
    >>> import tempfile, skimpute
    >>> X = skimpute.datasets.make_counts(200, 300, 3, setting="umi", random_state=0).counts
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save_model(skimpute.StackingDenoiser().fit(X), f"{directory}/reference.skimpute")
    ...     load_model(f"{directory}/reference.skimpute").n_features_in_
    300
    """
    path = Path(path).expanduser()
    check_output(
        path,
        (),
        force=path.is_file()
        and (path.suffix == ".skimpute" or _is_model_file(path) or not path.stat().st_size),
    )
    with write_atomically(path, PRIVATE_MODE if include_training_data else None) as temporary_path:
        write_model(estimator, temporary_path, include_training_data)


def _is_model_file(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return _MANIFEST in archive.namelist() and not {_ARRAYS, _FORMAT_1_PAYLOAD}.isdisjoint(
            archive.namelist()
        )
    return False


def reject_training_data(training_data: set[str]) -> None:
    """Raise the error for a file that would hold data of single cells without being asked to."""
    raise ValueError(
        f"The model file would reveal {'; '.join(sorted(training_data))}. To store that, give "
        "--include-training-data (in Python, include_training_data=True)."
    )


def write_model(estimator: Estimator, path: Path, include_training_data: bool) -> None:
    """Write the model file ``path`` directly."""
    if not isinstance(estimator, BaseCountTransformer):
        raise TypeError(
            "estimator must be a fitted TsImputer, CPARIImputer or StackingDenoiser, not "
            f"{type(estimator).__name__}."
        )
    check_is_fitted(estimator)
    model = estimator.model_ if include_training_data else estimator.model_.remove_training_data()
    training_data: set[str] = set()
    state = {
        "estimator": to_state(type(estimator)(**estimator.get_params(deep=False))),
        "model": to_state(model, training_data),
        "output": getattr(estimator, "_sklearn_output_config", {}).get("transform"),
    }
    if training_data and not include_training_data:
        reject_training_data(training_data)
    arrays: dict[str, Any] = {}
    third_party: list[Any] = []
    manifest = {
        "format": _FORMAT_NAME,
        "format_version": MODEL_FORMAT_VERSION,
        "skimpute_version": skimpute.__version__,
        "includes_training_data": bool(include_training_data),
        "state": _encode_state(state, arrays, third_party),
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, allow_nan=False))
        np.savez(buffer := io.BytesIO(), **arrays)
        archive.writestr(_ARRAYS, buffer.getbuffer())
        if third_party:
            archive.writestr(_THIRD_PARTY, dump_third_party(third_party))


def _encode_state(value: Any, arrays: dict[str, Any], third_party: list[Any]) -> Any:
    """Return ``value`` as JSON, with references to what is added to the other arguments."""
    encode = partial(_encode_state, arrays=arrays, third_party=third_party)
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not np.isfinite(value):
        return {_KIND: "float", "value": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value) is list:
        return list(map(encode, value))
    if type(value) is tuple:
        return {_KIND: "tuple", "value": list(map(encode, value))}
    if type(value) is dict and all(isinstance(key, str) and key != _KIND for key in value):
        return {key: encode(member) for key, member in value.items()}
    if type(value) is np.ndarray and not value.dtype.hasobject:
        # Candidates share arrays, which are stored once.
        name = next((name for name, array in arrays.items() if array is value), str(len(arrays)))
        arrays[name] = value
        return {_KIND: "array", "value": name, "shape": value.shape, "dtype": value.dtype.str}
    third_party.append(value)
    return {_KIND: "third_party", "value": len(third_party) - 1}


def _decode_state(value: Any, arrays: Mapping[str, Array], third_party: list[Any]) -> Any:
    decode = partial(_decode_state, arrays=arrays, third_party=third_party)
    if not isinstance(value, dict) or _KIND not in value:
        return map_children(value, decode)
    if value[_KIND] != "array":
        decoders: dict[str, Any] = {
            "float": float,
            "tuple": lambda members: tuple(map(decode, members)),
            "third_party": third_party.__getitem__,
        }
        return decoders[value[_KIND]](value["value"])
    array = arrays[value["value"]]
    if [list(array.shape), array.dtype.str] != [value["shape"], value["dtype"]]:
        raise OSError(
            f"array {value['value']} has the shape {array.shape}, and the manifest says "
            f"{value['shape']}"
        )
    return array


def load_model(path: str | os.PathLike[str], trusted: Sequence[str | type] = ()) -> Estimator:
    """Read a file from `save_model`.

    A file with only skimpute's components holds JSON and plain arrays, and none of it is run.
    Third-party components are read by skops: that imports their classes, and calls their
    ``__setstate__``.

    Parameters
    ----------
    path : path
    trusted : sequence of str or class, default=()
        The classes and functions in the model that neither skimpute nor skops knows, or their names
        such as ``"my_module.MySmoother"``. The error lists any that is missing here.

    Returns
    -------
    estimator
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"The model file {path} does not exist. Check the path.")
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        _check_unpacked_size(archive)
        manifest = _read_manifest(path, archive)
        try:
            if manifest["format_version"] == 1:
                state = read_format_1(
                    archive.read(_FORMAT_1_PAYLOAD), manifest.get("gene_names"), trusted
                )
            else:
                state = _read_format_2(archive, manifest, trusted)
            return _restore_estimator(state)
        except (TypeError, AttributeError, IndexError, RecursionError) as error:
            raise OSError(error) from error


def _check_unpacked_size(archive: zipfile.ZipFile) -> None:
    check_fits_memory(1, sum(entry.file_size for entry in archive.infolist()), bytes_per_value=2)


def _read_format_2(
    archive: zipfile.ZipFile, manifest: dict[str, Any], trusted: Sequence[str | type]
) -> State:
    has_third_party = _THIRD_PARTY in archive.namelist()
    third_party = load_third_party(archive.read(_THIRD_PARTY), trusted) if has_third_party else []
    with np.load(io.BytesIO(archive.read(_ARRAYS)), allow_pickle=False) as arrays:
        _check_unpacked_size(arrays.zip)
        return cast(State, _decode_state(manifest["state"], dict(arrays), third_party))


def _restore_estimator(state: State) -> Estimator:
    try:
        estimator, model = from_state(state["estimator"]), from_state(state["model"])
        # A typical cell of each cluster shows whether its components are complete and consistent.
        model.transform_chunk(to_csr(np.ceil(1000 * to_fractions(model.training.cluster_profiles))))
    except NewerStateError:
        raise
    except ValueError as error:
        raise OSError(error) from error
    estimator.set_model(model)
    return estimator.set_output(transform=state["output"]) if state["output"] else estimator


def _read_manifest(path: Path, archive: zipfile.ZipFile) -> dict[str, Any]:
    try:
        manifest = json.loads(archive.read(_MANIFEST))
    except json.JSONDecodeError as error:
        raise OSError(error) from error
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT_NAME:
        raise ValueError(f"{path} is not a skimpute model file.")
    if manifest.get("format_version") not in range(1, MODEL_FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has the model format version {manifest.get('format_version')}, from skimpute "
            f"{manifest.get('skimpute_version')}; this release reads versions up to "
            f"{MODEL_FORMAT_VERSION}. Upgrade skimpute."
        )
    return manifest
