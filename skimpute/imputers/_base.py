"""Base class that fits on at most ``max_cells`` rows and transforms in row chunks."""

import copy
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import scipy.sparse as sp
from sklearn import config_context
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.utils import Tags, gen_batches, get_tags
from sklearn.utils.validation import check_is_fitted

from skimpute.imputers._batch_factors import BatchFactors, estimate_factor_terms
from skimpute.imputers._batch_labels import BatchLabels, encode_batches
from skimpute.imputers._batch_sums import accumulate_batch_sums, merge_clusters
from skimpute.imputers._cluster_profiles import ClusterProfiles, compute_cluster_fractions
from skimpute.imputers._held_out_score import compute_held_out_silhouette
from skimpute.preprocessing import is_transformed, log_normalize
from skimpute.utils import (
    CSR,
    Array,
    ChunkedMatrix,
    CountsInputMixin,
    Matrix,
    Sample,
    Seed,
    check_number,
    check_shape,
    compute_row_totals,
    draw_sample,
    hash_rows,
    limit_blas_threads,
    lookup_row_hashes,
    make_rng,
    resolve_gene_indices,
    select_spaced_indices,
    select_top_indices,
    set_default_n_jobs,
    to_csr,
)

#: Dense entries per chunk. The allocator reuses arrays below 32 MB, and maps larger ones anew.
_CHUNK_ENTRIES = 8 * 10**6
#: A matrix in memory gets a multiple of this many equal chunks, so that threads end together.
_CHUNK_MULTIPLE = 4
#: Clusters are compared on their most abundant genes, whose fractions have the least noise.
_N_TREE_GENES = 1000
_MAX_INSPECTED_ROWS = 200
#: The key of the imputed counts among the layers of a result.
MAIN_LAYER = ""
#: The cell total of the ``log1p`` layer.
LOG_TARGET_SUM = 1e4


class ChunkResult(NamedTuple):
    """The transformed rows of one chunk, CSR or dense, and the group label of each row."""

    values: Matrix
    groups: Array
    #: The requested extra layers by name, in the format of ``values``.
    extra_layers: Mapping[str, Matrix] = {}


@dataclass(slots=True)
class CountTransformerTags(Tags):
    """scikit-learn's tags, extended by what callers need to store a result."""

    #: The names that ``extra_layers`` accepts.
    extra_layers: tuple[str, ...] = ("log1p",)
    #: Whether only zeros change. If not, the output is dense float32.
    preserves_observed: bool = True


class BaseCountTransformer(CountsInputMixin, TransformerMixin, BaseEstimator):
    """Fits on a bounded sample of cells, and then transforms each row independently.

    `_fit_matrix`, `_transform_chunk` and `_predict_chunk_labels` take validated chunks. They are
    the interface for in-memory, streamed and Dask execution.
    """

    max_cells: int
    random_state: Seed
    n_jobs: int | None
    verbose: bool

    #: The value of ``--method`` and of ``uns[key]["method"]``.
    _method_name: str
    #: The parameter that holds gene names or indices.
    _gene_parameter = "extra_genes"
    #: Cells with less than this fraction of the median total are excluded from the fit.
    _min_depth = 0.0

    # With metadata routing enabled, ``batch`` is requested by default.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"batch": True}
    __metadata_request__transform: ClassVar[dict[str, bool]] = {"batch": True}
    __metadata_request__score: ClassVar[dict[str, bool]] = {"batch": True}

    def __sklearn_tags__(self) -> CountTransformerTags:
        tags = super().__sklearn_tags__()
        return CountTransformerTags(**{f.name: getattr(tags, f.name) for f in fields(tags)})

    def _check_parameters(self) -> None:
        check_number("max_cells", self.max_cells, 2)
        check_number("n_jobs", self.n_jobs, -1024, optional=True)
        if self.n_jobs == 0:
            raise ValueError("n_jobs=0 is not valid: give a number of threads, or -1 for all.")

    def _fit_sample(self, sample: Sample, rng: np.random.Generator) -> Array:
        """Set the fitted state, with ``genes_`` and ``labels_``; return the sample's clusters."""
        raise NotImplementedError

    def _predict_expected(self, chunk: CSR) -> tuple[CSR, Array, Array]:
        """Return the modelled genes' counts, estimates without batch factors, and clusters."""
        raise NotImplementedError

    def _impute_chunk(
        self, chunk: CSR, batch_codes: Array | None, extra_layers: Sequence[str]
    ) -> ChunkResult:
        raise NotImplementedError

    def _label_chunk(self, chunk: CSR) -> Array:
        raise NotImplementedError

    def _get_cluster_coordinates(self) -> Array:
        """Return one point per cluster; its Ward tree defines cell-type-specific batch effects."""
        fractions = compute_cluster_fractions(self._profiles.sums)
        return np.asarray(
            np.sqrt(fractions[:, select_top_indices(fractions.mean(axis=0), _N_TREE_GENES)])
        )

    def _list_ablations(self) -> dict[str, dict[str, Any]]:
        """Return the row labels of `ablate`, each with the parameters that it changes."""
        raise NotImplementedError

    def _is_unpartitioned(self) -> bool:
        """Return whether the estimator has partitioner slots, all switched off."""
        return False

    def _get_output_genes(self) -> Any:
        """Return the parameter that restricts the output columns, or ``None`` for all genes."""
        return None

    def _describe_parameters(self) -> dict[str, Any]:
        """Return the entries of ``uns[key]`` that identify the estimator."""
        return {
            "method": self._method_name,
            "estimator": type(self).__name__,
            "params": json.dumps(self.get_params(), default=_to_json_value),
            "seed": int(self.random_state) if isinstance(self.random_state, Integral) else -1,
        }

    def _bind_genes(self, resolve_genes: Callable[[str, Any], list[int]]) -> Self:
        """Return a clone whose gene parameter holds the column indices from ``resolve_genes``."""
        genes = getattr(self, self._gene_parameter, None)
        changes = (
            {}
            if genes is None
            else {self._gene_parameter: resolve_genes(self._gene_parameter, genes)}
        )
        return cast(Self, clone(self).set_params(**changes))

    def _get_outliers(self) -> Array | None:
        """Return which rows of the fitted matrix must stay as observed, if that is assessed."""
        return None

    def _format_label(self, label: int) -> str:
        """Return the category of a group label in ``obs``."""
        return str(label)

    def _annotate_genes(self) -> dict[str, Array]:
        """Return further columns of ``var``, by the suffix of their name."""
        return {}

    def _describe_fit(self) -> dict[str, Any]:
        """Return the method-specific entries of ``uns[key]``."""
        return {}

    def fit(self, X: Matrix, y: Any = None, *, batch: Any = None) -> Self:
        """Learn from raw counts.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_cells, n_genes)
            Raw counts; fractional values such as TPM are accepted.
        y : ignored
        batch : array-like of shape (n_cells,) or (n_cells, n_factors), optional
            The sample or condition of each cell. One model is fitted to all cells, with per-gene
            factors that keep the differences between batches that the raw counts support.

        Returns
        -------
        self
        """
        matrix = ChunkedMatrix(check_shape(self, X, reset=True))
        return self._fit_matrix(
            matrix, None if batch is None else encode_batches(batch, matrix.shape[0])
        )

    def fit_transform(self, X: Matrix, y: Any = None, *, batch: Any = None) -> Matrix:
        """Return ``fit(X, batch=batch).transform(X, batch=batch)``."""
        return self.fit(X, batch=batch).transform(X, batch=batch)

    def _fit_matrix(
        self, matrix: ChunkedMatrix, batch: BatchLabels | None = None, count_type: str = "auto"
    ) -> Self:
        self.n_features_in_ = matrix.shape[1]
        self._check_parameters()
        rng = make_rng(self.random_state)
        batches = None if batch is None else batch.combine()[1]
        with limit_blas_threads(), set_default_n_jobs(self.n_jobs):
            sample = draw_sample(matrix, self.max_cells, rng, self._min_depth, batches)
        if count_type == "auto" and is_transformed(
            sample.X[select_spaced_indices(len(sample.indices), _MAX_INSPECTED_ROWS)]
        ):
            warnings.warn(
                f"X looks log-normalised or transformed: its values are fractions of at most "
                f"{sample.X.data.max():.3g}. {type(self).__name__} needs raw counts.",
                stacklevel=3,
            )
        if self.verbose:
            print(
                f"Fitting on {len(sample.indices):,} of {matrix.shape[0]:,} cells", file=sys.stderr
            )
        self._count_type = count_type
        self._gene_aliases: list[Array] = []
        self.sample_indices_ = sample.indices
        with limit_blas_threads(), _configure_components(self.n_jobs):
            self._sample_hashes = hash_rows(sample.X)
            clusters = self._fit_sample(sample, rng)
            self._profiles = ClusterProfiles(sample.X, clusters, self.labels_)
        self.batch_levels_ = [] if batch is None else batch.levels
        self._batch_factors = BatchFactors(np.zeros(len(self._profiles.sums), int), [])
        if batch is not None and batch.codes.any():
            self._batch_factors = self._estimate_batch_factors(
                matrix, batch, self._predict_chunk_expected, relative=True
            )
        return self

    def _estimate_batch_factors(
        self,
        matrix: ChunkedMatrix,
        batch: BatchLabels,
        predict: Callable[[CSR], tuple[CSR, Array, Array]],
        *,
        relative: bool,
    ) -> BatchFactors:
        """Compare each batch's counts with those from ``predict``, in one pass over all rows."""
        combinations, batches = batch.combine()
        cluster_map, nodes = merge_clusters(
            self._get_cluster_coordinates(), matrix.shape[0], len(combinations)
        )
        if len(self.genes_) == 0:
            return BatchFactors(cluster_map, [])
        sums = accumulate_batch_sums(
            matrix, predict, batches, cluster_map, self._get_chunk_size(), self.n_jobs
        )
        if not relative:
            # The expected counts have the sampling error of the training cells.
            sums = sums._replace(
                dispersion=sums.dispersion
                * (1 + matrix.shape[0] / len(combinations) / len(self.sample_indices_))
            )
        calibrate = not get_tags(self).preserves_observed
        return BatchFactors(
            cluster_map,
            estimate_factor_terms(
                sums, combinations, nodes, relative=relative, calibrate=calibrate
            ),
        )

    def _predict_unbiased(self, chunk: CSR) -> tuple[CSR, Array, Array]:
        """Like `_predict_expected`, with estimates whose sums match those of the training cells."""
        return self._predict_chunk_expected(chunk)

    def _with_batch_factors(self, factors: BatchFactors) -> Self:
        """Return a shallow copy of this fitted estimator with other batch factors."""
        adapted = copy.copy(self)
        adapted._batch_factors = factors
        return adapted

    def _set_gene_names(self, namings: list[Array]) -> Self:
        """Record the genes' names, and their other namings such as Ensembl IDs."""
        self.feature_names_in_, self._gene_aliases = np.asarray(namings[0], object), namings[1:]
        return self

    def _get_gene_names(self) -> list[Array]:
        """Return each known naming of the input genes."""
        return (
            [self.feature_names_in_, *self._gene_aliases]
            if hasattr(self, "feature_names_in_")
            else []
        )

    def score(self, X: Matrix, y: Any = None, *, batch: Any = None) -> float:
        """Return `skimpute.metrics.held_out_silhouette_scorer` on the raw counts ``X``.

        Higher is better, and ``y`` is ignored. If `fit` saw these cells, a clone is refitted.
        """
        self._check_transform_input(X)
        return compute_held_out_silhouette(self._select_output_genes(None), X, batch, 0)

    def _select_output_genes(self, genes: Any) -> Self:
        """Return this fitted estimator with other output columns, if it has a choice of them."""
        return self

    def predict_groups(self, X: Matrix) -> Array:
        """Return the group label of each cell of the raw counts ``X``."""
        matrix = self._check_transform_input(X)
        labels = self._map_chunks(lambda chunk, _: self._predict_chunk_labels(chunk), matrix)
        return np.concatenate(list(labels))

    def _is_training_row(self, X: Matrix) -> Array:
        """Return which rows of ``X`` are equal in content to a cell of the fit sample."""
        return lookup_row_hashes(self._sample_hashes, hash_rows(X)) >= 0

    def _transform_chunk(
        self, chunk: CSR, batch_codes: Array | None = None, extra_layers: Sequence[str] = ()
    ) -> ChunkResult:
        """Transform one validated CSR chunk in the calling thread."""
        with _configure_components(n_jobs=1):
            return self._impute_chunk(chunk, batch_codes, extra_layers)

    def _predict_chunk_expected(self, chunk: CSR) -> tuple[CSR, Array, Array]:
        with _configure_components(n_jobs=1):
            return self._predict_expected(to_csr(chunk))

    def _predict_chunk_labels(self, chunk: CSR, batch_codes: Array | None = None) -> Array:
        """Return the group labels of one validated CSR chunk, in the calling thread."""
        with _configure_components(n_jobs=1):
            slices = gen_batches(chunk.shape[0], self._get_chunk_size())
            return np.concatenate([self._label_chunk(to_csr(chunk[rows])) for rows in slices])

    def _get_chunk_size(self) -> int:
        """Return the preferred number of rows for `_transform_chunk`."""
        return int(np.clip(_CHUNK_ENTRIES // max(self._get_working_width(), 1), 32, 1024))

    def _get_working_width(self) -> int:
        return len(self.genes_)

    def _resolve_genes(self, parameter: str) -> Array:
        names = getattr(self, "feature_names_in_", None)
        return resolve_gene_indices(parameter, getattr(self, parameter), self.n_features_in_, names)

    def _check_transform_input(self, X: Matrix) -> ChunkedMatrix:
        return ChunkedMatrix(check_shape(self, X, reset=False))

    def _map_chunks(self, function: Callable[[CSR, slice], Any], matrix: ChunkedMatrix) -> Any:
        progress = type(self).__name__ if self.verbose else None
        chunk_size = self._get_chunk_size()
        if matrix.shape[0] > chunk_size:
            n_chunks = _CHUNK_MULTIPLE * math.ceil(matrix.shape[0] / chunk_size / _CHUNK_MULTIPLE)
            chunk_size = math.ceil(matrix.shape[0] / n_chunks)
        return matrix.map(function, chunk_size, self.n_jobs, progress)

    def _encode_transform_batch(self, batch: Any, X: Matrix) -> Callable[[slice], Array | None]:
        """Validate ``batch``, and return a function from a slice of rows to their batch codes."""
        check_is_fitted(self)
        if batch is None:
            if self._batch_factors.terms:
                warnings.warn(
                    f"{type(self).__name__} was fitted with batch, but none is given now, so the "
                    "differences between batches are not restored.",
                    stacklevel=3,
                )
            return lambda _: None
        if not self.batch_levels_:
            raise ValueError("batch was given, but fit had none. Pass batch to fit too.")
        return encode_batches(batch, np.shape(X)[0]).recode(self.batch_levels_).__getitem__


@contextmanager
def _configure_components(n_jobs: int | None) -> Iterator[None]:
    """Make components return arrays, whatever the user's `set_config`, and use ``n_jobs``."""
    with config_context(transform_output="default"), set_default_n_jobs(n_jobs):
        yield


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def compute_default_layer(name: str, observed: CSR, gene_counts: CSR) -> CSR:
    """Return a layer's values for the entries that are not imputed."""
    if name == "log1p":
        return log_normalize(observed, LOG_TARGET_SUM, compute_row_totals(gene_counts))
    return sp.csr_matrix(observed.shape, dtype=observed.dtype) if name == "std" else observed
