"""Time of the options, readers, writers and commands, on cells resampled from pbmc3k."""

import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.io

import skimpute
from benchmarks.common import get_data_path, print_table, run_parts
from benchmarks.measure import measure, run_in_subprocess, time_command
from benchmarks.resampling import resample_cells
from skimpute.adapters._methods import METHODS
from skimpute.cli import main
from tests.helpers import TRANSFORMS

#: A workbook takes about a second per 100,000 entries, so it gets fewer cells.
N_WORKBOOK_CELLS = 100


def _make_adata(n_cells):
    X = resample_cells(n_cells)
    obs = pd.DataFrame(index=[f"cell{i}" for i in range(n_cells)])
    return anndata.AnnData(X, obs, pd.DataFrame(index=[f"gene{j}" for j in range(X.shape[1])]))


def _add_batches(adata, n_batches):
    """Return a copy with random batches, in each of which 1% of the genes are doubled."""
    rng, adata = np.random.default_rng(0), adata.copy()
    adata.obs["batch"] = batches = rng.integers(n_batches, size=adata.n_obs)
    if n_batches > 100:
        adata.obs["condition"] = batches % 2
    is_doubled = rng.random((n_batches, adata.n_vars)) < 0.01
    adata.X.data *= 1 + is_doubled[batches[adata.X.tocoo().row], adata.X.indices]
    return adata


OPTIONS = {
    "none": (lambda adata: adata, {}),
    "4 batches": (partial(_add_batches, n_batches=4), {}),
    "200 batches": (partial(_add_batches, n_batches=200), {}),
    "count recovery": (lambda adata: anndata.AnnData(TRANSFORMS["log1p"](adata.X)), {}),
    "log1p layer": (lambda adata: adata, {"extra_layers": ["log1p"]}),
    "std layer": (lambda adata: adata, {"extra_layers": ["std"]}),
    "sample layer": (lambda adata: adata, {"extra_layers": ["sample"]}),
    "detected layer": (lambda adata: adata, {"extra_layers": ["detected"]}),
    "model=": (lambda adata: adata, {}),
}


def _time_option(method, option, n_cells):
    logging.disable()
    prepare, keywords = OPTIONS[option]
    adata, imputer = _make_adata(n_cells), METHODS[method](random_state=0)
    if option == "model=":
        imputer, keywords = None, {"model": skimpute.fit(adata[::2], imputer)}
    run = partial(skimpute.impute, imputer=imputer, **keywords)
    measure(METHODS[method](max_cells=200).fit, adata.X[:400])
    measure(run, prepare(adata[:400].copy()))
    seconds, memory = measure(run, prepare(adata))
    return f"{seconds:.1f} s, {memory:.1f} GB"


def run_options():
    cases = [(option, 10_000) for option in OPTIONS if option != "200 batches"]
    rows = []
    for option, n_cells in [*cases, ("none", 50_000), ("200 batches", 50_000)]:
        rows.append({"Cells": f"{n_cells:,}", "Option": option} | dict.fromkeys(METHODS, ""))
        for method in (
            ["stacking"] if option in ("std layer", "sample layer", "detected layer") else METHODS
        ):
            rows[-1][method] = run_in_subprocess(_time_option, method, option, n_cells)
    print_table("skimpute.impute in memory", rows)


def _write_mtx(adata, path):
    """Write the layout of kallisto|bustools; the other pipelines differ only in their names."""
    scipy.io.mmwrite(path, adata.X.astype(int))
    path.with_suffix(".barcodes.txt").write_text("\n".join(adata.obs_names))
    path.with_suffix(".genes.txt").write_text("\n".join(adata.var_names))


def _write_loom(adata, path):
    with h5py.File(path, "w") as file:
        file.create_dataset("matrix", data=adata.X.T.toarray(), chunks=(64, 64), compression=2)
        file["col_attrs/CellID"] = adata.obs_names.to_numpy("S")
        file["row_attrs/Gene"] = adata.var_names.to_numpy("S")


def _read_loom_matrix(path):
    with h5py.File(path) as file:
        return file["matrix"][:]


def _write_h5mu(adata, path):
    with h5py.File(path, "w") as file:
        anndata.io.write_elem(file, "mod", {"rna": adata})


def _read_h5mu_modality(path):
    with h5py.File(path) as file:
        return anndata.io.read_elem(file["mod/rna"])


def _write_long_table(adata, path):
    X = adata.X.astype(int).tocoo()
    columns = {"cell": adata.obs_names[X.row], "gene": adata.var_names[X.col], "count": X.data}
    pd.DataFrame(columns).to_csv(path, index=False)


def _to_gene_rows(adata):
    return adata.to_df().T.astype(int).rename_axis("gene")


#: By file name: its writer, and the library call that only parses it.
READERS = {
    "counts.h5ad": (anndata.AnnData.write_h5ad, anndata.read_h5ad),
    "counts.h5mu": (_write_h5mu, _read_h5mu_modality),
    "counts.loom": (_write_loom, _read_loom_matrix),
    "cells_x_genes.mtx": (_write_mtx, lambda path: scipy.io.mmread(path).tocsr()),
    "counts.csv": (lambda adata, path: _to_gene_rows(adata).to_csv(path), pd.read_csv),
    "utf16.csv": (
        lambda adata, path: _to_gene_rows(adata).to_csv(path, encoding="utf-16"),
        partial(pd.read_csv, encoding="utf-16"),
    ),
    "long.csv": (_write_long_table, pd.read_csv),
    "counts.xlsx": (
        lambda adata, path: _to_gene_rows(adata[:N_WORKBOOK_CELLS]).to_excel(path),
        pd.read_excel,
    ),
}


def run_readers():
    adata, rows = _make_adata(3000), []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, (write, parse) in READERS.items():
            write(adata[:N_WORKBOOK_CELLS].copy(), path := Path(temporary_directory, name))
            skimpute.read(path)
            write(adata, path)
            row = {"File": name, "MB": path.stat().st_size / 1e6}
            calls = {"skimpute.read": skimpute.read, "Library call": parse}
            rows.append(
                row
                | {
                    label: min(measure(call, path)[0] for _ in range(2))
                    for label, call in calls.items()
                }
            )
    print_table("Reading 3,000 cells, in seconds", rows)


def run_writers():
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        _make_adata(3000).write_h5ad(source := Path(temporary_directory, "in.h5ad"))
        for name in ("out.h5ad", "out.zarr", "out.csv", "directory"):
            line = ["impute", str(source), "-o", str(source.with_name(name)), "--quiet"]
            seconds, memory = run_in_subprocess(measure, main, line)
            rows.append({"Output": name, "Seconds": seconds, "Peak GB": memory})
    print_table("skimpute impute on 3,000 cells, with its imports", rows)


def run_commands():
    rows, source = [], get_data_path("pbmc3k")
    with tempfile.TemporaryDirectory() as temporary_directory:
        names = ("out.h5ad", "reference.skimpute", "report.html")
        output, model, page = (Path(temporary_directory, name) for name in names)
        commands = {
            "impute": ["impute", "-o", output, "--force"],
            "fit": ["fit", "-o", model, "--force"],
            "impute --model": ["impute", "-o", output, "--force", "--model", model],
            "compare": ["compare"],
            "compare -o report.html": ["compare", "-o", page, "--force"],
            **{f"tune --method {method}": ["tune", "--method", method] for method in METHODS},
        }
        for label, (command, *options) in commands.items():
            runs = [
                time_command(command, source, *options)
                for _ in range(1 if command == "tune" else 3)
            ]
            rows.append({"Command": label, "Seconds": np.median(runs)})
    print_table("Commands on pbmc3k, start-up included", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    run_parts([run_options, run_readers, run_writers, run_commands])
