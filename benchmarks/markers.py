"""Single markers and calls, the embedding under Leiden, and differential genes."""

import logging
import warnings

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from benchmarks.common import average_seeds, get_data_path, load_dataset, print_table, run_parts
from skimpute import StackingDenoiser, TsImputer, impute
from skimpute.analysis import find_differential_genes
from skimpute.metrics import kmeans_ari, pair_leak
from tests.measures import UMI_SETS, compute_call_agreement, compute_fractions


def _measure_markers(seed):
    adata = anndata.read_h5ad(get_data_path("cite_pbmc"))
    impute(adata, StackingDenoiser(random_state=seed), extra_layers=["detected"])
    labels, row = adata.obs["label"].to_numpy(str), {}
    is_cd4 = np.char.startswith(labels, "CD4")
    for name, values in {"raw": adata.X, "denoised": adata.layers["imputed"]}.items():
        levels = 1e4 * compute_fractions(values, adata.var_names.get_indexer(["CD3D", "CD8A"]))
        row[f"CD3D in NK cells, {name}"] = levels[labels == "NK cells", 0].mean()
        row[f"CD8A in CD4 T cells, {name}"] = levels[is_cd4, 1].mean()
        row[f"Above 0 against protein, {name}"] = compute_call_agreement(adata, values)
    row["Calls against protein"] = compute_call_agreement(adata, adata.layers["imputed_detected"])
    row["Pair leak"] = pair_leak(adata.X, adata.layers["imputed"], labels)
    X, labels = load_dataset("darmanis")
    row["darmanis: ARI, raw"] = kmeans_ari(X, labels)
    for fraction in (0, 0.25):
        imputed = TsImputer(min_neighbor_fraction=fraction, random_state=seed).fit_transform(X)
        row[f"darmanis, guard {fraction}: pair leak, %"] = 100 * pair_leak(X, imputed, labels)
        row[f"darmanis, guard {fraction}: ARI"] = kmeans_ari(imputed, labels)
    return row


def _measure_rare_cells(seed):
    adata, row = anndata.read_h5ad(get_data_path("pbmc3k")), {}
    mouse = load_dataset("mouse_bladder_2100")[0][15 * seed :][:15]
    mixed = sp.block_diag([adata.X[600 * seed :][:600], mouse], format="csr")
    denoised = StackingDenoiser(random_state=seed).fit(mixed).transform(mixed[600:])
    row["Human genes in 15 mouse cells"] = denoised[:, : adata.n_vars].sum() / denoised.sum()
    for name in ("Platelet", "DC", "B", "NK"):
        is_member = (adata.obs["label"] == name).to_numpy()
        X = sp.vstack([adata.X[is_member][3 * seed :][:3], adata.X[~is_member]], format="csr")
        fractions = compute_fractions(X, slice(None))
        contrast = fractions[:3].mean(axis=0) / (fractions[3:].mean(axis=0) + 2e-5)
        markers = np.argsort(-contrast * ((fractions[:3] > 0).sum(axis=0) >= 2))[:20]
        denoised = StackingDenoiser(random_state=seed).fit(X).transform(X[:3])
        row[f"Markers of 3 cells: {name}"] = (
            compute_fractions(denoised, markers).sum() / fractions[:3, markers].sum()
        )
    return row


def run_markers():
    values = average_seeds(_measure_markers) | average_seeds(_measure_rare_cells)
    print_table("Markers", {"Measure": list(values), "Value": list(values.values())})


def _measure_embeddings(name, seed):
    import scanpy as sc

    X, labels = load_dataset(name, min_cells=3)
    adata, row = anndata.AnnData(X.astype(np.float32)), {}
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, subset=True)
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, 30, random_state=seed)
    adata.obsm["X_imputed"] = StackingDenoiser(random_state=seed).fit(X).predict_embedding(X)
    for key in ("X_pca", "X_imputed"):
        neighbors = NearestNeighbors(n_neighbors=15).fit(adata.obsm[key]).kneighbors()[1]
        by_label = pd.Series((labels[neighbors] == labels[:, None]).mean(axis=1)).groupby(labels)
        row[f"Label agreement, {key}"] = by_label.mean()[by_label.size() >= 16].mean()
        sc.pp.neighbors(adata, use_rep=key, random_state=seed)
        scores = []
        for resolution in (0.1, 0.2, 0.3, 0.5, 0.8, 1.0, 1.5):
            sc.tl.leiden(adata, resolution, flavor="igraph", n_iterations=2, random_state=seed)
            scores.append(adjusted_rand_score(labels, adata.obs["leiden"]))
        row[f"Leiden ARI, {key}"] = max(scores)
    return row


def run_embedding():
    table = pd.DataFrame({name: average_seeds(_measure_embeddings, name) for name in UMI_SETS}).T
    table.loc["Mean"] = table.mean()
    print_table("X_imputed against scanpy's scaled PCA", table.rename_axis("Data").reset_index())


def run_splits():
    """PyDESeq2 takes a minute per group on all genes, so this uses the 1,000 most detected."""
    adata, tables = anndata.read_h5ad(get_data_path("kang_donors_6k")), []
    adata = adata[
        adata.obs["condition"] == "ctrl", np.argsort(-adata.X.getnnz(axis=0))[:1000]
    ].copy()
    donors = adata.obs["donor"].unique().tolist()
    for seed in range(10):
        adata.obs["arm"] = adata.obs["donor"].isin(
            np.random.default_rng(seed).permutation(donors)[:4]
        )
        table = find_differential_genes(adata, "arm", True, False, groupby="label")
        tables.append(table["qvalue"].lt(0.05).groupby(table["group"]).sum())
    hits = pd.concat(tables)
    print_table(
        "Control donors split at random",
        [{"Tests": len(hits), "With a hit": (hits > 0).sum(), "Most hits": hits.max()}],
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    run_parts([run_markers, run_embedding, run_splits])
