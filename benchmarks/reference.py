"""What a model of pbmc3k adds to the own fit of other samples."""

import anndata
import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator

from benchmarks.common import SEEDS, get_data_path, print_table
from skimpute import StackingDenoiser, fit, impute
from skimpute.metrics import molecule_gain
from skimpute.model_selection import split_molecules


def _read(name):
    adata = anndata.read_h5ad(get_data_path(name))
    return adata[:, adata.X.getnnz(axis=0) >= 3].copy()


def _measure_sample(sample, model, seed):
    sample, is_shared = sample.copy(), sample.var_names.isin(model.feature_names_in_)
    sample.X, held = split_molecules(sample.X, random_state=seed)
    options = {
        "Own fit": {"imputer": StackingDenoiser(random_state=seed)},
        "Frozen": {"imputer": FrozenEstimator(model)},
        "model=": {"model": model},
    }
    row = {}
    for name, keywords in options.items():
        result = impute(sample, copy=True, **keywords)
        row[name] = molecule_gain(
            sample.X[:, is_shared], held[:, is_shared], result.layers["imputed"][:, is_shared]
        )
    return row | {
        "Weight": result.obs["imputed_reference_weight"].mean(),
        "Flagged": result.obs["imputed_outlier"].mean(),
    }


def _split_pbmc(seed):
    pbmc = _read("pbmc3k")
    pbmc = pbmc[np.random.default_rng(seed).permutation(pbmc.n_obs)]
    return pbmc, pbmc.obs["label"].astype(str).str.contains("Mono|DC|Platelet").to_numpy()


def _iter_samples(seed):
    pbmc, is_myeloid = _split_pbmc(seed)
    model = fit(pbmc[500:], StackingDenoiser(random_state=seed))
    for size in (1, 5, 20, 100, 500):
        yield f"{size} held-out cells", pbmc[:size], model
    newer = _read("pbmc1k_v3")
    yield (
        "150 cells of pbmc1k_v3",
        newer[np.random.default_rng(seed).permutation(newer.n_obs)[:150]],
        model,
    )
    yield "All of pbmc1k_v3", newer, model
    yield (
        "Myeloid cells, model of the lymphocytes",
        pbmc[is_myeloid],
        fit(pbmc[~is_myeloid], StackingDenoiser(random_state=seed)),
    )
    # Genes of equal rank get the same name, so that the two tissues' levels are alike.
    other = _read("mouse_bladder_2100")[:800]
    ranks = [
        np.argsort(-np.asarray(adata.X.sum(axis=0)).ravel())[:12_000] for adata in (other, pbmc)
    ]
    other = other[:, ranks[0]].copy()
    other.var_names = pbmc.var_names[ranks[1]]
    yield "Mouse bladder under the same gene names", other, model


def run_gains():
    rows = [
        {"Sample": name, **_measure_sample(sample, model, seed)}
        for seed in SEEDS
        for name, sample, model in _iter_samples(seed)
    ]
    print_table(pd.DataFrame(rows).groupby("Sample", sort=False).mean().reset_index())
