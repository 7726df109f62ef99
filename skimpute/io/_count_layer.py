"""Selection of the layer that holds counts, or from which they can be recovered."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import anndata
import numpy as np

from skimpute.io._features import get_gene_indices
from skimpute.io._layers import (
    RAW,
    format_layer,
    list_matrices,
    load_frame,
    open_layer,
    sample_rows,
)
from skimpute.preprocessing import CountRecovery, find_count_recovery, is_log_transformed
from skimpute.utils import CSR, NotCountsError

#: Layers of RNA velocity hold only part of each cell's counts.
_PARTIAL_LAYERS = re.compile("spliced|ambiguous|mature|nascent", re.IGNORECASE)


class LayerInspection(NamedTuple):
    """What a sample of a layer's rows holds."""

    #: The gene counts of the sample, after any recovery; ``None`` if there is an ``error``.
    counts: CSR
    recovery: CountRecovery | None = None
    error: str | None = None


def inspect_layer(adata: anndata.AnnData, layer: str | None) -> LayerInspection:
    """Classify a layer as counts, recoverable counts, or neither."""
    matrix = open_layer(adata, layer).subset(columns=get_gene_indices(load_frame(adata.var)))
    try:
        sample = sample_rows(matrix)
    except NotCountsError as error:
        return LayerInspection(None, error=f"is not counts ({error.finding})")
    if recovery := find_count_recovery(sample):
        if matrix.columns is not None:
            recovery = recovery._replace(
                skipped_columns=np.setdiff1d(np.arange(matrix.source.shape[1]), matrix.columns)
            )
        return LayerInspection(
            recovery._replace(skipped_columns=np.zeros(0, int)).recover(sample)[0], recovery
        )
    if is_log_transformed(sample):
        return LayerInspection(
            None,
            error=f"looks log-normalised or otherwise transformed (fractions of at most "
            f"{sample.data.max():.3g}), and does not convert back to integer counts",
        )
    return LayerInspection(sample)


def _inspect_other_layers(
    adata: anndata.AnnData, layer: str | None
) -> dict[str | None, LayerInspection]:
    inspections = {}
    for name in list_matrices(adata):
        is_result = any(
            name == key or str(name).startswith(f"{key}_")
            for key in adata.uns
            if is_result_record(adata.uns[key])
        )
        if name != layer and not is_result:
            # .raw may have genes that cannot be matched to those of X.
            with suppress(ValueError):
                inspections[name] = inspect_layer(adata, name)
    return inspections


def is_result_record(value: Any) -> bool:
    """Return whether an entry of ``uns`` is the record of an imputation."""
    return isinstance(value, Mapping) and {"method", "params", "version"} <= set(value)


def check_any_layer(adata: anndata.AnnData) -> None:
    """Raise unless some layer holds counts or recoverable counts."""
    names = list(list_matrices(adata)) or [None]
    inspections = {names[0]: inspect_layer(adata, names[0])}
    if inspections[names[0]].error:
        _check_any_is_valid(adata, inspections | _inspect_other_layers(adata, names[0]))


def _check_any_is_valid(
    adata: anndata.AnnData, inspections: dict[str | None, LayerInspection]
) -> None:
    if all(inspection.error for inspection in inspections.values()):
        reasons = "; ".join(
            f"{format_layer(adata, name)} {i.error}" for name, i in inspections.items()
        )
        raise NotCountsError(f"The data hold no counts, and raw counts are needed: {reasons}.")


def select_count_layer(
    adata: anndata.AnnData, layer: str | None
) -> tuple[str | None, LayerInspection]:
    """Return the layer to read and its inspection.

    If ``layer`` is ``None`` and ``X`` is not raw counts, a layer is used that equals the recovered
    counts, or that is the only one named as counts. Other layers are only named in the error.
    """
    requested, logger = inspect_layer(adata, layer), logging.getLogger("skimpute")
    if not (requested.error or requested.recovery):
        return layer, requested
    others = _inspect_other_layers(adata, layer) if layer is None or requested.error else {}
    _check_any_is_valid(adata, {layer: requested} | others)
    valid = {name: i for name, i in others.items() if not i.error}
    if requested.recovery:
        usable = [
            name
            for name, i in valid.items()
            if not i.recovery and (i.counts != requested.counts).nnz == 0
        ][:1]
    else:
        usable = [
            name
            for name, i in valid.items()
            if "count" in str(name).lower()
            and not i.recovery
            and not _PARTIAL_LAYERS.search(str(name))
        ]
        usable = usable or [name for name in valid if name == RAW]
    if layer is None and len(usable) == 1:
        layer, requested = usable[0], valid[usable[0]]
        logger.warning(f"X is not raw counts; using {format_layer(adata, layer)}.")
    elif requested.error:
        first = next(iter(valid))
        fix = f"use --layer {first} (in Python, layer={first!r})" if first else "give no layer"
        raise NotCountsError(
            f"{format_layer(adata, layer)} {requested.error}, and raw counts are needed. They seem "
            f"to be in {' and '.join(format_layer(adata, name) for name in valid)}: {fix}."
        )
    if requested.recovery:
        logger.warning(
            f"{format_layer(adata, layer)} holds {requested.recovery.describe()}. The counts were "
            "recovered from it; it is unchanged, and the result is in counts."
        )
    return layer, requested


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
