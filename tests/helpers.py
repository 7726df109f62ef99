"""Test data, and degenerate imputers that the scorers must not reward."""

import os
from functools import cache
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.metrics import pairwise_distances_argmin

from skimpute import CPARIImputer, StackingDenoiser, TsImputer
from skimpute.datasets import make_counts

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("SKIMPUTE_DATA", "missing")).resolve()
IMPUTER_CLASSES = [TsImputer, CPARIImputer]
ESTIMATOR_CLASSES = [*IMPUTER_CLASSES, StackingDenoiser]
SEEDS = (0, 1, 2)


def get_reference_path(*parts):
    """Return a path in the reference data, or skip the test."""
    path = DATA.joinpath(*parts)
    if not path.exists():
        report = pytest.fail if os.environ.get("SKIMPUTE_REQUIRE_DATA") else pytest.skip
        report(f"SKIMPUTE_DATA does not point at a directory with {'/'.join(parts)}")
    return path


@cache
def load_reference_dataset(name, min_cells=0):
    adata = anndata.read_h5ad(get_reference_path("data", f"{name}.h5ad"))
    return adata.X[:, adata.X.getnnz(axis=0) >= min_cells], adata.obs["label"].cat.codes.to_numpy()


def to_array(X):
    return X.toarray() if sp.issparse(X) else np.asarray(X)


def assert_close(a, b):
    """Equal within float32 rounding."""
    np.testing.assert_allclose(to_array(a), to_array(b), rtol=2e-4, atol=1e-5)


def make_small_counts(n_cells=150, n_genes=240, seed=0):
    """Sparse UMI counts in three clear groups, and the groups."""
    X, _, groups = make_counts(
        n_cells, n_genes, 3, setting="umi", depth=2 * n_genes, de_share=0.3, random_state=seed
    )
    return X, groups


def make_small_adata(n_cells=150, n_genes=240):
    X, groups = make_small_counts(n_cells, n_genes)
    obs = pd.DataFrame(
        {"type": pd.Categorical(groups.astype(str)), "batch": np.resize(["a", "b"], n_cells)},
        index=[f"cell{i}" for i in range(n_cells)],
    )
    return anndata.AnnData(X, obs, pd.DataFrame(index=[f"gene{j}" for j in range(n_genes)]))


def make_tenfold_depth_counts(n_groups=3, n_cells=450, n_genes=1000, seed=0):
    """Clear groups of cells whose depths vary tenfold."""
    rng = np.random.default_rng(seed)
    groups = rng.integers(n_groups, size=n_cells)
    profiles = rng.lognormal(0, 1.3, n_genes) * np.where(
        rng.random((n_groups, n_genes)) < 0.1, 6, 1
    )
    profiles /= profiles.sum(axis=1, keepdims=True)
    depths = 3000 * 10 ** rng.uniform(-0.5, 0.5, (n_cells, 1))
    rates = profiles[groups] * depths * rng.gamma(10, 0.1, (n_cells, n_genes))
    return sp.csr_matrix(rng.poisson(rates)), groups


def make_rare_population(n_cells, fraction, n_genes=1000, n_groups=4, seed=0):
    """Return UMI counts in which a few cells have 20 markers, which cells, and which genes."""
    X, _, _ = make_counts(n_cells, n_genes, n_groups, setting="umi", depth=800, random_state=seed)
    rng = np.random.default_rng(seed)
    rare = np.arange(n_cells) % round(1 / fraction) == 7
    markers = rng.poisson(np.where(rare[:, None], 3, 0.1), (n_cells, 20))
    return sp.hstack([sp.csr_matrix(markers), X], format="csr"), rare, np.arange(20)


def compute_log_fold_change(X, rare, genes):
    X = sp.csr_matrix(X) if sp.issparse(X) else X
    fractions = to_array(X[:, genes]) / np.asarray(X.sum(axis=1)).reshape(-1, 1)
    return np.log(fractions[rare].mean(axis=0) / fractions[~rare].mean(axis=0)).mean()


class Collapser(TransformerMixin, BaseEstimator):
    """Replaces each cell by the mean of one of several arbitrary groups."""

    def __init__(self, n_groups=5, random_state=0):
        self.n_groups = n_groups
        self.random_state = random_state

    def fit(self, X, y=None):
        groups = self._assign_groups(X)
        self.means_ = np.array(
            [np.asarray(X[groups == g].mean(axis=0)).ravel() for g in range(self.n_groups)]
        )
        return self

    def _assign_groups(self, X):
        return np.random.default_rng(self.random_state).permutation(X.shape[0]) % self.n_groups

    def transform(self, X):
        return self.means_[self._assign_groups(X)]


class Memorizer(TransformerMixin, BaseEstimator):
    """Returns its stored copy of any cell that it recognises, and other cells as they are."""

    def fit(self, X, y=None):
        self.cells_ = to_array(X).astype(float)
        return self

    def transform(self, X):
        X = to_array(X).astype(float)
        stored = self.cells_[pairwise_distances_argmin(np.log1p(X), np.log1p(self.cells_))]
        recognised = (stored >= X).all(axis=1) | (np.mean(stored == X, axis=1, where=X > 1) > 0.7)
        return np.where(recognised[:, None], stored, X)


def list_files():
    return sorted(os.listdir())


#: Transforms that users apply to counts, with float32 results.
TRANSFORMS = {
    "cpm": lambda X: sp.csr_matrix(X.multiply(1e6 / np.asarray(X.sum(axis=1))), dtype=np.float32),
    "log1p": lambda X: (TRANSFORMS["cpm"](X) / 100).log1p().astype(np.float32),
    "log2": lambda X: (X.astype(float).log1p() / np.log(2)).astype(np.float32),
    "sqrt": lambda X: X.astype(np.float32).sqrt(),
}


def make_continuous_counts(seed=0):
    """Counts on which each of the denoiser's five candidates gets weight."""
    rng = np.random.default_rng(seed)
    return sp.csr_matrix(
        rng.poisson(2 * np.exp(rng.normal(size=(600, 3)) @ rng.normal(0, 0.4, (3, 200))))
    )
