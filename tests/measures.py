"""Measures and data sets that tests and benchmarks share."""

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.stats import nbinom, spearmanr
from sklearn.metrics import matthews_corrcoef
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors

from skimpute import StackingDenoiser, impute
from skimpute.metrics import molecule_gain
from skimpute.model_selection import PooledBaseline, split_molecules
from skimpute.preprocessing import compute_log_pca
from skimpute.utils import check_imputed
from tests.helpers import get_reference_path, load_reference_dataset, to_array

UMI_SETS = ["pbmc3k", "worm_neuron", "mouse_bladder_2100", "kang_ifnb", "pbmc4k_top2000"]
ATLAS_SETS = [*UMI_SETS[:4], "cite_pbmc", "pbmc1k_v3"]


def compute_fractions(X, genes):
    return to_array(X[:, genes]) / np.asarray(X.sum(axis=1)).reshape(-1, 1)


def compute_null_pair_rate(imputed, n_genes=300):
    """Return the fraction of null gene pairs with |r| > 0.2 in log1p per 10,000."""
    correlation = np.corrcoef(np.log1p(1e4 * compute_fractions(imputed, slice(-n_genes, None))).T)
    return np.mean(np.abs(correlation[np.triu_indices(n_genes, 1)]) > 0.2)


def compute_log2_fold_change(X, is_high, is_low, n_genes=30):
    """Return the median log2 ratio of the mean fractions of the last genes."""
    fractions = compute_fractions(X, slice(-n_genes, None))
    return np.median(np.log2(fractions[is_high].mean(axis=0) / fractions[is_low].mean(axis=0)))


def compute_same_batch_fraction(X, batch):
    """Return the fraction of a cell's 15 nearest neighbours that share its batch."""
    neighbors = (
        NearestNeighbors(n_neighbors=15).fit(compute_log_pca(check_imputed(X), 20)).kneighbors()[1]
    )
    return np.mean(batch[neighbors] == batch[:, None])


def split_gene_thirds(X):
    """Return the detected genes in three groups of rising level."""
    totals = np.asarray(X.sum(axis=0)).ravel()
    return np.array_split(np.argsort(totals, kind="stable")[(totals == 0).sum() :], 3)


def compute_truth_coverage(denoiser, X, truth):
    """Return the coverage of the 90% intervals in each third of the genes."""
    lower, upper = denoiser.predict_interval(X)
    is_covered = (lower <= to_array(truth)) & (to_array(truth) <= upper)
    return [is_covered[:, genes].mean() for genes in split_gene_thirds(X)]


def compute_held_out_coverage(denoiser, kept, held, rng, odds=0.25):
    """Return the same for held-out molecules, by randomised quantiles of the predictive law."""
    mean, std = (
        values.astype(float) + 1e-9
        for values in (denoiser.transform(kept), denoiser.predict_std(kept))
    )
    size, counts = (mean / std) ** 2, to_array(held)
    probability = size / (size + odds * mean)
    quantiles = nbinom.cdf(counts, size, probability) - rng.random(counts.shape) * nbinom.pmf(
        counts, size, probability
    )
    return [np.mean(np.abs(quantiles[:, genes] - 0.5) <= 0.45) for genes in split_gene_thirds(kept)]


def make_mixed_atlas(sizes, seed):
    """Return real sets, cut to their ``sizes``, with 8,000 loosely aligned genes, and labels."""
    rng, parts = np.random.default_rng(seed), []
    for name, size in sizes.items():
        X = load_reference_dataset(name)[0]
        X = X[rng.permutation(X.shape[0])[:size]] if size else X.copy()
        X.resize(X.shape[0], max(X.shape[1], 8000))
        genes = np.argsort(-X.getnnz(axis=0), kind="stable")[:8000]
        parts.append(X[:, genes[np.argsort(np.arange(8000) + rng.normal(0, 300, 8000))]])
    return sp.vstack(parts, format="csr"), np.repeat(list(sizes), [X.shape[0] for X in parts])


def compute_atlas_retention(sizes, seed):
    """Return, per set, the joint model's gain over the baseline, relative to a model of the set."""
    X, names = make_mixed_atlas(sizes, seed)
    kept, held = split_molecules(X, random_state=seed)
    joint, retention = StackingDenoiser(random_state=seed).fit(kept), {}
    for name in sizes:
        train, test = kept[names == name], held[names == name]
        models = joint, StackingDenoiser(random_state=seed).fit(train), PooledBaseline().fit(train)
        scores = [molecule_gain(train, test, model.transform(train)) for model in models]
        retention[name] = (scores[0] - scores[2]) / (scores[1] - scores[2])
    return retention


def compute_retained_effects(X, imputed, levels, control):
    """Return the odd cells' raw and imputed log2 fold changes, for the even cells' effects."""
    raw, result = (compute_fractions(values, slice(None)) for values in (X, imputed))
    is_even, effects = np.arange(len(levels)) % 2 == 0, []

    def compute_change(fractions, rows, level):
        return np.log2(
            np.divide(
                *(
                    fractions[rows & (levels == name)].mean(axis=0) + 1e-12
                    for name in (level, control)
                )
            )
        )

    for level in set(levels) - {control}:
        first, second = (raw[is_even & (levels == name)] for name in (level, control))
        # A small level without counts has a variance of 0; the control's is then the valid one.
        variance = np.maximum(first.var(axis=0), second.var(axis=0))
        error = np.sqrt(variance / len(first) + second.var(axis=0) / len(second))
        genes = (np.abs(compute_change(raw, is_even, level)) > 0.5) & (
            np.abs(first.mean(axis=0) - second.mean(axis=0)) > 4 * error
        )
        # A gene without counts on one side has no finite fold change.
        genes &= np.abs(compute_change(raw, ~is_even, level)) < 15
        effects.append([compute_change(values, ~is_even, level)[genes] for values in (raw, result)])
    return np.hstack(effects)


#: The genes of cite_pbmc that have an antibody.
PROTEINS = {
    "CD3E": "CD3",
    "CD4": "CD4",
    "CD8A": "CD8a",
    "CD14": "CD14",
    "FCGR3A": "CD16",
    "NCAM1": "CD56",
    "CD19": "CD19",
    "IL7R": "CD127",
    "ITGAX": "CD11c",
}


def get_protein_logs(adata):
    """Return the logs of all antibodies; those of `PROTEINS` are named after their genes."""
    genes = {protein.upper(): gene for gene, protein in PROTEINS.items()}
    return np.log1p(adata.obsm["protein"]).rename(
        columns=lambda name: genes.get(name.upper(), name)
    )


def compute_protein_agreement(adata, values):
    """Return the mean Spearman correlation of the genes' fractions with their centred proteins."""
    logs = get_protein_logs(adata)
    logs = logs.sub(logs.mean(axis=1), axis=0)
    fractions = compute_fractions(values, adata.var_names.get_indexer(list(PROTEINS)))
    return np.mean(
        [spearmanr(fractions[:, j], logs[gene]).statistic for j, gene in enumerate(PROTEINS)]
    )


def compute_call_agreement(adata, calls):
    """Return the mean Matthews correlation of ``calls > 0`` with the clearly bimodal antibodies."""
    scores = []
    for gene, logs in get_protein_logs(adata)[list(PROTEINS)].items():
        mixture = GaussianMixture(2, covariance_type="tied", random_state=0).fit(
            values := logs.to_numpy()[:, None]
        )
        if np.ptp(mixture.means_) > 3 * np.sqrt(mixture.covariances_.item()):
            is_called = to_array(calls[:, [adata.var_names.get_loc(gene)]]).ravel() > 0
            scores.append(
                matthews_corrcoef(mixture.predict(values) == mixture.means_.argmax(), is_called)
            )
    return np.mean(scores)


TRUTH_SETS = ["rna_mixtures_celseq2", "cell_lines_bulk"]


def split_deep_counts(name, seed):
    """Return a deep set thinned to a median total of 2,500, the other molecules, and the set."""
    adata = anndata.read_h5ad(get_reference_path("data", f"{name}.h5ad"))
    share = 1 - 2500 / np.median(np.asarray(adata.X.sum(axis=1)))
    shallow, deep = split_molecules(adata.X, share, random_state=seed)
    genes = shallow.getnnz(axis=0) >= 10
    return shallow[:, genes], deep[:, genes], adata[:, genes]


def _compute_mean_correlation(first, second, axis):
    first, second = (values - values.mean(axis=axis, keepdims=True) for values in (first, second))
    norms = np.sqrt((first**2).sum(axis=axis) * (second**2).sum(axis=axis))
    return float(np.mean((first * second).sum(axis=axis) / np.maximum(norms, 1e-12)))


def compute_truth_measures(shallow, deep, adata, imputed):
    """Return the agreement of ``imputed`` with the ``deep`` counts, and with any bulk RNA-seq."""
    labels = adata.obs["label"].to_numpy(str)
    logs = [np.log1p(1e4 * compute_fractions(X, slice(None))) for X in (imputed, deep)]
    genes = to_array(deep).mean(axis=0) >= 2
    frames = [pd.DataFrame(values[:, genes]) for values in logs]
    within = [(frame - frame.groupby(labels).transform("mean")).to_numpy() for frame in frames]
    measures = {
        "Molecule gain": molecule_gain(shallow, deep, imputed),
        "Gene correlation": _compute_mean_correlation(*(f.to_numpy() for f in frames), axis=0),
        "Within types": _compute_mean_correlation(*within, axis=0),
    }
    if "bulk" in adata.varm:
        bulk = adata.varm["bulk"]
        is_matched = bulk.notna().all(axis=1).to_numpy()
        lines = np.log1p(1e4 * bulk[is_matched] / bulk[is_matched].sum())[labels].to_numpy().T
        contrasts = (values - values.mean(axis=0) for values in (logs[0][:, is_matched], lines))
        measures["Bulk contrast"] = _compute_mean_correlation(*contrasts, axis=1)
    return measures


def measure_named_knockdowns(seed):
    """Return the effect kept of 20 knockdowns to a fifth, of weak genes in 60 cells of pbmc3k."""
    adata, rng = (
        anndata.read_h5ad(get_reference_path("data", "pbmc3k.h5ad")),
        np.random.default_rng(seed),
    )
    adata = adata[:, adata.X.getnnz(axis=0) >= 3].copy()
    X, levels = to_array(adata.X), rng.permutation(np.minimum(np.arange(adata.n_obs) // 60, 20))
    genes = rng.choice(
        np.flatnonzero((X.mean(axis=0) > 0.5) & (X.mean(axis=0) < 1.2)), 20, replace=False
    )
    for level, gene in enumerate(genes):
        X[levels == level, gene] = rng.binomial(X[levels == level, gene], 0.2)
    adata.X = sp.csr_matrix(X)
    adata.obs["guide"] = np.take([*(adata.var_names[genes] + "g1"), "NT"], levels)
    impute(adata, StackingDenoiser(random_state=seed))
    raw, kept = (
        np.log([(f[levels == k, k].mean() + 1e-9) / f[levels == 20, k].mean() for k in range(20)])
        for f in (compute_fractions(values, genes) for values in (X, adata.layers["imputed"]))
    )
    return kept / raw


def compute_unsupported_calls(X, calls, labels):
    """Return the fraction of the called pairs of gene and type without any molecule."""
    types = [labels == label for label in np.unique(labels) if (labels == label).sum() >= 100]
    is_called = np.vstack([to_array(calls[rows].mean(axis=0)) >= 0.2 for rows in types])
    return np.mean(np.vstack([to_array(X[rows].sum(axis=0)) for rows in types])[is_called] == 0)
