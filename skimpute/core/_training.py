"""What a model is fitted to, and what it remembers of that."""

from typing import NamedTuple

import numpy as np

from skimpute.utils import (
    MIN_POOLED_CELLS,
    Array,
    Sample,
    State,
    build_state,
    compute_group_sums,
    hash_rows,
    register_state,
    to_dense,
)

#: Molecules of the overall profile that are added to each cluster, about five cells' worth.
_PRIOR_MOLECULES = 10_000


class TrainingData(NamedTuple):
    """The input of an estimator's fit."""

    sample: Sample
    #: The indices of the genes that the parameters name, if any.
    named_genes: Array | None
    count_type: str
    gene_names: tuple[Array, ...]
    #: The batch of each row of the whole matrix, if any.
    strata: Array | None


@register_state(
    "training_cells",
    {"indices": "cells", "hashes": "cells", "labels": "cells"},
    describe_training_data=lambda _: "the row number, group and hash of each training cell",
)
class TrainingCells(NamedTuple):
    """The cells that a model was fitted to."""

    indices: Array
    hashes: Array
    labels: Array


def _describe_training_data(summary: "TrainingSummary") -> str:
    if summary.n_cells < MIN_POOLED_CELLS:
        return f"a profile of only {summary.n_cells} cells"
    return "the summed counts of clusters" * summary.has_counts


@register_state(
    "training_summary",
    {"cluster_profiles": "_ features", "gene_names": "features"},
    describe_training_data=_describe_training_data,
)
class TrainingSummary(NamedTuple):
    """What a model needs to know of its training data to serve as a reference."""

    n_cells: int
    count_type: str
    #: Each known naming of the input genes, such as symbols and Ensembl IDs.
    gene_names: tuple[Array, ...]
    #: Shape (n_clusters, n_features), proportional to the molecules.
    cluster_profiles: Array
    #: Whether ``cluster_profiles`` comes from the counts, and not from the model's estimates.
    has_counts: bool
    #: ``None`` in a file without training data.
    cells: TrainingCells | None


def summarize_training(
    data: TrainingData, groups: Array, cluster_estimates: Array | None = None
) -> TrainingSummary:
    """Return the summary of ``data``. Without ``cluster_estimates``, its groups are summed."""
    X, sums = data.sample.X, cluster_estimates
    if sums is None:
        sums = compute_group_sums(X, np.maximum(groups, 0), max(groups.max(), 0) + 1)
    profiles = sums + sums.sum(axis=0) * min(_PRIOR_MOLECULES / sums.sum(), 1 / len(sums))
    return TrainingSummary(
        n_cells=X.shape[0],
        count_type=data.count_type,
        gene_names=data.gene_names,
        cluster_profiles=to_dense(profiles / profiles.sum()),
        has_counts=cluster_estimates is None,
        cells=TrainingCells(data.sample.indices, hash_rows(X), groups),
    )


def nest_training_fields(state: State) -> State:
    """Migrate a model from version 1, which had the fields of its `TrainingSummary` itself."""
    fields = dict(state["fields"])
    fields["training"] = build_state(
        "training_summary",
        **{name: fields.pop(name) for name in ("n_cells", "count_type", "gene_names")},
        cluster_profiles=fields.pop("cluster_sums"),
        has_counts=True,
        cells=fields.pop("training_cells"),
    )
    return state | {"fields": fields}
