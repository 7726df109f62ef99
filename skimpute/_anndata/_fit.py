"""Fitting a model to a reference AnnData."""

from collections.abc import Sequence
from typing import Literal

import anndata

from skimpute._anndata._estimator import resolve_estimator
from skimpute._anndata._gene_matching import list_gene_names
from skimpute._anndata._plan import bind_genes
from skimpute._anndata._source import AnnDataSource, check_anndata
from skimpute.utils import Estimator


def fit(
    adata: anndata.AnnData,
    imputer: Estimator | str | None = None,
    *,
    layer: str | None = None,
    batch_key: str | Sequence[str] | None = "auto",
    count_type: Literal["auto", "umi", "reads"] = "auto",
) -> Estimator:
    """Fit an estimator to a reference, for `impute` with ``model=`` and for `save_model`.

    The parameters are those of `impute`, and ``adata`` is not changed.

    Returns
    -------
    estimator
        Fitted to the Gene Expression features. ``feature_names_in_`` holds their names; symbols
        and IDs in other columns of ``var`` are recorded too.

    Examples
    --------
    >>> import skimpute
    >>> counts = skimpute.datasets.make_counts(300, 400, 3, setting="umi", random_state=0).counts
    >>> model = fit(anndata.AnnData(counts[:250]))
    >>> new = skimpute.impute(anndata.AnnData(counts[250:]), model=model, copy=True)
    >>> new.layers["imputed"].shape
    (50, 400)
    """
    check_anndata(adata)
    source = AnnDataSource(adata, layer, batch_key, count_type=count_type)
    return fit_reference(resolve_estimator(imputer, source), source)


def fit_reference(unfitted_estimator: Estimator, source: AnnDataSource) -> Estimator:
    """Return a fitted clone that knows the names of its genes."""
    estimator = bind_genes(unfitted_estimator, source)
    model = estimator.fit_model(
        *source.get_cells(), source.count_type, tuple(list_gene_names(source))
    )
    return estimator.set_model(model)
