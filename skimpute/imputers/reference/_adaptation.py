"""Fitting what a new sample adds to a fitted model: batch factors, weights and outliers."""

import warnings
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone

from skimpute.imputers._base import BaseCountTransformer
from skimpute.imputers._imputer import BaseImputer, NothingFilledWarning
from skimpute.imputers._model import FittedModel, SampleModel, compute_cluster_fractions
from skimpute.imputers.batches._labels import BatchLabels, encode_batches
from skimpute.imputers.batches._sums import check_batch_memory, estimate_gene_scale
from skimpute.imputers.reference._alignment import AlignedDenoiser, AlignedModel, GeneAlignment
from skimpute.imputers.reference._comparison import ReferenceGroups, compare_predictions
from skimpute.imputers.reference._mixture import mix_with_reference
from skimpute.imputers.stacking._denoiser import NoGainWarning
from skimpute.imputers.stacking._model import DenoiserModel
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
    own = clone(estimator).set_params(random_state=seed)
    fields: dict[str, Any] = {
        "n_features": matrix.shape[1],
        "genes": alignment.map_genes(model.genes),
        "alignment": alignment,
    }

    def predict_expected(chunk: CSR) -> tuple[CSR, Array, Array]:
        return model.predict_expected(alignment.complete_rows(chunk))

    with use_threads(estimator.n_jobs), warnings.catch_warnings():
        # The verdict is that of the mixture, and an imputer's own fit is not applied.
        warnings.simplefilter("ignore", NoGainWarning)
        warnings.simplefilter("ignore", NothingFilledWarning)
        if isinstance(model, DenoiserModel):
            aligned = AlignedDenoiser(
                **fields,
                model=model.fit_batch_factors(matrix, batch, predict_expected),
                is_subset=model.is_subset,
                target_sum=model.target_sum,
                sample_seed=model.sample_seed,
            )
            return (
                aligned
                if is_frozen
                else _mix_denoiser(aligned, own.set_params(genes=None), matrix, batch, count_type)
            )
        if is_frozen or len(fields["genes"]) == 0:
            return AlignedModel(
                **fields, model=model.fit_batch_factors(matrix, batch, predict_expected)
            )
        outliers = _find_outliers(model, alignment, own, matrix, count_type)
        is_inlier = np.concatenate(
            list(
                matrix.map(
                    lambda chunk, _: ~outliers.is_outlier[outliers.predict(to_csr(chunk))],
                    n_jobs=None,
                )
            )
        )
        rows, batch = (
            np.flatnonzero(is_inlier),
            batch or encode_batches(np.zeros(len(is_inlier)), len(is_inlier)),
        )
        predict = partial(_predict_profiles, model, alignment)
        adapted = model.fit_batch_factors(
            matrix.subset(rows), batch.take(rows) if len(rows) else None, predict, relative=False
        )
        return AlignedModel(**fields, model=adapted, outliers=outliers)


def _draw_compared_cells(matrix: ChunkedMatrix, seed: Seed) -> tuple[CSR, np.random.Generator]:
    """Return the cells with the lowest hashes, so that the order of the rows does not matter."""
    hashes = np.concatenate(list(matrix.map(lambda chunk, _: hash_rows(chunk), n_jobs=None)))
    rows = np.argsort(hashes, kind="stable")[:_MAX_COMPARED_CELLS]
    return matrix.take(np.sort(rows))[np.argsort(np.argsort(rows))], make_rng(seed)


def _mix_denoiser(
    reference: AlignedDenoiser,
    estimator: Estimator,
    matrix: ChunkedMatrix,
    batch: BatchLabels | None,
    count_type: str,
) -> FittedModel:
    estimator.set_params(verbose=False)
    X, rng = _draw_compared_cells(matrix, estimator.random_state)
    own = estimator.fit_model(matrix, batch, count_type)
    return mix_with_reference(
        reference,
        lambda counts: estimator.fit_model(ChunkedMatrix(counts), None, count_type),
        own,
        X,
        estimator.holdout,
        rng,
    )


def _predict_profiles(
    model: SampleModel, alignment: GeneAlignment, chunk: CSR
) -> tuple[CSR, Array, Array]:
    """Return the groups' profiles as expected counts; a smoother of logs underestimates them."""
    completed = to_csr(alignment.complete_rows(chunk))
    X, groups = take_columns(completed, model.genes), np.maximum(model.predict_labels(completed), 0)
    fractions = compute_cluster_fractions(model.cluster_sums[:, model.genes])
    return X, fractions[groups] * to_dense(compute_row_totals(X))[:, None], groups


def _find_outliers(
    model: SampleModel,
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
    own = estimator.fit_model(ChunkedMatrix(training), None, count_type) if has_counts else model
    is_matched, columns = alignment.columns[model.genes] >= 0, alignment.map_genes(model.genes)
    # A smoother of logs underestimates counts.
    own_scale = estimate_gene_scale(ChunkedMatrix(training), own.predict_expected)

    def predict_pair(model_scale: Array, chunk: CSR) -> tuple[Array, Array]:
        pair, completed = np.zeros((2, *chunk.shape), np.float32), alignment.complete_rows(chunk)
        totals = compute_row_totals(take_columns(chunk, columns))
        for out, member, scale in zip(pair, (own, model), (own_scale, model_scale), strict=True):
            values = (member.predict_expected(completed)[1] * scale)[:, is_matched]
            out[:, columns] = scale_rows(values, safe_divide(totals, values.sum(axis=1)))
        return pair[0], pair[1]

    is_imputed = np.isin(np.arange(X.shape[1]), columns)
    held_out = drop_zeros(scale_entries(test, np.ones(test.shape[0]), is_imputed))
    strata = is_imputed.astype(int)

    def compare_at_levels(cells: CSR) -> ReferenceGroups:
        """Scale the reference to each gene's level in ``cells``, which batch factors restore."""
        scale = estimate_gene_scale(
            ChunkedMatrix(to_csr(alignment.complete_rows(cells))), model.predict_expected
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
