"""What the benchmarks share: the public data sets, and printing a table."""

import os
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

SEEDS = range(int(os.environ.get("SKIMPUTE_BENCHMARK_SEEDS", "3")))
N_RUNS = int(os.environ.get("SKIMPUTE_BENCHMARK_RUNS", "3"))


def get_data_path(name):
    if "SKIMPUTE_DATA" not in os.environ:
        sys.exit("Set SKIMPUTE_DATA to the directory that holds data/NAME.h5ad.")
    return Path(os.environ["SKIMPUTE_DATA"], "data", f"{name}.h5ad")


def load_dataset(name, min_cells=0):
    """Return a data set's counts, of genes seen in ``min_cells``, and its labels."""
    adata = anndata.read_h5ad(get_data_path(name))
    return adata.X[:, adata.X.getnnz(axis=0) >= min_cells], adata.obs["label"].cat.codes.to_numpy()


def average_seeds(function, *arguments):
    """Return the mean over the seeds of the dict that ``function(*arguments, seed)`` returns."""
    rows = []
    for seed in SEEDS:
        rows.append(function(*arguments, seed))
        print(*arguments, seed, rows[-1], file=sys.stderr, flush=True)
    return pd.DataFrame(rows).mean().to_dict()


def print_table(rows):
    """Print rows as a Markdown table."""
    table = pd.DataFrame(rows)
    print(f"| {' | '.join(map(str, table))} |\n|{'---|' * table.shape[1]}")
    for row in table.itertuples(index=False):
        print(f"| {' | '.join(map(_format_value, row))} |", flush=True)


def _format_value(value):
    if not isinstance(value, float | np.floating):
        return str(value)
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 3 else 3
    return "" if value != value else f"{value:.{digits}f}"
