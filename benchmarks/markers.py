"""Single markers and calls, and the embedding after Harmony."""

import anndata
import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from benchmarks.common import average_seeds, get_data_path, load_dataset, print_table
from skimpute import StackingDenoiser, TsImputer, impute
from skimpute.metrics import kmeans_ari, pair_leak
from tests.measures import compute_call_agreement, compute_fractions, compute_unsupported_calls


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
    print_table({"Measure": list(values), "Value": list(values.values())})


def _measure_calls(name, seed):
    adata = anndata.read_h5ad(get_data_path(name))
    impute(adata, StackingDenoiser(random_state=seed), extra_layers=["detected"])
    calls, labels = adata.layers["imputed_detected"], adata.obs["label"].to_numpy(str)
    return {
        "Called pairs without a molecule, %": 100
        * compute_unsupported_calls(adata.X, calls, labels),
        "Counts of 10 or more called off": float(((adata.X >= 10) > calls).nnz),
    }


def run_calls():
    names = ("mouse_bladder_2100", "kang_donors_6k", "pbmc3k")
    print_table([{"Data": name, **average_seeds(_measure_calls, name)} for name in names])


def _measure_integration(name, key, seed):
    import harmonypy
    import scanpy as sc

    adata, row = anndata.read_h5ad(get_data_path(name)), {}
    adata = adata[np.sort(np.random.default_rng(seed).permutation(adata.n_obs)[:4000])].copy()
    labels, samples = (pd.factorize(adata.obs[column])[0] for column in ("label", key))
    embedding = (
        StackingDenoiser(random_state=seed).fit(adata.X, batch=samples).predict_embedding(adata.X)
    )
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, subset=True, batch_key=key)
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, 30, random_state=seed)
    expected = pd.crosstab(labels, samples, normalize="index").to_numpy()[labels, samples]
    for title, points in {"PCA": adata.obsm["X_pca"], "X_imputed": embedding}.items():
        adata.obsm["harmony"] = harmonypy.run_harmony(
            points, adata.obs, key, verbose=False, random_state=seed
        ).Z_corr
        neighbors = NearestNeighbors(n_neighbors=15).fit(adata.obsm["harmony"]).kneighbors()[1]
        sc.pp.neighbors(adata, use_rep="harmony", random_state=seed)
        scores = []
        for resolution in (0.1, 0.2, 0.3, 0.5, 0.8, 1.0, 1.5):
            sc.tl.leiden(adata, resolution, flavor="igraph", n_iterations=2, random_state=seed)
            scores.append(adjusted_rand_score(labels, adata.obs["leiden"]))
        row[f"Label agreement, {title}"] = np.mean(labels[neighbors] == labels[:, None])
        row[f"Best ARI, {title}"] = max(scores)
        row[f"Same-sample excess, {title}"] = (
            np.mean(samples[neighbors] == samples[:, None]) - expected.mean()
        )
    return dict(sorted(row.items()))


def run_integration():
    studies = {"kang_donors_6k": "sample", "kang_ifnb": "batch"}
    print_table(
        [
            {"Data": name, **average_seeds(_measure_integration, name, key)}
            for name, key in studies.items()
        ]
    )
