"""Fitting what a new sample adds to a fitted model: batch factors, weights and outliers."""

import warnings
from functools import partial

import numpy as np
from sklearn.base import clone

from skimpute.adapters._alignment import AlignedModel, GeneAlignment
from skimpute.adapters._comparison import ReferenceGroups, compare_predictions
from skimpute.adapters._reference_denoiser import ReferenceDenoiser, mix_with_reference
from skimpute.batches import (
    BatchFactors,
    BatchLabels,
    check_batch_memory,
    encode_batches,
    estimate_gene_scale,
)
from skimpute.core import (
    GROUP,
    BaseCountTransformer,
    EstimatorModel,
    FittedModel,
    fit_batch_factors,
    predict_expected,
)
from skimpute.denoiser import DenoiserModel, NoGainWarning
from skimpute.imputers import BaseImputer, NothingFilledWarning
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    Estimator,
    Seed,
    compute_row_totals,
    drop_zeros,
    hash_rows,
    make_rng,
    safe_divide,
    scale_entries,
    scale_rows,
    take_columns,
    to_csr,
    to_dense,
    to_fractions,
    use_threads,
)

#: The cells on which a reference is compared with the sample's own fit.
_MAX_COMPARED_CELLS = 6000


def adapt_reference(
    estimator: BaseCountTransformer,
    columns: Array,
    matrix: ChunkedMatrix,
    batch: BatchLabels | None,
    count_type: str,
    *,
    is_frozen: bool,
) -> FittedModel:
    """Return the model of the fitted ``estimator`` for the sample ``matrix``.

    ``columns`` is as in `GeneAlignment`. A frozen model gets only the factors between the sample's
    own batches.
    """
    model = estimator.model_
    alignment = GeneAlignment(model, columns)
    if batch is not None:
        check_batch_memory(batch, model.n_features)
    seed = estimator.random_state if isinstance(estimator.random_state, int | np.integer) else 0
    sample_estimator = clone(estimator).set_params(random_state=seed)
    genes, outliers = alignment.map_genes(model.genes), None

    def predict(chunk: CSR) -> tuple[CSR, Array, Array]:
        return predict_expected(model, alignment.complete_rows(chunk))

    with use_threads(estimator.n_jobs), warnings.catch_warnings():
        # The verdict is that of the mixture, and an imputer's own fit is not applied.
        warnings.simplefilter("ignore", NoGainWarning)
        warnings.simplefilter("ignore", NothingFilledWarning)
        if is_frozen or isinstance(model, DenoiserModel) or len(genes) == 0:
            factors = fit_batch_factors(model, matrix, batch, predict)
        else:
            outliers = _find_outliers(model, alignment, sample_estimator, matrix, count_type)
            factors = _fit_inlier_factors(model, alignment, outliers, matrix, batch)
        adapted = model.replace_batch_factors(factors)
        if not isinstance(adapted, DenoiserModel):
            return AlignedModel(
                n_features=matrix.shape[1],
                genes=genes,
                model=adapted,
                alignment=alignment,
                outliers=outliers,
            )
        frozen = ReferenceDenoiser(
            n_features=matrix.shape[1],
            genes=genes,
            reference=adapted.select_genes(None),
            alignment=alignment,
            format=adapted.format._replace(
                columns=None if model.outputs.columns is None else genes
            ),
        )
        return (
            frozen
            if is_frozen
            else _mix_denoiser(frozen, sample_estimator, matrix, batch, count_type)
        )


def _fit_inlier_factors(
    model: EstimatorModel,
    alignment: GeneAlignment,
    outliers: ReferenceGroups,
    matrix: ChunkedMatrix,
    batch: BatchLabels | None,
) -> BatchFactors:
    """Return the factors that scale an imputer's model to the levels in the cells that it suits."""
    groups = matrix.map(lambda chunk, _: outliers.predict(to_csr(chunk)), n_jobs=None)
    rows = np.flatnonzero(~outliers.is_outlier[np.concatenate(list(groups))])
    batch = batch or encode_batches(np.zeros(matrix.shape[0]), matrix.shape[0])
    predict = partial(_predict_profiles, model, alignment)
    return fit_batch_factors(
        model, matrix.subset(rows), batch.take(rows) if len(rows) else None, predict, relative=False
    )


def _draw_compared_cells(matrix: ChunkedMatrix, seed: Seed) -> tuple[CSR, np.random.Generator]:
    """Return the cells with the lowest hashes, so that the order of the rows does not matter."""
    hashes = np.concatenate(list(matrix.map(lambda chunk, _: hash_rows(chunk), n_jobs=None)))
    rows = np.argsort(hashes, kind="stable")[:_MAX_COMPARED_CELLS]
    return matrix.take(np.sort(rows))[np.argsort(np.argsort(rows))], make_rng(seed)


def _mix_denoiser(
    frozen: ReferenceDenoiser,
    estimator: Estimator,
    matrix: ChunkedMatrix,
    batch: BatchLabels | None,
    count_type: str,
) -> FittedModel:
    estimator.set_params(genes=None, target_sum=None, verbose=False)
    X, rng = _draw_compared_cells(matrix, estimator.random_state)
    return mix_with_reference(
        frozen,
        estimator.fit_model(matrix, batch, count_type),
        lambda counts: estimator.fit_model(ChunkedMatrix(counts), None, count_type),
        X,
        estimator,
        rng,
    )


def _predict_profiles(
    model: EstimatorModel, alignment: GeneAlignment, chunk: CSR
) -> tuple[CSR, Array, Array]:
    """Return the groups' profiles as expected counts; a smoother of logs underestimates them."""
    completed = to_csr(alignment.complete_rows(chunk))
    X = take_columns(completed, model.genes)
    groups = np.maximum(model.transform_chunk(completed, None, ()).annotations[GROUP], 0)
    fractions = to_fractions(model.training.cluster_profiles[:, model.genes])
    return X, fractions[groups] * to_dense(compute_row_totals(X))[:, None], groups


def _find_outliers(
    model: EstimatorModel,
    alignment: GeneAlignment,
    estimator: Estimator,
    matrix: ChunkedMatrix,
    count_type: str,
) -> ReferenceGroups:
    """Compare an imputer's model with one of half of the sample's cells, on the other half.

    Cells are held out and not molecules, since the reads of one molecule would be on both sides.
    """
    X, rng = _draw_compared_cells(matrix, estimator.random_state)
    if isinstance(estimator, BaseImputer):
        estimator.set_params(n_top_genes=0, extra_genes=model.genes, verbose=False)
    test, others = X[::2], X[1::2] if X.shape[0] > 1 else X
    training = to_csr(alignment.complete_rows(others))
    has_counts = X.shape[0] > 1 and take_columns(training, model.genes).nnz > 0
    sample_model = (
        estimator.fit_model(ChunkedMatrix(training), None, count_type) if has_counts else model
    )
    is_matched, columns = alignment.columns[model.genes] >= 0, alignment.map_genes(model.genes)
    # A smoother of logs underestimates counts.
    sample_scale = estimate_gene_scale(
        ChunkedMatrix(training), partial(predict_expected, sample_model)
    )

    def predict_pair(model_scale: Array, chunk: CSR) -> tuple[Array, Array]:
        pair, completed = np.zeros((2, *chunk.shape), np.float32), alignment.complete_rows(chunk)
        totals = compute_row_totals(take_columns(chunk, columns))
        for out, member, scale in zip(
            pair, (sample_model, model), (sample_scale, model_scale), strict=True
        ):
            values = (predict_expected(member, completed)[1] * scale)[:, is_matched]
            out[:, columns] = scale_rows(values, safe_divide(totals, values.sum(axis=1)))
        return pair[0], pair[1]

    is_imputed = np.isin(np.arange(X.shape[1]), columns)
    held_out = drop_zeros(scale_entries(test, np.ones(test.shape[0]), is_imputed))
    strata = is_imputed.astype(int)

    def compare_at_levels(cells: CSR) -> ReferenceGroups:
        """Scale the reference to each gene's level in ``cells``, which batch factors restore."""
        scale = estimate_gene_scale(
            ChunkedMatrix(to_csr(alignment.complete_rows(cells))), partial(predict_expected, model)
        )
        return compare_predictions(
            X,
            test,
            held_out,
            partial(predict_pair, scale),
            strata,
            ~is_imputed,
            model.chunk_size,
            rng,
        )

    return compare_at_levels(compare_at_levels(others).select_inliers(others))
