"""Writes the counts and the expected values of the R package's tests to the given directory."""

import sys
from pathlib import Path

import anndata
import numpy as np

from skimpute import impute
from skimpute.datasets import make_counts
from skimpute.metrics import append_null_genes


def write_r_data(directory):
    rng = np.random.default_rng(0)
    is_treated, age = rng.random(400) < 0.5, rng.uniform(20, 80, 400).round(1)
    X = make_counts(400, 600, 3, setting="umi", depth=700, random_state=0).counts
    X = append_null_genes(
        X, 10, min_mean=1, fold_change=(1 + 2 * is_treated) * age / 50, random_state=0
    )
    adata = anndata.AnnData(X, {"condition": np.where(is_treated, "drug", "none"), "age": age})
    adata.obs_names = [f"cell{i}" for i in range(400)]
    adata.var_names = [f"{'MT-' * (j < 20)}GENE{j}" for j in range(610)]
    impute(adata, extra_layers=["log1p"])
    directory.mkdir(parents=True, exist_ok=True)
    adata.to_df().to_csv(directory / "counts.csv")
    adata.to_df("imputed_log1p").to_csv(directory / "expected.csv")
    adata.obs[["condition", "age"]].to_csv(directory / "metadata.csv")


if __name__ == "__main__":
    write_r_data(Path(sys.argv[1]))
