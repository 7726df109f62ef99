"""The fields that an imputation writes to ``obs``, ``var`` and ``uns``."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import anndata
import numpy as np
import pandas as pd

import skimpute
from skimpute._anndata._chunk_functions import ChunkSummary, get_transformed_rows
from skimpute._anndata._estimator import get_output_columns
from skimpute._anndata._source import AnnDataSource
from skimpute.imputers import MAIN_LAYER, BaseCountTransformer
from skimpute.io import get_column_names, is_result_record
from skimpute.preprocessing import CountRecovery
from skimpute.utils import Estimator


def _list_earlier_fields(adata: anndata.AnnData, key: str) -> set[str]:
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


def check_result_fields(
    source: AnnDataSource,
    template: Estimator,
    layer_names: Mapping[str, str],
    replace: Literal["none", "results", "all"],
) -> None:
    """Raise if a field of the result has an invalid name, or exists and must not be replaced."""
    key, adata = layer_names[MAIN_LAYER], source.adata
    if (
        not isinstance(key, str)
        or not key.strip(". ")
        or re.search(r"[/\\\0]|^\.|^_index$|^zarr\.json$", key)
        or source.layer in layer_names.values()
    ):
        raise ValueError(
            f"key_added={key!r} is not valid: it must be a name without slashes or a leading dot, "
            "and not that of the layer of counts, which would be lost."
        )
    slot = "layers" if template._get_output_genes() is None else "obsm"
    targets = {f"{slot}/{name}" for name in layer_names.values()} | {f"uns/{key}", f"var/{key}"}
    targets |= {f"obs/{key}_{suffix}" for suffix in ("group", "outlier")} | {f"var/{key}_qvalue"}
    earlier = _list_earlier_fields(adata, key)
    for field in (
        sorted(targets - (earlier if replace == "results" else set())) if replace != "all" else ()
    ):
        slot, _, name = field.partition("/")
        if name in {"obs": source.obs, "var": source.var}.get(slot, getattr(adata, slot)):
            fix = "delete it first" if replace == "results" else "replace it with --force"
            raise ValueError(
                f"The input already has a field {name!r} in {slot}, which would be lost. Choose "
                f"another name with --key-added (in Python, key_added=), or {fix}."
            )


def build_annotations(
    source: AnnDataSource,
    template: Estimator,
    estimator: BaseCountTransformer,
    layer_names: Mapping[str, str],
    summaries: Sequence[ChunkSummary],
) -> dict[str, Any]:
    """Return values by ``"slot/key"``; ``None`` marks an earlier result's field for deletion."""
    key = layer_names[MAIN_LAYER]
    labels = np.concatenate([summary.groups for summary in summaries])
    used = np.unique(labels[labels >= 0])
    codes = np.where(labels < 0, -1, np.searchsorted(used, labels))
    is_imputed = np.zeros(len(source.var), bool)
    is_imputed[source.gene_indices[estimator.genes_]] = True
    record = {
        **template._describe_parameters(),
        "version": skimpute.__version__,
        "layer": source.layer or "X",
        "batch_key": ",".join(source.batch_keys),
        "count_type": source.count_type,
        "recovered_from": source.matrix.converter.describe()
        if isinstance(source.matrix.converter, CountRecovery)
        else "",
        **estimator._describe_fit(),
    }
    columns = get_output_columns(template, source)
    if columns is not None:
        record["genes"] = get_column_names(source.adata, columns).to_numpy()
    annotations = {
        f"obs/{key}_group": pd.Categorical.from_codes(
            codes, list(map(estimator._format_label, used))
        ),
        f"var/{key}": is_imputed,
    }
    if estimator._get_outliers() is not None:
        annotations[f"obs/{key}_outlier"] = source.get_cell_mask() & ~get_transformed_rows(
            estimator, source
        )
    for suffix, values in estimator._annotate_genes().items():
        annotations[f"var/{key}_{suffix}"] = np.full(len(source.var), np.nan)
        annotations[f"var/{key}_{suffix}"][source.gene_indices] = values
    slot = "layers" if columns is None else "obsm"
    written = [*annotations, *(f"{slot}/{name}" for name in layer_names.values())]
    obsolete = _list_earlier_fields(source.adata, key) - {
        *written,
        f"uns/{key}",
        f"layers/{source.layer}",
    }
    return {
        **dict.fromkeys(sorted(obsolete)),
        **annotations,
        f"uns/{key}": record | {"fields": np.array(written, object)},
    }


def annotate_in_memory(adata: anndata.AnnData, annotations: Mapping[str, Any]) -> None:
    """Set each ``"slot/key"`` of ``annotations``; the value ``None`` deletes it."""
    for field, value in annotations.items():
        slot, _, key = field.partition("/")
        if value is not None:
            getattr(adata, slot)[key] = value
        elif key in getattr(adata, slot):
            del getattr(adata, slot)[key]
