"""CPARI's relative imputation: the genes detected in a cell's most correlated cells."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skimpute.preprocessing import log_normalize
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    PCAProjection,
    check_sizes,
    compile_kernel,
    compute_gene_moments,
    find_nearest_neighbors,
    hash_rows,
    map_in_threads,
    mask_zeros,
    register_state,
    safe_divide,
    select_top_indices,
    take_columns,
    to_csr,
    to_dense,
)

_N_COMPONENTS = 30
_N_GENES = 1000


@compile_kernel()
def _copy_masked(source: Array, mask: Array, columns: Array, out: Array) -> None:
    for i in range(len(out)):
        for k in range(len(columns)):
            j = np.uint64(columns[k])
            # Arithmetic is faster than a branch on an irregular mask.
            weight = np.float32(mask[i, j])
            out[i, k] = out[i, k] * (np.float32(1) - weight) + source[i, j] * weight


class AbsoluteImputation(NamedTuple):
    """Log values after absolute imputation: ``reconstruction`` where ``mask``, else ``logs``."""

    logs: Matrix
    reconstruction: Array
    mask: Array

    def take_genes(self, genes: Array) -> Array:
        """Return the dense values of the sorted ``genes``."""
        values = to_dense(take_columns(self.logs, genes))
        check_sizes(self.logs.shape[1], self.reconstruction.shape[1], self.mask.shape[1])
        _copy_masked(self.reconstruction, self.mask, genes, values)
        return values

    def find_positive(self) -> Array:
        """Return the mask of positive values."""
        is_zero = mask_zeros(to_csr(self.logs), np.ones(self.mask.shape[1], bool))
        return np.asarray((self.mask & (self.reconstruction > 0)) | ~(self.mask | is_zero))


@register_state(
    "correlated_cells",
    {
        "n_neighbors": "",
        "hashes": "cells",
        "genes": "_",
        "present": "_ _",
        "projection": "",
        "points": "cells _",
    },
)
class CorrelatedCells:
    """The fitted cells: their principal components, and the genes that each one has.

    ``steps`` partitions the row indices of the counts ``X``, and ``impute`` takes one of them.
    """

    def __init__(
        self,
        X: CSR,
        steps: list[Array],
        impute: Callable[[Array], AbsoluteImputation],
        n_neighbors: int,
        seed: int,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.hashes = hash_rows(X)[np.concatenate(steps)]
        self.genes = select_top_indices(
            compute_gene_moments(log_normalize(X, 1e4)).variance + 1, _N_GENES
        )

        def summarize_step(rows: Array) -> tuple[Array, Array]:
            absolute = impute(rows)
            return np.packbits(absolute.find_positive(), axis=1), absolute.take_genes(self.genes)

        parts = map_in_threads(summarize_step, steps)
        present, values = map(np.vstack, zip(*parts, strict=True))
        values = to_csr(values)
        # A missing neighbour has index -1, and so reads this last, empty row.
        self.present = np.pad(present, ((0, 1), (0, 0)))
        self.projection = PCAProjection(
            values, _N_COMPONENTS, seed, genes=np.arange(len(self.genes))
        )
        self.points = self._project_to_sphere(values)

    def _project_to_sphere(self, values: Matrix) -> Array:
        """Return points whose distances rank as their correlations do."""
        points = self.projection.transform(values)
        points -= points.mean(axis=1, keepdims=True)
        return safe_divide(points, np.linalg.norm(points, axis=1, keepdims=True))

    def find_expressed_in_neighbors(self, absolute: AbsoluteImputation, hashes: Array) -> Array:
        """Return a mask of the genes that at least one of each cell's neighbours has."""
        points = self._project_to_sphere(absolute.take_genes(self.genes))
        neighbors, _ = find_nearest_neighbors(
            points, self.points, self.n_neighbors, exclude=(hashes, self.hashes)
        )
        bits = np.bitwise_or.reduce(self.present[neighbors], axis=1)
        return np.unpackbits(bits, axis=1, count=absolute.mask.shape[1]).view(bool)
