"""What the benchmarks share: the public data sets, and printing a table."""

import os
import sys
from pathlib import Path

import anndata
import pandas as pd

SEEDS = range(int(os.environ.get("SKIMPUTE_BENCHMARK_SEEDS", "3")))
N_RUNS = int(os.environ.get("SKIMPUTE_BENCHMARK_RUNS", "5"))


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
    return pd.DataFrame([function(*arguments, seed) for seed in SEEDS]).mean().to_dict()


def print_table(title, rows):
    """Print rows as a Markdown table."""
    table = pd.DataFrame(rows)
    print(f"\n### {title}\n\n| {' | '.join(map(str, table))} |\n|{'---|' * table.shape[1]}")
    for row in table.itertuples(index=False):
        cells = (_format_value(value) for value in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def _format_value(value):
    if not isinstance(value, float):
        return str(value)
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 3 else 3
    return "" if value != value else f"{value:.{digits}f}"


def run_parts(parts):
    """Run the parts named on the command line, or all of them."""
    known = {part.__name__.removeprefix("run_"): part for part in parts}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"Unknown part {', '.join(unknown)}; choose from {', '.join(known)}.")
    for name in sys.argv[1:] or known:
        known[name]()
