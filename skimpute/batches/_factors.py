"""Fitted multipliers of expected counts, by batch, cell cluster and gene."""

from typing import NamedTuple

import numpy as np

from skimpute.utils import Array, check_sizes, compile_kernel, register_state


@register_state(
    "factor_term", {"cluster_map": "_ < clusters", "genes": "genes", "values": "_ clusters genes"}
)
class FactorTerm(NamedTuple):
    """The factors of some genes, for one column of the batch labels."""

    column: int
    #: The merged label of each of the model's clusters.
    cluster_map: Array
    genes: Array
    #: Shape (n_levels + 1, n_merged_clusters, len(genes)). The last level is all ones, for the code
    #: -1. A term with only one level applies to all batches.
    values: Array


@register_state("batch_factors")
class BatchFactors(NamedTuple):
    """The levels of each column of ``batch``, and the terms whose factors multiply."""

    levels: list[Array]
    terms: list[FactorTerm]

    def apply(self, expected: Array, batch_codes: Array | None, clusters: Array) -> None:
        """Multiply the rows of ``expected`` by their factors, in place."""
        if batch_codes is None:
            return
        for column, cluster_map, genes, values in self.terms:
            if not 0 <= genes.min() <= genes.max() < expected.shape[1]:
                raise ValueError(f"The batch factors are not for {expected.shape[1]} genes.")
            check_sizes(len(expected), len(batch_codes), len(clusters))
            levels = np.zeros(len(expected), np.int32)
            if len(values) > 1:
                levels = np.minimum(batch_codes[:, column], len(values) - 1) % len(values)
            _multiply_rows(expected, genes, values, levels, cluster_map[clusters])


@compile_kernel()
def _multiply_rows(
    expected: Array, genes: Array, values: Array, levels: Array, clusters: Array
) -> None:
    for i in range(len(expected)):
        factors = values[levels[i], clusters[i]]
        for j in range(len(genes)):
            expected[i, genes[j]] *= factors[j]
