"""The scanpy-style entry."""

from collections.abc import Sequence
from typing import Literal

import anndata

from skimpute._anndata._annotations import (
    annotate_in_memory,
    build_annotations,
    check_result_fields,
)
from skimpute._anndata._chunk_functions import (
    build_summary_function,
    build_transform_function,
    get_layer_names,
    iter_layer_chunks,
)
from skimpute._anndata._dask_writer import build_lazy_layers
from skimpute._anndata._estimator import find_frozen_model, resolve_estimator
from skimpute._anndata._plan import plan_fit, plan_reference
from skimpute._anndata._source import AnnDataSource, check_anndata
from skimpute.io import build_gene_frame
from skimpute.utils import Estimator, RowStacker, check_fits_memory


def impute(
    adata: anndata.AnnData,
    imputer: Estimator | str | None = None,
    *,
    layer: str | None = None,
    key_added: str = "imputed",
    batch_key: str | Sequence[str] | None = "auto",
    copy: bool = False,
    keep_droplets: bool = False,
    count_type: Literal["auto", "umi", "reads"] = "auto",
    extra_layers: Sequence[str] = (),
    model: Estimator | None = None,
) -> anndata.AnnData | None:
    """Impute the counts of an AnnData into a new layer. ``X`` is never changed.

    Parameters
    ----------
    adata : AnnData
        Dense, sparse, backed, a view, or holding Dask arrays. Only Gene Expression features
        are imputed; others are copied.
    imputer : estimator, {"tsimpute", "cpari", "stacking"} or None, default=None
        It is cloned, and given the seed 0 if it has none. Its ``genes`` or ``extra_genes`` may
        be names. ``None`` takes `StackingDenoiser` for UMI counts and `CPARIImputer` for others,
        and logs which and why. Of a Pipeline, or of a search's best setting, the steps that return
        counts are used. Any other transformer is fitted to at most 6,000 cells. A `FrozenEstimator`
        is applied unchanged, with genes matched by name.
    layer : str, optional
        Where the raw counts are, if not in ``X``; ``"raw"`` means ``.raw``. Counts are recovered
        from normalised, log or square-root values if that gives integers.
    key_added : str, default="imputed"
        The name of the result. An earlier result is replaced; any other field is an error.
    batch_key : str, list of str or None, default="auto"
        Columns of ``obs`` with samples or conditions. All cells share one model, and differences
        between batches that the raw counts support are kept. A column of floats with many
        values is a numeric covariate. ``"auto"`` takes the design variables, by their names and by
        the data, and logs its choice. With an imputer whose partitioners are all off, the values of
        the named columns are the groups.
    copy : bool, default=False
        Return a copy in memory instead of changing ``adata``.
    keep_droplets : bool, default=False
        Treat the empty droplets of an unfiltered matrix as cells.
    count_type : {"auto", "umi", "reads"}, default="auto"
        Overrides the detected type, which selects the default method. TPM counts as ``"reads"``.
    extra_layers : sequence of {"std", "sample", "detected", "log1p"}, default=()
        Further results, stored like the main one under ``key_added + "_std"`` and so on: the
        denoiser's posterior standard deviation, one posterior draw, or its sparse calls of which
        cells express a gene; for any method, ``log1p`` of counts per 10,000 over all genes.
    model : fitted estimator, optional
        From `fit` or `load_model`. Genes are matched by name or ID. A denoiser is mixed with the
        sample's own fit, by weights that held-out molecules choose. An imputer is applied to the
        cells that it suits.

    Returns
    -------
    AnnData or None
        The copy, if one was asked for. These fields are set:

        ``layers[key_added]``
            The imputed counts; lazy if the input is a Dask array.
        ``obsm[key_added]``
            In place of the layer for a denoiser with ``genes`` or ``n_top_genes``: a data frame.
        ``var[key_added]``
            Whether the gene was imputed.
        ``var[key_added + "_qvalue"]``
            For the denoiser, the evidence that the gene depends on cell state.
        ``var[key_added + "_call_rule"]``
            With the layer ``"detected"``: ``"two levels"``, or ``"counted"`` if a call is a count.
        ``obs[key_added + "_group"]``
            The cell's group; missing for a row that was left alone.
        ``obs[key_added + "_outlier"]``
            With ``model``, whether the reference is of no use for the cell.
        ``obs[key_added + "_reference_weight"]``
            With a denoiser's ``model``, the weight of the reference in the cell's values.
        ``obsm["X_" + key_added]``
            For the denoiser, the cells' coordinates for clustering.
        ``uns[key_added]``
            The method, its parameters as JSON, the seed and skimpute's version.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> adata = anndata.AnnData(make_counts(100, 300, random_state=0).counts)
    >>> impute(adata, "tsimpute")
    >>> filled = adata.layers["imputed"] != adata.X
    >>> bool(filled.nnz > 0), adata.uns["imputed"]["method"]
    (True, 'tsimpute')
    """
    check_anndata(adata)
    if imputer is not None and model is not None:
        raise ValueError(
            "Give imputer or model, not both: a model brings its own method and parameters."
        )
    if adata.isbacked and adata.is_view and not copy:
        raise ValueError("A view of a backed AnnData cannot be changed. Use copy=True.")
    if copy:
        adata = adata.to_memory(copy=True) if adata.isbacked else adata.copy()
    source = AnnDataSource(adata, layer, batch_key, keep_droplets, count_type)
    reference = find_frozen_model(imputer) if model is None else model
    if reference is None:
        plan = plan_fit(resolve_estimator(imputer, source), source)
    else:
        plan = plan_reference(reference, source, is_frozen=model is None)
    layer_names = get_layer_names(plan, key_added, extra_layers)
    check_result_fields(source, plan, layer_names, "results")
    columns, shape = plan.get_columns(source), plan.get_shape(source)
    formats = plan.get_formats(source, layer_names, sparse=source.matrix.is_sparse)
    if not source.matrix.is_lazy:
        check_fits_memory(
            *shape, sum(f.dtype.itemsize for f in formats.values() if not f.is_sparse)
        )
    fitted = plan.fit()
    function = build_transform_function(plan, fitted, source, layer_names, formats)
    if source.matrix.is_lazy:
        summaries = list(source.matrix.map(build_summary_function(fitted, source)))
        layers = build_lazy_layers(source.matrix, function, formats, shape[1])
    else:
        stackers = {name: RowStacker(shape, sparse=f.is_sparse) for name, f in formats.items()}
        summaries = []
        for chunk in iter_layer_chunks(source, plan, fitted, function, summaries):
            for name, values in chunk.items():
                stackers[name].append(values)
        layers = {name: stacker.get_matrix() for name, stacker in stackers.items()}
        if columns is not None:
            layers = {name: build_gene_frame(adata, columns, X) for name, X in layers.items()}
    annotations = build_annotations(source, plan, fitted, layer_names, summaries)
    annotate_in_memory(
        adata, annotations | {f"{plan.slot}/{name}": X for name, X in layers.items()}
    )
    return adata if copy else None
