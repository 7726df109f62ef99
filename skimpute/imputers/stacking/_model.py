"""The denoiser's fitted model: parts, and priors for all genes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from skimpute.imputers._groups import iter_group_chunks
from skimpute.imputers.stacking._mixing import get_step_size
from skimpute.imputers.stacking._partition import Partition
from skimpute.imputers.stacking._posterior import GeneParameters
from skimpute.imputers.stacking._state_model import StateModel
from skimpute.utils import (
    CSR,
    Array,
    compile_kernel,
    compute_row_totals,
    predict_centroids,
    take_columns,
    to_dense,
)


class Part(NamedTuple):
    """The model of one part of the cells."""

    #: The pooled fraction of each gene.
    profile: Array
    #: The genes with evidence of structure within the part, and their model.
    genes: Array
    state_model: StateModel | None
    #: For each tier, the posterior's parameters and the gamma shapes of the uncertainty.
    parameters: list[GeneParameters]
    uncertainty_shapes: Array
    rescale: bool
    first_group: int
    first_cluster: int


class Prior(NamedTuple):
    """The prior of some rows of a chunk, which share a part and a tier."""

    rows: Array
    counts: CSR
    expected: Array
    groups: Array
    clusters: Array
    part: Part
    tier: int


class DenoiserModel(NamedTuple):
    """Routes cells to parts and predicts their priors."""

    partition: Partition
    parts: list[Part]

    def iter_priors(self, X: CSR) -> Iterator[Prior]:
        """Yield the priors of all rows of ``X``, in steps that fit in the processor's cache."""
        part_labels, step_size = self.partition.predict(X), get_step_size(X.shape[1] // 2)
        for part_rows in iter_group_chunks(part_labels, X.shape[0]):
            part = self.parts[part_labels[part_rows[0]]]
            counts = X if len(part_rows) == X.shape[0] else X[part_rows]
            totals, model = to_dense(compute_row_totals(counts)), part.state_model
            tiers = groups = clusters = np.zeros(len(part_rows), np.int64)
            if model is not None:
                cells = model.build_cell_features(take_columns(counts, part.genes))
                groups, clusters = cells.groups, predict_centroids(cells.points, model.centroids)
                tiers = model.mixing.tiers[groups]
            for rows in iter_group_chunks(tiers, step_size):
                tier = tiers[rows[0]]
                structured = (
                    np.empty((len(rows), 0), np.float32)
                    if model is None
                    else model.predict_prior(cells.take(rows), tier)
                )
                expected = _assemble_prior(totals[rows], part.profile, part.genes, structured)
                labels = groups[rows] + part.first_group, clusters[rows] + part.first_cluster
                yield Prior(part_rows[rows], counts[rows], expected, *labels, part, tier)

    def get_cluster_coordinates(self) -> Array:
        """Return the clusters' centroids, with parts further apart than any two of one part."""
        centroids = [
            part.state_model.centroids if part.state_model else np.zeros((1, 1))
            for part in self.parts
        ]
        # Each part's points lie in the unit ball, so they are at most 2 apart.
        padded = [np.pad(points, ((0, 0), (0, 1)), constant_values=2) for points in centroids]
        return np.asarray(block_diag(*padded))

    def predict_groups(self, X: CSR) -> Array:
        """Return the coarse group of each row."""
        part_labels, groups = self.partition.predict(X), np.zeros(X.shape[0], np.int64)
        for rows in iter_group_chunks(part_labels, X.shape[0]):
            part = self.parts[part_labels[rows[0]]]
            groups[rows] = part.first_group
            if (model := part.state_model) is not None:
                points = model.embedding.transform(take_columns(X[rows], part.genes))
                groups[rows] += model.coarse_groups.predict(points)
        return groups


@compile_kernel()
def _assemble_prior(totals: Array, profile: Array, genes: Array, structured: Array) -> Array:
    out = np.empty((len(totals), len(profile)), np.float32)
    for i in range(len(out)):
        row, values = out[i], structured[i]
        for j in range(len(row)):
            row[j] = totals[i] * profile[j]
        for j in range(len(genes)):
            row[np.uint32(genes[j])] = values[j]
    return out
