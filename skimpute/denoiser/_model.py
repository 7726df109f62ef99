"""The denoiser's fitted model: a router, and a model of each part for all genes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag

from skimpute.core import (
    CLUSTER,
    EMBEDDING,
    EXPECTED,
    GROUP,
    MODEL_FIELDS,
    ChunkResult,
    Diagnostics,
    EstimatorModel,
    Layer,
    Outputs,
    nest_training_fields,
)
from skimpute.denoiser._embedding import WithinBatchEmbedding
from skimpute.denoiser._mixing import get_step_size
from skimpute.denoiser._mixture import Mixture
from skimpute.denoiser._posterior import GeneParameters, MisfitRule, apply_posterior
from skimpute.denoiser._router import PartRouter
from skimpute.denoiser._uncertainty import (
    DENOISER_LAYERS,
    Posterior,
    PosteriorFormat,
    needs_uncertainty,
)
from skimpute.preprocessing import SPIKE_OFFSET, SPIKE_SLOPE
from skimpute.utils import (
    CSR,
    Array,
    CellFeatures,
    State,
    add_fields,
    build_state,
    check_sizes,
    compile_kernel,
    compute_row_totals,
    iter_group_chunks,
    predict_centroids,
    register_state,
    rename_fields,
    scatter_rows,
    to_csr,
    to_dense,
)


@register_state(
    "tissue_model",
    {"profile": "features", "genes": "_ < features", "uncertainty_shapes": "_ features"},
    migrations=[rename_fields(state_model="mixture")],
)
class PartModel(NamedTuple):
    """The model of one part of the cells."""

    #: The pooled fraction of each gene.
    profile: Array
    #: The genes with evidence of structure within the part, and their prior.
    genes: Array
    mixture: Mixture | None
    #: For each tier, the posterior's parameters and the gamma shapes of the uncertainty.
    parameters: list[GeneParameters]
    uncertainty_shapes: Array
    rescale: bool
    first_group: int
    first_cluster: int
    misfit: MisfitRule | None


class _Step(NamedTuple):
    """Some rows of a chunk that share a part and a tier."""

    part: PartModel
    tier: int
    rows: Array
    counts: CSR
    #: ``None`` in a part without structure.
    features: CellFeatures | None
    annotations: dict[str, Array]

    def predict_prior(self) -> tuple[Array, Array]:
        """Return the expected counts of all genes, and the cells' clusters."""
        part, totals = self.part, to_dense(compute_row_totals(self.counts))
        structured = np.empty((len(totals), 0), np.float32)
        clusters = np.full(len(totals), part.first_cluster)
        if part.mixture is not None and self.features is not None:
            structured = part.mixture.predict(self.features, self.tier)
            clusters += predict_centroids(self.features.points, part.mixture.centroids)
        check_sizes(len(part.genes), structured.shape[1])
        return _assemble_prior(totals, part.profile, part.genes, structured), clusters


def _migrate_denoiser(state: State) -> State:
    fields = nest_training_fields(state)["fields"]
    fields["parts"] = fields.pop("tissues")
    fields["format"] = build_state(
        "posterior_format",
        columns=fields["genes"] if fields.pop("is_subset") else None,
        target_sum=fields.pop("target_sum"),
        sample_seed=fields.pop("sample_seed"),
    )
    # Model format 1 had these for the output genes only, and NaN for the others.
    is_output = np.isin(np.arange(fields["n_features"]), fields["genes"])
    for name in ("weights", "gene_gain"):
        fields[name] = np.where(np.isnan(fields[name]) & ~is_output, 0, fields[name])
    return state | {"fields": fields}


@register_state(
    "denoiser_model",
    MODEL_FIELDS
    | dict.fromkeys(["qvalues", "gene_gain", "call_levels"], "features")
    | {"weights": "_ features"},
    non_finite={"call_levels": np.inf, "gain": np.nan, "gene_gain": np.nan},
    migrations=[_migrate_denoiser, add_fields(embedding=None)],
)
@dataclass(frozen=True, eq=False, kw_only=True)
class DenoiserModel(EstimatorModel):
    """Routes cells to parts, predicts their priors, and updates those with their counts."""

    router: PartRouter
    parts: list[PartModel]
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
    format: PosteriorFormat
    #: With batches, the coordinates that are returned in place of those of the parts.
    embedding: WithinBatchEmbedding | None
    spike: tuple[float, float] = (float(SPIKE_OFFSET), float(SPIKE_SLOPE))

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.isnan(self.gene_gain).any() and not np.isnan(self.gain):
            raise ValueError(f"gene_gain has NaN, although gain={self.gain}.")

    @property
    def outputs(self) -> Outputs:
        return Outputs(False, DENOISER_LAYERS, self.format.columns)

    @property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(
            self.verdict, gain=self.gain, gene_qvalues=self.qvalues, call_levels=self.call_levels
        )

    def _iter_steps(self, X: CSR) -> Iterator[_Step]:
        """Yield all rows of ``X``, in steps whose dense arrays fit in the processor's cache."""
        labels, shared_points = self.router.predict(X)
        width = max([1, *(p.mixture.centroids.shape[1] for p in self.parts if p.mixture)])
        for rows in iter_group_chunks(labels, X.shape[0]):
            part, features = self.parts[labels[rows[0]]], None
            counts = X if len(rows) == X.shape[0] else X[rows]
            groups, tiers = np.full(len(rows), part.first_group), np.zeros(len(rows), int)
            points = np.zeros((len(rows), width))
            if part.mixture is not None:
                features = part.mixture.build_cell_features(counts, part.genes)
                groups, tiers = groups + features.groups, part.mixture.tiers[features.groups]
                points[:, : features.points.shape[1]] = features.points
            groups[np.diff(counts.indptr) == 0] = -1
            points = to_dense(np.hstack([shared_points[rows], points]))
            for step in iter_group_chunks(tiers, get_step_size(X.shape[1])):
                yield _Step(
                    part,
                    tiers[step[0]],
                    rows[step],
                    counts[step],
                    features and features.take(step),
                    {GROUP: groups[step], EMBEDDING: points[step]},
                )

    def _update_prior(self, step: _Step, estimate: Array, with_uncertainty: bool) -> Posterior:
        """Return the posterior of a step; its prior ``estimate`` is overwritten."""
        part, counts = step.part, step.counts
        update = partial(
            apply_posterior, rescale=part.rescale, misfit=part.misfit, spike=self.spike
        )
        parameters, mean, shapes = part.parameters[step.tier], np.empty(0), np.empty(0)
        if with_uncertainty:
            # An off gene's expected count is small but not zero.
            mean = estimate.copy()
            update(mean, counts, parameters._replace(off_level=np.zeros_like(parameters.off_level)))
            shapes = to_dense(counts) + part.uncertainty_shapes[step.tier]
            # The cell's true depth is gamma too, with its total plus 1 as shape and mean.
            depth_shapes = to_dense(compute_row_totals(counts))[:, None] + 1
            shapes *= depth_shapes / (shapes + depth_shapes + 1)
            mean *= depth_shapes / np.maximum(depth_shapes - 1, 1)
        update(estimate, counts, parameters)
        return Posterior(counts, estimate, mean, shapes, self.call_levels)

    def _transform(
        self, chunk: CSR, batch_codes: Array | None, layers: Sequence[Layer]
    ) -> ChunkResult:
        result, n_rows = ChunkResult({}, {}), chunk.shape[0]
        for step in self._iter_steps(X := to_csr(chunk)):
            values: dict[Layer, Array] = {}
            if EXPECTED in layers:
                values[EXPECTED], step.annotations[CLUSTER] = step.predict_prior()
            elif layers:
                prior, clusters = step.predict_prior()
                codes = None if batch_codes is None else batch_codes[step.rows]
                self.batch_factors.apply(prior, codes, clusters)
                posterior = self._update_prior(step, prior, needs_uncertainty(layers))
                values = self.format.compute_layers(posterior, layers)
            scatter_rows(result.layers, n_rows, step.rows, values)
            scatter_rows(result.annotations, n_rows, step.rows, step.annotations)
        if self.embedding is not None and EXPECTED not in layers:
            result.annotations[EMBEDDING] = self.embedding.transform(X)
        return result

    def get_cluster_coordinates(self) -> Array:
        """Return the clusters' centroids, with parts further apart than any two of one part."""
        centroids = [p.mixture.centroids if p.mixture else np.zeros((1, 1)) for p in self.parts]
        # Each part's points lie in the unit ball, so they are at most 2 apart.
        padded = [np.pad(points, ((0, 0), (0, 1)), constant_values=2) for points in centroids]
        return np.asarray(block_diag(*padded))

    def select_genes(self, genes: Array | None, target_sum: float | None = None) -> Self:
        """Return this model with other output columns, ``None`` being all, and another scale."""
        return replace(
            self,
            genes=np.arange(self.n_features) if genes is None else genes,
            format=self.format._replace(columns=genes, target_sum=target_sum),
        )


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
