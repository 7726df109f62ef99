"""Cells resampled from real data, for timing at any size."""

import numpy as np
import scipy.sparse as sp
from sklearn.utils import gen_batches

from benchmarks.common import load_dataset
from skimpute.utils import to_csr


def resample_cells(n_cells, name="pbmc3k", seed=0):
    """Return Poisson draws from means of five cells of one label, over genes seen in 10 cells."""
    X, labels = load_dataset(name, min_cells=10)
    rng = np.random.default_rng(seed)
    members = [np.flatnonzero(labels == k) for k in range(labels.max() + 1)]
    chunks = []
    for rows in gen_batches(n_cells, 5000):
        sources = np.concatenate(
            [rng.choice(members[k], 5) for k in rng.choice(labels, rows.stop - rows.start)]
        )
        weights = sp.csr_matrix(
            (np.full(len(sources), 0.2), sources, np.arange(0, len(sources) + 1, 5)),
            (len(sources) // 5, X.shape[0]),
        )
        means = weights @ X
        means.data = rng.poisson(means.data).astype(np.float32)
        chunks.append(to_csr(means))
    return sp.vstack(chunks, format="csr")
