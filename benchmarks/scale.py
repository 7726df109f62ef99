"""A million cells from file to file, and accuracy at 100,000 cells.

``million`` needs 45 GB in the directory for temporary files, and deletes them afterwards.
"""

import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import h5py
import numpy as np
from sklearn.utils import gen_batches

from benchmarks.common import SEEDS, print_table, run_parts
from benchmarks.measure import measure, run_in_subprocess
from benchmarks.simulation import N_TYPES, AtlasSimulator
from skimpute import metrics
from skimpute.adapters._methods import METHODS
from skimpute.cli import main
from skimpute.datasets import make_counts
from tests.helpers import compute_log_fold_change

RUNS = {
    "tsimpute": [],
    "cpari": ["--set", "n_top_genes=2000"],
    "stacking": ["--genes", ",".join(f"gene{j}" for j in range(200))],
}
SIMULATIONS = {
    "tsimpute": {"setting": "logistic", "de_strength": 1.0},
    "cpari": {"setting": "uniform", "de_strength": 1.0},
    "stacking": {"setting": "umi"},
}


def _write_cell_ranger(source, target):
    with h5py.File(source) as old, h5py.File(target, "w") as new:
        group, (n_cells, n_genes) = new.create_group("genome"), old["X"].attrs["shape"]
        group["shape"], group["barcodes"] = (n_genes, n_cells), np.arange(n_cells).astype("S")
        group["genes"] = group["gene_names"] = old["var/_index"][:].astype("S")
        for name, dtype in {"data": "i4", "indices": "i8", "indptr": "i8"}.items():
            stored, options = old["X"][name], {"chunks": (80_000,), "compression": 1}
            copy = group.create_dataset(name, stored.shape, dtype, shuffle=True, **options)
            for row_slice in gen_batches(len(stored), 8 * 10**6):
                copy[row_slice] = stored[row_slice].astype(dtype)


def _time_file_to_file(method, source):
    output = source.with_name("out.h5ad")
    line = ["impute", str(source), "-o", str(output), "--method", method, "-q", *RUNS[method]]
    seconds, memory = run_in_subprocess(measure, main, line)
    with h5py.File(output) as file:
        stored = int(file["layers/imputed/indptr"][-1]) if method != "stacking" else ""
    row = {"Method": method, "Input": source.suffix, "Seconds": seconds, "Peak GB": memory}
    row |= {"Output GB": output.stat().st_size / 1e9, "Stored values": stored}
    print(row, file=sys.stderr, flush=True)
    output.unlink()
    return row


def run_million():
    if shutil.disk_usage(tempfile.gettempdir()).free < 45e9:
        sys.exit(f"45 GB must be free in {tempfile.gettempdir()}; set TMPDIR to another disk.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        AtlasSimulator().write(source := Path(temporary_directory, "in.h5ad"), 1_000_000)
        rows = [_time_file_to_file(method, source) for method in RUNS]
        _write_cell_ranger(source, source.with_suffix(".h5"))
        source.unlink()
        rows.append(_time_file_to_file("stacking", source.with_suffix(".h5")))
    print_table("A million cells from file to file, start-up included", rows)


def run_accuracy():
    """Fit on 3,000 or on 100,000 cells, and judge the same first 3,000."""
    rows, atlas = [], AtlasSimulator()
    counts, rare = atlas.draw_counts(100_000), atlas.draw_types(100_000) == N_TYPES - 1
    evaluated, markers = np.flatnonzero(rare | (np.arange(100_000) < 3000)), atlas.markers[-1]
    for method, estimator_class in METHODS.items():
        X, truth, _ = make_counts(100_000, 1000, 8, **SIMULATIONS[method], random_state=0)
        row, truth = {"Method": method}, truth[:3000]
        for size in (3000, 100_000):
            outs = [
                estimator_class(random_state=seed).fit(X[:size]).transform(X[:3000])
                for seed in SEEDS
            ]
            for unit, r in (("gene", metrics.gene_correlation), ("cell", metrics.cell_correlation)):
                values = [r(truth, out) for out in outs]
                row[f"r per {unit}, {size:,}"] = f"{np.mean(values):.4f} ± {np.std(values):.4f}"
        out = estimator_class(random_state=0).fit(counts).transform(counts[evaluated])
        changes = [
            compute_log_fold_change(Y, rare[evaluated], markers) for Y in (out, counts[evaluated])
        ]
        rows.append(row | {"Fold change kept, 0.2% of cells": changes[0] / changes[1]})
    print_table("Recovery of the truth, by cells fitted", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts([run_accuracy, run_million])
