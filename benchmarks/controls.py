"""Negative controls and uncertainty."""

import anndata
import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import pdist, squareform
from scipy.stats import false_discovery_control, mannwhitneyu, ttest_ind

from benchmarks.common import (
    average_seeds,
    load_dataset,
    print_table,
)
from skimpute import StackingDenoiser
from skimpute.analysis import find_differential_genes
from skimpute.datasets import make_counts
from skimpute.metrics import (
    append_null_genes,
    null_gene_rate,
    off_target_level,
    pair_leak,
)
from skimpute.model_selection import split_molecules
from skimpute.preprocessing import compute_log_pca
from skimpute.utils import to_csr
from tests.helpers import to_array
from tests.measures import (
    UMI_SETS,
    compute_fractions,
    compute_held_out_coverage,
    compute_null_pair_rate,
    compute_truth_coverage,
)

_THIRDS = ("Low genes", "Middle", "High")


def _denoise_counts(X, seed, batch=None):
    return StackingDenoiser(random_state=seed).fit_transform(X, batch=batch)


def _compute_hit_rate(X, labels, pair, genes):
    """Return the fraction of ``genes`` that the cell-level test calls between two labels."""
    table = find_differential_genes(anndata.AnnData(X, {"label": labels}), "label", *pair)
    return table["qvalue"][table["gene"].isin(genes.astype(str))].lt(0.05).sum() / len(genes)


def _measure_closest_types(X, labels, seed):
    """Redraw as null, in the two nearest labels, the genes that do not differ between them."""
    rng, points = np.random.default_rng(seed), compute_log_pca(to_csr(X))
    large = np.flatnonzero(np.bincount(labels) >= 0.05 * len(labels))
    distances = squareform(pdist([points[labels == label].mean(axis=0) for label in large]))
    pair = large[
        list(
            np.unravel_index(
                (distances + np.diag(np.full(len(large), np.inf))).argmin(), distances.shape
            )
        )
    ]
    rows, counts = np.isin(labels, pair), to_array(X)
    is_first, totals = labels[rows] == pair[0], counts[rows].sum(axis=1, keepdims=True)
    genes = np.flatnonzero((counts[rows] > 0).mean(axis=0) >= 0.05)
    fractions = counts[rows][:, genes] / totals
    genes = genes[
        ttest_ind(fractions[is_first], fractions[~is_first], equal_var=False).pvalue > 0.2
    ]
    means = totals * counts[rows][:, genes].sum(axis=0) / totals.sum()
    counts[np.ix_(rows, genes)] = rng.poisson(rng.gamma(5, means / 5))
    denoiser = StackingDenoiser(random_state=seed).fit(counts := sp.csr_matrix(counts))
    row = {"Closest types, cell-level test": _compute_hit_rate(counts, labels, pair, genes)}
    for name, values in {
        "denoised": denoiser.transform(counts[rows]),
        "posterior draw": denoiser.sample_posterior(counts[rows], seed),
    }.items():
        fractions = compute_fractions(values, genes)
        pvalues = mannwhitneyu(fractions[is_first], fractions[~is_first]).pvalue
        row[f"Closest types, {name}"] = np.mean(
            false_discovery_control(np.nan_to_num(pvalues, nan=1)) < 0.05
        )
    return row


def _measure_controls(name, seed):
    X, labels = load_dataset(name, min_cells=1)
    null = _denoise_counts(append_null_genes(X, random_state=seed), seed)
    denoised = null[:, : X.shape[1]]
    level, zeros = off_target_level(X, denoised, labels)
    row = {
        "Null genes": null_gene_rate(null, labels),
        "Null pairs": compute_null_pair_rate(null),
        "Off-target level": level,
        "Zeros kept": zeros,
        "Pair leak": pair_leak(X, denoised, labels),
    }
    return row | _measure_closest_types(X, labels, seed)


def run_controls():
    print_table(
        [{"Data": name, **average_seeds(_measure_controls, name)} for name in UMI_SETS],
    )


def _measure_simulated_uncertainty(options, seed):
    X, truth, _ = make_counts(1500, **{"n_genes": 2000} | options, random_state=seed)
    denoiser = StackingDenoiser(random_state=seed).fit(X)
    genes = np.argsort(-X.getnnz(axis=0))[: X.shape[1] // 2 : 5]
    expected, raw, mean = (
        np.corrcoef(compute_fractions(values, genes).T)
        for values in (truth, X, denoiser.transform(X))
    )
    estimates = {
        "corrected": denoiser.estimate_gene_correlation(X, genes),
        "raw": raw,
        "mean": mean,
    }
    errors = {
        f"RMSE of r, {name}": np.sqrt(np.mean((values - expected) ** 2))
        for name, values in estimates.items()
    }
    return dict(zip(_THIRDS, compute_truth_coverage(denoiser, X, truth), strict=True)) | errors


def _measure_held_out_coverage(name, seed):
    kept, held = split_molecules(load_dataset(name, min_cells=10)[0], random_state=seed)
    denoiser = StackingDenoiser(random_state=seed).fit(kept)
    coverage = compute_held_out_coverage(
        denoiser, kept[::5], held[::5], np.random.default_rng(seed)
    )
    return dict(zip(_THIRDS, coverage, strict=True))


def run_uncertainty():
    rows = [
        {"Data": setting, **average_seeds(_measure_simulated_uncertainty, {"setting": setting})}
        for setting in ("umi", "unstructured")
    ]
    shallow = {"setting": "umi", "depth": 5, "n_genes": 300}
    rows.append({"Data": "5 molecules", **average_seeds(_measure_simulated_uncertainty, shallow)})
    rows += [
        {"Data": name, **average_seeds(_measure_held_out_coverage, name)} for name in UMI_SETS[:2]
    ]
    print_table(rows)
