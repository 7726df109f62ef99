"""The denoiser beside every installed peer, on the same subsets of three real sets.

Each method runs once per set, on 80% of the molecules with 100 null genes appended.
"""

import logging
import os
import warnings

import anndata
import numpy as np

from benchmarks.common import get_data_path, print_table
from benchmarks.peers import find_installed_peers
from skimpute import StackingDenoiser
from skimpute.metrics import append_null_genes, molecule_gain, null_gene_rate, pair_leak
from skimpute.model_selection import split_molecules
from tests.helpers import to_array
from tests.measures import PROTEINS, compute_call_agreement, compute_protein_agreement

DATA_SETS = ("cite_pbmc", "kang_ifnb", "worm_neuron")
#: SAVER takes minutes at this size.
N_CELLS, N_GENES, N_NULL_GENES = 500, 800, 100


def _draw_subset(name):
    adata, rng = anndata.read_h5ad(get_data_path(name)), np.random.default_rng(0)
    adata = adata[np.sort(rng.permutation(np.flatnonzero(adata.X.getnnz(axis=1) >= 200))[:N_CELLS])]
    genes = rng.permutation(np.flatnonzero(adata.X.getnnz(axis=0) >= 25))[:N_GENES]
    return adata[
        :,
        np.union1d(
            genes, np.flatnonzero(adata.var_names.isin(PROTEINS) & ("protein" in adata.obsm))
        ),
    ].copy()


def _get_cpu_seconds():
    return sum(os.times()[:4])


def run_comparison(name, methods):
    adata, rows = _draw_subset(name), []
    kept, held = split_molecules(adata.X, random_state=0)
    counts, labels = (
        append_null_genes(kept, N_NULL_GENES, random_state=0),
        adata.obs["label"].to_numpy(str),
    )
    denoiser = StackingDenoiser(random_state=0).fit(counts)
    for method, function in methods.items():
        start = _get_cpu_seconds()
        result = to_array(function(counts))
        seconds, real = _get_cpu_seconds() - start, result[:, : adata.n_vars]
        row = {
            "Method": method,
            "Molecule gain": molecule_gain(kept, held, real),
            "Null genes": null_gene_rate(result, labels, N_NULL_GENES),
            "Pair leak": pair_leak(kept, real, labels),
            "CPU seconds": seconds,
        }
        if "protein" in adata.obsm:
            calls = denoiser.predict_detected(counts) if method.startswith("Denoiser") else real
            row["Protein agreement"] = compute_protein_agreement(adata, real)
            row["Calls"] = compute_call_agreement(adata, calls)
        rows.append(row)
    print_table(f"{name}, {adata.n_obs} x {adata.n_vars}", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    own = {
        "Raw counts": lambda X: X,
        "Denoiser": StackingDenoiser(random_state=0).fit_transform,
        "Denoiser, keep_zeros=False": StackingDenoiser(
            keep_zeros=False, random_state=0
        ).fit_transform,
    }
    for data_set in DATA_SETS:
        run_comparison(data_set, own | find_installed_peers())
