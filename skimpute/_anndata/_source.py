"""The validated input of an imputation."""

import json
import re
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import anndata
import numpy as np
import pandas as pd

from skimpute.adapters import DEFAULT_METHODS, METHODS
from skimpute.batches import (
    BatchLabels,
    StudyDesign,
    encode_batches,
    encode_columns,
    is_design_name,
    to_batch_column,
)
from skimpute.io import (
    get_barcode_batches,
    get_gene_indices,
    list_all_result_fields,
    load_frame,
    log_other_features,
    open_counts,
)
from skimpute.preprocessing import find_droplets_by_batch, resolve_count_type
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    Sample,
    draw_sample,
    get_column,
    log_decision,
    make_rng,
    resolve_gene_indices,
    sample_indices,
    select_gene_naming,
    select_spaced_indices,
)

#: Rows from which the batches' count types are decided: in total, and at least per batch.
_MAX_TYPED_ROWS, _MIN_TYPED_BATCH_ROWS = 1000, 30
#: Of more batches, this many are inspected, from the shallowest to the deepest.
_MAX_TYPED_BATCHES = 30
#: The cells whose counts decide the roles of columns.
_MAX_DESIGN_CELLS = 2000
AUTO = "auto"


class AnnDataSource:
    """One validated layer of an AnnData, with ``obs``, ``var`` and the batch of each row.

    Attributes
    ----------
    matrix : ChunkedMatrix
        All features.
    gene_matrix : ChunkedMatrix
        The columns ``gene_indices`` of ``matrix``: the Gene Expression features.
    """

    def __init__(
        self,
        adata: anndata.AnnData,
        layer: str | None = None,
        batch_key: str | Sequence[str] | None = None,
        keep_droplets: bool = False,
        count_type: str = "auto",
        hidden_column: str | None = None,
    ) -> None:
        self.adata, self.obs, self.var = adata, load_frame(adata.obs), load_frame(adata.var)
        # inspected_counts holds the gene counts of evenly spaced rows.
        self.layer, self.matrix, self.inspected_counts, self._recovered_from = open_counts(
            adata, layer
        )
        log_other_features(self.var, "Copied and not imputed")
        self.gene_indices = get_gene_indices(self.var)
        self.gene_matrix = self.matrix.subset(columns=self.gene_indices)
        self._keep_droplets, self._is_count_type_given = keep_droplets, count_type != "auto"
        self._cell_mask: Array | None = None
        self.has_named_batches = not (
            batch_key is None or (isinstance(batch_key, str) and batch_key == AUTO)
        )
        self._skipped_columns: dict[str, str] = {}
        if batch_key is None or self.has_named_batches:
            batches = _get_named_batches(self.obs, () if batch_key is None else batch_key)
            self._strata = _find_strata(batches, len(self.obs))
        else:
            # Droplets and the count type are decided within the columns that are named as a design.
            columns = encode_columns(
                self.obs.filter(filter(is_design_name, self.obs)), self._barcode_batches
            )
            named = {column.name: column.codes for column in columns if column.is_categorical}
            self._strata = _find_strata(pd.DataFrame(named), len(self.obs))
            design = self.infer_design(hidden=hidden_column)
            design.log_roles()
            batches, self._skipped_columns = design.get_batches(), design.list_skipped()
        self.batch = encode_batches(batches, len(batches)) if batches.shape[1] else None
        self.batch_keys = list(map(str, batches))
        self.count_type = self._resolve_count_type(count_type)

    @cached_property
    def _barcode_batches(self) -> Array:
        return get_barcode_batches(self.obs.index)

    def infer_design(self, declared: str | None = None, hidden: str | None = None) -> StudyDesign:
        """Return the design in the columns of ``obs`` that are not skimpute's results."""

        def sample_cells() -> tuple[CSR, Array]:
            rows = np.flatnonzero(self.get_cell_mask())
            rows = rows[sample_indices(len(rows), _MAX_DESIGN_CELLS, make_rng(0))]
            return self.gene_matrix.take(rows), rows

        results = list_all_result_fields(self.adata) - {f"obs/{declared}", f"obs/{hidden}"}
        obs = self.obs[[name for name in self.obs if f"obs/{name}" not in results]]
        return StudyDesign(
            obs, self._barcode_batches, sample_cells, declared, hidden if hidden in obs else None
        )

    def _resolve_count_type(self, count_type: str) -> str:
        if not self._strata.any() or self._is_count_type_given:
            return resolve_count_type(count_type, self.inspected_counts)
        members = list(pd.Series(self._strata).groupby(self._strata).indices.values())
        if len(members) > _MAX_TYPED_BATCHES:
            totals = self.gene_matrix.summarize().totals
            members.sort(key=lambda rows: np.median(totals[rows]))
            members = [members[i] for i in select_spaced_indices(len(members), _MAX_TYPED_BATCHES)]
        limit = max(_MAX_TYPED_ROWS // len(members), _MIN_TYPED_BATCH_ROWS)
        rows = np.sort(
            np.concatenate([rows[select_spaced_indices(len(rows), limit)] for rows in members])
        )
        return resolve_count_type(count_type, self.gene_matrix.take(rows), self._strata[rows])

    def describe(self) -> dict[str, Any]:
        """Return the entries of ``uns`` that say what was read."""
        return {
            "layer": self.layer or "X",
            "batch_key": ",".join(self.batch_keys),
            "batch_key_skipped": json.dumps(self._skipped_columns, ensure_ascii=False),
            "count_type": self.count_type,
            "recovered_from": self._recovered_from,
        }

    def get_cells(self) -> tuple[ChunkedMatrix, BatchLabels | None]:
        """Return the gene counts and the batch labels of the rows that are cells."""
        rows = np.flatnonzero(self.get_cell_mask())
        return self.gene_matrix.subset(rows), self.batch and self.batch.take(rows)

    def get_cell_mask(self) -> Array:
        """Return which rows have counts and are not empty droplets. The first call reads all."""
        if self._cell_mask is None:
            totals = self.gene_matrix.summarize().totals
            if not totals.any():
                raise ValueError("The data hold no counts: every entry is zero.")
            is_droplet = find_droplets_by_batch(totals, self._strata) & (not self._keep_droplets)
            if is_droplet.any():
                warnings.warn(
                    f"{is_droplet.sum():,} of {len(totals):,} rows look like empty droplets. They "
                    "are excluded from the fit and returned unchanged; --keep-droplets (in Python, "
                    "keep_droplets=True) treats them as cells.",
                    stacklevel=4,
                )
            self._cell_mask = ~is_droplet & (totals > 0)
        return self._cell_mask

    def select_method(self) -> str:
        """Return the default method for these counts, and log the reason."""
        method = DEFAULT_METHODS[self.count_type]
        values = "UMI counts" if self.count_type == "umi" else "read counts or TPM"
        reason = (
            f"the values {'are declared as' if self._is_count_type_given else 'look like'} {values}"
        )
        scope = " in at least one batch" if self.batch and self.count_type == "reads" else ""
        log_decision(f"Using {method} ({METHODS[method].__name__}): {reason}{scope}.")
        return method

    def draw_sample(self, max_cells: int, rng: np.random.Generator) -> Sample:
        """Return a sample of the cells; its ``indices`` are rows of the AnnData."""
        rows = np.flatnonzero(self.get_cell_mask())
        sample = draw_sample(
            self.gene_matrix.subset(rows), max_cells, rng, batches=self._strata[rows]
        )
        return sample._replace(indices=rows[sample.indices])

    def get_gene_labels(self) -> pd.Index:
        """Return a name for each column of ``gene_matrix``: its symbol if the index holds IDs."""
        var = self.var.iloc[self.gene_indices]
        symbols = [
            name
            for name in var
            if re.search("symbol|(gene|feature)[-_. ]?name", str(name), re.IGNORECASE)
        ]
        has_ids = var.index.astype(str).str.fullmatch(r"[A-Za-z]*\d{6,}(\.\d+)?|\d+").mean() > 0.5
        return (
            pd.Index(var[symbols[0]].astype(str).to_numpy()) if symbols and has_ids else var.index
        )

    def resolve_genes(self, parameter: str, genes: Any) -> list[int]:
        """Convert names, or indices in ``var``, to column indices of ``gene_matrix``."""
        var = self.var
        genes = [genes] if isinstance(genes, str | int | np.integer) else list(genes)
        indices = resolve_gene_indices(parameter, genes, len(var), select_gene_naming(var, genes))
        for index in np.setdiff1d(indices, self.gene_indices)[:1]:
            raise ValueError(f"{parameter}: {var.index[index]!r} is not a Gene Expression feature.")
        return list(map(int, np.searchsorted(self.gene_indices, indices)))


def _get_named_batches(obs: pd.DataFrame, batch_key: str | Sequence[str]) -> pd.DataFrame:
    batches = {}
    for key in [batch_key] if isinstance(batch_key, str) else batch_key:
        batches[key] = to_batch_column(values := get_column(obs, "batch_key", key))
        limit = max(len(obs) // 3, 2)
        if isinstance(batches[key], pd.Categorical) and values.nunique() > limit:
            raise ValueError(
                f"batch_key={key!r} has {values.nunique():,} unique values for {len(obs):,} cells; "
                f"expected at most {limit:,}. Name a column of samples or conditions."
            )
    return pd.DataFrame(batches)


def _find_strata(batches: pd.DataFrame, n_rows: int) -> Array:
    return (
        encode_batches(batches, n_rows).find_strata() if batches.shape[1] else np.zeros(n_rows, int)
    )


def check_anndata(adata: Any) -> None:
    """Raise unless ``adata`` is an AnnData."""
    if not isinstance(adata, anndata.AnnData):
        raise TypeError(
            f"adata must be an AnnData, not {type(adata).__name__}. Open a file with "
            "skimpute.read, or give a matrix to an estimator's fit_transform."
        )
