"""The denoiser's fitted model: a router, and a model of each part for all genes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag
from sklearn.utils import gen_batches

from skimpute.imputers._groups import iter_group_chunks
from skimpute.imputers._model import EMBEDDING, GROUP, SAMPLE_MODEL_FIELDS, SampleModel
from skimpute.imputers.stacking._mixture import get_step_size
from skimpute.imputers.stacking._posterior import GeneParameters, MisfitRule, apply_posterior
from skimpute.imputers.stacking._router import TissueRouter
from skimpute.imputers.stacking._state_model import StateModel
from skimpute.imputers.stacking._uncertainty import Posterior, PosteriorModel
from skimpute.preprocessing import SPIKE_OFFSET, SPIKE_SLOPE
from skimpute.utils import (
    CSR,
    MIN_POOLED_CELLS,
    Array,
    CellFeatures,
    check_sizes,
    compile_kernel,
    compute_row_totals,
    register_state,
    scatter_rows,
    take_columns,
    to_dense,
)


@register_state(
    "tissue_model",
    {"profile": "features", "genes": "_ < features", "uncertainty_shapes": "_ features"},
)
class TissueModel(NamedTuple):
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
    misfit: MisfitRule | None


class _RoutedCells(NamedTuple):
    """The rows of a chunk that belong to one part."""

    tissue: TissueModel
    rows: Array
    counts: CSR
    #: ``None`` in a part without structure.
    features: CellFeatures | None
    annotations: dict[str, Array]


class _Prior(NamedTuple):
    """The prior of some rows of a chunk, which share a part and a tier."""

    tissue: TissueModel
    tier: int
    rows: Array
    counts: CSR
    expected: Array
    clusters: Array
    annotations: dict[str, Array]


@register_state(
    "denoiser_model",
    SAMPLE_MODEL_FIELDS
    | dict.fromkeys(["qvalues", "gene_gain", "call_levels"], "features")
    | {"weights": "_ features"},
    reveals=lambda model: (
        f"a profile of only {model.n_cells} cells" * (model.n_cells < MIN_POOLED_CELLS)
    ),
)
@dataclass(frozen=True, eq=False, kw_only=True)
class DenoiserModel(PosteriorModel, SampleModel):
    """Routes cells to parts, predicts their priors, and updates those with their counts."""

    router: TissueRouter
    tissues: list[TissueModel]
    #: The index of the part with the most cells that has structure.
    largest_part: int
    qvalues: Array
    call_levels: Array
    candidate_names: list[str]
    #: Each candidate's mean weight for each gene.
    weights: Array
    gain: float
    gene_gain: Array
    verdict: str
    spike: tuple[float, float] = (float(SPIKE_OFFSET), float(SPIKE_SLOPE))

    def _route_cells(self, X: CSR) -> Iterator[_RoutedCells]:
        labels, shared_points = self.router.predict(X)
        width = max([1, *(t.state_model.centroids.shape[1] for t in self.tissues if t.state_model)])
        for rows in iter_group_chunks(labels, X.shape[0]):
            tissue, features = self.tissues[labels[rows[0]]], None
            counts = X if len(rows) == X.shape[0] else X[rows]
            groups, points = np.full(len(rows), tissue.first_group), np.zeros((len(rows), width))
            if tissue.state_model is not None:
                features = tissue.state_model.build_cell_features(
                    take_columns(counts, tissue.genes)
                )
                groups += features.groups
                points[:, : features.points.shape[1]] = features.points
            annotations = {
                GROUP: np.where(np.diff(counts.indptr) > 0, groups, -1),
                EMBEDDING: to_dense(np.hstack([shared_points[rows], points])),
            }
            yield _RoutedCells(tissue, rows, counts, features, annotations)

    def _iter_priors(self, X: CSR) -> Iterator[_Prior]:
        """Yield the priors of all rows of ``X``, in steps that fit in the processor's cache."""
        for cells in self._route_cells(X):
            tissue, totals = cells.tissue, to_dense(compute_row_totals(cells.counts))
            for tier, rows, clusters, structured in _iter_structured_priors(cells):
                check_sizes(len(tissue.genes), structured.shape[1])
                yield _Prior(
                    tissue,
                    tier,
                    cells.rows[rows],
                    cells.counts[rows],
                    _assemble_prior(totals[rows], tissue.profile, tissue.genes, structured),
                    clusters + tissue.first_cluster,
                    {name: values[rows] for name, values in cells.annotations.items()},
                )

    def iter_posteriors(
        self, X: CSR, batch_codes: Array | None, with_uncertainty: bool
    ) -> Iterator[tuple[Array, Posterior, dict[str, Array]]]:
        for tissue, tier, rows, counts, estimate, clusters, annotations in self._iter_priors(X):
            self.batch_factors.apply(
                estimate, None if batch_codes is None else batch_codes[rows], clusters
            )
            update = partial(
                apply_posterior, rescale=tissue.rescale, misfit=tissue.misfit, spike=self.spike
            )
            parameters, mean, shapes = tissue.parameters[tier], np.empty(0), np.empty(0)
            if with_uncertainty:
                # An off gene's expected count is small but not zero.
                mean = estimate.copy()
                update(
                    mean, counts, parameters._replace(off_level=np.zeros_like(parameters.off_level))
                )
                shapes = to_dense(counts) + tissue.uncertainty_shapes[tier]
                # The cell's true depth is uncertain too: gamma, with its total plus 1 as shape and
                # mean.
                depth_shapes = to_dense(compute_row_totals(counts))[:, None] + 1
                shapes *= depth_shapes / (shapes + depth_shapes + 1)
                mean *= depth_shapes / np.maximum(depth_shapes - 1, 1)
            update(estimate, counts, parameters)
            yield rows, Posterior(counts, estimate, mean, shapes, self.call_levels), annotations

    def _predict_expected(self, chunk: CSR) -> tuple[CSR, Array, Array]:
        expected, clusters = np.empty(chunk.shape, np.float32), np.empty(chunk.shape[0], np.int64)
        for prior in self._iter_priors(chunk):
            expected[prior.rows], clusters[prior.rows] = prior.expected, prior.clusters
        return chunk, expected, clusters

    def _annotate(self, chunk: CSR, batch_codes: Array | None) -> dict[str, Array]:
        annotations: dict[str, Array] = {}
        for cells in self._route_cells(chunk):
            scatter_rows(annotations, chunk.shape[0], cells.rows, cells.annotations)
        return annotations

    def get_cluster_coordinates(self) -> Array:
        """Return the clusters' centroids, with parts further apart than any two of one part."""
        centroids = [
            t.state_model.centroids if t.state_model else np.zeros((1, 1)) for t in self.tissues
        ]
        # Each part's points lie in the unit ball, so they are at most 2 apart.
        padded = [np.pad(points, ((0, 0), (0, 1)), constant_values=2) for points in centroids]
        return np.asarray(block_diag(*padded))

    def select_genes(self, genes: Array | None) -> Self:
        """Return this model with other output columns; ``None`` is all."""
        return replace(
            self,
            genes=np.arange(self.n_features) if genes is None else genes,
            is_subset=genes is not None,
        )

    def annotate_genes(self) -> dict[str, Array]:
        return {"qvalue": self.qvalues}

    def describe_fit(self) -> dict[str, Any]:
        return {"gain": np.array([self.gain]), "verdict": self.verdict}

    def get_attributes(self) -> dict[str, Any]:
        largest = self.tissues[self.largest_part].state_model
        return super().get_attributes() | {
            "gain_": self.gain,
            "gene_gain_": self.gene_gain[self.genes],
            "gene_qvalues_": self.qvalues[self.genes],
            "weights_": dict(zip(self.candidate_names, self.weights[:, self.genes], strict=True)),
            "verdict_": self.verdict,
            "n_parts_": len(self.tissues),
            "candidates_": largest.candidates if largest else {},
        }


def _iter_structured_priors(cells: _RoutedCells) -> Iterator[tuple[int, Array, Array, Array]]:
    """Yield a tier, indices of some of its cells, their clusters, and their structured priors."""
    model, features = cells.tissue.state_model, cells.features
    if model is None or features is None:
        clusters = np.zeros(len(cells.rows), np.int64)
        for rows in iter_group_chunks(clusters, get_step_size(cells.counts.shape[1])):
            yield 0, rows, clusters[rows], np.empty((len(rows), 0), np.float32)
        return
    clusters, tier_rows = model.sort_cells(features)
    step_size = get_step_size(cells.counts.shape[1])
    for tier, rows in tier_rows.items():
        mixture = model.build_mixture(features.take(rows), tier)
        for step in gen_batches(len(rows), step_size):
            yield tier, rows[step], clusters[rows[step]], mixture.predict(step)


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
