"""What a model of pbmc3k adds to the own fit of other samples."""

import logging
import warnings

import anndata
import numpy as np
import pandas as pd
from scipy.special import gammainc
from sklearn.frozen import FrozenEstimator

from benchmarks.common import SEEDS, get_data_path, print_table, run_parts
from skimpute import StackingDenoiser, fit, impute
from skimpute.adapters._methods import METHODS
from skimpute.datasets import make_counts
from skimpute.metrics import append_null_genes, molecule_gain, null_gene_rate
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
    print_table(
        "Molecule gain", pd.DataFrame(rows).groupby("Sample", sort=False).mean().reset_index()
    )


def _measure_flags(method, seed):
    pbmc, is_myeloid = _split_pbmc(seed)
    is_b, is_new = (pbmc.obs["label"] == "B").to_numpy(), np.arange(pbmc.n_obs) < 900

    def flag_cells(rows, model):
        return impute(pbmc[rows], model=model, copy=True).obs["imputed_outlier"].to_numpy()

    model = fit(pbmc[~is_new & ~is_b], METHODS[method](random_state=seed))
    flags, known = flag_cells(is_new, model), np.flatnonzero(is_new & ~is_b)
    return {
        "Method": method,
        "Unknown B cells": flags[is_b[is_new]].mean(),
        "Cells beside them": flags[~is_b[is_new]].mean(),
        "Changed by row order": np.mean(flag_cells(np.arange(900)[::-1], model)[::-1] != flags),
        **{f"{size} known cells": flag_cells(known[:size], model).mean() for size in (5, 20, 500)},
        "Myeloid cells": flag_cells(
            is_myeloid, fit(pbmc[~is_myeloid], METHODS[method](random_state=seed))
        ).mean(),
    }


def run_flags():
    rows = [_measure_flags(method, seed) for method in METHODS for seed in SEEDS]
    print_table(
        "Fraction of cells flagged", pd.DataFrame(rows).groupby("Method").mean().reset_index()
    )


def _measure_controls(seed):
    pbmc, _ = _split_pbmc(seed)
    adata = anndata.AnnData(append_null_genes(pbmc.X, random_state=seed))
    result = impute(
        adata[:700], model=fit(adata[700:], StackingDenoiser(random_state=seed)), copy=True
    )
    X, truth, _ = make_counts(2000, 2000, setting="umi", random_state=seed)
    simulated = impute(
        anndata.AnnData(X[:200]),
        model=fit(anndata.AnnData(X[200:])),
        extra_layers=["std"],
        copy=True,
    )
    mean, std = (simulated.layers[name].astype(float) + 1e-9 for name in ("imputed", "imputed_std"))
    quantiles = gammainc((mean / std) ** 2, truth[:200].toarray() * mean / std**2)
    return {
        "Null genes": null_gene_rate(result.layers["imputed"], pbmc.obs["label"][:700]),
        "Coverage of 90% intervals": np.mean(
            np.abs(quantiles - 0.5)[:, X.getnnz(axis=0) > 0] <= 0.45
        ),
    }


def run_controls():
    print_table(
        "Controls with model=", [pd.DataFrame(map(_measure_controls, SEEDS)).mean().to_dict()]
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    run_parts([run_gains, run_flags, run_controls])
