"""Time beside MAGIC, and through each interface. Only ``commands`` includes start-up."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from sklearn.pipeline import make_pipeline

import skimpute
from benchmarks import peers
from benchmarks.common import N_RUNS, get_data_path, print_table
from benchmarks.measure import measure, time_command
from benchmarks.resampling import resample_cells
from skimpute import analysis
from skimpute.adapters import METHODS


def run_magic():
    """All methods alternate in this process, and each one's fastest warm run counts."""
    runs = {"MAGIC": partial(peers.run_magic, solver="approximate")}
    runs |= {cls.__name__: cls(random_state=0).fit_transform for cls in METHODS.values()}
    small = resample_cells(600)
    for run in (runs["MAGIC"], *(cls(max_cells=300).fit_transform for cls in METHODS.values())):
        measure(run, small[:, small.getnnz(axis=0) > 0])
    rows = []
    for size, n_runs in {3000: N_RUNS, 10_000: N_RUNS, 50_000: 1}.items():
        X = resample_cells(size)
        seconds = np.min(
            [[measure(run, X)[0] for run in runs.values()] for _ in range(n_runs)], axis=0
        )
        ratios = {
            name: f"{s:.1f} s, {seconds[0] / s:.1f}x" for name, s in zip(runs, seconds, strict=True)
        }
        rows.append({"Cells": f"{size:,}"} | ratios | {"MAGIC": f"{seconds[0]:.1f} s"})
        print(rows[-1], file=sys.stderr, flush=True)
    print_table(rows)


def _time_interfaces(adata):
    denoiser = skimpute.StackingDenoiser(random_state=0)
    model, genes = skimpute.fit(adata[:1000]), list(adata.var_names[:20])
    calls = {
        "`fit_transform`": lambda: denoiser.fit_transform(adata.X),
        "Pipeline with `LogNormalizer`": lambda: make_pipeline(
            denoiser, skimpute.LogNormalizer()
        ).fit_transform(adata.X),
        "`impute(model=...)`": lambda: skimpute.impute(adata, model=model),
        "`impute`": lambda: skimpute.impute(adata),
        "`describe_design`": lambda: analysis.describe_design(adata),
        "`audit_groups`": lambda: analysis.audit_groups(adata, "label"),
        "`correlate_genes`": lambda: analysis.correlate_genes(adata, genes, groupby="label"),
        "`find_differential_genes`, 1,000 genes": lambda: analysis.find_differential_genes(
            adata[:, np.argsort(-adata.X.getnnz(axis=0))[:1000]], "condition", "stim", "ctrl"
        ),
    }
    return {name: measure(call)[0] for name, call in calls.items()}


def run_interfaces():
    study = anndata.read_h5ad(get_data_path("kang_donors_6k"))
    small = study[:: study.n_obs // 600].copy()
    _time_interfaces(small)
    table = pd.DataFrame({f"{a.n_obs:,} cells, s": _time_interfaces(a) for a in (small, study)})
    print_table(table.rename_axis("Call").reset_index())


def run_commands():
    with tempfile.TemporaryDirectory() as directory:
        commands = {"impute": ["-o", Path(directory, "out.h5ad"), "--force"], "compare": []}
        row = {
            f"`{name}`, s": min(
                time_command(name, get_data_path("pbmc3k"), *options) for _ in range(2)
            )
            for name, options in commands.items()
        }
    print_table([row])
