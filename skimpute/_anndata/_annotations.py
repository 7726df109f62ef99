"""The fields that an imputation writes to ``obs``, ``var`` and ``uns``."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import anndata
import numpy as np
import pandas as pd

import skimpute
from skimpute._anndata._chunk_functions import ChunkSummary
from skimpute._anndata._plan import ImputationPlan
from skimpute._anndata._source import AnnDataSource
from skimpute.adapters import OUTLIER, REFERENCE_WEIGHT
from skimpute.core import EMBEDDING, GROUP, MAIN_LAYER, FittedModel
from skimpute.io import get_column_names, list_result_fields
from skimpute.utils import Array, scatter_rows


def check_result_fields(
    source: AnnDataSource,
    plan: ImputationPlan,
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
    targets = {f"{plan.slot}/{name}" for name in layer_names.values()}
    targets |= {f"uns/{key}", f"var/{key}", f"obsm/X_{key}"}
    targets |= {f"var/{key}_qvalue", f"var/{key}_call_rule"}
    targets |= {f"obs/{key}_{suffix}" for suffix in (GROUP, OUTLIER, REFERENCE_WEIGHT)}
    earlier = list_result_fields(adata, key)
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
    plan: ImputationPlan,
    model: FittedModel,
    layer_names: Mapping[str, str],
    summaries: Sequence[ChunkSummary],
) -> dict[str, Any]:
    """Return values by ``"slot/key"``; ``None`` marks an earlier result's field for deletion."""
    key = layer_names[MAIN_LAYER]
    arrays: dict[str, Array] = {}
    start = 0
    for summary in summaries:
        rows = np.arange(start, start := start + len(summary.annotations[GROUP]))
        scatter_rows(arrays, len(source.obs), rows, summary.annotations)
    labels = arrays.pop(GROUP)
    used = np.unique(labels[labels >= 0])
    codes = np.where(labels < 0, -1, np.searchsorted(used, labels))
    record = {
        **plan.estimator.describe_parameters(),
        "version": skimpute.__version__,
        **source.describe(),
    }
    diagnostics = model.diagnostics._asdict()
    qvalues, group_names = diagnostics.pop("gene_qvalues"), diagnostics.pop("group_names")
    call_levels = diagnostics.pop("call_levels")
    for name, value in diagnostics.items():
        if value is not None:
            record[name] = np.array([value]) if name.startswith("gain") else value
    if (columns := plan.get_columns(source)) is not None:
        record["genes"] = get_column_names(source.adata, columns).to_numpy()
    annotations = {
        f"obs/{key}_group": pd.Categorical.from_codes(
            codes, [group_names[label] if group_names else str(label) for label in used]
        ),
        f"var/{key}": np.isin(np.arange(len(source.var)), source.gene_indices[model.genes]),
        **{
            f"obsm/X_{key}" if name == EMBEDDING else f"obs/{key}_{name}": values
            for name, values in arrays.items()
        },
    }
    if n_outliers := np.count_nonzero(arrays.get(OUTLIER, 0)):
        outcome = (
            "rest mainly on the sample's own fit"
            if REFERENCE_WEIGHT in arrays
            else "are left as observed"
        )
        logging.getLogger("skimpute").warning(
            f"The reference is of no use for {n_outliers:,} of {len(labels):,} cells, which "
            f"{outcome}."
        )
    if qvalues is not None:
        annotations[f"var/{key}_qvalue"] = np.full(len(source.var), np.nan)
        annotations[f"var/{key}_qvalue"][source.gene_indices] = qvalues
    if "detected" in layer_names:
        rules = np.zeros(len(source.var), int)
        rules[source.gene_indices] = np.isfinite(call_levels)
        annotations[f"var/{key}_call_rule"] = pd.Categorical.from_codes(
            rules, ["counted", "two levels"]
        )
    written = [*annotations, *(f"{plan.slot}/{name}" for name in layer_names.values())]
    obsolete = list_result_fields(source.adata, key) - {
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
