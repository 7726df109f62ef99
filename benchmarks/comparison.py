"""The estimators beside every installed peer, on whole real sets."""

import sys

import anndata
import pandas as pd

from benchmarks.common import SEEDS, get_data_path, print_table
from benchmarks.peers import find_installed_peers
from skimpute import CPARIImputer, StackingDenoiser, TsImputer
from skimpute.metrics import append_null_genes, molecule_gain, null_gene_rate, pair_leak
from skimpute.model_selection import split_molecules
from tests.helpers import to_array
from tests.measures import compute_protein_agreement

#: These take from half an hour to days on a whole set.
_SLOW_PEERS = ("SAVER", "Sanity", "scVI")


def list_methods(seed):
    """Return each method as a function of the counts."""
    return {
        "Raw counts": lambda X: X,
        "StackingDenoiser": StackingDenoiser(random_state=seed).fit_transform,
        "TsImputer": TsImputer(random_state=seed).fit_transform,
        "CPARIImputer": CPARIImputer(random_state=seed).fit_transform,
    } | find_installed_peers()


def _iter_rows(name, seed):
    adata = anndata.read_h5ad(get_data_path(name))
    adata = adata[:, adata.X.getnnz(axis=0) >= 10].copy()
    kept, held = split_molecules(adata.X, random_state=seed)
    counts, labels = append_null_genes(kept, random_state=seed), adata.obs["label"].to_numpy(str)
    for method, function in list_methods(seed).items():
        if method not in _SLOW_PEERS:
            real = (result := to_array(function(counts)))[:, : adata.n_vars]
            row = {
                "Data": name,
                "Method": method,
                "Molecule gain": molecule_gain(kept, held, real),
                "Null genes, %": 100 * null_gene_rate(result, labels),
                "Pair leak, %": 100 * pair_leak(kept, real, labels),
            }
            if "protein" in adata.obsm:
                row["Protein agreement"] = compute_protein_agreement(adata, real)
            print(row, file=sys.stderr, flush=True)
            yield row


def run_peers():
    names = ("cite_pbmc", "kang_ifnb", "worm_neuron")
    table = pd.DataFrame(
        [row for name in names for seed in SEEDS for row in _iter_rows(name, seed)]
    )
    print_table(table.groupby(["Data", "Method"], sort=False).mean().reset_index())
