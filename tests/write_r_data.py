"""Writes real cells, and Python's results for them, for the tests of the R package."""

import sys
from pathlib import Path

import anndata

from skimpute import impute
from skimpute.analysis import find_differential_genes
from tests.helpers import get_reference_path


def write_r_data(directory):
    adata = anndata.read_h5ad(get_reference_path("data", "kang_donors_6k.h5ad"))[::6]
    adata = adata[:, (adata.X.getnnz(axis=0) >= 20) & ~adata.var_names.str.contains("_")].copy()
    adata.obs = adata.obs[["donor", "condition", "label"]].rename(columns={"label": "cell_type"})
    directory.mkdir(parents=True, exist_ok=True)
    adata.obs.to_csv(directory / "metadata.csv")
    table = find_differential_genes(adata, "condition", "stim", "ctrl")
    table.to_csv(directory / "genes.csv", index=False)
    impute(adata, extra_layers=["log1p", "detected"])
    adata.to_df().to_csv(directory / "counts.csv")
    adata.to_df("imputed_log1p").to_csv(directory / "expected.csv")
    adata.to_df("imputed_detected").astype(int).to_csv(directory / "calls.csv")


if __name__ == "__main__":
    write_r_data(Path(sys.argv[1]))
