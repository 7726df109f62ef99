"""The fields of the results that an AnnData already holds."""

from collections.abc import Mapping
from typing import Any

import anndata


def is_result_record(value: Any) -> bool:
    """Return whether an entry of ``uns`` is the record of an imputation."""
    return isinstance(value, Mapping) and {"method", "params", "version"} <= set(value)


def list_result_fields(adata: anndata.AnnData, key: str) -> set[str]:
    """Return the ``"slot/key"`` fields of the result that skimpute stored under ``key``, if any."""
    record: Any = adata.uns.get(key)
    if not is_result_record(record):
        return set()
    # Version 0.1 did not list its fields.
    slot = "obsm" if "genes" in record else "layers"
    return {
        *record.get("fields", [f"{slot}/{key}", f"obs/{key}_group", f"var/{key}"]),
        f"uns/{key}",
    }


def list_all_result_fields(adata: anndata.AnnData) -> set[str]:
    """Return the fields of every result in ``adata``."""
    return {field for key in adata.uns for field in list_result_fields(adata, key)}
