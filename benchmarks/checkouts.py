"""Whole commands of this checkout beside those of another, which SKIMPUTE_BASELINE names.

The two alternate, each run in a new process, and each one's fastest run counts. Both first run on
a small input, which fills numba's cache.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import anndata

from benchmarks.common import N_RUNS, get_data_path, print_table, run_parts
from benchmarks.measure import time_command
from benchmarks.resampling import resample_cells
from benchmarks.scale import RUNS
from benchmarks.simulation import AtlasSimulator


def _compare_checkouts(label, command, source, output_name, *options):
    if "SKIMPUTE_BASELINE" not in os.environ:
        sys.exit("Set SKIMPUTE_BASELINE to the root of another checkout.")
    roots = {"Baseline": os.environ["SKIMPUTE_BASELINE"], "This": Path(__file__).parents[1]}
    seconds = {name: [] for name in roots}
    with tempfile.TemporaryDirectory() as temporary_directory:
        small, output = (Path(temporary_directory, name) for name in ("small.h5ad", "output"))
        anndata.read_h5ad(source, backed="r")[:300].to_memory().write_h5ad(small)
        options += ("-o", output / output_name) if output_name else ()
        for path in (small, *[source] * N_RUNS):
            for name, root in roots.items():
                output.mkdir()
                seconds[name].append(time_command(command, path, *options, root=root))
                shutil.rmtree(output)
    print(label, seconds, file=sys.stderr, flush=True)
    row = {name: min(values[1:]) for name, values in seconds.items()}
    return {"Command": label} | row | {"Ratio": row["This"] / row["Baseline"]}


def run_commands():
    source = get_data_path("pbmc3k")
    rows = [
        _compare_checkouts("impute", "impute", source, "out.h5ad"),
        _compare_checkouts("compare", "compare", source, None),
    ]
    print_table("Commands on pbmc3k, in seconds", rows)


def run_writers():
    with tempfile.TemporaryDirectory() as temporary_directory:
        source = Path(temporary_directory, "in.h5ad")
        anndata.AnnData(resample_cells(3000)).write_h5ad(source)
        rows = [
            _compare_checkouts(f"impute -o {name}", "impute", source, name)
            for name in ("out.h5ad", "out.csv", "directory")
        ]
    print_table("3,000 resampled cells, in seconds", rows)


def run_large():
    with tempfile.TemporaryDirectory() as temporary_directory:
        AtlasSimulator().write(source := Path(temporary_directory, "in.h5ad"), 200_000)
        rows = [
            _compare_checkouts(method, "impute", source, "out.h5ad", "--method", method, *options)
            for method, options in RUNS.items()
        ]
    print_table("200,000 simulated cells from file to file, in seconds", rows)


if __name__ == "__main__":
    run_parts([run_commands, run_writers, run_large])
