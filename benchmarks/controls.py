"""Negative controls, uncertainty, batches and outside truth."""

import logging
import warnings

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.spatial.distance import pdist, squareform
from scipy.stats import false_discovery_control, mannwhitneyu, poisson, ttest_ind

from benchmarks import peers
from benchmarks.common import (
    average_seeds,
    get_data_path,
    load_dataset,
    print_table,
    run_parts,
)
from skimpute import StackingDenoiser, impute
from skimpute.adapters._methods import METHODS
from skimpute.analysis import find_differential_genes
from skimpute.datasets import make_counts
from skimpute.metrics import (
    append_null_genes,
    kmeans_ari,
    molecule_gain,
    null_gene_rate,
    off_target_level,
    pair_leak,
)
from skimpute.model_selection import split_molecules
from skimpute.preprocessing import compute_log_pca
from skimpute.utils import compute_row_totals, to_csr
from tests.helpers import to_array
from tests.measures import (
    ATLAS_SETS,
    UMI_SETS,
    compute_atlas_retention,
    compute_fractions,
    compute_held_out_coverage,
    compute_log2_fold_change,
    compute_null_pair_rate,
    compute_protein_agreement,
    compute_same_batch_fraction,
    compute_truth_coverage,
)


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
        "mean": denoiser.transform(counts[rows]),
        "draw": denoiser.sample_posterior(counts[rows], seed),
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
    denoised = _denoise_counts(X, seed)
    level, zeros = off_target_level(X, denoised, labels)
    row = {
        "Null genes": null_gene_rate(null, labels),
        "Null pairs": compute_null_pair_rate(null),
        "Off-target level": level,
        "Zeros kept": zeros,
        "Pair leak": pair_leak(X, denoised, labels),
        "Null genes, cell-level test": _compute_hit_rate(
            append_null_genes(X, random_state=seed),
            labels,
            np.argsort(-np.bincount(labels))[:2],
            np.arange(300) + X.shape[1],
        ),
    }
    return row | _measure_closest_types(X, labels, seed)


def run_controls():
    print_table(
        "Negative controls",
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
    return dict(enumerate(compute_truth_coverage(denoiser, X, truth), 1)) | errors


def _measure_held_out_coverage(name, seed):
    kept, held = split_molecules(load_dataset(name, min_cells=10)[0], random_state=seed)
    denoiser = StackingDenoiser(random_state=seed).fit(kept)
    return dict(
        enumerate(
            compute_held_out_coverage(denoiser, kept[::5], held[::5], np.random.default_rng(seed)),
            1,
        )
    )


def run_uncertainty():
    rows = [
        {"Data": setting, **average_seeds(_measure_simulated_uncertainty, {"setting": setting})}
        for setting in ("umi", "unstructured")
    ]
    shallow = {"setting": "umi", "depth": 5, "n_genes": 300}
    rows.append({"Data": "5 molecules", **average_seeds(_measure_simulated_uncertainty, shallow)})
    rows += [{"Data": name, **average_seeds(_measure_held_out_coverage, name)} for name in UMI_SETS]
    print_table("Coverage of 90% intervals by third of the genes, and error of correlations", rows)


#: Two more sets; in each atlas, three sets are cut to 1,000 cells or fewer.
_LARGER_ATLAS = dict.fromkeys([*ATLAS_SETS, "pig_airway_7donors", "papalexi_crispr"], 2500)
ATLASES = {
    "Six sets": dict.fromkeys(ATLAS_SETS),
    "Eight sets": _LARGER_ATLAS
    | {"pig_airway_7donors": 600, "mouse_bladder_2100": 400, "papalexi_crispr": 1000},
    "Eight sets, others cut": _LARGER_ATLAS
    | {"worm_neuron": 700, "kang_ifnb": 500, "pbmc1k_v3": 300},
}


def run_atlas():
    rows = [
        {"Atlas": name, **average_seeds(compute_atlas_retention, sizes)}
        for name, sizes in ATLASES.items()
    ]
    print_table("Excess gain retained in a mixed atlas", rows)


def _apply_decision_step(values, totals):
    """Return the values that minimise the Open Problems error, given Poisson rates."""
    depth, grid = totals[:, None] / 9, np.arange(60)
    rates = compute_fractions(values, slice(None)) * depth
    result = np.empty(rates.shape)
    knots = np.geomspace(1e-6, 30, 200)
    probabilities = poisson.pmf(grid, knots[:, None])
    for row, (rate, scale) in enumerate(zip(rates, 1e4 / depth, strict=True)):
        expected_log = np.interp(rate, knots, probabilities @ np.log1p(grid * scale), left=0)
        result[row] = np.where(rate > knots[-1], rate * scale, np.expm1(expected_log))
    result[np.arange(len(result)), result.argmax(axis=1)] += np.maximum(1e4 - result.sum(axis=1), 0)
    return result


def _measure_outside_truth(seed):
    adata = anndata.read_h5ad(get_data_path("cite_pbmc"))
    adata = adata[:, adata.X.getnnz(axis=0) > 0]
    row = {}
    for name, values in {
        "raw": adata.X,
        "denoiser": _denoise_counts(adata.X, seed),
        "MAGIC": peers.compute_magic_counts(adata.X)[0],
    }.items():
        row[f"Protein agreement, {name}"] = compute_protein_agreement(adata, values)
    train, test = split_molecules(load_dataset("pbmc1k_v3")[0], 0.1, random_state=seed)

    def compute_error(values):
        return np.mean(
            (
                np.log1p(1e4 * compute_fractions(values, slice(None)))
                - np.log1p(1e4 * compute_fractions(test, slice(None)))
            )
            ** 2
        )

    default, linear = peers.compute_magic_counts(train)
    for name, values in {
        "denoiser": _denoise_counts(train, seed),
        "MAGIC": default,
        "MAGIC linear": linear,
    }.items():
        row[f"Scaled MSE, {name}"] = 1 - compute_error(values) / compute_error(train)
        row[f"With the step, {name}"] = 1 - compute_error(
            _apply_decision_step(values, compute_row_totals(train))
        ) / compute_error(train)
    return row


def run_outside():
    print_table(
        "Outside truth",
        [
            {"Measure": name, "Value": value}
            for name, value in average_seeds(_measure_outside_truth).items()
        ],
    )


def _impute_counts(X, method, seed, **columns):
    adata = anndata.AnnData(X, pd.DataFrame(columns, index=np.arange(X.shape[0]).astype(str)))
    return impute(adata, METHODS[method](random_state=seed), copy=True).layers["imputed"]


def _measure_batches(name, seed):
    (X, labels), rng, row = load_dataset(name, min_cells=1), np.random.default_rng(seed), {}
    is_high, is_largest = rng.random(len(labels)) < 0.5, labels == np.bincount(labels).argmax()
    random_batches = {
        n_batches: rng.integers(n_batches, size=len(labels)) for n_batches in (2, 4, 20)
    }

    def impute_shifted(method, fold_change):
        counts = append_null_genes(X, 30, min_mean=0.1, fold_change=fold_change, random_state=seed)
        return _impute_counts(counts, method, seed, condition=is_high)

    for method in METHODS:
        plain, differences = _impute_counts(X, method, seed), []
        for batch in random_batches.values():
            imputed = _impute_counts(X, method, seed, donor=batch)
            differences.append(
                compute_same_batch_fraction(imputed, batch)
                - compute_same_batch_fraction(plain, batch)
            )
        row[f"Largest change of same-batch neighbours, {method}"] = np.abs(differences).max()
        row[f"Change of ARI with 20 batches, {method}"] = kmeans_ari(imputed, labels) - kmeans_ari(
            plain, labels
        )
        row[f"log2 fold change, {method}"] = compute_log2_fold_change(
            impute_shifted(method, 1 + is_high), is_high, ~is_high
        )
    denoised = impute_shifted("stacking", 1 + (is_high & is_largest))
    row["The same, in the largest type only"] = compute_log2_fold_change(
        denoised, is_high & is_largest, ~is_high & is_largest
    )
    absent = impute_shifted("stacking", 1.0 * is_high)[:, -30:]
    row["Absent gene, worst of 30"] = (
        absent[~is_high].mean(axis=0) / absent[is_high].mean(axis=0)
    ).max()
    kept, held = split_molecules(X, random_state=seed)
    gains = [
        molecule_gain(kept, held, _denoise_counts(kept, seed, batch))
        for batch in (random_batches[20], None)
    ]
    return row | {"Molecule gain with 20 batches, relative": gains[0] / gains[1]}


def run_batches():
    table = pd.DataFrame(
        {name: average_seeds(_measure_batches, name) for name in ("pbmc3k", "kang_ifnb")}
    )
    print_table("Batches", table.rename_axis("Measure").reset_index())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    run_parts([run_controls, run_uncertainty, run_atlas, run_outside, run_batches])
