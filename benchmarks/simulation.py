"""A large UMI data set that is quick to make: 12,000 genes, 30 types, about 1,000 values a cell.

Types form six lineages and have Zipf-like fractions; the last is 0.2% of the cells. Each type has
20 markers and a gradient of its own, and a molecule is sometimes counted twice.
"""

import numba
import numpy as np
import pandas as pd
import scipy.sparse as sp

from skimpute.io._store import write_chunked_h5ad

N_GENES, N_TYPES, RARE_FRACTION = 12_000, 30, 0.002
_TABLE_SIZE = 2**19


class AtlasSimulator:
    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)

        def draw_log_changes(n, fraction, size):
            return rng.normal(0, size, (n, N_GENES)) * (rng.random((n, N_GENES)) < fraction)

        base = rng.normal(0, 1.8, N_GENES)
        logs = (
            base
            + draw_log_changes(6, 0.15, 1.0)[np.arange(N_TYPES) % 6]
            + draw_log_changes(N_TYPES, 0.05, 0.8)
        )
        self.markers = rng.permutation(np.argsort(base)[3000:9000])[: 20 * N_TYPES].reshape(-1, 20)
        for cell_type, genes in enumerate(self.markers):
            logs[cell_type, genes] = rng.normal(4, 0.3, 20)
        ends = np.exp(np.stack([logs, logs + draw_log_changes(N_TYPES, 0.05, 0.8)], axis=1))
        edges = np.cumsum(ends / ends.sum(axis=2, keepdims=True), axis=2).reshape(-1, N_GENES)
        grid = (np.arange(_TABLE_SIZE) + 0.5) / _TABLE_SIZE
        self.tables = np.array([np.searchsorted(row, grid) for row in edges], np.int16)
        fractions = 1 / np.arange(1, N_TYPES)
        self.fractions = np.append(fractions / fractions.sum() * (1 - RARE_FRACTION), RARE_FRACTION)
        self.seed = seed

    def draw_types(self, n_cells):
        return np.random.default_rng(self.seed).choice(N_TYPES, n_cells, p=self.fractions)

    def generate_chunks(self, n_cells):
        types, rng = self.draw_types(n_cells), np.random.default_rng(self.seed + 1)
        for start in range(0, n_cells, 10_000):
            selected = types[start : start + 10_000]
            depths = rng.lognormal(np.log(1650), 0.4, len(selected)).astype(int)
            parts = _draw_molecules(self.tables, selected, depths, rng)
            yield sp.csr_matrix(parts, shape=(len(selected), N_GENES))

    def draw_counts(self, n_cells):
        return sp.vstack(list(self.generate_chunks(n_cells)), format="csr")

    def write(self, path, n_cells):
        types = pd.Categorical(self.draw_types(n_cells))
        obs = pd.DataFrame({"type": types}, index=np.arange(n_cells).astype(str))
        var = pd.DataFrame(index=[f"gene{j}" for j in range(N_GENES)])
        write_chunked_h5ad(path, obs, var, self.generate_chunks(n_cells))


@numba.njit(cache=True)
def _draw_molecules(tables, types, depths, rng):
    data, indices = np.empty(depths.sum(), np.float32), np.empty(depths.sum(), np.int32)
    indptr, counts, offset = np.zeros(len(types) + 1, np.int32), np.zeros(N_GENES, np.float32), 0
    for i in range(len(types)):
        gradient = rng.random()
        for _ in range(depths[i]):
            table = tables[2 * types[i] + (rng.random() < gradient)]
            counts[table[int(rng.random() * _TABLE_SIZE)]] += 1 + (rng.random() < 0.03)
        for j in range(N_GENES):
            if counts[j]:
                data[offset], indices[offset], counts[j] = counts[j], j, 0
                offset += 1
        indptr[i + 1] = offset
    return data[:offset], indices[:offset], indptr
