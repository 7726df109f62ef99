"""Matching a sample's genes to a model's, by symbol or by ID."""

import logging
import re
import warnings

import numpy as np
import pandas as pd

from skimpute._anndata._source import AnnDataSource
from skimpute.core import EstimatorModel
from skimpute.utils import Array

_NAME_COLUMN = re.compile(
    r"(gene|feature|ensembl|hgnc)s?[-_. ]?(gene[-_. "
    r"]?)?(ids?|names?|symbols?)?|symbols?|accession|ids?",
    re.IGNORECASE,
)
_ENSEMBL_ID = r"ENS[A-Z]*G\d+"
_ENSEMBL_VERSION = r"^(ENS[A-Z]*G\d+)\.\d+$"
#: With less than this fraction of the model's molecules, cells cannot be placed in it reliably.
_MIN_MATCHED_FRACTION = 0.5
_MAX_ROW_NUMBER = 100_000


def list_gene_names(source: AnnDataSource) -> list[Array]:
    """Return the index of the source's genes, and each column of ``var`` that names them too."""
    var = source.var.iloc[source.gene_indices]
    columns = [
        var[name]
        for name in var
        if var[name].dtype.kind == "O"
        and (
            _NAME_COLUMN.fullmatch(str(name))
            or var[name].head(50).astype(str).str.match(_ENSEMBL_ID).mean() > 0.5
        )
    ]
    return [np.array([str(name) for name in names]) for names in (var.index, *columns)]


def _are_row_numbers(names: Array) -> bool:
    """Return whether all ``names`` are small integers; Entrez IDs reach far beyond a gene count."""
    return bool(np.char.isdigit(names).all()) and max(map(int, names)) < _MAX_ROW_NUMBER


def _match_names(model_names: Array, sample_names: Array) -> Array:
    """Return the index of each model name in the sample, or -1. A repeated name is ambiguous."""
    if np.array_equal(model_names, sample_names) and 2 * len(np.unique(model_names)) > len(
        model_names
    ):
        return np.arange(len(model_names))
    model_index, sample_index = (
        pd.Index(names, dtype=object).str.replace(_ENSEMBL_VERSION, r"\1", regex=True)
        for names in (model_names, sample_names)
    )
    unique_rows = np.flatnonzero(~sample_index.duplicated(keep=False))
    matches = np.append(unique_rows, -1)[sample_index[unique_rows].get_indexer(model_index)]
    return np.where(model_index.duplicated(keep=False), -1, matches)


def match_genes(model: EstimatorModel, source: AnnDataSource) -> Array:
    """Return the column of ``source.gene_matrix`` for each of the model's genes, or -1."""
    model_namings, sample_namings = model.training.gene_names, list_gene_names(source)
    n_model, n_sample = model.n_features, len(source.gene_indices)
    if not model_namings:
        if n_model != n_sample:
            raise ValueError(
                f"The model has {n_model:,} genes without names, and the sample has {n_sample:,}. "
                "Fit it with skimpute.fit(adata)."
            )
        warnings.warn(
            "The model has no gene names, so genes are matched by index. skimpute.fit(adata) "
            "records names.",
            stacklevel=4,
        )
        return np.arange(n_model)
    pairs = [(a, b) for a in model_namings for b in sample_namings]
    # Row numbers match any other row numbers, so they count only if one side has nothing else.
    pairs = [pair for pair in pairs if not any(map(_are_row_numbers, pair))] or pairs
    columns = max(
        (_match_names(a, b) for a, b in pairs),
        key=lambda matches: np.count_nonzero(matches >= 0),
    )
    molecules, n_matched = (
        model.training.cluster_profiles.sum(axis=0),
        np.count_nonzero(columns >= 0),
    )
    if (fraction := molecules[columns >= 0].sum() / molecules.sum()) < _MIN_MATCHED_FRACTION:
        model_examples, sample_examples = (
            ", ".join(map(str, namings[0][:3])) for namings in (model_namings, sample_namings)
        )
        raise ValueError(
            f"Only {n_matched:,} of the model's {n_model:,} genes are among the sample's "
            f"{n_sample:,}. They hold {fraction:.0%} of the model's counts; expected at least "
            f"{_MIN_MATCHED_FRACTION:.0%}. The model has names like {model_examples}, and the "
            f"sample {sample_examples}. Check the species, or add a var column 'gene_ids' or "
            "'gene_symbols'."
        )
    if n_matched < max(n_model, n_sample):
        logging.getLogger("skimpute").warning(
            f"Matched {n_matched:,} genes. {n_model - n_matched:,} of the model's are unobserved, "
            f"and {n_sample - n_matched:,} of the sample's are not in the model."
        )
    return np.asarray(columns)
