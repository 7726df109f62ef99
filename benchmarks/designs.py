"""Effects that experimental designs keep, and that random labels invent, with no option."""

import anndata
import numpy as np
import pandas as pd

from benchmarks.common import SEEDS, get_data_path, load_dataset, print_table
from skimpute import StackingDenoiser, impute
from skimpute.metrics import append_null_genes
from tests.helpers import to_array
from tests.measures import compute_fractions, compute_retained_effects

N_AFFECTED = 30


def _read(name):
    return anndata.read_h5ad(get_data_path(name))


def _load_pbmc(n_cells, n_genes=2500):
    X, labels = load_dataset("pbmc3k")
    return X[:n_cells][:, np.sort(np.argsort(-X.getnnz(axis=0), kind="stable")[:n_genes])], labels[
        :n_cells
    ]


def _denoise(X, seed, **columns):
    adata = anndata.AnnData(X, pd.DataFrame(columns, index=np.arange(X.shape[0]).astype(str)))
    impute(adata, StackingDenoiser(random_state=seed))
    return adata.layers["imputed"]


def _compare_effects(X, denoised, is_high, is_low):
    """Return the median log2 fold changes of the last genes: raw, denoised, and the worst ratio."""
    changes = []
    for values in (X, denoised):
        fractions = compute_fractions(values, slice(-N_AFFECTED, None))
        changes.append(np.log2(fractions[is_high].mean(axis=0) / fractions[is_low].mean(axis=0)))
    return {
        "Raw": np.median(changes[0]),
        "Denoised": np.median(changes[1]),
        "Largest error": np.abs(changes[1] - changes[0]).max(),
    }


def _append_effect(X, fold_change, seed):
    return append_null_genes(
        X, N_AFFECTED, min_mean=0.3, fold_change=fold_change, random_state=seed
    )


def _measure_one_type(X, is_target, is_other, n_donors, seed):
    donors = np.random.default_rng(seed).integers(n_donors, size=X.shape[0])
    is_treated = donors % 2 == 0
    X = _append_effect(X, np.where(is_treated & is_target, 0.25, 1), seed)
    denoised = _denoise(X, seed, donor=donors, condition=is_treated)
    for name, rows in (("monocytes", is_target), ("T cells", is_other)):
        yield (
            f"{n_donors} donors, {X.shape[0]:,} cells, effect in monocytes: {name}",
            _compare_effects(X, denoised, rows & is_treated, rows & ~is_treated),
        )


def _iter_effects(seed):
    rng, adata = np.random.default_rng(seed), _read("pbmc3k")
    X, types = _load_pbmc(None)[0], adata.obs["label"].astype(str)
    is_target, is_other = types.str.contains("Mono").to_numpy(), types.str.contains(" T").to_numpy()
    yield from _measure_one_type(X, is_target, is_other, 40, seed)
    rows = rng.integers(X.shape[0], size=48_000)
    many = X[rows].astype(np.float32)
    many.data = rng.poisson(many.data).astype(np.float32)
    yield from _measure_one_type(many, is_target[rows], is_other[rows], 300, seed)
    is_late, age = rng.random(X.shape[0]) < 0.5, rng.uniform(20, 80, X.shape[0])
    shifted = _append_effect(X, np.where(is_late, 0.3, 1), seed)
    others = {
        name: rng.integers(size, size=len(age))
        for name, size in (("sex", 2), ("lane", 8), ("plate", 12))
    }
    timepoint = 3 * is_late + rng.integers(3, size=len(age))
    yield (
        "`timepoint` beside `sex`, `lane` and `plate`",
        _compare_effects(
            shifted, _denoise(shifted, seed, timepoint=timepoint, **others), is_late, ~is_late
        ),
    )
    yield (
        "A condition in a column `group`",
        _compare_effects(
            shifted, _denoise(shifted, seed, group=np.where(is_late, "a", "b")), is_late, ~is_late
        ),
    )
    shifted = _append_effect(X, 2 ** ((age - 50) / 40), seed)
    yield (
        "A numeric `age`, older over younger half",
        _compare_effects(shifted, _denoise(shifted, seed, age=age), age > 50, age <= 50),
    )


def run_effects():
    rows = [{"Design": name, **values} for seed in SEEDS for name, values in _iter_effects(seed)]
    table = (
        pd.DataFrame(rows)
        .groupby("Design", sort=False)
        .agg({"Raw": "mean", "Denoised": "mean", "Largest error": "max"})
    )
    print_table(table.reset_index())


def _measure_screens(seed):
    adata = _read("papalexi_crispr")
    targets = adata.obs["label"].to_numpy(str)
    denoised = _denoise(adata.X, seed, gene=targets, replicate=adata.obs["replicate"].to_numpy())
    raw, kept = compute_retained_effects(adata.X, denoised, targets, "non-targeting")
    row = {"papalexi_crispr: slope": raw @ kept / (raw @ raw)}
    for gene in ("STAT2", "CMTM6"):
        fractions = [
            compute_fractions(X, [adata.var_names.get_loc(gene)]) for X in (adata.X, denoised)
        ]
        row[f"{gene} kept"] = np.divide(
            *(
                np.log(f[targets == gene].mean() / f[targets == "non-targeting"].mean())
                for f in fractions[::-1]
            )
        )
    rng, X = np.random.default_rng(seed), to_array(_load_pbmc(None)[0])
    levels = rng.permutation(np.minimum(np.arange(len(X)) // 60, 20))
    genes = rng.choice(
        np.flatnonzero(
            (X.mean(axis=0) > 1) & (X.mean(axis=0) < 10) & (X.var(axis=0) < 4 * X.mean(axis=0))
        ),
        20,
        replace=False,
    )
    for level, gene in enumerate(genes):
        X[levels == level, gene] = rng.binomial(X[levels == level, gene], 0.2)
    fractions = [
        compute_fractions(values, genes)
        for values in (X, _denoise(X, seed, xyz=levels.astype(str)))
    ]
    raw, kept = (
        np.log([f[levels == k, k].mean() / f[levels == 20, k].mean() for k in range(20)])
        for f in fractions
    )
    return row | {
        "20 knockdowns: median kept": np.median(kept / raw),
        "20 knockdowns: worst": np.min(kept / raw),
    }


def _measure_donors(seed):
    adata, row = _read("kang_donors_6k"), {}
    impute(adata, StackingDenoiser(random_state=seed))
    for name, cells in adata.obs.groupby("label", observed=True).indices.items():
        if len(cells) >= 200:
            levels = adata.obs["condition"].to_numpy(str)[cells]
            raw, kept = compute_retained_effects(
                adata.X[cells], adata.layers["imputed"][cells], levels, min(levels)
            )
            row[f"kang_donors_6k, {name}: median kept"] = np.median(kept / raw)
    return row


def run_retention():
    table = pd.DataFrame([_measure_screens(seed) | _measure_donors(seed) for seed in SEEDS])
    print_table(table.agg(["mean", "min"]).T.rename_axis("Measure").reset_index())
